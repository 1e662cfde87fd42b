"""Advantages, V-trace and n-step returns, against their formulas."""

import numpy as np
import pytest

from rollmq.learner import returns


@pytest.mark.parametrize("seed", range(20))
def test_advantages_match_the_formula(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 70)
    reward, value, next_value = rng.standard_normal((3, count))
    last = np.append(rng.random(count - 1) < rng.random() * 0.3, True)
    terminated = last & (rng.random(count) < 0.5)
    expected = np.zeros(count)
    for i in range(count):
        for j in range(i, i + last[i:].argmax() + 1):
            expected[i] += (0.9 * 0.8) ** (j - i) * (reward[j] + 0.9 * next_value[j] * (not terminated[j]) - value[j])
    target, advantage = returns.vtrace(reward, value, next_value, terminated, last, gamma=0.9, lam=0.8)
    np.testing.assert_allclose([advantage, target - value], [expected, expected], atol=1e-12)


def test_vtrace_on_policy_gives_the_discounted_return():
    reward, value, end = np.array([0.0, 0, 0, 1]), np.zeros(4), np.arange(4) == 3
    target, _ = returns.vtrace(reward, value, value, end, end, weight=np.ones(4), gamma=0.9, lam=1)
    np.testing.assert_allclose(target, [0.729, 0.81, 0.9, 1])


@pytest.mark.parametrize("seed", range(10))
def test_vtrace_matches_the_papers_formula(seed):
    rng = np.random.default_rng(seed)
    (reward, value, bootstrap), rho = rng.standard_normal((3, 40)), np.minimum(rng.lognormal(size=40), 1)
    last = np.append(rng.random(39) < 0.15, True)
    terminated, next_value = last & (rng.random(40) < 0.5), np.where(last, bootstrap, np.roll(value, -1))
    discount, v = 0.9 * ~terminated, value.copy()
    for s in range(40):
        for t in range(s, s + last[s:].argmax() + 1):
            v[s] += 0.9 ** (t - s) * rho[s:t].prod() * rho[t] * (reward[t] + discount[t] * next_value[t] - value[t])
    q = reward + discount * np.where(last, bootstrap, np.roll(v, -1))
    got = returns.vtrace(reward, value, next_value, terminated, last, weight=rho, gamma=0.9, lam=1)
    np.testing.assert_allclose(got, [v, q - value], atol=1e-12)


@pytest.mark.parametrize("seed", range(10))
def test_n_step_sums_match_the_formula(seed):
    rng = np.random.default_rng(seed)
    reward, last, n = rng.standard_normal(30), np.append(rng.random(29) < 0.2, True), rng.integers(1, 9)
    terminated = last & (rng.random(30) < 0.5)
    for i, got in enumerate(zip(*returns.n_step(reward, terminated, last, 0.9, n), strict=True)):
        k = min(n, last[i:].argmax() + 1)
        total = sum(0.9**j * reward[i + j] for j in range(k))
        assert got == pytest.approx((total, 0.9**k * (not terminated[i + k - 1]), k))
