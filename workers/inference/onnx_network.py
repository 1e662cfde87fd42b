"""Runs a policy's graph in ONNX Runtime."""

from collections.abc import Callable
from time import perf_counter

import onnxruntime

from rollmq.schemas.errors import Error
from rollmq.schemas.policy_file import Network, read_graph_info
from rollmq.schemas.spaces.layout import Arrays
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
            self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise Error(f"ONNX Runtime cannot load the policy: {error}") from None
        super().__init__(read_graph_info(self._session.get_modelmeta().custom_metadata_map))
        # The exporter drops inputs that the network does not use.
        names = [node.name for node in self._session.get_inputs()]
        self._inputs = [(name, -1 if name == "state" else int(name.removeprefix("obs_"))) for name in names]
        self._outputs = [node.name for node in self._session.get_outputs()]
        self._run, self._options = _unchecked_run(self._session), onnxruntime.RunOptions()

    def run(self, inputs: Arrays) -> Arrays:
        started = perf_counter()
        try:
            outputs = self._run(self._outputs, {name: inputs[index] for name, index in self._inputs}, self._options)
        except Exception as error:
            raise Error(f"the policy failed in ONNX Runtime: {error}") from None
        self.seconds += perf_counter() - started
        return outputs


def _unchecked_run(session: onnxruntime.InferenceSession) -> Callable[..., Arrays]:
    """`session.run` repeats the runtime's own checks in Python, which is a fifth of a small network's time.

    The attribute is private to ONNX Runtime, so pyproject.toml caps its version and a test compares the two.
    """
    return session._sess.run  # noqa: SLF001
