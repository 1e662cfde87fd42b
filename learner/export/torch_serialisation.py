"""Serialises policies for workers that run torch (--worker-device). Only tensors and numbers travel, never code."""

import copy
import logging
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import torch
from torch import nn

from rollmq.learner.devices import Uploader, usable_device
from rollmq.learner.export import module_validation
from rollmq.learner.export.module_validation import PAD_ROWS, Flattened
from rollmq.learner.policies.interface import build_policy
from rollmq.learner.policies.networks import Architecture, architecture_of
from rollmq.learner.policies.normalisation import Normalised
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import TORCH_PREFIX, GraphInfo, Network
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.schemas.wire.run_spec import RunSpec

log = logging.getLogger("rollmq")

MAX_GPU_ROWS = 256
_LABEL = "rollmq/label"
_NAME_IT = "Give workers the factory that builds it: --policy FILE.py:FACTORY, or policy= in Python."


class _Label(msgspec.Struct, frozen=True, rename={"architecture": "design"}):
    info: GraphInfo
    architecture: Architecture | None  # none for a module of the user's
    normalised: bool | None  # none for a module that is not behind a normaliser
    numbers: dict[str, bool | int | float]  # plain attributes, such as a temperature, by their paths
    proof: bytes = b""  # the params that the user's module gives for `_proof_inputs`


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


class TorchSerialiser:
    """In the learner."""

    def __init__(self, spaces: Spaces, spec: RunSpec) -> None:
        self._layouts, self._spec = PolicyLayouts(spaces), spec
        self._blocks: dict[tuple, int] = {}

    def __call__(self, policy: Any) -> bytes:
        weights = module_validation.checked_weights(policy)
        structure = (*map(type, policy.modules()), *(value.shape for value in weights.values()))
        if structure not in self._blocks:
            self._blocks[structure] = self._batch_invariant_block(policy)
        module, normalised = (policy.module, policy.enabled) if isinstance(policy, Normalised) else (policy, None)
        info = module_validation.graph_info(policy, self._layouts, self._blocks[structure])
        architecture, obs = architecture_of(module), self._layouts.obs
        proof = (
            b""
            if architecture
            else module_validation.outputs(module_validation.trial_copy(policy, obs), _proof_inputs(policy, obs))[
                0
            ].tobytes()
        )
        label = np.frombuffer(
            msgspec.msgpack.encode(_Label(info, architecture, normalised, _numbers(module), proof)), np.uint8
        )
        arrays = {name: np.array(value, order="C") for name, value in weights.items()}
        return TORCH_PREFIX + safetensors.numpy.save(arrays | {_LABEL: label})

    def _batch_invariant_block(self, policy: nn.Module) -> int:
        trial, rng = module_validation.trial_copy(policy, self._layouts.obs), np.random.default_rng(0)
        inputs = module_validation.probe(policy, self._layouts.obs, rng)
        module_validation.perturb(trial, rng)
        module_validation.check_width(trial, inputs, self._layouts)
        network = TorchNetwork(trial, module_validation.graph_info(policy, self._layouts, 0), torch.from_numpy)
        with module_validation.TORCH_GLOBALS, torch.random.fork_rng([]):
            if not module_validation.agrees(network, trial, inputs):
                raise UsageError("The policy's forward must treat rows separately, and draw no random numbers.")
            if self._spec.worker_device != "cpu":  # as many rows as a worker may have, by the run and not its fleet
                return min(max(1 << (self._spec.slots - 1).bit_length(), PAD_ROWS), MAX_GPU_ROWS)
            if (block := module_validation.batch_invariant_block(network, inputs, (PAD_ROWS,))) == 1:
                log.warning(
                    "In torch this policy's bits depend on a row's place in the batch, so workers run it row by row, "
                    "which is slow. Layers whose widths are multiples of 16 usually avoid that"
                )
            return block


class TorchDeserialiser:
    """In a worker. `factory` comes from the worker's own command line."""

    def __init__(self, device: str, factory: Callable[..., Any] | None) -> None:
        torch.set_num_threads(1)  # whatever this machine's variables say, as it changes the bits
        self._device, self._factory = usable_device(device, "--worker-device"), factory
        if self._device.type == "cuda" and self._device.index is not None:
            torch.cuda.set_device(self._device)
        self._upload, ones = Uploader(self._device), torch.ones(1, 1, 4, 4, device=self._device)
        nn.functional.conv2d(ones @ ones, ones).cpu()  # a GPU's libraries take seconds to load
        self._templates: dict[tuple, nn.Module] = {}  # building one can take longer than an iteration

    def __call__(self, data: bytes) -> Network:
        arrays = safetensors.numpy.load(data.removeprefix(TORCH_PREFIX))
        label = msgspec.msgpack.decode(arrays.pop(_LABEL).tobytes(), type=_Label)
        layouts = PolicyLayouts(label.info.spaces)
        module = copy.deepcopy(self._template(label.architecture, layouts.spaces))
        for prefix, part in module.named_modules():
            for name, value in module_validation.attributes_of(part).items():
                setattr(part, name, label.numbers.get(f"{prefix}.{name}", value))
        if label.normalised is not None:
            module = Normalised(module, layouts.obs, label.normalised).to(self._device)
            arrays.pop("epsilon", None)  # it is in the label
        _fill(module, arrays)
        network = TorchNetwork(Flattened(module, layouts.obs).eval(), label.info, self._upload)
        if label.proof:
            params = network.run(_proof_inputs(module, layouts.obs))[0].ravel()
            share = 1e-3 if self._device.type == "cpu" else 1e-2  # a GPU rounds more coarsely
            if not module_validation.close(params, np.frombuffer(label.proof, np.float32), share):
                raise UsageError(
                    "This worker's module does not compute what the run's policy does. Only parameters, buffers and "
                    f"attributes that are numbers travel, so register other tensors as buffers. {_NAME_IT}"
                )
        return network

    def _template(self, architecture: Architecture | None, spaces: Spaces) -> nn.Module:
        if (architecture, spaces) not in self._templates:
            if not (factory := architecture.build if architecture else self._factory):
                raise UsageError(f"The run's policy is a module of your own. {_NAME_IT}")
            built = build_policy(factory, to_gym(spaces.observation), to_gym(spaces.action))
            self._templates[architecture, spaces] = built.to(self._device)
        return self._templates[architecture, spaces]


def _proof_inputs(policy: nn.Module, obs: Layout) -> Arrays:
    return [array[:2] for array in module_validation.probe(policy, obs, np.random.default_rng(0))]


def _numbers(module: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}": value.item() if isinstance(value, np.generic) else value
        for path, part in module.named_modules()
        for name, value in module_validation.attributes_of(part).items()
        if isinstance(value, int | float | np.number | np.bool_)
    }


@torch.no_grad()
def _fill(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    tensors = module_validation.tensors_of(module)
    for name in sorted(tensors.keys() | arrays.keys()):
        ours, theirs = (f"shape {tuple(some[name].shape)}" if name in some else "none" for some in (tensors, arrays))
        if ours != theirs:
            shown = name.removeprefix("module.") if isinstance(module, Normalised) else name
            raise UsageError(f"For {shown}, the run's policy has {theirs} and this worker's has {ours}. {_NAME_IT}")
        tensors[name].copy_(torch.from_numpy(arrays[name]))
