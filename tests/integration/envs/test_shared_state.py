"""State that envs share, in each kind of pool."""

import pytest

import rollmq
from support.user_files import env_file


@pytest.mark.parametrize("concurrency", ["none", "threads"])
def test_a_global_stops_the_run(write, concurrency):
    write("env.py", env_file(top="T = 0", t="T"))
    with (
        rollmq.Sampler("env.py:make", envs=4, workers=1, env_concurrency=concurrency) as sampler,
        pytest.raises(rollmq.EnvError, match=r"env\.T.*--env-concurrency processes"),
    ):
        sampler.collect(episodes=4)


@pytest.mark.parametrize(("reset", "exact"), [("seed is None or np.random.seed(seed)", True), ("pass", False)])
def test_the_flag_that_is_named_gives_the_right_returns(cli, write, reset, exact):
    write("env.py", env_file(top="T = 0", t="T", reset=reset, step="np.random.rand()"))
    flags = ("--envs", 2, "--workers", 1, "--steps", 128, "--env-concurrency", "processes", "--json")
    summary = cli("sample", "env.py:make", *flags).summary()
    assert (summary["mean_return"], summary["bit_exact"], len(summary["inexact_reasons"])) == (20, exact, not exact)


@pytest.mark.fresh_interpreter
def test_a_set_of_names_has_one_order_in_every_worker(write, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    write("env.py", env_file(reward="hash('red') % 1_000_000"))
    with rollmq.Sampler("env.py:make", envs=2, workers=2, env_concurrency="processes") as sampler:
        assert len(set(sampler.collect(2)["reward"])) == 1
