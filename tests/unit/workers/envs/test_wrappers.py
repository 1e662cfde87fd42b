import functools
import json
import shlex

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, TimeLimit

import rollmq
from rollmq._api.startup import fingerprint_of
from rollmq._config.loading import convert
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import TrainSettings
from rollmq.schemas.wire.wrapper_calls import parse_wrapper, same_wrappers
from support.envs.multi_agent import Play
from support.memory_fleet import STORM, MemorySampler, fingerprint, settle

SCALED = """
import gymnasium

class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return reward * self.factor

class Statistics(gymnasium.wrappers.NormalizeReward):
    pass

class Halved(gymnasium.vector.VectorRewardWrapper):
    def rewards(self, rewards):
        return rewards / 2

def forgetful(env):
    Scaled(env)
"""
CLIPPED = "ClipReward(max_reward=0.25, min_reward=0)"


@pytest.fixture
def scaled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "scaled.py").write_text(SCALED)
    return tmp_path / "scaled.py"


def texts(given):
    return convert(TrainSettings, {"wrappers": given})["wrappers"]


def rewards(env, *wrappers, **settings):
    with rollmq.Sampler(env, envs=2, wrappers=wrappers, **settings) as sampler:
        return set(sampler.collect(8)["reward"].tolist())


@pytest.mark.parametrize(
    "given",
    [
        " ClipReward ( min_reward = 0,max_reward=.25, ) ",
        ["gymnasium.wrappers:ClipReward(min_reward=0, max_reward=25e-2)"],
        functools.partial(ClipReward, min_reward=0, max_reward=0.25),
    ],
)
def test_spellings_of_one_wrapper_become_one(given):
    assert texts(given) == (CLIPPED,)


def test_commas_colons_and_brackets_split_only_between_wrappers():
    assert texts("A(x=(1,2), y='a:B(),'), b.py:C(), D") == ("A(x=(1, 2), y='a:B(),')", "b.py:C", "D")
    call = parse_wrapper("my (copy): a,b/w.py:Clip(low=-inf, table={'a': [None]})")
    assert call.source == "my (copy): a,b/w.py" and parse_wrapper(str(call)) == call
    assert call.arguments() == {"low": -np.inf, "table": {"a": [None]}}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("TimeLimit(5)", "name each argument once"),
        ("TimeLimit(a=1, a=2)", "name each argument once|Cannot read"),
        ("TimeLimit(**{'a': 1})", "name each argument once"),
        ("TimeLimit(max_episode_steps=5", "Cannot read"),
        ("wrappers.py", "FILE.py:NAME"),
        ("", "Cannot read"),
        ("TransformReward(func=lambda r: r)", "func must be a Python literal"),
        ("TimeLimit(max_episode_steps=open('made', 'w'))", "must be a Python literal"),
        (functools.partial(TimeLimit, max_episode_steps=object()), "max_episode_steps must be a Python literal"),
        (lambda env: env, "cannot import the wrapper <lambda>.*pass that as the env"),
        ([{"name": "ClipAction"}], "cannot be {'name'"),
        ("ClipRewards", "Did you mean 'ClipReward'"),
        ("FrameStack", "--frame-stack N"),
        ("TimeLimit(max_steps=5)", "no parameter 'max_steps'. Did you mean 'max_episode_steps'"),
        ("TimeLimit", "missing a required argument: 'max_episode_steps'"),
        ("NormalizeObservation", "neither a checkpoint nor the saved policy.*normalise_obs"),
        ("scaled.py:Statistics", "normalise_reward"),
        ("scaled.py:Scaler", "Did you mean 'Scaled'"),
        ("scaled.py:forgetful", "must return the wrapped env"),
        ("scaled.py:Halved", "is for vector envs"),
    ],
)
def test_a_bad_wrapper_is_refused(given, message, scaled):
    with pytest.raises(rollmq.Error, match=message):
        rollmq.Sampler("CartPole-v1", envs=1, wrappers=given).collect(1)
    assert not (scaled.parent / "made").exists()


def test_wrappers_apply_in_their_order(scaled):
    assert rewards("CartPole-v1", "scaled.py:Scaled(factor=3)", CLIPPED) == {0.25}
    assert rewards(lambda: gymnasium.make("CartPole-v1"), CLIPPED, "scaled.py:Scaled(factor=3)") == {0.75}
    assert rewards("CartPole-v1", __import__("scaled").Scaled) == {2}


def test_a_vector_env_gets_the_wrapper_that_fits_it(scaled):
    assert rewards("Acrobot-v1", "scaled.py:Scaled", envs_per_instance=2) == {-2}  # made of plain envs
    assert rewards("Acrobot-v1", "scaled.py:Halved", envs_per_instance=2) == {-0.5}
    assert rewards("CartPole-v1", CLIPPED, envs_per_instance=2) == {0.25}
    with pytest.raises(rollmq.Error, match=r"CartPoleVectorEnv is not one\. Leave out --envs-per-instance"):
        rewards("CartPole-v1", "scaled.py:Scaled", envs_per_instance=2)


def test_an_env_of_another_kind_needs_a_wrapper_of_its_own():
    assert rewards(Play, "pettingzoo.utils.wrappers:BaseParallelWrapper") == rewards(Play)
    with pytest.raises(rollmq.Error, match=r"is for a single gymnasium\.Env, and Play is not one"):
        rewards(Play, CLIPPED)


def test_a_file_counts_by_its_name_and_a_module_by_its_whole_name():
    assert same_wrappers(["/a/w.py:X(a=1, b='c')"], ['pkg.w:X(b="c",a=1)'])
    assert not same_wrappers(["one.wrappers:X"], ["other.wrappers:X"])
    assert not same_wrappers(["X"], ["w.py:X"])


@pytest.mark.parametrize(
    "theirs",
    [(), (CLIPPED,), ("FlattenObservation", CLIPPED), ("ClipReward(min_reward=0)", "FlattenObservation"), ("(", ")")],
)
def test_a_worker_with_other_wrappers_is_told_the_flags(theirs):
    ours = CLIPPED, "FlattenObservation"
    sampler = MemorySampler("CartPole-v1", envs=2, wrappers=ours)
    sampler.fleet.join(wrappers=("ClipReward(min_reward=0,max_reward=.25)", "FlattenObservation()"))
    sampler.fleet.join(wrappers=theirs)
    settle(sampler)
    (refusal,) = sampler.fleet.exits
    assert shlex.split(str(refusal).rpartition(": ")[2]) == ["--wrapper", ours[0], "--wrapper", ours[1]]


def test_a_worker_with_a_wrapper_is_refused_by_a_run_without():
    sampler = MemorySampler("CartPole-v1", envs=2)
    sampler.fleet.join(wrappers=("FlattenObservation",))
    settle(sampler)
    assert "--wrapper FlattenObservation, and the run has no wrappers" in str(sampler.fleet.exits[0])


def test_a_worker_with_another_version_of_the_wrappers_file_is_refused(scaled):
    sampler = MemorySampler("CartPole-v1", workers=0, envs=2, wrappers=("scaled.py:Scaled",))
    own = fingerprint_of("CartPole-v1", sampler.fleet.settings)
    sampler.fleet.restart_learner(sampler._sampler.progress, None, fingerprint=own)
    scaled.write_text(SCALED.replace("factor=2", "factor=3"))
    sampler.fleet.join("CartPole-v1")
    settle(sampler)
    assert "differs from the run's in scaled.py" in str(sampler.fleet.exits[0])


def test_wrapped_envs_recover_exactly():
    wrappers = "StickyAction(repeat_action_probability=0.5)", "DelayObservation(delay=2)"
    calm = MemorySampler("CartPole-v1", envs=3, reseed_steps=20, wrappers=wrappers)
    stormy = MemorySampler("CartPole-v1", 2, STORM, envs=3, reseed_steps=20, wrappers=wrappers)
    for _ in range(8):
        assert fingerprint(stormy.collect(45)) == fingerprint(calm.collect(45))
    assert stormy.fleet.crashes and not stormy.inexact_reasons


@pytest.mark.parametrize("given", [{"wrappers": "ClipAction"}, {"frame_stack": 2}, {"drop_obs": "a"}])
def test_external_simulators_cannot_be_changed(given):
    with pytest.raises(UsageError, match="cannot reach external simulators"):
        rollmq.Sampler(external=True, spaces_from="Pendulum-v1", **given)


def test_a_run_keeps_its_wrappers(scaled, run_cli):
    train = "train", "CartPole-v1", "--envs=2", "--horizon=4", "--out=run"
    run_cli(*train, "--iterations=1", "--wrapper=scaled.py:Scaled(factor=0)")
    run_cli(*train, "--iterations=2", "--resume", "--wrapper=scaled.py:Scaled( factor = 0 )")
    refused = run_cli(*train, "--iterations=3", "--resume", "--wrapper=scaled.py:Scaled", status=2)
    assert "cannot change these settings: --wrapper" in refused.err
    assert json.loads(run_cli("eval", "run", "--episodes=2", "--json").out)["mean_return"] == 0


def test_a_wrappers_file_that_has_moved_is_named_as_the_wrappers():
    with pytest.raises(rollmq.Error, match=r"no file /.*gone\.py for --wrapper Scale.*--wrapper flags again"):
        rollmq.Sampler("CartPole-v1", wrappers=["gone.py:Scale"])
