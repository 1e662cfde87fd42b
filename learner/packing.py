"""Policies for workers that run torch (--worker-device). Only tensors and numbers travel, never code."""

import copy
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import torch
from torch import nn

from rollmq.learner import study
from rollmq.learner.devices import Uploader, usable_device
from rollmq.learner.normalise import Normalised
from rollmq.learner.policy import BUILT_IN, Design, built_by
from rollmq.learner.study import BLOCK, Flattened
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.graphs import PACKED, GraphInfo, Network
from rollmq.schemas.messages import RunSpec, Spaces
from rollmq.schemas.rows import Layouts
from rollmq.schemas.spaces import Arrays, to_gym

MAX_GPU_BLOCK = 256
_LABEL = "rollmq/label"
_NAME_IT = "Give workers the factory that builds it: --policy FILE.py:FACTORY, or policy= in Python."


class _Label(msgspec.Struct, frozen=True):
    info: GraphInfo
    design: Design | None  # none for a module of the user's
    normalised: bool | None  # none for a module that is not behind a normaliser
    numbers: dict[str, bool | int | float]  # plain attributes, such as a temperature, by their paths


class TorchNetwork(Network):
    def __init__(self, module: Flattened, info: GraphInfo, upload: Callable[[np.ndarray], torch.Tensor]) -> None:
        super().__init__(info)
        self._module, self._upload = module, upload
        self._inputs = len(Layouts(info.spaces).obs.leaves) + bool(info.state)

    def run(self, inputs: Arrays) -> Arrays:
        started = perf_counter()
        try:
            with torch.inference_mode():
                outputs = [part.cpu().numpy() for part in self._module(*map(self._upload, inputs[: self._inputs]))]
        except Exception as error:
            raise Error(f"the policy raised {type(error).__name__}: {error!s:.600}") from None
        self.seconds += perf_counter() - started
        return outputs


class Packer:
    """The learner's end."""

    def __init__(self, spaces: Spaces, spec: RunSpec) -> None:
        self._layouts = Layouts(spaces)
        # A GPU is given as many rows at once as a worker may have, but by the run's settings and never by its fleet.
        fitting = min(max(1 << (spec.slots - 1).bit_length(), BLOCK), MAX_GPU_BLOCK)
        self._block = BLOCK if spec.worker_device == "cpu" else fitting
        self._blocks: dict[tuple, int] = {}

    def __call__(self, policy: Any) -> bytes:
        weights = study.checked_weights(policy)
        structure = (*map(type, policy.modules()), *(value.shape for value in weights.values()))
        if structure not in self._blocks:
            self._blocks[structure] = self._steady_block(policy)
        module, normalised = (policy.module, policy.enabled) if isinstance(policy, Normalised) else (policy, None)
        info = study.graph_info(policy, self._layouts, self._blocks[structure])
        design: Any = module._design if type(module) in BUILT_IN.values() else None
        label = np.frombuffer(msgspec.msgpack.encode(_Label(info, design, normalised, _numbers(module))), np.uint8)
        arrays = {name: np.array(value, order="C") for name, value in weights.items()}
        return PACKED + safetensors.numpy.save(arrays | {_LABEL: label})

    def _steady_block(self, policy: nn.Module) -> int:
        trial, rng = study.trial_copy(policy, self._layouts.obs), np.random.default_rng(0)
        inputs = study.probe(policy, self._layouts.obs, rng)
        study.perturb(trial, rng)
        study.check_width(trial, inputs, self._layouts)
        network = TorchNetwork(trial, study.graph_info(policy, self._layouts, 0), torch.from_numpy)
        with study.TORCH_GLOBALS, torch.random.fork_rng([]):
            if not study.agrees(network, trial, inputs):
                raise UsageError("The policy's forward must treat rows separately, and draw no random numbers.")
            return self._block if study.steady_block(network, inputs, (BLOCK,)) == BLOCK else 1


class Unpacker:
    """A worker's end. `factory` comes from the worker's own command line."""

    def __init__(self, device: str, factory: Callable[..., Any] | None) -> None:
        torch.set_num_threads(1)  # whatever this machine's variables say, as it changes the bits
        self._device, self._factory = usable_device(device, "--worker-device"), factory
        self._upload = Uploader(self._device)
        self._blanks: dict[tuple, nn.Module] = {}  # building one can take longer than an iteration

    def __call__(self, data: bytes) -> Network:
        arrays = safetensors.numpy.load(data.removeprefix(PACKED))
        label = msgspec.msgpack.decode(arrays.pop(_LABEL).tobytes(), type=_Label)
        layouts = Layouts(label.info.spaces)
        module = copy.deepcopy(self._blank(label.design, layouts.spaces))
        for path in _numbers(module).keys() & label.numbers.keys():
            owner, _, name = path.rpartition(".")
            setattr(module.get_submodule(owner), name, label.numbers[path])
        if label.normalised is not None:
            module = Normalised(module, layouts.obs, label.normalised).to(self._device)
            arrays.pop("epsilon", None)  # it is in the label
        _fill(module, arrays)
        return TorchNetwork(Flattened(module, layouts.obs).eval(), label.info, self._upload)

    def _blank(self, design: Design | None, spaces: Spaces) -> nn.Module:
        if (design, spaces) not in self._blanks:
            if not (factory := design.build if design else self._factory):
                raise UsageError(f"The run's policy is a module of your own. {_NAME_IT}")
            built = built_by(factory, to_gym(spaces.observation), to_gym(spaces.action))
            self._blanks[design, spaces] = built.to(self._device)
        return self._blanks[design, spaces]


def _numbers(module: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}": value.item() if isinstance(value, np.generic) else value
        for path, part in module.named_modules()
        for name, value in study.attributes_of(part).items()
        if isinstance(value, int | float | np.number | np.bool_)
    }


@torch.no_grad()
def _fill(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    tensors = study.tensors_of(module)
    for name in sorted(tensors.keys() | arrays.keys()):
        ours, theirs = (tuple(some[name].shape) if name in some else "missing" for some in (tensors, arrays))
        if ours != theirs:
            raise UsageError(f"The run's policy has {name} as {theirs}, and this worker's as {ours}. {_NAME_IT}")
        tensors[name].copy_(torch.from_numpy(arrays[name]))
