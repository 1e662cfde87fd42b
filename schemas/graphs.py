"""A policy as it travels, a graph, and as it runs, a network: from observations to parameters."""

from time import perf_counter

import msgspec
import numpy as np
import onnxruntime

from rollmq.schemas.errors import Error
from rollmq.schemas.messages import Spaces
from rollmq.schemas.protobuf import names_files
from rollmq.schemas.spaces import Arrays

FORMAT = 1
METADATA_KEY = "rollmq"
OUTPUTS = ("params", "next_state")
PACKED = b"tensors\n"  # begins a graph that is not ONNX, but the tensors of a torch module


class GraphInfo(msgspec.Struct, frozen=True):
    format: int
    spaces: Spaces
    state: int = 0  # the width of the recurrent state
    block: int = 0  # when set, a row's result depends on the batch size, so always run this many rows
    epsilon: float | None = None  # when set, the parameters are Q-values, and this share of actions is random
    squash: bool = False  # a Gaussian sample goes through tanh onto its Box


def input_names(leaves: int, state: int) -> list[str]:
    return [f"obs_{index}" for index in range(leaves)] + ["state"] * (state > 0)


class Graph:
    """A policy that is already a graph, and so can be published without torch."""

    def __init__(self, data: bytes, spaces: Spaces) -> None:
        self._data, self._spaces = data, spaces


class Network:
    """Its inputs are the leaves of the observation and any state; its outputs, the parameters and any next state."""

    data = b""  # its graph, where that is ONNX

    def __init__(self, info: GraphInfo) -> None:
        self.info = info
        self.seconds = 0.0  # spent in `run`

    def __call__(self, inputs: Arrays) -> Arrays:
        return self.in_blocks(inputs, self.info.block) if self.info.block else self.run(inputs)

    def in_blocks(self, inputs: Arrays, block: int) -> Arrays:
        count = len(inputs[0])
        picks = [np.arange(start, start + block) % count for start in range(0, count, block)]
        results = [self.run([array[pick] for array in inputs]) for pick in picks]
        return [np.concatenate(parts)[:count] for parts in zip(*results, strict=True)]

    def run(self, inputs: Arrays) -> Arrays:
        raise NotImplementedError


class OnnxNetwork(Network):
    """In ONNX Runtime, on one thread. The graph's metadata has its `GraphInfo`."""

    def __init__(self, graph: bytes) -> None:
        self.data, options = graph, onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        # A graph may come from the network. It chooses no options, no other format and no library of operators.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        try:
            if names_files(graph):
                raise ValueError("it keeps tensors in other files, and a policy may read none")
            if b"ort_config" in graph:  # which the runtime obeys if ORT_LOAD_CONFIG_FROM_MODEL is set
                raise ValueError("it has an ort_config, and a policy may choose no options")
            self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise Error(f"ONNX Runtime cannot load the policy: {error}") from None
        super().__init__(_read_info(self._session.get_modelmeta().custom_metadata_map))
        # The exporter drops inputs that the network does not use.
        names = [node.name for node in self._session.get_inputs()]
        self._inputs = [(name, -1 if name == "state" else int(name.removeprefix("obs_"))) for name in names]
        self._outputs = [node.name for node in self._session.get_outputs()]
        # The Python wrapper repeats the runtime's own checks, which for a small network is a third of the time.
        self._run, self._options = self._session._sess.run, onnxruntime.RunOptions()

    def run(self, inputs: Arrays) -> Arrays:
        started = perf_counter()
        try:
            outputs = self._run(self._outputs, {name: inputs[index] for name, index in self._inputs}, self._options)
        except Exception as error:
            raise Error(f"the policy failed in ONNX Runtime: {error}") from None
        self.seconds += perf_counter() - started
        return outputs


def _read_info(metadata: dict[str, str]) -> GraphInfo:
    try:
        fields = msgspec.json.decode(metadata[METADATA_KEY], type=dict)
        if fields["format"] > FORMAT:
            raise Error(f"the policy has format {fields['format']}, and this rollmq reads up to {FORMAT}. Upgrade it.")
        return msgspec.convert(fields, GraphInfo)
    except (KeyError, TypeError, msgspec.DecodeError):
        raise Error("the ONNX file was not written by rollmq: it does not record its spaces") from None
