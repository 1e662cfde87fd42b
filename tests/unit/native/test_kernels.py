"""The kernels against NumPy's formulas, and their checks of what they are given."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest

from support.native import kernels_or_skip

kernels = kernels_or_skip()

from rollmq.learner import returns  # noqa: E402
from rollmq.native import mlp  # noqa: E402
from rollmq.native.distribution import exp, log, standard_normal  # noqa: E402


def forward(tensors, inputs, relu):
    widths = [inputs.shape[1], *(len(bias) for bias in tensors[1::2])]
    weights = zeros(mlp.mlp_size(widths))
    for place, tensor in zip(sum(mlp.layer_places(widths), ()), tensors, strict=True):
        place.view(weights)[...] = tensor
    return mlp.forward(np.int32(widths), relu, weights, inputs)


def test_tanh_exp_and_log_are_right_to_a_few_units_in_the_last_place():
    x = np.float32([*np.linspace(-12, 12, 20_001), *np.geomspace(1e-30, 1e30, 500)])
    identity = [np.ones((1, 1)), np.zeros(1)]
    np.testing.assert_allclose(forward(identity * 2, x[:, None], False)[:, 0], np.tanh(np.float64(x)), 4e-7)
    x = np.float32(np.linspace(-87, 88, 20_001)).tolist()
    np.testing.assert_allclose(exp(x), np.exp(x), 2e-7)
    x = np.float32([*np.geomspace(1e-37, 1e38, 10_001), *np.linspace(0.5, 2, 10_001)]).tolist()
    np.testing.assert_allclose(log(x), np.log(x), 3e-7)


def test_values_that_are_not_finite_are_passed_on():
    assert exp([-math.inf, -1e9, 0, 100]).tolist() == [0, 0, 1, math.inf]
    assert np.isnan([exp(math.nan), log(math.nan)]).all() and log([0, math.inf]).tolist() == [-math.inf, math.inf]
    for relu in (False, True):
        assert np.isnan(forward([np.ones((1, 1)), np.zeros(1)] * 2, np.float32([[np.nan]]), relu)).all()


@pytest.mark.parametrize("seed", range(30))
def test_the_forward_pass_is_numpys_and_a_row_does_not_depend_on_its_batch(seed):
    rng, relu = np.random.default_rng(seed), bool(seed % 2)
    widths = rng.integers(1, 70, rng.integers(2, 6)).tolist()
    x = inputs = rng.standard_normal((rng.integers(1, 150), widths[0]), np.float32)
    tensors = []
    for layer, width in enumerate(widths[1:]):
        x = x if not layer else np.maximum(x, 0) if relu else np.tanh(x)
        tensors += [rng.standard_normal((width, x.shape[1])) / x.shape[1] ** 0.5, rng.standard_normal(width)]
        x = x @ tensors[-2].T + tensors[-1]
    outputs = forward(tensors, inputs, relu)
    np.testing.assert_allclose(outputs, x, atol=1e-5)
    assert forward(tensors, inputs[-1:], relu).tobytes() == outputs[-1].tobytes()


def test_normal_noise_has_the_moments_of_a_normal_distribution():
    values = np.float64(standard_normal(7, 400_000))
    assert [np.mean(values**power) for power in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.03)
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.005


@pytest.mark.parametrize("seed", range(10))
def test_vtrace_and_the_moments_are_numpys(seed):
    rng = np.random.default_rng(seed)
    reward, value, next_value, weight = rng.random((4, rows := rng.integers(1, 300)), np.float32)
    last = np.append(rng.random(rows - 1) < 0.1, True)
    terminated, found = last & (rng.random(rows) < 0.5), zeros((2, rows))
    kernels.vtrace((reward, value, next_value, weight, terminated, last), 0.9, 0.8, *found)
    wanted = returns.vtrace(reward, value, next_value, terminated, last, weight=weight, gamma=0.9, lam=0.8)
    np.testing.assert_allclose(found, wanted, atol=1e-5)

    values, found = 1e6 + rng.standard_normal((rows, 3)), np.empty((2, 3))
    kernels.moments(values, *found)
    np.testing.assert_allclose(found, [values.mean(0), values.var(0)], 1e-9)


def zeros(size):
    return np.zeros(size, np.float32)


def gradient(**changes):
    given = {"widths": np.int32([3, 2]), "heads": np.int32([2]), "units": zeros(8), "features": zeros(15)}
    given |= {"actions": zeros(5), "mask": np.ones(10, bool)}
    given |= {name: zeros(5) for name in ("logp", "advantage", "weight", "target")}
    given |= {"weights": zeros(72), "rows": np.int64([4, 0]), "gradient": zeros(72)} | changes
    widths, heads, units, *batch, weights, rows, out = given.values()
    return kernels.actor_critic((widths, False, heads, units), batch, (0.2, 0.5, 0, True), weights, rows, 0, 1, out)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("widths", np.int32(widths)) for widths in ([3], [3, 0], [3, -2], [3, 1 << 21], [1] * 66)),
        *(("heads", np.int32(heads)) for heads in ([3], [1], [], [0, 2], [-3, 1])),
        *(("rows", np.int64(rows)) for rows in ([], [5], [-1])),
        *((name, zeros(7)) for name in ("units", "features", "actions", "advantage", "weight", "target")),
        *((name, zeros(64)) for name in ("weights", "gradient")),
        ("mask", np.ones(9, bool)),
        ("rows", np.int32([0, 0])),
        ("weights", np.zeros(72)),
        ("weights", np.zeros(72, ">f4")),
        ("weights", np.frombuffer(bytes(289), np.float32, offset=1)),
    ],
)
def test_an_array_that_does_not_fit_is_refused_by_name(name, value):
    assert gradient()[2] == pytest.approx(math.log(2))
    with pytest.raises(ValueError, match=f"`{name}`"):
        gradient(**{name: value})


def test_the_other_kernels_check_their_arrays_too():
    for call in (
        lambda: kernels.forward(np.int32([3, 2]), False, zeros(31), zeros(6), zeros(4)),
        lambda: kernels.forward(np.int32([3, 2]), False, zeros(32), zeros(7), zeros(4)),
        lambda: kernels.forward(np.int32([3, 2]), False, zeros(32), zeros(6), zeros(3)),
        lambda: kernels.forward(np.int32([3, 2]), False, zeros(32), zeros(12)[::2], zeros(4)),
        lambda: kernels.forward(np.int32([3, 2]), False, zeros(32), zeros(6), np.frombuffer(bytes(16), np.float32)),
        lambda: kernels.norm(zeros(7)),
        lambda: kernels.adam(zeros(8), zeros(8), zeros(8), zeros(0), 1, 0.1, 0.9, 0.99, 1e-5, 1),
        lambda: kernels.adam(zeros(8), zeros(8), zeros(8), zeros(8), 1, 0.1, 0.9, 0.99, 1e-5, 0),
        lambda: kernels.rmsprop(zeros(16), zeros(8), zeros(16), 1, 0.1, 0.99, 1e-5),
    ):
        with pytest.raises(ValueError):
            call()


def valid_calls():
    """For each kernel, arguments that fit."""
    widths, flags, counters = np.int32([3, 2]), np.ones(5, bool), np.zeros(5, np.uint64)
    distribution = np.int32([[kernels.GAUSSIAN, 0, 1], [3, 2, 0]]), zeros(4), 5
    transitions = zeros(15), zeros(5), zeros(5), zeros(5), zeros(15)
    soft_model = widths, False, np.int32([0, 1]), (-1.0, 1.0)
    envs = [lambda _: (zeros(2), 1.0, False, False, {})], np.int64([0]), np.int64([0]), np.int64([0])
    return {
        "normalise": (np.zeros(6), zeros(4), False, zeros(4)),
        "forward": (widths, False, zeros(32), zeros(6), zeros(4), zeros(8)),
        "noise": (distribution, counters, counters, zeros(25)),
        "sample": (distribution, flags, zeros(25), zeros(25), zeros(10)),
        "logp": (distribution, flags, zeros(25), zeros(10), zeros(5)),
        "step_envs": (
            (np.ndarray, np.dtype("f4"), (), ""),
            envs,
            np.zeros((10, 2), np.int64),
            zeros(2),
            zeros((2, 2)),
            1,
            [0],
            0,
        ),
        "orthonormalise": (zeros(16), 8),
        "moments": (np.zeros(6), np.zeros(2), np.zeros(2)),
        "vtrace": ((*zeros((4, 5)), flags, flags), 0.9, 0.9, zeros(5), zeros(5)),
        "q_learning": ((widths, False), transitions, np.ones(10, bool), zeros(32), zeros(32), 0, 5, zeros(32)),
        "soft_actor_critic": (soft_model, transitions, zeros(10), zeros(120), zeros(80), 0, 5, zeros(120)),
        "polyak": (zeros(8), zeros(8), 0.5),
    }


def spoiled(value):
    """Copies of nested arguments, in each of which one array is short or holds a bad index, or one number is bad."""
    if isinstance(value, np.ndarray):
        yield value[1:]
        if value.dtype == np.int32:
            yield from (np.full_like(value, index) for index in (-9, 1 << 30))
    elif type(value) is int:
        yield -9
    elif isinstance(value, tuple):
        for index, part in enumerate(value):
            yield from ((*value[:index], other, *value[index + 1 :]) for other in spoiled(part))


@pytest.mark.parametrize("name", valid_calls())
def test_every_array_and_index_is_checked(name):
    kernel, arguments = getattr(kernels, name), valid_calls()[name]
    for bad in spoiled(arguments):
        with pytest.raises(ValueError):
            kernel(*bad)
    kernel(*arguments)


@pytest.mark.parametrize("value", ["portable", "avx2", "Portable"])
def test_the_environment_can_turn_the_vector_instructions_off(value):
    code = "from rollmq.native import _kernels; print(_kernels.INSTRUCTIONS)"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | {"ROLLMQ_CPU": value}, capture_output=True)
    widest = kernels.INSTRUCTIONS
    expected = {"portable": "portable", "avx2": widest.replace("avx512", "avx2")}.get(value, widest)
    assert done.stdout.decode().strip() == expected
    assert (b"Ignoring ROLLMQ_CPU" in done.stderr) == (value == "Portable")
