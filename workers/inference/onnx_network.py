"""Runs a policy's graph in ONNX Runtime."""

import functools
import re
from collections.abc import Callable
from time import perf_counter

import onnxruntime

from rollmq.schemas.errors import Error
from rollmq.schemas.policy_file import GraphInfo, Network, read_graph_info
from rollmq.schemas.spaces.description import Space
from rollmq.schemas.spaces.layout import Arrays, layout
from rollmq.workers.inference.onnx_external_data import has_external_data


class OnnxNetwork(Network):
    """In ONNX Runtime, on one thread. The graph's metadata has its `GraphInfo`."""

    def __init__(self, graph: bytes) -> None:
        self.data, options = graph, onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        # A graph may come from the network. It chooses no options, no other format and no library of operators.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        try:
            if has_external_data(graph):
                raise ValueError("it keeps tensors in other files, and a policy may read none")
            if b"ort_config" in graph:  # which the runtime obeys if ORT_LOAD_CONFIG_FROM_MODEL is set
                raise ValueError("it has an ort_config, and a policy may choose no options")
            # Its fallback would print to stdout, and try the same again.
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=0)
            metadata = self._session.get_modelmeta().custom_metadata_map
            shapes = {node.name: node.shape for node in self._session.get_inputs()}
            self._outputs = [node.name for node in self._session.get_outputs()]
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise Error(f"ONNX Runtime cannot load the policy: {error}") from None
        super().__init__(read_graph_info(metadata))
        self._inputs = _places_of_inputs(shapes, self.info)
        if len(self._outputs) < 1 + bool(self.info.state):
            raise Error("the policy is damaged: its graph lacks an output")
        self._run, self._options = _unchecked_run(self._session), onnxruntime.RunOptions()

    def run(self, inputs: Arrays) -> Arrays:
        started = perf_counter()
        try:
            outputs = self._run(self._outputs, {name: inputs[index] for name, index in self._inputs}, self._options)
        except Exception as error:
            raise Error(f"the policy failed in ONNX Runtime: {error}") from None
        self.seconds += perf_counter() - started
        return outputs


def _places_of_inputs(shapes: dict[str, list], info: GraphInfo) -> list[tuple[str, int]]:
    """The exporter drops inputs that the network does not use, and for its own trials adds some after the leaves."""
    leaves, places = _leaf_shapes(info.spaces.observation), []
    for name, shape in shapes.items():
        if numbered := re.fullmatch(r"obs_([0-9]{1,9})", name):
            place = int(numbered[1])
            fits = place >= len(leaves) or _fits(shape[1:], leaves[place])
        else:
            place, fits = -1, name == "state" and info.state > 0 and _fits(shape[1:], (info.state,))
        if not fits:
            raise Error(f"the policy is damaged: its input {name!r:.40} does not fit the spaces that it records")
        places.append((name, place))
    return places


def _fits(declared: list, shape: tuple[int, ...]) -> bool:
    """A size may be declared as a name, or not at all."""
    return all(size == wanted for size, wanted in zip(declared, shape, strict=False) if isinstance(size, int))


@functools.lru_cache(16)
def _leaf_shapes(observation: Space) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in layout(observation, "obs").leaves]


def _unchecked_run(session: onnxruntime.InferenceSession) -> Callable[..., Arrays]:
    """`session.run` repeats the runtime's own checks in Python, which is a fifth of a small network's time.

    The attribute is private to ONNX Runtime, so pyproject.toml caps its version and a test compares the two.
    """
    return session._sess.run  # noqa: SLF001
