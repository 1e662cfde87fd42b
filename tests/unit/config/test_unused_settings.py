"""No setting is ignored without a warning, and none that is used gets one."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest

import rollmq
from rollmq._cli.commands.deploy import deploy
from rollmq._config import per_command_settings
from rollmq._config.loading import gather
from rollmq._config.per_command_settings import (
    BrokerSettings,
    DashboardSettings,
    DeploySettings,
    EvalSettings,
    SamplerSettings,
    SampleSettings,
    WorkerSettings,
)
from rollmq._config.unused_settings import Facts, warn_of_unused
from rollmq._monitor.live_run import address_given
from rollmq.schemas import settings
from rollmq.schemas.run_file_names import LOCK
from rollmq.schemas.settings import ConnectionSettings, TrainSettings, flag
from support.envs.multi_agent import SPECIES, two_species
from support.envs.single_agent import Counter
from support.paths import FIXTURES

REDIS = {"redis": "redis://memory.invalid"}
CLIENTS = {"external": True, "spaces_from": "CartPole-v1"}
FILE = {"external": True, "spaces_from": "spaces.json"}
BESIDE = {"external": True}

# The kind of settings, one setting, others that leave it unused, and others with which it is used.
CASES = [
    (TrainSettings, {"keys": "keys"}, {}, REDIS),
    (EvalSettings, {"keys": "keys"}, {}, REDIS),
    (ConnectionSettings, {"keys": "keys"}, REDIS, {"redis": "rediss://memory.invalid"}),
    (TrainSettings, {"workers": 3}, {"envs": 4, "envs_per_instance": 2}, {"envs": 3}),
    (TrainSettings, {"workers": 3}, {"envs": 4, "ranks": 2}, {"envs": 6, "ranks": 2}),
    (TrainSettings, {"workers": 1}, CLIENTS, BESIDE),
    (TrainSettings, {"horizon": 8}, BESIDE | {"batch_steps": 9}, CLIENTS),
    (TrainSettings, {"envs": 8}, CLIENTS | {"batch_steps": 9}, BESIDE | {"batch_steps": 9}),
    (TrainSettings, {"eval_episodes": 2}, {}, {"eval_every": 1}),
    (TrainSettings, {"eval_envs": 2}, {}, {"eval_every": 1}),
    (TrainSettings, {"eval_tasks": [{}]}, {}, {"eval_every": 1}),
    (TrainSettings, {"eval_opponent": "random"}, {}, {"eval_every": 1}),
    (EvalSettings, {"envs": 8}, {"episodes": 7}, {"episodes": 7, "adapt_steps": 1}),
    (TrainSettings, {"lag": 0}, {"stream": True}, BESIDE),
    (SamplerSettings, {"max_lag": 2}, BESIDE, {}),
    (SampleSettings, {"episode_timeout": 300}, {}, BESIDE),
    (SampleSettings, {"client_wait": 1}, {}, BESIDE),
    (TrainSettings, {"insecure": True}, REDIS, {"prometheus": "127.0.0.1:0"}),
    (SamplerSettings, {"insecure": True}, {}, BESIDE),
    (BrokerSettings, {"insecure": True}, {"keys": "keys"}, {}),
    (TrainSettings, {"max_episode_steps": 5}, CLIENTS, BESIDE),
    (TrainSettings, {"env_concurrency": "threads"}, CLIENTS, BESIDE),
    (TrainSettings, {"no_replay": True}, CLIENTS, BESIDE),
    (TrainSettings, {"reseed_steps": 5}, CLIENTS, {"no_replay": True}),  # it still seeds the resets
    (TrainSettings, {"recycle_steps": 2000}, CLIENTS, {"no_replay": True}),
    (TrainSettings, {"recycle_steps": 200}, {}, {"reseed_steps": 200}),
    (EvalSettings, {"recycle_steps": 2000}, {"video": "a.mp4"}, {}),
    (TrainSettings, {"allow_other_code": True}, CLIENTS, {}),
    (TrainSettings, {"env_args": {"a": 1}}, FILE, CLIENTS),
    (TrainSettings, {"envs_per_instance": 2}, FILE, CLIENTS),
    (SamplerSettings, {"step_timeout": 5}, BESIDE | {"spaces_from": {}}, CLIENTS),
    (SamplerSettings, {"policy": "a.py:f"}, {"worker_device": "cpu", "workers": 0}, {"worker_device": "cpu"}),
    (SampleSettings, {"worker_device": "cpu"}, {}, {"policy": "run"}),
    (DashboardSettings, {"connect_timeout": 5}, {}, None),
    (DeploySettings, {"connect_timeout": 5}, {}, None),
    (DeploySettings, {"heartbeat": "alive"}, {}, None),
    (DeploySettings, {"worker_memory": 5}, {}, None),
    (DeploySettings, {"worker_image": "a"}, {}, None),
    (DeploySettings, {"learner_image": "a"}, {}, None),
]

# In every mode these take effect or are refused, or else only batches can show that they are unused.
ALWAYS_HEEDED = """
    adapt_steps advertise agent_policies algo batch_steps bind checkpoint_seconds compress device drain episodes
    episodes_per_iteration external flush_every_iteration follow info_keys iterations listen max_slots opponent out
    procs prometheus ranks record redis resume rllink run seed self_play set spaces_from steps stochastic stream tasks
    engine tensorboard threads video wait worker_timeout
    critic_only drop_obs episode_keys eval_every frame_stack init_from keep_every mlflow policy_args stop_at wandb
    max_items relay_port wrappers direction metric parallel prune seeds space trials
    pace_clients tls_cert tls_key
"""


def test_every_setting_has_been_considered():
    kinds = filter(dataclasses.is_dataclass, (*vars(settings).values(), *vars(per_command_settings).values()))
    names = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    considered = {*ALWAYS_HEEDED.split(), *(name for _, setting, _, _ in CASES for name in setting)}
    assert not names - considered, "use these in every mode and list them here, or give them a rule and a case"


@pytest.mark.parametrize(("kind", "setting", "unused_with", "used_with"), CASES)
def test_a_setting_is_warned_of_only_where_it_is_unused(kind, setting, unused_with, used_with, caplog):
    if used_with is not None:
        warn_of_unused(kind(**setting, **used_with), setting)
    warn_of_unused(kind(**setting, **unused_with), (), Facts(containers=False))
    assert not caplog.messages
    warn_of_unused(kind(**setting, **unused_with), setting, Facts(containers=False))
    (field,) = (field for field in dataclasses.fields(kind) if field.name in setting)
    (message,) = caplog.messages
    assert f" {flag(field)}: " in message


def test_what_is_switched_off_needs_no_warning(caplog):
    rollmq.iterate(None, **FILE, no_replay=False, env_args={})
    assert not caplog.messages


@pytest.mark.parametrize("whole", [{"episodes_per_iteration": 2}, {"algo": "maml", "tasks": [{}]}])
def test_whole_episodes_have_no_horizon(whole, caplog):
    rollmq.iterate("CartPole-v1", horizon=8, **whole)
    assert "Ignoring --horizon: a batch is made of whole episodes" in caplog.text


def test_presets_and_stored_values_are_not_warned_of(caplog):
    rollmq.iterate("CartPole-v1", algo="impala", episodes_per_iteration=2)  # whose preset has a horizon
    assert not caplog.messages
    rollmq.train(
        Counter, envs=1, horizon=2, iterations=1, episode_timeout=5, set={"bptt": 4, "anneal_lr": False}, out="run"
    )
    assert len(caplog.messages) == 2
    caplog.clear()
    rollmq.train(Counter, iterations=2, resume=True, out="run")
    assert not caplog.messages


def test_each_command_warns(run_cli, keys, caplog):
    rollmq.Sampler(Counter, envs=1, episode_timeout=5).close()
    deploy("slurm", "CartPole-v1", {"worker_image": "a", "workers": 99})
    deploy("compose", "CartPole-v1", {"worker_image": "a", "keys": "keys"})
    address_given(DashboardSettings, None, {"connect_timeout": 5})
    assert re.findall(r"Ignoring (\S+):", caplog.text) == ["--episode-timeout", "--worker-image", "--connect-timeout"]
    assert "Lowering --workers" in run_cli("sample", "CartPole-v1", "--envs", 1, "--workers", 2, "--steps", 1).err
    assert "all of --envs" in run_cli("eval", FIXTURES / "run-1", "--envs", 3, "--episodes", 2).err
    assert "Ignoring --insecure" in run_cli("broker", "--keys", keys, "--insecure", status=2).err


def test_only_a_training_runs_file_may_hold_keys_that_a_command_skips(run_cli, keys, caplog):
    Path("train.toml").write_text('algo = "a2c"\nenvs = 3\nworker_device = "cpu"\nout = "runs/a"\n')
    gather(WorkerSettings, {"config": "train.toml"})
    Path("shared.toml").write_text('algo = "a2c"\nenvs = 3\n')
    assert not run_cli("eval", FIXTURES / "run-1", "--config", "shared.toml", "--episodes", 2).err
    assert not caplog.messages

    Path("worker.toml").write_text("procs = 2\nmax-episode-steps = 5\n")
    gather(WorkerSettings, {"config": "worker.toml"})
    gather(DeploySettings, {"config": "train.toml"})
    Path("tasks.toml").write_text('algo = "a2c"\ntasks = "tasks.json"\n')
    gather(SamplerSettings, {"config": "tasks.toml"})
    Path("sampler.toml").write_text("envs = 1\nepisode_timeout = 5\n")
    rollmq.Sampler(Counter, config="sampler.toml").close()
    assert re.findall(r"Ignoring ([\w-]+)", caplog.text) == ["max-episode-steps", "out", "tasks", "--episode-timeout"]


def test_an_address_that_overrides_a_folders_is_pointed_out(caplog):
    Path(LOCK).write_text(json.dumps({"redis": "redis://***@memory.invalid:1", "run": "a"}))
    for same in ({}, {"run": "a"}, {"redis": "redis://:secret@memory.invalid:1/0"}):
        address_given(ConnectionSettings, Path(), same)
    assert not caplog.messages
    for other in ({"run": "b"}, {"redis": "redis://:secret@memory.invalid:2"}):
        address_given(ConnectionSettings, Path(), other)
    assert caplog.text.count("win over a folder") == 2 and "secret" not in caplog.text


def test_the_name_of_a_policy_that_is_not_there_is_pointed_out(caplog):
    rollmq.train(
        "support.envs.multi_agent:Play", agent_policies={"*": "all"}, envs=1, iterations=1, record=True, out="a"
    )
    (file,) = Path("a").glob("recording/**/*.parquet")
    rollmq.load("a", "all")
    rollmq.load(shutil.copy("a/policy.onnx", "policy-thief.onnx"), "thief")
    rollmq.read(file)
    assert not caplog.messages
    rollmq.load("a", "thief")
    rollmq.load("policy-thief.onnx", "guard")
    rollmq.read(file, "guard")
    assert caplog.text.count("Ignoring policy=") == 3


@pytest.mark.parametrize(
    ("extra", "unmatched"), [({}, 0), ({"brid_*": "birds"}, 1), ({"a*": "birds"}, 1), ({"a": "walkers"}, 0)]
)
def test_a_pattern_that_gives_no_agent_its_policy_is_pointed_out_once(extra, unmatched, caplog):
    with rollmq.Sampler(two_species, envs=1, agent_policies=SPECIES | extra) as sampler:
        for _ in range(30):
            sampler.collect(1)
    assert caplog.text.count("No agent has got its policy") == unmatched


@pytest.mark.parametrize(("limit", "warnings"), [(5, 0), (9, 1)])
def test_an_env_argument_that_rollmq_replaces_is_pointed_out(limit, warnings, caplog):
    rollmq.Sampler("CartPole-v1", envs=2, max_episode_steps=5, env_args={"max_episode_steps": limit}).collect(2)
    assert caplog.text.count("Ignoring --env-arg max_episode_steps") == warnings
