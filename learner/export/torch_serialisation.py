"""Serialises policies for workers that run torch (--worker-device). Only tensors and numbers travel, never code."""

import functools
import inspect
import logging
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import torch
from torch import nn

from rollmq.learner.devices import Uploader, usable_device
from rollmq.learner.export import module_validation
from rollmq.learner.export.module_validation import Flattened
from rollmq.learner.export.probe_rows import PAD_ROWS, batch_invariant_block
from rollmq.learner.policies.action_scaling import BUFFER, ScalesActions
from rollmq.learner.policies.dtypes import has_half_precision
from rollmq.learner.policies.interface import build_policy, state_size
from rollmq.learner.policies.networks import Architecture, architecture_of, widen_half_precision
from rollmq.learner.policies.normalisation import Normalised
from rollmq.learner.training.ranks.process_group import local_device
from rollmq.schemas.env_arguments import decode_arguments
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import TORCH_PREFIX, GraphInfo, Network, check_graph_info
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.critic_only import hidden_keys
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.schemas.wire.run_spec import RunSpec

log = logging.getLogger("rollmq")

MAX_GPU_ROWS = 256
_LABEL = "rollmq/label"
_WHAT_TRAVELS = "Only parameters, buffers and attributes that are numbers travel, so register other tensors as buffers."
_NAME_IT = "Give workers the factory that builds it: --policy FILE.py:FACTORY, or policy= in Python."


class _Label(msgspec.Struct, frozen=True, rename={"architecture": "design"}):
    info: GraphInfo
    architecture: Architecture | None  # none for a module of the user's
    normalised: bool | None  # none for a module that is not behind a normaliser
    numbers: dict[str, bool | int | float]  # plain attributes, such as a temperature, by their paths
    proof: bytes = b""  # the params that the module gives for `_proof_inputs`
    policy_args: dict[str, Any] = {}  # for the user's factory, as `encode_arguments` gives them


class TorchNetwork(Network):
    def __init__(self, module: Flattened, info: GraphInfo, upload: Callable[[np.ndarray], torch.Tensor]) -> None:
        super().__init__(info)
        self._module, self._upload = module, upload
        self._inputs = len(PolicyLayouts(info.spaces).obs.leaves) + bool(info.state)

    def run(self, inputs: Arrays) -> Arrays:
        started = perf_counter()
        try:
            with torch.inference_mode():
                outputs = [part.cpu().numpy() for part in self._module(*map(self._upload, inputs[: self._inputs]))]
        except Exception as error:
            raise Error(f"the policy raised {type(error).__name__}: {error!s:.600}") from None
        self.seconds += perf_counter() - started
        return outputs


@dataclass(frozen=True)
class _FirstPublish:
    """What a module of some structure computed when it was first published, given all that can travel."""

    block: int
    weights: dict[str, torch.Tensor]
    numbers: dict[str, Any]
    outputs: Arrays


class TorchSerialiser:
    """In the learner."""

    def __init__(self, spaces: Spaces, spec: RunSpec, policy_args: dict[str, Any] | None = None) -> None:
        self._layouts, self._spec, self._policy_args = PolicyLayouts(spaces), spec, policy_args or {}
        self._first: dict[tuple, _FirstPublish] = {}
        self._check_rows = module_validation.CheckRows(self._layouts.obs)

    def __call__(self, policy: Any) -> bytes:
        weights, obs = module_validation.checked_weights(policy), self._layouts.obs
        if has_half_precision(policy):
            policy = module_validation.trial_copy(policy, obs).policy
        module, normalised = (policy.module, policy.enabled) if isinstance(policy, Normalised) else (policy, None)
        architecture, numbers, proof = architecture_of(module), _numbers(module), b""
        tensors = ((name, value.shape, value.dtype) for name, value in weights.items())
        structure = (*map(type, policy.modules()), *tensors, *numbers)
        if structure not in self._first:
            self._first[structure] = self._first_publish(policy)
        self._check_unchanged(policy, self._first[structure], bool(architecture))
        if not architecture or self._spec.worker_device == "cpu":  # a GPU's rounding must not stop a built-in one
            runnable = module_validation.safe_to_run(policy, obs, bool(architecture))
            proof = module_validation.outputs(runnable, _proof_inputs(policy, obs))[0].tobytes()
        info = module_validation.graph_info(policy, self._layouts, self._first[structure].block)
        label = msgspec.msgpack.encode(_Label(info, architecture, normalised, numbers, proof, self._policy_args))
        arrays = {name: np.array(value, order="C") for name, value in weights.items()}
        return TORCH_PREFIX + safetensors.numpy.save(arrays | {_LABEL: np.frombuffer(label, np.uint8)})

    def _first_publish(self, policy: nn.Module) -> _FirstPublish:
        block, trial = self._batch_invariant_block(policy), module_validation.trial_copy(policy, self._layouts.obs)
        module_validation.perturb(trial, np.random.default_rng(0))
        weights = {name: value.detach().clone() for name, value in module_validation.tensors_of(trial.policy).items()}
        return _FirstPublish(
            block, weights, _numbers(policy), module_validation.outputs(trial, self._check_rows(policy))
        )

    def _check_unchanged(self, policy: nn.Module, first: _FirstPublish, built_in: bool) -> None:
        """With the first weights and numbers it must give the first outputs, or else something else has changed."""
        if _numbers(policy) == first.numbers:
            trial = module_validation.safe_to_run(policy, self._layouts.obs, built_in)
        else:
            trial = module_validation.trial_copy(policy, self._layouts.obs)
            _set_numbers(trial.policy, first.numbers)
        got = module_validation.outputs(trial, self._check_rows(policy), first.weights)
        if module_validation.difference(got, first.outputs) > module_validation.DRIFT:
            raise UsageError(
                "Since its first publish the policy has changed in a way that cannot reach workers that run torch, "
                f"such as by a hook, a class attribute, a global or a patched method. {_WHAT_TRAVELS}"
            )

    def _batch_invariant_block(self, policy: nn.Module) -> int:
        trial, rng = module_validation.trial_copy(policy, self._layouts.obs), np.random.default_rng(0)
        inputs = module_validation.probe(policy, self._layouts.obs, rng)
        module_validation.perturb(trial, rng)
        module_validation.check_width(trial, inputs, self._layouts)
        network = TorchNetwork(trial, module_validation.graph_info(policy, self._layouts, 0), torch.from_numpy)
        with module_validation.TORCH_GLOBALS, torch.random.fork_rng([]):
            if not module_validation.agrees(network, trial, inputs):
                raise UsageError("The policy's forward must treat rows separately, and draw no random numbers.")
            keys = hidden_keys(self._layouts.spaces.observation, self._spec.critic_only)
            module_validation.check_critic_only(trial, inputs, self._layouts.obs, keys)
            if self._spec.worker_device != "cpu":  # as many rows as a worker may have, by the run and not its fleet
                return min(max(1 << (self._spec.slots - 1).bit_length(), PAD_ROWS), MAX_GPU_ROWS)
            if (block := batch_invariant_block(network, inputs, (PAD_ROWS,))) == 1:
                log.warning(
                    "In torch this policy's bits depend on a row's place in the batch, so workers run it row by row, "
                    "which is slow. Layers whose widths are multiples of 16 usually avoid that"
                )
            return block


class TorchDeserialiser:
    """In a worker. `factory` comes from the worker's own command line."""

    def __init__(self, device: str, factory: Callable[..., Any] | None) -> None:
        torch.set_num_threads(1)  # whatever this machine's variables say, as it changes the bits
        self._device, self._factory = usable_device(local_device(device), "--worker-device"), factory
        if self._device.type == "cuda" and self._device.index is not None:
            torch.cuda.set_device(self._device)
        self._upload, ones = Uploader(self._device), torch.ones(1, 1, 4, 4, device=self._device)
        nn.functional.conv2d(ones @ ones, ones).cpu()  # a GPU's libraries take seconds to load
        self._templates: dict[tuple, nn.Module] = {}  # building one can take longer than an iteration

    def __call__(self, data: bytes) -> Network:
        label, arrays = _read(data)
        layouts = PolicyLayouts(label.info.spaces)
        module = module_validation.copy_of(self._template(label.architecture, layouts.spaces, label.policy_args))
        _set_numbers(module, label.numbers)
        if label.normalised is not None:
            module = Normalised(module, layouts.obs, label.normalised).to(self._device)
            arrays.pop("epsilon", None)  # it is in the label
        for prefix, part in module.named_modules():
            if isinstance(part, ScalesActions):  # the run decides whether there is a scale, and not the factory
                scale = arrays.get(f"{prefix}.{BUFFER}".removeprefix("."))
                part.env_units = None if scale is None else torch.empty(scale.shape, device=self._device)
        _fill(module, arrays)
        if label.info.state != state_size(module):
            raise UsageError(f"The run's policy has a state of another width than this worker's module. {_NAME_IT}")
        network = TorchNetwork(Flattened(module, layouts.obs).eval(), label.info, self._upload)
        if label.proof:
            params = network.run(_proof_inputs(module, layouts.obs))[0].ravel()
            share = 1e-3 if self._device.type == "cpu" else 1e-2  # a GPU rounds more coarsely
            if not module_validation.close(params, np.frombuffer(label.proof, np.float32), share, equal_nan=True):
                raise UsageError(
                    f"This worker's module does not compute what the run's policy does. {_WHAT_TRAVELS} {_NAME_IT}"
                )
        return network

    def _template(self, architecture: Architecture | None, spaces: Spaces, policy_args: dict[str, Any]) -> nn.Module:
        if (architecture, spaces) not in self._templates:
            factory = architecture.build if architecture else self._own_factory(decode_arguments(policy_args))
            built = build_policy(factory, to_gym(spaces.observation), to_gym(spaces.action))
            widen_half_precision(built)
            self._templates[architecture, spaces] = built.to(self._device)
        return self._templates[architecture, spaces]

    def _own_factory(self, arguments: dict[str, Any]) -> Callable[..., Any]:
        if not self._factory:
            raise UsageError(f"The run's policy is a module of your own. {_NAME_IT}")
        try:
            inspect.signature(self._factory).bind(None, None, **arguments)
        except TypeError as error:
            raise UsageError(f"This worker's factory cannot build the run's policy: {error}. {_NAME_IT}") from None
        return functools.partial(self._factory, **arguments)


def _read(data: bytes) -> tuple[_Label, dict[str, np.ndarray]]:
    try:
        arrays = safetensors.numpy.load(data.removeprefix(TORCH_PREFIX))
        label = msgspec.msgpack.decode(arrays.pop(_LABEL).tobytes(), type=_Label)
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError, RecursionError, ValueError) as error:
        raise Error(f"the policy is damaged: {error!s:.300}") from None
    check_graph_info(label.info)
    if len(label.proof) % 4 or (label.architecture and not _fits_tensors(label.architecture, label.info, arrays)):
        raise Error("the policy is damaged: its description does not fit its tensors")
    return label, arrays


def _fits_tensors(architecture: Architecture, info: GraphInfo, arrays: Mapping[str, np.ndarray]) -> bool:
    """Roughly, so that no network is built that is far larger than all that has come."""
    layouts = PolicyLayouts(info.spaces)
    features = sum(leaf.feature_width for leaf in layouts.obs.leaves if not (leaf.is_image or leaf.varies))
    widths = max(features, 1), *architecture.hidden, layouts.action.params_width
    weights = sum(map(operator.mul, widths, widths[1:]))
    return min(widths) > 0 and weights <= (1 << 22) + 4 * sum(array.size for array in arrays.values())


def _proof_inputs(policy: nn.Module, obs: Layout) -> Arrays:
    return [array[:2] for array in module_validation.probe(policy, obs, np.random.default_rng(0))]


def _numbers(module: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}": value.item() if isinstance(value, np.generic) else value
        for path, part in module.named_modules()
        for name, value in module_validation.attributes_of(part).items()
        if isinstance(value, int | float | np.number | np.bool_)
    }


def _set_numbers(module: nn.Module, numbers: Mapping[str, Any]) -> None:
    """Also those that the module has only as attributes of its class."""
    parts = dict(module.named_modules())
    for key, value in numbers.items():
        path, _, name = key.rpartition(".")
        if path in parts and not name.startswith("__"):
            own = module_validation.attributes_of(parts[path])
            if name in own or isinstance(getattr(type(parts[path]), name, None), int | float):
                setattr(parts[path], name, value)


@torch.no_grad()
def _fill(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    tensors = module_validation.tensors_of(module)
    for name in sorted(tensors.keys() | arrays.keys()):
        ours, theirs = (f"shape {tuple(some[name].shape)}" if name in some else "none" for some in (tensors, arrays))
        if ours != theirs:
            shown = name.removeprefix("module.") if isinstance(module, Normalised) else name
            raise UsageError(f"For {shown}, the run's policy has {theirs} and this worker's has {ours}. {_NAME_IT}")
        tensors[name].copy_(torch.from_numpy(arrays[name]))
