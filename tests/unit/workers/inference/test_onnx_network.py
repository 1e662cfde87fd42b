"""The private entry to ONNX Runtime, against the public one."""

import numpy as np
import onnxruntime
import pytest

from rollmq.schemas.errors import Error
from rollmq.workers.inference.onnx_network import OnnxNetwork
from support.paths import FIXTURES

GRAPH = (FIXTURES / "run-1/policy.onnx").read_bytes()
SESSION = onnxruntime.InferenceSession(GRAPH)
OBS = np.random.default_rng(0).normal(size=(3, *SESSION.get_inputs()[0].shape[1:])).astype(np.float32)


def test_a_network_gives_what_the_public_session_gives():
    (ours,), (theirs,) = OnnxNetwork(GRAPH).run([OBS]), SESSION.run(None, {"obs_0": OBS})
    assert len(np.unique(ours)) > 1 and ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("wrong", [OBS[:, 1:], OBS.astype(np.float64)])
def test_the_runtime_still_checks_its_inputs(wrong):
    with pytest.raises(Error, match="the policy failed in ONNX Runtime"):
        OnnxNetwork(GRAPH).run([wrong])
