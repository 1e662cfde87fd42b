"""Publishing an MLP as a list of arrays."""

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq._config.per_command_settings import SamplerSettings
from rollmq.learner.export import serialiser
from rollmq.schemas.policy_file import MLP_PREFIX
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.workers.inference.loading import load_network
from support.envs.single_agent import Counter
from support.memory_fleet import STORM, MemorySampler, fingerprint
from support.onnx_models import normal

BOX, TWO, ARM = spaces.Box(-9, 9, (4,)), spaces.Discrete(2), spaces.Box(-5, 7, (2,))
ARRAYS = [normal(4, 4), normal(4), normal(4, 2), normal(2)]
X = normal(5, 4)


def graph_for(policy, obs=BOX, action=TWO, **settings):
    one, both = serialiser.PolicySerialiser(SamplerSettings(**settings), load_network), describe_both(obs, action)
    return one.for_workers("default", both, one.imported("default", both, policy))


def params_of(policy, inputs=(X,), **keywords):
    return load_network(graph_for(policy, **keywords))(list(inputs))[0]


def forward(x, activation=np.tanh):
    return activation(x @ ARRAYS[0] + ARRAYS[1]) @ ARRAYS[2] + ARRAYS[3]


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_both_layouts_both_activations_and_both_places_for_the_log_stds(engine):
    transposed = [array.T.astype(np.float64) for array in ARRAYS]
    for policy in (ARRAYS, transposed, rollmq.Weights(transposed, layout="out_in")):
        assert np.allclose(params_of(policy, engine=engine), forward(X), atol=1e-5)
    relu = params_of(rollmq.Weights(ARRAYS, activation="relu"), engine=engine)
    assert np.allclose(relu, forward(X, lambda x: x.clip(0)), atol=1e-5)
    assert np.allclose(params_of(ARRAYS, action=spaces.Box(3, 9, (1,)), engine=engine), forward(X), atol=1e-5)
    mixed = spaces.Tuple([spaces.Box(3, 9, (1,)), spaces.MultiBinary(1)])
    params = params_of([*ARRAYS, np.float32([-30])], action=mixed, engine=engine)
    assert np.allclose(params, np.insert(forward(X), 1, -30, axis=1), atol=1e-5)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_labels_are_one_hot_pixels_are_scaled_and_the_critics_keys_are_left_out(engine):
    obs = spaces.Dict(a=spaces.Discrete(2, start=3), b=BOX, c=spaces.Box(0, 255, (1, 2), np.uint8))
    inputs = np.array([4]), np.uint8([[[51, 255]]])
    params = params_of(ARRAYS, inputs, obs=obs, engine=engine, critic_only=("b",))
    assert np.allclose(params, forward(np.array([[0, 1, 0.2, 1]])), atol=1e-5)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_text_is_left_out_with_a_warning_and_a_sequence_is_refused(engine, caplog):
    obs = spaces.Dict(mission=spaces.Text(3), seen=BOX)
    params = params_of(ARRAYS, (np.full((5, 3), 97, np.uint8), X), obs=obs, engine=engine)
    assert np.allclose(params, forward(X), atol=1e-5) and "does not read obs['mission']" in caplog.text
    with pytest.raises(rollmq.UsageError, match=r"cannot read obs\['cars'\], whose size varies"):
        graph_for(ARRAYS, spaces.Dict(cars=spaces.Sequence(BOX)), engine=engine)


def test_square_matrices_need_a_layout():
    with pytest.raises(rollmq.UsageError, match="which way round"):
        graph_for(ARRAYS[:2], action=ARM)
    for layout, matrix in (("in_out", ARRAYS[0]), ("out_in", ARRAYS[0].T)):
        params = params_of(rollmq.Weights(ARRAYS[:2], layout=layout), action=ARM)
        assert np.allclose(params, X @ matrix + ARRAYS[1], atol=1e-5)


@pytest.mark.parametrize(
    ("policy", "action", "message"),
    [
        (ARRAYS, spaces.Discrete(3), r"shapes \(4, 4\), \(4,\), \(4, 2\), \(2,\).* \(4, H\), .* \(H, 3\), \(3,\)"),
        (rollmq.Weights(ARRAYS, layout="out_in"), TWO, r"\(H, 4\), .* \(2, H\)"),
        ([normal(4, 3), normal(3), normal(2, 3), normal(2)], TWO, "do not fit"),
        (ARRAYS[::-1], TWO, "do not fit"),
        (ARRAYS[::2], TWO, "do not fit"),
        ([*ARRAYS, normal(2)], TWO, "do not fit"),
        (ARRAYS, ARM, r"log standard deviations follow as \(2,\)"),
        ([*ARRAYS, normal(1)], ARM, r"log standard deviations follow as \(2,\)"),
        ([*ARRAYS[:3], np.array([0, 1e300])], TWO, "Array 3 of the weights holds NaN or infinity"),
        ([*ARRAYS[:3], np.array(["a", "b"])], TWO, "Array 3 of the weights cannot be read"),
        ([*ARRAYS[:3], [0, 0]], TWO, "one flat list of arrays"),
        (ARRAYS[0], TWO, "this is a ndarray"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(policy, action, message):
    with pytest.raises(rollmq.Error, match=message):
        graph_for(policy, action=action)


@pytest.mark.parametrize("keywords", [{"activation": "gelu"}, {"layout": "torch"}])
def test_unknown_options_are_refused(keywords):
    with pytest.raises(rollmq.UsageError, match=repr(*keywords.values())):
        rollmq.Weights(ARRAYS, **keywords)


def test_without_the_kernels_it_becomes_onnx(monkeypatch):
    assert graph_for(ARRAYS).startswith(MLP_PREFIX)
    monkeypatch.setattr(serialiser, "obstacle_in_install", lambda: "is absent")
    assert not graph_for(ARRAYS).startswith(MLP_PREFIX) and np.allclose(params_of(ARRAYS), forward(X), atol=1e-5)
    with pytest.raises(rollmq.UsageError, match="native engine is absent"):
        graph_for(ARRAYS, engine="native")


def test_a_list_of_arrays_is_one_policy_and_a_list_of_those_has_one_for_each_task():
    sampler, inputs, actions = (
        MemorySampler(Counter, envs=2),
        Counter.observation_space.shape[0],
        Counter.action_space.n,
    )
    first, second = (
        [np.zeros((inputs, 7)), np.zeros(7), np.zeros((7, actions)), 99 * np.eye(actions)[i]] for i in (0, 1)
    )
    sampler.publish(second, [{}, {}])
    assert sampler.collect(4)["action"].tolist() == [1, 1, 1, 1]
    sampler.publish([first, rollmq.Weights(second)])
    assert sampler.collect(4)["action"].tolist() == [0, 0, 1, 1]


def test_batches_do_not_depend_on_the_workers():
    batches = []
    for fleet in ({"workers": 1}, {"workers": 3, "faults": STORM}):
        (sampler := MemorySampler("CartPole-v1", envs=7, **fleet)).publish(ARRAYS)
        batches.append(sampler.collect(70))
    assert fingerprint(batches[0]) == fingerprint(batches[1]) and len(set(batches[0]["logp"])) > 60
