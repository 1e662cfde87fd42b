"""From a graph to the network that runs it. Each runtime is imported on first use, as most runs need only one."""

from rollmq.schemas.policy_file import MLP_PREFIX, Network, decode_mlp


def load_network(graph: bytes) -> Network:
    if graph.startswith(MLP_PREFIX):
        from rollmq.native.network import NativeNetwork

        return NativeNetwork(decode_mlp(graph))
    from rollmq.workers.inference.onnx_network import OnnxNetwork

    return OnnxNetwork(graph)
