"""Chooses how a policy is serialised: for the native engine, as ONNX, or as tensors for workers that run torch.

Each exporter is imported on first use, so that only a torch module needs torch.
"""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from rollmq.learner.export.imported import weight_arrays
from rollmq.learner.export.imported.weight_arrays import Weights
from rollmq.learner.native.support import obstacle_in_install, obstacle_in_network
from rollmq.learner.policies.unread_keys import warn_of_unread_keys
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import (
    GraphInfo,
    MlpPolicy,
    Network,
    PolicyGraph,
    can_act_in,
    encode_mlp,
    format_for,
    graph_of,
)
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.spaces.description import EnvSpaces, Spaces
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces
from rollmq.schemas.spaces.layout import layout

log = logging.getLogger("rollmq")

_ONNX_SOURCES = str, os.PathLike, bytes, bytearray, memoryview


class PolicySerialiser:
    def __init__(
        self,
        settings: SamplingSettings,
        load_onnx: Callable[[bytes], Network],
        policy_args: dict[str, Any] | None = None,
    ) -> None:
        """`load_onnx` is the workers' own runtime, in which each export is tried."""
        self._settings, self._spec, self._load_onnx = settings, settings.spec(), load_onnx
        self._policy_args = policy_args
        self._for_workers: dict[str, Callable[[Any], bytes]] = {}
        self._for_files: dict[str, Callable[[Any], bytes] | None] = {}  # None for a policy that does not export
        self._importers: dict[str, Callable[..., PolicyGraph]] = {}
        self._mlp_exporters: dict[str, Callable[[MlpPolicy], bytes]] = {}
        self._mlp_converters: dict[str, Callable[[Any], MlpPolicy | str]] = {}
        self._told: set[str] = set()
        self._published: set[str] = set()

    def for_workers(self, name: str, spaces: Spaces, policy: Any) -> bytes:
        graph = self._graph(name, spaces, policy)
        if name not in self._published and not isinstance(policy, PolicyGraph):
            self._published.add(name)
            if spaces.observation.varies:
                warn_of_unread_keys(policy, layout(spaces.observation, "obs"), self._spec.critic_only)
        return graph

    def _graph(self, name: str, spaces: Spaces, policy: Any) -> bytes:
        if mlp := policy if isinstance(policy, MlpPolicy) else self._converted(name, spaces, policy):
            # External clients may run the policy themselves, and know only ONNX.
            return self._mlp_as_onnx(name, mlp) if self._settings.external else encode_mlp(mlp)
        if isinstance(policy, PolicyGraph):
            graph, its_spaces = graph_of(policy)
            if not can_act_in(policy, spaces, self._spec.critic_only):
                theirs, ours = (format_spaces(EnvSpaces({name: pair})) for pair in (its_spaces, spaces))
                varies = EnvSpaces({name: spaces}).varies
                advice = " For another --max-items, start a run from it with --init-from." if varies else ""
                raise UsageError(f"The policy was made for other spaces. It has {theirs}; the env has {ours}.{advice}")
            return graph
        if name not in self._for_workers:
            self._for_workers[name] = self._torch(spaces) if self._spec.worker_device else self._onnx(spaces)
        return self._for_workers[name](policy)

    def imported(self, name: str, spaces: Spaces, policy: Any) -> Any:
        """An ONNX model or an MLP's weights, in a form that `for_workers` takes. Any other policy stays as it is."""
        if isinstance(policy, Weights):
            return self._from_weights(name, spaces, policy)
        if isinstance(policy, list | tuple):
            return self._from_weights(name, spaces, Weights(policy))
        if isinstance(policy, _ONNX_SOURCES) or _is_a(policy, "onnx", "ModelProto"):
            return self._importer(name, spaces)(policy)
        if isinstance(policy, MlpPolicy | PolicyGraph) or _is_a(policy, "torch.nn", "Module"):
            return policy
        raise UsageError(
            "A policy is a torch.nn.Module, an ONNX file or its bytes, a list of an MLP's arrays, or comes from "
            f"rollmq.load; this is a {type(policy).__name__}."
        )

    def _from_weights(self, name: str, spaces: Spaces, weights: Weights) -> MlpPolicy | PolicyGraph:
        settings, info = self._settings, GraphInfo(format_for(spaces), spaces).for_actor(self._spec.critic_only)
        mlp = weight_arrays.checked_mlp(weights, info)
        self._tell(f"The weights are an MLP of widths {mlp.widths} with {weights.activation}")
        if settings.module_engine != "torch" and not (settings.worker_device or settings.external):
            obstacle = obstacle_in_install() or obstacle_in_network(PolicyLayouts(info.spaces), mlp.widths[1:-1])
            if not obstacle:
                return weight_arrays.for_native_engine(mlp)
            self._choose_runtime(obstacle)
        return self._importer(name, spaces)(weight_arrays.as_onnx(mlp), from_weights=True)

    def _importer(self, name: str, spaces: Spaces) -> Callable[..., PolicyGraph]:
        try:
            from rollmq.learner.export.imported.onnx_import import OnnxImporter
        except ModuleNotFoundError as error:
            raise Error(f"This policy needs {error.name}, which the slim install leaves out. Install it.") from None
        if name not in self._importers:
            self._importers[name] = OnnxImporter(spaces, self._load_onnx, self._spec.critic_only)
        return self._importers[name]

    def for_file(self, name: str, spaces: Spaces, policy: Any) -> bytes | None:
        """The ONNX file of a run's folder. Where workers run torch a policy need not export, and then it has none."""
        if isinstance(policy, MlpPolicy):
            return self._mlp_as_onnx(name, policy)
        graph = self.for_workers(name, spaces, policy)
        if not self._spec.worker_device:
            return graph
        if name not in self._for_files:
            self._for_files[name] = self._onnx(spaces, optional=True)
        try:
            return export(policy) if (export := self._for_files[name]) else None
        except UsageError as error:
            log.warning("The run gets no ONNX file, which `rollmq.load`, `serve` and `export` need. %s", error)
            self._for_files[name] = None
            return None

    def _converted(self, name: str, spaces: Spaces, policy: Any) -> MlpPolicy | None:
        settings, engine = self._settings, self._settings.module_engine
        if engine == "torch" or settings.worker_device or settings.external:
            return None
        if isinstance(policy, PolicyGraph):
            result: MlpPolicy | str = "runs only torch modules and weight arrays, and this policy is an ONNX graph"
        elif not (result := obstacle_in_install()):
            from rollmq.learner.export.mlp_conversion import MlpConverter

            if name not in self._mlp_converters:
                self._mlp_converters[name] = MlpConverter(spaces, self._spec.critic_only)
            result = self._mlp_converters[name](policy)
        self._choose_runtime(result if isinstance(result, str) else "")
        return None if isinstance(result, str) else result

    def _choose_runtime(self, obstacle: str) -> None:
        if obstacle and self._settings.module_engine == "native":
            raise UsageError(f'The native engine {obstacle}. With `engine="auto"`, workers run it in ONNX Runtime.')
        runtime = f"in ONNX Runtime, because the native engine {obstacle}" if obstacle else "natively"
        self._tell(f"Workers run the policy {runtime}")

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            log.info("%s", text)

    def _mlp_as_onnx(self, name: str, policy: MlpPolicy) -> bytes:
        from rollmq.learner.export.mlp_onnx import MlpExporter

        if name not in self._mlp_exporters:
            self._mlp_exporters[name] = MlpExporter(policy.info.spaces, self._load_onnx)
        return self._mlp_exporters[name](policy)

    def _torch(self, spaces: Spaces) -> Callable[[Any], bytes]:
        from rollmq.learner.export.torch_serialisation import TorchSerialiser

        return TorchSerialiser(spaces, self._spec, self._policy_args)

    def _onnx(self, spaces: Spaces, optional: bool = False) -> Callable[[Any], bytes]:
        from rollmq.learner.export.onnx_export import OnnxExporter

        return OnnxExporter(spaces, self._load_onnx, optional, self._spec.critic_only)


def _is_a(value: Any, module: str, class_name: str) -> bool:
    """Without importing the module: whoever made such a value has done so."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
