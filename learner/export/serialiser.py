"""Chooses how a policy is serialised: for the native engine, as ONNX, or as tensors for workers that run torch.

Each exporter is imported on first use, so that only a torch module needs torch.
"""

import logging
from collections.abc import Callable
from typing import Any

from rollmq.learner.native.support import obstacle_in_install
from rollmq.learner.policies.unread_keys import warn_of_unread_keys
from rollmq.schemas.errors import UsageError
from rollmq.schemas.policy_file import MlpPolicy, Network, PolicyGraph, can_act_in, encode_mlp, graph_of
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.spaces.description import EnvSpaces, Spaces
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces
from rollmq.schemas.spaces.layout import layout

log = logging.getLogger("rollmq")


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
                raise UsageError(f"The policy was made for other spaces. It has {theirs}; the env has {ours}.")
            return graph
        if name not in self._for_workers:
            self._for_workers[name] = self._torch(spaces) if self._spec.worker_device else self._onnx(spaces)
        return self._for_workers[name](policy)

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
            result: MlpPolicy | str = "runs only torch modules, and this policy was loaded from a file"
        elif not (result := obstacle_in_install()):
            from rollmq.learner.export.mlp_conversion import MlpConverter

            if name not in self._mlp_converters:
                self._mlp_converters[name] = MlpConverter(spaces, self._spec.critic_only)
            result = self._mlp_converters[name](policy)
        if isinstance(result, str) and engine == "native":
            raise UsageError(f'The native engine {result}. With `engine="auto"`, workers run it in ONNX Runtime.')
        runtime = f"in ONNX Runtime, because the native engine {result}" if isinstance(result, str) else "natively"
        if runtime not in self._told:
            self._told.add(runtime)
            log.info("Workers run the policy %s", runtime)
        return None if isinstance(result, str) else result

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
