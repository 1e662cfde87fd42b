"""`rollmq eval --video`."""

import contextlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import imageio.v2 as imageio
import numpy as np
import pytest
from mpe2 import simple_spread_v4

import rollmq
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.video_recorder import record_video
from support.paths import ENVS, FIXTURES
from support.processes import until

SMALL = {"envs": 2, "horizon": 32, "workers": 1, "set": {"epochs": 1}}


@pytest.mark.parametrize("name", ["new/-a b.mp4", "a.gif"])
def test_a_video_has_a_frame_for_each_step(cli, name):
    folder = FIXTURES / "run-1"
    Path("one.json").write_text("[{}]")
    summary = cli(
        "eval", folder, "--episodes", 1, "--tasks", "one.json", "--max-episode-steps", 7, "--json", "--video", name
    ).summary()
    frames = np.array(imageio.mimread(name), int)
    assert summary["mean_length"] == 7 and frames.shape[1:3] == (400, 600) and np.abs(frames[0] - frames[-1]).max() > 50
    assert len(frames) == 8


def test_a_stock_pettingzoo_env_is_recorded(cli):
    rollmq.train("mpe2.simple_spread_v4:parallel_env", out="run", iterations=1, **SMALL)
    cli("eval", "run", "--episodes", 1, "--max-episode-steps", 3, "--video", "a.gif").wait()
    assert len(imageio.mimread("a.gif")) == 4


@pytest.mark.parametrize(
    "factory",
    [
        simple_spread_v4.env,
        lambda: simple_spread_v4.env(),
        lambda: simple_spread_v4.parallel_env(),
        lambda **options: simple_spread_v4.parallel_env(render_mode=None, **options),
        lambda: gymnasium.make("CartPole-v1"),
        lambda: gymnasium.make_vec("CartPole-v1", 2, "sync"),
    ],
)
def test_a_factory_needs_no_parameter_for_the_render_mode(factory):
    with contextlib.closing(replace(resolve(factory, {}), video="a.gif").build(0, RunSpec(slots=1))) as env:
        env.reset(seed=0)
    assert np.ptp(imageio.mimread("a.gif")[0]) > 50


def test_a_gif_is_written_as_it_goes_and_not_under_the_deadline_of_close():
    rng = np.random.default_rng(0)
    env = SimpleNamespace(reset=list, step=list, render=lambda: rng.integers(256, size=(128, 128, 3), dtype=np.uint8))
    record_video(env, "a.gif")
    with contextlib.closing(env):
        until(lambda: env.step() or (Path("a.gif").exists() and Path("a.gif").stat().st_size), 20)


def test_an_env_that_does_not_render_is_named(cli):
    rollmq.train(env := f"{ENVS}:Counter", out="run", iterations=1, **SMALL)
    assert "`render` returns an RGB array" in cli("eval", "run", env, "--video", "a.mp4").wait(1).err
    assert "ends in .mp4 or .gif" in cli("eval", "run", "--video", "a.txt").wait(2).err
