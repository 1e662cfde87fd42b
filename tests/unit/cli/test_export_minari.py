"""`rollmq export --minari`, read back by Minari."""

import shutil
import sys
from functools import partial
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.learner.storage import minari_dataset
from support.envs.batched import Masked
from support.envs.multi_agent import Play
from support.envs.single_agent import NESTED, Counter, Echo, counter
from support.envs.varying import Traffic, scene
from support.memory_fleet import MemorySampler
from support.paths import FIXTURES
from support.recordings import record


@pytest.fixture(autouse=True)
def datasets(tag, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "datasets")


@pytest.fixture
def exported(run_cli):
    def export(env, steps=12, **settings):
        sampler = MemorySampler(env, envs=2, **settings)
        record([sampler.collect(steps), sampler.collect(steps)])
        run_cli("export", "rows", "--minari", "a-v0")
        return minari.load_dataset("a-v0")

    return export


def test_a_runs_dataset_has_its_episodes_and_its_env(run_cli):
    rollmq.train("Pendulum-v1", envs=2, horizon=16, steps=64, max_episode_steps=10, record=True, out="run")
    printed = run_cli("export", "run", "--minari", "swing/early/a-v0")
    assert printed.out.strip() == "datasets/swing/early/a-v0" and "6 episodes with 60 steps" in printed.err
    dataset, episodes = minari.load_dataset("swing/early/a-v0"), list(rollmq.episodes("run"))
    assert list(minari.list_local_datasets()) == ["swing/early/a-v0"] and dataset.total_steps == 60
    assert max(abs(episode["action"]).max() for episode in episodes) > 2  # so some were clipped for the env
    for theirs, ours in zip(dataset, episodes, strict=True):
        assert np.array_equal(theirs.observations[:-1], ours["obs"])
        assert np.array_equal(theirs.observations[1:], ours["next_obs"])
        assert np.array_equal(theirs.actions, ours["action"].clip(-2, 2))
        assert np.array_equal(theirs.rewards, ours["reward"])
        assert theirs.truncations.tolist() == [False] * 9 + [True] and not theirs.terminations.any()
    env = dataset.recover_environment()
    assert (env.spec.id, env.spec.max_episode_steps, env.action_space) == ("Pendulum-v1", 10, dataset.action_space)


def test_the_first_releases_run_exports_and_its_env_can_be_named(run_cli):
    shutil.copytree(FIXTURES / "run-1", "run")
    assert "names no env" in run_cli("export", "run", "--minari", "a-v0").err  # its tasks change the env
    run_cli("export", "run", "--minari", "a-v1", "--env", "CartPole-v1")
    dataset, episodes = minari.load_dataset("a-v1"), list(rollmq.episodes("run"))
    assert dataset.env_spec.id == "CartPole-v1" and minari.load_dataset("a-v0").env_spec is None
    assert [one.infos["task"].tolist() for one in dataset] == [[one["task"][0]] * (len(one) + 1) for one in episodes]


def row(values, index):
    if isinstance(values, dict):
        return {key: row(part, index) for key, part in values.items()}
    return tuple(row(part, index) for part in values) if isinstance(values, tuple) else values[index]


@pytest.mark.filterwarnings("ignore:.*Casting input x")
def test_nested_actions_are_those_that_the_env_got(exported):
    dataset = exported(Echo)
    assert dataset.action_space == dataset.observation_space == NESTED and len(dataset) == 6
    for episode in dataset:
        for t in range(4):
            assert NESTED.contains(row(episode.actions, t))
            np.testing.assert_equal(row(episode.actions, t), row(episode.observations, t + 1))


def test_texts_are_strings_and_sequences_are_padded(exported):
    dataset = exported(Traffic, max_items=4)
    for obs in (row(episode.observations, t) for episode in dataset for t in range(5)):
        expected, count = scene(obs["draw"]), obs["cars"]["mask"].sum()
        assert obs["mission"] == expected["mission"] and dataset.observation_space["planes"].contains(obs["planes"])
        assert obs["cars"]["items"]["plate"][:count] == tuple(car["plate"] for car in expected["cars"])
        assert np.array_equal(obs["planes"]["items"]["at"][:count], expected["planes"]["at"])


def test_images_keep_every_pixel(exported):
    noise = counter(
        lambda env: env.np_random.integers(256, size=(32, 32), dtype="u1"), None, spaces.Box(0, 255, (32, 32), "u1")
    )
    assert np.array_equal(exported(noise)[0].observations[:-1], next(rollmq.episodes("rows"))["obs"])


def test_infos_line_up_with_the_observations(exported):
    class Counted(Masked):
        def info(self):
            return super().info() | {"step": self.t}

    dataset = exported(partial(Counted, when=[4]), steps=30, info_keys=["step"])
    assert {len(episode) >= 4 for episode in dataset} == {True, False}
    for episode in dataset:
        masks = [[t != 4 or action == 1 for action in range(3)] for t in range(len(episode) + 1)]
        assert episode.infos["action_mask"].tolist() == masks
        np.testing.assert_equal(episode.infos["step"], [np.nan, *episode.observations[1:, 0]])


def test_each_agent_has_episodes_of_its_own(exported):
    found = {(episode.infos["agent"][0], len(episode), episode.terminations[-1]) for episode in exported(Play)}
    assert found == {(b"a", 4, True), (b"b", 2, True), (b"c", 2, True)}


def test_a_refusal_or_a_failure_leaves_all_as_it_was(exported, run_cli, monkeypatch):
    exported(Counter)
    record([MemorySampler(Counter, envs=1).collect(3)], "short")
    odd = counter(lambda _: {"a/b": 0}, None, spaces.Dict({"a/b": spaces.Discrete(2)}))
    record([MemorySampler(odd, envs=1).collect(4)], "odd")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = contents()
    for arguments, message in {
        "rows --minari a-v0": "a-v0 exists",
        "rows --minari new/a": "takes an id like",
        "rows --minari ../a-v0": "takes an id like",
        "rows --minari a-v0/b-v0": "would lie within another dataset",
        "rows --minari new/a-v1 --env CartPole-v1": "is not of CartPole-v1",
        "rows --minari new/a-v1 --env support.envs.single_agent:Counter": "takes a Gymnasium id",
        "rows --minari new/a-v1 --out a.onnx": "are for ONNX files",
        "rows --env CartPole-v1": "Add --minari",
        "short --minari new/a-v1": "no whole episode",
        "odd --minari new/a-v1": "cannot store the key 'a/b'",
        "absent --minari new/a-v1": "holds no recording",
    }.items():
        assert message in run_cli("export", *arguments.split(), status=2).err, arguments

    def disk_is_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(minari_dataset, "_infos", disk_is_full)
    assert "No space left" in run_cli("export", "rows", "--minari", "new/a-v1", status=1).err
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert '".[minari]"' in run_cli("export", "rows", "--minari", "new/a-v1", status=1).err
    assert contents() == before
