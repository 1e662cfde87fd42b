"""`fmu:PATH`, on FMUs that are compiled here."""

import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.schemas.errors import EnvError, UsageError
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.fmu import instance, unpacking
from rollmq.workers.envs.fmu.instance import ModelFailure
from support import fmu
from support.fmu import build_probe
from support.memory_fleet import Faults, MemorySampler, fingerprint

PLACE = "cart.x[1,2]"
PLAIN = {"inputs": "force", "reward": PLACE}
ONLY_ONE = ("<CoSimulation ", '<CoSimulation canBeInstantiatedOnlyOncePerProcess="true" ')
both_versions = pytest.mark.parametrize("version", [2, 3])


@pytest.fixture(autouse=True)
def unzipped(tmp_path, monkeypatch):
    """Lists the temporary folders."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: sorted(folder.glob("rollmq-*"))


@pytest.fixture
def make():
    envs = []

    def build(env=None, /, **arguments):
        envs.append(resolve(env or build_probe(), {}).source(**PLAIN | arguments))
        return envs[-1]

    yield build
    for env in envs:
        env.close()


def play(env, action=(0.0,), **reset):
    steps = [(env.reset(**reset)[0], 0, False, False, {})]
    while not any(steps[-1][2:4]):
        steps.append(env.step(action))
    return steps[1:]


@both_versions
def test_each_kind_of_input_reaches_the_model_and_each_kind_of_output_comes_back(make, version):
    env = make(build_probe(version), inputs="gear, force,brake,mode", reward=f"10 * {PLACE} + mode + time", step_size=2)
    kinds = {"force": spaces.Box(-0.1, 0.1, (1,)), "brake": spaces.Discrete(2), "mode": spaces.Discrete(2, start=1)}
    assert env.action_space == spaces.Dict({"gear": spaces.Discrete(4, start=-1)} | kinds)
    assert env.reset(seed=0)[0].tolist() == [0, 0, 0]
    # As a float32, this force is over the model's bound.
    obs, reward, *_, info = env.step({"gear": np.int64(-1), "force": np.float32([0.1]), "brake": 1, "mode": 2})
    assert obs.tolist() == [np.float32(0.2), -1, 1] and obs in env.observation_space
    assert reward == 2 + 2 + 2 and info[PLACE] == 0.2


def test_the_action_space_is_the_plainest_that_fits(make):
    assert make(inputs="gear").action_space == spaces.Discrete(4, start=-1)
    assert list(make(inputs=None).action_space) == ["force", "gear", "brake", "mode"]
    bounds = {"cart": {"gain": [1, 3]}, "force": (0, 0.05)}
    env = make(build_probe(3), inputs=["vector", "cart.gain", "force"], bounds=bounds, outputs=f"vector,{PLACE}")
    assert env.action_space == spaces.Box(np.float32([0, 0, 1, 0]), np.float32([5, 5, 3, 0.05]))
    assert play(env, np.array([4, 5, 2, 0.03]))[0][0].tolist() == pytest.approx([4, 5, 0.06])


def test_an_expression_reads_an_element_of_an_array(make):
    env = make(build_probe(3), reward="vector[1]", start={"vector": [1, 4]})
    assert play(env)[0][1] == 4
    with pytest.raises(UsageError, match=r"vector has the shape \(2,\). Name one element"):
        make(build_probe(3), reward="vector[2]")


@both_versions
@pytest.mark.parametrize(
    ("arguments", "steps", "terminated"),
    [
        ({}, 5, False),
        ({"step_size": 0.3, "stop_time": 2.1}, 7, False),
        ({"step_size": 0.1, "stop_time": 1.3}, 13, False),
        ({"start_time": 10, "stop_time": 12.5}, 3, False),
        ({"terminate": "clock >= 2"}, 2, True),
        ({"start": {"fault": fmu.ENDS}}, 3, True),
        ({"start": {"fault": fmu.WARNS}}, 5, False),
    ],
)
def test_an_episode_ends_at_the_stop_time_or_by_a_condition_or_by_the_model(
    make, version, arguments, steps, terminated
):
    played = play(make(build_probe(version), **arguments))
    assert (len(played), *played[-1][2:4]) == (steps, terminated, not terminated)


@both_versions
def test_start_values_come_from_the_arguments_the_seed_and_the_task(make, version):
    ranges = {PLACE: [1, 2], "gear": [0, 1]}
    arguments = {"outputs": [PLACE, "cart.gain", "gear", "alive"], "start": {"cart.gain": 3}}
    env = make(build_probe(version), random_start=ranges, **arguments)
    starts = np.array([env.reset(seed=seed)[0] for seed in range(20)])
    assert len(set(starts[:, 0])) == 20 and starts[:, 0].min() >= 1 and starts[:, 0].max() <= 2
    assert [set(column) for column in starts.T[1:]] == [{3}, {0, 1}, {1}]  # and each instance was freed
    other = make(build_probe(version), random_start=dict(reversed(ranges.items())), **arguments)
    assert other.reset(seed=7)[0].tolist() == starts[7].tolist()
    assert env.reset(seed=7, options={PLACE: 9, "cart.gain": 4})[0].tolist() == [9, 4, *starts[7, 2:]]
    assert env.reset(seed=7)[0].tolist() == starts[7].tolist()


def test_a_runs_tasks_are_parameters_and_a_mistyped_one_is_rejected():
    with rollmq.Sampler(build_probe(), envs=2, env_args=PLAIN | {"reward": "cart.gain"}) as sampler:
        sampler.publish(None, [{"cart.gain": 2}, {"cart.gain": 5}])
        assert sampler.collect(steps=6)["reward"].tolist() == [2, 2, 2, 5, 5, 5]
        sampler.publish(None, [{"gain": 2}])
        with pytest.raises(EnvError, match=r"no variable 'gain'. Did you mean 'cart.gain'"):
            sampler.collect(steps=6)


@both_versions
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (fmu.DISCARDS, r"\(discard\). It said: no convergence in 7 tries"),
        (fmu.FAILS, r"\(error\). It said: no convergence in 7 tries"),
        (fmu.GIVES_NAN, "is nan"),
    ],
)
def test_a_failing_step_raises_or_ends_the_episode(make, version, fault, said):
    with pytest.raises(ModelFailure, match=f"probe.fmu failed at 2 s with force=0.05: .*{said}.*failure_reward"):
        play(make(build_probe(version), start={"fault": fault}), [0.05])
    env = make(build_probe(version), start={"fault": fault}, failure_reward=-9)
    for _ in range(2):
        *_, before, (obs, *last) = play(env, [0.05])
        assert last == [-9, True, False, {"failed": True}] and obs.tolist() == before[0].tolist()


def test_a_fatal_error_is_never_just_the_end_of_an_episode(make):
    env = make(start={"fault": fmu.IS_FATAL}, failure_reward=-9)
    with pytest.raises(ModelFailure, match="fatal"):
        play(env)
    with pytest.raises(ModelFailure, match="fatal error before"):
        env.reset()


def test_only_a_few_of_the_models_warnings_are_passed_on(make, monkeypatch, caplog):
    monkeypatch.setattr(instance, "_warnings", itertools.count(1))
    play(make(start={"fault": fmu.WARNS}, stop_time=20))
    assert caplog.text.count("The FMU says: no convergence in 7 tries") == instance.MAX_WARNINGS


def test_a_failed_start_and_a_reward_without_a_value_name_their_cause(make):
    with pytest.raises(ModelFailure, match=r"did not start from cart.gain=13.0: fmi2ExitInitializationMode failed"):
        make(start={"cart.gain": 13}).reset()
    with pytest.raises(UsageError, match=r"reward has no value \(.*division by zero\) at .*'force': 0.0"):
        play(make(reward="1 / force"))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"inputs": ["forse"]}, "inputs: probe.fmu has no variable 'forse'. Did you mean 'force'"),
        ({"reward": "-Clock"}, "reward: .* Did you mean 'clock'"),
        ({"reward": None}, "no reward of its own"),
        ({"stepsize": 1}, "stepsize: .* Did you mean 'step_size'"),
        ({"path": "other.fmu"}, "path: an FMU takes no such argument"),
        ({"step_size": "0,5"}, "step_size: Expected `float"),
        ({"step_size": 0}, "above 0"),
        ({"stop_time": float("inf")}, "finite"),
        ({"stop_time": -1}, "cannot go from 0 s to -1 s"),
        ({"inputs": "clock"}, "neither an input nor a tunable parameter"),
        ({"inputs": "force,force"}, "twice"),
        ({"outputs": []}, "needs an output"),
        ({"inputs": "cart.gain"}, "bounds: the input cart.gain has no usable bounds"),
        ({"bounds": {"force": [0, 1]}}, "between -0.1 and 0.1, so it cannot be 1"),
        ({"bounds": {"force": [0.1, 0]}}, "from low to high"),
        ({"bounds": {"force": 0.1}}, r"takes \[LOW, HIGH\]"),
        ({"bounds": {"gear": [0, 1]}}, "not among the inputs"),
        ({"start": {"clock": 1}}, "takes no start value"),
        ({"start": {"fault": 1.5}}, "takes an integer"),
        ({"start": {"fault": 1 << 40}}, "so it cannot be"),
        ({"start": {"brake": "yes"}}, "takes true or false"),
        ({"start": {"force": [0, 0.1]}}, "takes a single value"),
        ({"start": {"gear": 1}, "random_start": {"gear": [0, 1]}}, "in `start` too"),
    ],
)
def test_a_wrong_argument_is_named(make, unzipped, arguments, error):
    with pytest.raises(UsageError, match=error):
        make(**arguments)
    assert not unzipped()


@pytest.mark.parametrize(
    ("built", "error"),
    [
        ({"edit": ("CoSimulation", "ModelExchange")}, "only for model exchange"),
        ({"platform": "win64"}, "no binary for this machine .*, only for win64"),
        ({"version": 3, "platform": "x86_64-windows"}, "only for x86_64-windows"),
        ({"binary": b"text"}, "cannot load the binary of probe.fmu"),
        ({"edit": ("</ModelVariables>", "")}, "not an FMU that FMPy can read"),
        ({"edit": (' stepSize="1"', ' stepSize="0"')}, "suggests no step size"),
        ({"edit": ('<DefaultExperiment stopTime="5"', "<DefaultExperiment")}, "suggests no stop time"),
        ({"edit": ('"sport" value="2"', '"sport" value="3"')}, "range without a gap"),
        ({"edit": ('max="2"', 'max="5000"')}, "at most 1,000 choices"),
    ],
)
def test_an_fmu_that_cannot_run_is_explained(make, unzipped, built, error):
    folder = os.getcwd()
    with pytest.raises(UsageError, match=error):
        make(build_probe(**built), inputs=None)
    assert not unzipped() and os.getcwd() == folder


def test_a_missing_file_prefix_or_library_is_explained(monkeypatch):
    with pytest.raises(UsageError, match=r"Cannot read /.*/absent.fmu"):
        resolve("fmu:absent.fmu", {})
    Path("fmu").mkdir()  # where people keep their FMUs, and not a module
    monkeypatch.syspath_prepend(os.getcwd())
    for env in ("probe.fmu", "fmu:probe"):
        with pytest.raises(UsageError, match=r"as in fmu:path/to/model.fmu"):
            resolve(env, {})
    env = build_probe()
    monkeypatch.setitem(sys.modules, "fmpy", None)
    with pytest.raises(UsageError, match=r'pip install ".\[fmu\]"'):
        resolve(env, {})


def test_a_users_own_module_named_fmu_still_works(monkeypatch):
    Path("fmu.py").write_text("def make():\n    return 'mine'\n")
    monkeypatch.syspath_prepend(os.getcwd())
    try:
        assert resolve("fmu:make", {}).source() == "mine"
        assert resolve("fmu:CartPole-v1", {}).env_id == "CartPole-v1"
        assert resolve(build_probe(), {}).code.files.hashes.keys() == {"probe.fmu"}
    finally:
        sys.modules.pop("fmu", None)


def test_envs_share_none_of_the_binarys_globals(make):
    first, second = (make(outputs="all_steps") for _ in range(2))
    assert [play(env)[-1][0].item() for env in (first, second)] == [5, 5]


def test_a_model_that_allows_one_instance_in_a_process_gets_no_second(make):
    first = make(env := build_probe(edit=ONLY_ONE))
    with pytest.raises(UsageError, match="--env-concurrency processes"):
        make(env)
    first.close()
    assert len(play(make(env))) == 5


def test_a_folder_goes_with_its_env_and_an_abandoned_one_with_the_next_env(make, unzipped):
    first = make()
    (own,) = unzipped()
    (own.with_name(f"{unpacking.PREFIX}killed") / "binaries").mkdir(parents=True)
    second = make()
    assert len(unzipped()) == 2 and own in unzipped() and "killed" not in str(unzipped())
    first.close()
    second.close()
    assert not unzipped()


def test_a_worker_with_other_bytes_is_refused_and_one_with_another_folder_is_not():
    Path("elsewhere").mkdir()
    sampler = MemorySampler(build_probe(), envs=3, env_args=PLAIN)
    sampler.collect(steps=3)
    for worker in list(sampler.fleet.workers):
        sampler.fleet.kill(worker)
    sampler.fleet.join(build_probe(edit=("Probe", "Other"), path="elsewhere/probe.fmu"))
    sampler.fleet.join(build_probe(path="elsewhere/probe.fmu"))
    sampler.collect(steps=3)
    assert "differs from the run's in probe.fmu" in str(sampler.fleet.notices) and not sampler.inexact_reasons


def test_a_worker_sees_that_its_file_has_changed_and_goes_on_with_what_it_read():
    factory = resolve(build_probe(), {})
    assert not factory.code.files.edited()
    build_probe(edit=('stopTime="5"', 'stopTime="2"'))
    assert factory.code.files.edited() == ["probe.fmu"]
    with factory.source(**PLAIN) as env:
        assert len(play(env)) == 5


@both_versions
def test_deaths_of_workers_change_no_byte(version):
    arguments = {"reward": f"-abs({PLACE}) + seen_gear", "random_start": {PLACE: [-1, 1]}, "stop_time": 7}
    options = {"envs": 2, "env_args": arguments | {"inputs": ["force", "gear", "brake"]}, "reseed_steps": 20}
    calm, hurt = (MemorySampler(build_probe(version), faults=Faults(), **options) for _ in range(2))
    for _ in range(4):
        assert fingerprint(hurt.collect(steps=18)) == fingerprint(calm.collect(steps=18))
        hurt.fleet.kill(next(iter(hurt.fleet.workers)))
        hurt.fleet.join()
    assert not hurt.inexact_reasons and not hurt.drops.inexact_restarts


def test_the_tank_is_learned_and_its_run_can_be_resumed_elsewhere(monkeypatch):
    fmu.build_tank("tank.fmu")
    arguments = {"outputs": "level,target", "reward": "1 - abs(level - target)", "random_start": {"target": [0.5, 1.5]}}
    rollmq.train("fmu:tank.fmu", env_args=arguments, envs=4, horizon=200, iterations=9)
    folder = Path("runs/tank-ppo-1").absolute()
    returns = [json.loads(line)["mean_return"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert returns[0] < 20 and returns[-1] > 35  # of 50 at most
    monkeypatch.chdir("runs")
    assert rollmq.train(out=folder, resume=True, iterations=10).bit_exact
    Path("../tank.fmu").rename("tank.fmu")
    assert rollmq.train("fmu:tank.fmu", out=folder, resume=True, iterations=11).bit_exact
