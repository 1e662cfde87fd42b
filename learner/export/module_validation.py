"""Checks a torch module before it travels, as ONNX or as tensors, by running copies of it on probe inputs."""

import contextlib
import copy
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollmq.learner.export.probe_rows import PROBE_ROWS, probe_observations
from rollmq.learner.policies.dtypes import HALVES, as_array, has_half_precision, widened
from rollmq.learner.policies.interface import call, state_size
from rollmq.learner.policies.networks import architecture_of, widen_half_precision
from rollmq.learner.policies.normalisation import Normalised
from rollmq.learner.torch_internals import hooks_of, own_buffers, own_weights
from rollmq.schemas import policy_file
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import GraphInfo, Network
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.layout import Arrays, Layout

CHECK_BYTES = 64 << 10  # of observations in the rows that each publish is checked on
PERTURBED_AT_ONCE = 1 << 20  # values, so that the noise is no further copy of a large layer
DRIFT = 1e-4  # a `difference` above this is more than rounding
TORCH_GLOBALS = threading.RLock()  # the exporter, the default generator and the thread count belong to the process
_MODULE_PLUMBING = frozenset(vars(nn.Module()))


class Flattened(nn.Module):
    """A policy with a graph's inputs and outputs."""

    def __init__(self, policy: nn.Module, obs: Layout) -> None:
        super().__init__()
        self.policy, self._obs = policy, obs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(self._obs.leaves)
        output = call(self.policy, self._obs.nest([widened(leaf) for leaf in inputs[:count]]), *inputs[count:])
        return (output.params.float(), *([output.state.float()] if inputs[count:] else []))


class _CopyResults(TorchFunctionMode):
    """deepcopy refuses tensors that are results, such as cached activations or a distribution's."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def copy_of(policy: nn.Module) -> nn.Module:
    """It shares what cannot be copied, such as a logger with an open file."""
    with contextlib.suppress(Exception):
        return copy.deepcopy(policy)
    parts = list(policy.modules())
    shared = {}
    with _CopyResults():
        for value in (value for part in parts for value in (*attributes_of(part).values(), *hooks_of(part))):
            try:
                copy.deepcopy(value, {id(part): part for part in parts})
            except Exception:  # each type fails in its own way
                shared[id(value)] = value
        return copy.deepcopy(policy, shared)


def trial_copy(policy: nn.Module, obs: Layout) -> Flattened:
    duplicate = copy_of(policy)
    widen_half_precision(duplicate)
    return Flattened(duplicate, obs).cpu().eval()


def is_built_in(policy: nn.Module) -> bool:
    return architecture_of(policy.module if isinstance(policy, Normalised) else policy) is not None


def safe_to_run(policy: nn.Module, obs: Layout, built_in: bool) -> Flattened:
    """A user's forward may change its module, so it gets a copy. That takes longer than running a built-in one."""
    return Flattened(policy, obs) if built_in and next(policy.parameters()).is_cpu else trial_copy(policy, obs)


def tensors_of(policy: nn.Module) -> dict[str, Tensor]:
    """The named parameters and then the named buffers, in one walk of the module. A shared one has its first name."""
    parts = list(policy.named_modules())
    found: dict[int, tuple[str, Tensor]] = {}
    for own in (own_weights, own_buffers):
        for path, part in parts:
            for name, tensor in own(part):
                found.setdefault(id(tensor), (f"{path}.{name}" if path else name, tensor))
    return dict(found.values())


def arrays_of(policy: nn.Module) -> dict[str, np.ndarray]:
    """In the dtypes that a trial copy has."""
    tensors = tensors_of(policy)
    if any(value.dtype in HALVES for value in tensors.values()) and has_half_precision(policy):
        tensors = {name: value.float() if value.dtype in HALVES else value for name, value in tensors.items()}
    return {name: as_array(value) for name, value in tensors.items()}


def attributes_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _MODULE_PLUMBING}


def checked_weights(policy: Any) -> dict[str, np.ndarray]:
    if not isinstance(policy, nn.Module):
        raise UsageError(f"A policy is a torch.nn.Module or comes from rollmq.load; this is a {type(policy).__name__}.")
    weights = arrays_of(policy)
    for name, value in weights.items():
        odd = value.dtype.kind == "f" and not np.isfinite(value).all()
        if odd and (np.isnan(value).any() or name in dict(policy.named_parameters())):  # a buffer may hold a bound
            raise Error(f"The policy's {name} holds NaN or infinity, so it was not published.")
    return weights


def graph_info(policy: nn.Module, layouts: PolicyLayouts, block: int) -> GraphInfo:
    epsilon, squash = (policy.epsilon, policy.squash) if isinstance(policy, Normalised) else (None, False)
    share = None if epsilon is None else min(epsilon.item(), 1.0)
    return GraphInfo(policy_file.format_for(layouts.spaces), layouts.spaces, state_size(policy), block, share, squash)


def probe(policy: nn.Module, obs: Layout, rng: np.random.Generator) -> Arrays:
    inputs = probe_observations(obs, rng)
    width = state_size(policy)
    return inputs + ([rng.standard_normal((PROBE_ROWS, width), np.float32)] if width else [])


class CheckRows:
    """The probe rows for the check at each publish. Large observations get only a few."""

    def __init__(self, obs: Layout) -> None:
        self._obs, self._by_state_size = obs, dict[int, Arrays]()

    def __call__(self, policy: nn.Module) -> Arrays:
        if (size := state_size(policy)) not in self._by_state_size:
            count, rows = max(CHECK_BYTES // self._obs.nbytes, 2), probe(policy, self._obs, np.random.default_rng(1))
            self._by_state_size[size] = [array[:count].copy() for array in rows]
        return self._by_state_size[size]


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """After so little work, further threads would only spin on the workers' cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def outputs(module: Flattened, inputs: Arrays, weights: dict[str, Tensor] | None = None) -> Arrays:
    """`weights` stand in for the policy's own."""
    tensors = tuple(torch.from_numpy(array.copy()) for array in inputs)  # a forward may write to them
    try:
        with torch.no_grad(), TORCH_GLOBALS, torch.random.fork_rng([]), _one_thread():
            if weights is None:
                return [tensor.numpy(force=True) for tensor in module(*tensors)]
            named = {f"policy.{name}": value for name, value in weights.items()}
            return [tensor.numpy(force=True) for tensor in torch.func.functional_call(module, named, tensors)]
    except Error:
        raise
    except Exception as error:
        raise UsageError(f"The policy's forward raised {type(error).__name__}: {error!s:.600}") from error


def check_width(module: Flattened, inputs: Arrays, layouts: PolicyLayouts) -> None:
    wanted = 3, layouts.action.params_width
    if (shape := outputs(module, [array[:3] for array in inputs])[0].shape) != wanted:
        raise UsageError(
            f"For 3 rows the policy returned params of shape {shape}, not {wanted}. A row needs a logit for each "
            "choice of a discrete action, and for a Box the means and then the log standard deviations."
        )


def actor_sees(keys: Sequence[str]) -> UsageError:
    return UsageError(
        f"The policy's params, or its next state, are computed from {' and '.join(map(repr, keys))}, which "
        "--critic-only keeps for the critic. Use that for the value alone, as "
        f"rollmq.Policy(observation_space, action_space, critic_only={list(keys)}) does."
    )


def check_critic_only(module: Flattened, inputs: Arrays, obs: Layout, keys: Collection[str]) -> None:
    """Other values under these keys must change no output."""
    for key in keys:
        changed = list(inputs)
        for index, leaf in enumerate(obs.leaves):
            if str(leaf.path[0]) == key:
                changed[index] = np.roll(inputs[index], 1, 0)
        if difference(outputs(module, changed), outputs(module, inputs)):
            raise actor_sees([key])


def looks_at_values(module: Flattened, inputs: Arrays) -> bool:
    """Whether Python sees anything that depends on the inputs, which a trace would take for a constant."""
    seen = set()

    class Watched(Tensor):  # whatever is computed from one is one too
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.add(getattr(function, "__name__", ""))
            return super().__torch_function__(function, types, args, kwargs)

    with torch.no_grad(), TORCH_GLOBALS, torch.random.fork_rng([]):
        module(*(torch.from_numpy(array).as_subclass(Watched) for array in inputs))
    return not seen.isdisjoint(
        ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__")
    )


def reads(module: Flattened, inputs: Arrays, leaves: slice) -> bool:
    """Whether any output is computed from these inputs."""

    class Marked(Tensor):  # whatever is computed from one is one too
        pass

    tensors = [torch.from_numpy(array.copy()) for array in inputs]
    tensors[leaves] = [tensor.as_subclass(Marked) for tensor in tensors[leaves]]
    with torch.no_grad(), TORCH_GLOBALS, torch.random.fork_rng([]):
        return any(isinstance(output, Marked) for output in module(*tensors))


def perturb(module: nn.Module, rng: np.random.Generator) -> None:
    with torch.no_grad():
        for tensor in module.parameters():
            scale = 0.3 / np.sqrt(tensor[0].numel() if tensor.ndim else 1)
            rows = torch.atleast_1d(tensor)
            for part in rows.split(max(PERTURBED_AT_ONCE * len(rows) // max(rows.numel(), 1), 1)):
                part.add_(torch.as_tensor(rng.standard_normal(part.shape, np.float32) * scale, dtype=tensor.dtype))
        for buffer in module.buffers():
            if buffer.is_floating_point():  # upwards, so that variances stay positive
                buffer.add_(torch.as_tensor(rng.uniform(0.05, 0.2, buffer.shape), dtype=buffer.dtype))


def agrees(network: Network, module: Flattened, inputs: Arrays) -> bool:
    return gives(network, inputs, outputs(module, inputs))


def gives(network: Network, inputs: Arrays, expected: Arrays) -> bool:
    return all(
        close(got, wanted[:count], 1e-3)
        for count in (PROBE_ROWS, 1)
        for got, wanted in zip(network.run([array[:count] for array in inputs]), expected, strict=True)
    )


def close(got: np.ndarray, wanted: np.ndarray, share: float, equal_nan: bool = False) -> bool:
    size = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
    return got.shape == wanted.shape and np.allclose(got, wanted, share, share * size, equal_nan)


def difference(got: Arrays, wanted: Arrays) -> float:
    """The largest, as a share of its column's size: a wide Box's means must not hide a change in the other columns."""
    largest = 0.0
    for ours, theirs in zip(got, wanted, strict=True):
        finite = np.isfinite(theirs)
        if ours.shape != theirs.shape or not np.array_equal(finite, np.isfinite(ours)):
            return np.inf
        ours, theirs = np.where(finite, ours, 0), np.where(finite, theirs, 0)
        sizes = np.abs(theirs)
        sizes = np.maximum(sizes.max(0), np.clip(sizes.max(), 1e-3, 1))
        largest = max(largest, float((np.abs(ours - theirs) / sizes).max()))
    return largest
