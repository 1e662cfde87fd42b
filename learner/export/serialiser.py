"""Chooses how a policy is serialised: as ONNX, or as tensors for workers that run torch. It imports torch late."""

import logging
from collections.abc import Callable
from typing import Any

from rollmq.schemas.errors import UsageError
from rollmq.schemas.policy_file import Network, PolicyGraph, graph_of
from rollmq.schemas.spaces.description import EnvSpaces, Spaces
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces
from rollmq.schemas.wire.run_spec import RunSpec

log = logging.getLogger("rollmq")


class PolicySerialiser:
    def __init__(self, spec: RunSpec, load_onnx: Callable[[bytes], Network]) -> None:
        """`load_onnx` is the workers' own runtime, in which each export is tried."""
        self._spec, self._load_onnx = spec, load_onnx
        self._for_workers: dict[str, Callable[[Any], bytes]] = {}
        self._for_files: dict[str, Callable[[Any], bytes] | None] = {}  # None for a policy that does not export

    def for_workers(self, name: str, spaces: Spaces, policy: Any) -> bytes:
        if isinstance(policy, PolicyGraph):
            graph, its_spaces = graph_of(policy)
            if its_spaces != spaces:
                theirs, ours = (format_spaces(EnvSpaces({name: pair})) for pair in (its_spaces, spaces))
                raise UsageError(f"The policy was made for other spaces. It has {theirs}; the env has {ours}.")
            return graph
        if name not in self._for_workers:
            self._for_workers[name] = self._torch(spaces) if self._spec.worker_device else self._onnx(spaces)
        return self._for_workers[name](policy)

    def for_file(self, name: str, spaces: Spaces, policy: Any) -> bytes | None:
        """The ONNX file of a run's folder. Where workers run torch a policy need not export, and then it has none."""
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

    def _torch(self, spaces: Spaces) -> Callable[[Any], bytes]:
        from rollmq.learner.export.torch_serialisation import TorchSerialiser

        return TorchSerialiser(spaces, self._spec)

    def _onnx(self, spaces: Spaces, optional: bool = False) -> Callable[[Any], bytes]:
        from rollmq.learner.export.onnx_export import OnnxExporter

        return OnnxExporter(spaces, self._load_onnx, optional)
