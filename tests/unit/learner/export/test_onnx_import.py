"""Publishing ONNX models that rollmq did not write."""

import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
from gymnasium import spaces

import rollmq
from rollmq._cli.commands.export import export
from rollmq.learner.export.imported.onnx_import import OnnxImporter
from rollmq.learner.export.probe_rows import probe_observations
from rollmq.schemas.policy_file import graph_of
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.workers.inference.loading import load_network
from support.memory_fleet import STORM, MemorySampler, fingerprint
from support.onnx_models import model, normal
from support.paths import FIXTURES

BOX, TWO, ARM = spaces.Box(-9, 9, (4,)), spaces.Discrete(2), spaces.Box(-1, 1, (2,))
W, ROWS = normal(4, 2), "(float[N,4] x) => (float[N,2] y)"
LINEAR = model(ROWS, "y = MatMul(x, w)", w=W)
PAIR = spaces.Dict(goal=BOX, seen=BOX)


def imported(source, obs=BOX, action=TWO, critic_only=()):
    """The params for some observations, those observations, and the block size."""
    network = load_network(graph_of(OnnxImporter(describe_both(obs, action), load_network, critic_only)(source))[0])
    inputs = probe_observations(PolicyLayouts(network.info.spaces).obs, np.random.default_rng(1))
    return network(inputs)[0], inputs, network.info.block


def shape(*dims):
    return np.array(dims, np.int64)


def with_weights_as_inputs():
    return model("(float[4,2] w, float[N,4] x) => (float[N,2] y)", "y = MatMul(x, w)", opset=8, w=W)


@pytest.mark.parametrize(
    ("source", "block"),
    [
        (LINEAR, 0),
        (LINEAR.SerializeToString(), 0),
        (with_weights_as_inputs(), 0),
        (model(ROWS, "z = Dropout(x, rate, on) y = MatMul(z, w)", w=W, rate=np.float32(0.5), on=np.False_), 0),
        (model(ROWS, "y = Gemm(x, w)", opset=onnx.defs.onnx_opset_version(), w=W), 0),
        (model("(float[1,4] x) => (float[1,2] y)", "y = MatMul(x, w)", w=W), 0),
        (model("(float[1,4] x) => (float[1,2] y)", "z = Reshape(x, s) y = MatMul(z, w)", w=W, s=shape(1, 4)), 1),
        (model(ROWS, "z = Reshape(x, s) y = MatMul(z, w)", w=W, s=shape(1, 4)), 1),
        (model("(float[8,4] x) => (float[8,2] y)", "z = Reshape(x, s) y = MatMul(z, w)", w=W, s=shape(8, 4)), 8),
        (model("(float[4] x) => (float[2] y)", "y = MatMul(x, w)", w=W), 1),
        (model("(float[1,4] x) => (float[1,2] y)", "z = ReduceMean<axes=[0]>(x) y = MatMul(z, w)", w=W), 1),
        (model("(double[N,4] x) => (double[N,2] y)", "y = MatMul(x, w)", w=W.astype(np.float64)), None),
        (model("(float[N,1,4] params) => (float[N,1,2] obs_0)", "obs_0 = MatMul(params, w)", w=W), None),
        (model("(float[N,4] x) => (float[N,4] v, float[N,2] y)", "v = Neg(x) y = MatMul(x, w)", w=W), 0),
        (model("(float[N,4] x) => (float[N,2] q, float[N,2] logits)", "logits = MatMul(x, w) q = Neg(logits)", w=W), 0),
        (model("(float[N,4] x) => (float[N,2] p, float[N,2] y)", "y = MatMul(x, w) p = Softmax(y)", w=W), 0),
        (model("(float[N,4] x) => (int32[N,1] a, float[N,2] y)", "y = MatMul(x, w) a = Multinomial(y)", w=W), 0),
        (
            model(
                "(float[N,9] all, float[N,4] x) => (float[N,9] v, float[N,2] y)", "v = Neg(all) y = MatMul(x, w)", w=W
            ),
            0,
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_each_way_to_write_a_linear_policy_gives_its_logits(source, block):
    params, (x,), found = imported(source)
    assert params.dtype == np.float32 and np.allclose(params, x @ W, atol=1e-5)
    assert block is None or found == block


def test_probabilities_become_logits_and_a_gaussian_may_come_in_two_outputs():
    params, (x,), _ = imported(model(ROWS, "z = MatMul(x, w) y = Softmax(z)", w=W))
    assert np.allclose(params[:, 0] - params[:, 1], x @ (W[:, 0] - W[:, 1]), atol=1e-4)
    two = "(float[N,4] x) => (float[2] log_std, float[N,2] mean)"
    params, (x,), _ = imported(model(two, "mean = MatMul(x, w) log_std = Identity(s)", w=W, s=W[0]), action=ARM)
    assert np.allclose(params, np.hstack([x @ W, np.tile(W[0], (len(x), 1))]), atol=1e-5)


def difference(first, second):
    signature = f'(float[N,4] "{second}", float[N,4] "{first}") => (float[N,2] y)'
    return model(signature, f'z = Sub("{first}", "{second}") y = MatMul(z, w)', w=W)


@pytest.mark.parametrize(
    ("obs", "source"),
    [
        (PAIR, difference("goal", "seen")),
        (PAIR, difference("obs['goal']:0", "serving_default_seen:0")),
        (spaces.Dict(desired_goal=BOX, goal=BOX), difference("obs_desired_goal", "obs_goal")),
        (spaces.Tuple([BOX, BOX]), difference("obs.0", "obs.1")),
        (
            spaces.Tuple([BOX, BOX]),
            model(
                '(float[N,4] "input.1", float[N,4] b) => (float[N,2] y)', 'z = Sub("input.1", b) y = MatMul(z, w)', w=W
            ),
        ),
        (PAIR, model("(float[N,8] x) => (float[N,2] y)", "y = MatMul(x, w)", w=np.vstack([W, -W]))),
    ],
)
def test_the_parts_of_an_observation_reach_the_right_inputs(obs, source):
    params, (first, second), _ = imported(source, obs)
    assert np.allclose(params, (first - second) @ W, atol=1e-5)


def test_shapes_tell_inputs_apart_and_labels_may_be_one_hot():
    obs, table = spaces.Dict(room=spaces.Discrete(3, start=5), seen=BOX), normal(3, 2)
    body, signature = "u = MatMul(a, w) v = {} y = Add(u, v)", "(float[N,4] a, {} b) => (float[N,2] y)"
    one_hot = model(signature.format("float[N,3]"), body.format("MatMul(b, t)"), w=W, t=table)
    labels = model(signature.format("int32[N]"), body.format("Gather(t, b)"), w=W, t=table[np.arange(8) % 3 - 2])
    for source in (one_hot, labels):
        params, (room, seen), _ = imported(source, obs)
        assert np.allclose(params, seen @ W + table[room - 5], atol=1e-5)


def test_a_key_that_is_not_read_is_named_unless_it_is_the_critics(caplog):
    source = model("(float[N,4] seen) => (float[N,2] y)", "y = MatMul(seen, w)", w=W)
    params, (seen,), _ = imported(source, PAIR, critic_only=["goal"])
    assert np.allclose(params, seen @ W, atol=1e-5) and not caplog.messages
    imported(source, PAIR)
    assert caplog.record_tuples == [("rollmq", logging.WARNING, "The ONNX graph does not read obs['goal']")]


def test_a_text_needs_no_input_and_a_sequence_comes_padded(caplog):
    params, (_, seen), _ = imported(LINEAR, spaces.Dict(mission=spaces.Text(9), seen=BOX))
    assert np.allclose(params, seen @ W, atol=1e-5)
    flat = model("(float[N,8] x) => (float[N,2] y)", "y = MatMul(x, w)", w=np.vstack([W, -W]))
    params, (goal, _, seen), _ = imported(flat, spaces.Dict(goal=BOX, mission=spaces.Text(9), seen=BOX))
    assert np.allclose(params, (goal - seen) @ W, atol=1e-5)
    two = model("(float[N,4] p, float[N,2] q) => (float[N,2] y)", "z = MatMul(p, w) y = Add(z, q)", w=W)
    params, (arm, _, seen), _ = imported(two, spaces.Dict(arm=ARM, mission=spaces.Text(9), seen=BOX))
    assert np.allclose(params, seen @ W + arm, atol=1e-5)
    assert caplog.messages == ["The ONNX graph does not read obs['mission']"] * 3

    body = "m = Unsqueeze(a, two) z = Mul(b, m) s = ReduceSum<keepdims=0>(z, one) y = MatMul(s, w)"
    pooled = model("(float[N,64] a, float[N,64,4] b) => (float[N,2] y)", body, w=W, one=shape(1), two=shape(2))
    params, (mask, items), _ = imported(pooled, spaces.Sequence(BOX))
    assert np.allclose(params, (items * mask[..., None]).sum(1) @ W, atol=1e-4)
    with pytest.raises(rollmq.UsageError, match=r"'mask' bool \(rows, 64\), 'items' .* under those names, and give"):
        imported(
            model("(float[N,320] x) => (float[N,2] y)", "y = MatMul(x, w)", w=normal(320, 2)), spaces.Sequence(BOX)
        )


def test_weights_in_other_files_are_found_beside_the_model():
    Path("models").mkdir()
    onnx.save(
        model(ROWS, "y = MatMul(x, w)", w=W),
        "models/a.onnx",
        save_as_external_data=True,
        size_threshold=0,
        location="w",
    )
    params, (x,), _ = imported(Path("models/a.onnx"))
    assert np.allclose(params, x @ W, atol=1e-5)
    with pytest.raises(rollmq.UsageError, match="Publish its path"):
        imported(Path("models/a.onnx").read_bytes())
    Path("models/w").unlink()
    with pytest.raises(rollmq.UsageError, match="data files that must lie beside"):
        imported("models/a.onnx")


CENTRED = "m = ReduceMean<axes=[0]>(x) z = Sub(x, m) y = MatMul(z, w)"
DROPOUT = {"rate": np.float32(0.5), "on": np.True_}
SPOILT = np.where([[1, 0]] + [[0, 0]] * 3, np.nan, W)


@pytest.mark.parametrize(
    ("source", "spaces_of", "message"),
    [
        (LINEAR, (spaces.Box(0, 1, (5,)), TWO), r"takes 'x' float32 \(N, 4\).* must take 'obs' float32 \(rows, 5\)"),
        (LINEAR, (BOX, ARM), r"'y' gave \(1, 2\).* \(rows, 4\): 2 means and then 2 log standard deviations"),
        (LINEAR, (PAIR, TWO), r"'goal' float32 \(rows, 4\), 'seen' .* flattened to \(rows, 8\)"),
        (difference("a", "b"), (PAIR, TWO), "not clear which part of the observation is for 'a', 'b'"),
        (
            model("(float[N,3,2,2] x) => (float[N,12] y)", "y = Flatten(x)"),
            (spaces.Box(0, 1, (2, 2, 3)), spaces.Discrete(12)),
            r"must take 'obs' float32 \(rows, 2, 2, 3\)",
        ),
        (model("(int64[N,4] x) => (float[N,4] y)", "y = Cast<to=1>(x)"), (BOX, ARM), "takes 'x' int64"),
        (model("(float[N,4] x) => (int64[N,4] y)", "y = Cast<to=7>(x)"), (BOX, ARM), "no output has the parameters"),
        (model("(float[N,4] x) => (float[N,4] a, float[N,4] b)", "a = Neg(x) b = Abs(x)"), (BOX, ARM), "'a' and 'b'"),
        (model(ROWS, "z = MatMul(x, w) y = Sigmoid(z)", w=W), (BOX, spaces.MultiBinary(2)), "last sigmoid"),
        (model(ROWS, "z = RandomNormalLike(x) y = MatMul(z, w)", w=W), (), "random numbers in RandomNormalLike"),
        (model(ROWS, "z = Dropout(x, rate, on) y = MatMul(z, w)", w=0 * W, **DROPOUT), (), "random numbers in Dropout"),
        (model(ROWS, CENTRED, w=0 * W), (), "depends on the others in its batch"),
        (model(ROWS, "y = MatMul(x, w)", w=SPOILT), (), "policy's w holds NaN"),
        (model(ROWS, "z = MatMul(x, w) y = Tanh(z)", w=np.nan_to_num(SPOILT, nan=np.inf)), (), "policy's w holds NaN"),
        (model(ROWS, "z = MatMul(x, w) y = Add(z, b)", w=W, b=np.float32("nan")), (), "gives NaN or infinity"),
        (model(ROWS, "y = Unheard(x)"), (), "does not run.*Unheard"),
        (model(ROWS, "y = MatMul(x, w)", opset=99, w=W), (), "has opset 99.*Export it with opset"),
        (LINEAR.SerializeToString()[:-9], (), "not an ONNX model"),
        (b"", (), "not an ONNX model"),
        ("absent.onnx", (), "Cannot read absent.onnx"),
        (".", (), "is a folder"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_model_that_does_not_fit_is_refused(source, spaces_of, message):
    with pytest.raises(rollmq.Error, match=message):
        imported(source, *spaces_of)


def test_rollmqs_own_files_are_taken_as_they_are_but_for_an_export():
    batches = []
    for policy in (rollmq.load(FIXTURES / "run-1"), FIXTURES / "run-1/policy.onnx"):
        (sampler := MemorySampler("CartPole-v1", envs=2)).publish(policy)
        batches.append(fingerprint(sampler.collect(20)))
    assert batches[0] == batches[1]
    with pytest.raises(rollmq.UsageError, match="gives actions"):
        sampler.publish(export(FIXTURES / "run-1", Path("out.onnx"), None))
    assert sampler.version == 1


@pytest.mark.parametrize("body", ["z = Identity(x)", "m = ReduceMean<axes=[0]>(x) d = Mul(m, tiny) z = Add(x, d)"])
def test_batches_do_not_depend_on_the_workers(body):
    """The second graph lets a row's last bits depend on its company, as some kernels do."""
    weights = {"a": normal(4, 33), "b": normal(33, 2) / 9, "tiny": np.float32(1e-5)}
    source, batches = model(ROWS, f"{body} h = MatMul(z, a) t = Tanh(h) y = MatMul(t, b)", **weights), []
    for fleet in ({"workers": 1}, {"workers": 3, "faults": STORM}):
        (sampler := MemorySampler("CartPole-v1", envs=7, **fleet)).publish(source.SerializeToString())
        batches.append(batch := sampler.collect(70))
    logits = np.tanh(batch["obs"] @ weights["a"]) @ weights["b"]
    chosen = logits[np.arange(70), batch["action"]] - np.logaddexp(*logits.T)
    assert fingerprint(batches[0]) == fingerprint(batch) and np.allclose(batch["logp"], chosen, atol=1e-3)


def test_evaluate_and_the_commands_take_a_file(run_cli):
    balance = np.float32([[0, 0], [0, 0], [0, 1], [0, 1]])
    onnx.save(model(ROWS, "y = MatMul(x, w)", w=1000 * balance), "a.onnx")
    assert rollmq.evaluate("a.onnx", "CartPole-v1", 2, max_episode_steps=60).mean_return == 60
    flags = "CartPole-v1", "--max-episode-steps", 60, "--envs", 2, "--json"
    assert '"mean_return":60' in run_cli("eval", "a.onnx", *flags, "--episodes", 2).out.replace(" ", "")
    assert '"mean_return":60' in run_cli("sample", *flags, "--policy", "a.onnx", "--steps", 200).out.replace(" ", "")
    with pytest.raises(rollmq.UsageError, match="does not know its env"):
        rollmq.evaluate("a.onnx")
    with pytest.raises(rollmq.UsageError, match=r"no file b\.onnx"):
        rollmq.evaluate("b.onnx", "CartPole-v1")
