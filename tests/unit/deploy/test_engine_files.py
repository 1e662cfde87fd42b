"""The files that `rollmq deploy` writes. platforms/test_engines.py starts them."""

import ast
import json
import os
import re
import runpy
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import rollmq
from rollmq._cli.commands.deploy import PLATFORMS, deploy
from rollmq.workers.supervision.process_tree import process_tree
from support.paths import ROOT
from support.processes import until

SAMPLE = {"steps": 200_000, "envs": 32, "lag": 1, "workers": 2, "run": "sample"}
NASTY = "a b'\"$(touch hit)`touch hit`${HOME}$$ #:{x}%j\\é\n#SBATCH --x"
CONTAINERS = pytest.mark.parametrize("engine", ["compose", "kubernetes"])
Service = namedtuple("Service", "image command variables replicas gpus")


def written(engine, env="CartPole-v1", **settings):
    deploy(engine, env, settings)
    return Path(settings.get("out", "."), PLATFORMS[engine].FILE).read_text()


def learners_words(engine, text):
    """As the engine would pass them."""
    if engine == "ray":
        return next(
            ast.literal_eval(node.value)
            for node in ast.parse(text).body
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "LEARNER"
        )
    if engine == "slurm":
        Path("bin").mkdir()
        for name in ("redis-server", "srun", "rollmq"):
            Path("bin", name).write_text('#!/bin/sh\n[ "$1" != train ] || printf "%s\\0" "$@" >words\n')
            Path("bin", name).chmod(0o755)
        subprocess.run(["bash", "job.sbatch"], env=os.environ | {"PATH": f"bin:{os.environ['PATH']}"}, check=True)
        return Path("words").read_text().split("\0")
    last = list(yaml.safe_load_all(text))[-1]
    learner = last["services"]["learner"] if engine == "compose" else last["spec"]["template"]["spec"]["containers"][0]
    assert not any("$" in word.replace("$$", "") for word in learner["command"])
    return [word.replace("$$", "$") for word in learner["command"]]


@pytest.mark.parametrize("engine", PLATFORMS)
def test_the_samples_are_what_the_command_writes_and_hold_no_secret(engine, keys):
    text = written(engine, **SAMPLE)
    assert text == (ROOT / "deploy/samples" / PLATFORMS[engine].FILE).read_text()
    fields = [json.loads(file.read_text()) for file in keys.glob("*.key")]
    assert not [one for one in fields if one["secret"] in text or one["redis_password"] in text]


@pytest.mark.parametrize("engine", PLATFORMS)
def test_a_users_text_reaches_the_learner_as_text(engine, keys):
    words = learners_words(engine, written(engine, run=NASTY, env_args={"k": NASTY, "n": "1"}, no_replay=True))
    arguments = dict(word.removeprefix("--env-arg=").split("=", 1) for word in words if word.startswith("--env-arg"))
    assert {key: json.loads(value) for key, value in arguments.items()} == {"k": NASTY, "n": "1"}
    assert {f"--run={NASTY}", "--no-replay", "--resume"} <= set(words) and not Path("hit").exists()


def test_a_config_file_becomes_flags_and_a_changed_file_is_kept(keys):
    Path("run.toml").write_text('envs = 8\nout = "runs/local"\n[set]\nhidden = [4, 4]\n')
    words = learners_words("compose", written("compose", config="run.toml"))
    assert {"--envs=8", "--set=hidden=[4,4]"} <= set(words)
    with pytest.raises(rollmq.UsageError, match="may hold your changes"):
        written("compose")
    assert yaml.safe_load(written("compose", out="new"))["secrets"]["worker.key"] == {"file": "../keys/worker.key"}


@pytest.mark.parametrize(
    ("engine", "settings", "message"),
    [
        ("kubernets", {}, "Did you mean 'kubernetes'"),
        ("slurm", {"keys": "nowhere"}, "rollmq keygen"),
        ("slurm", {"redis": "rediss://me:secret@hub"}, "Take the password out"),
        ("slurm", {"redis": "rediss://me:sec/r@t@hub"}, "Take the password out"),
        ("slurm", {"redis": "rediss://hub?password=secret"}, "Take the password out"),
        ("ray", {"redis": "unix:///run/redis"}, "all parts can reach"),
        ("ray", {"redis": "hub:6379"}, "all parts can reach"),
        ("compose", {"redis": "redis://localhost"}, "its container"),
        ("kubernetes", {"redis": "redis+cluster://hub:1,[::1]:2"}, "its container"),
        ("slurm", {"ranks": 2, "workers": 3}, "multiple of --ranks"),
        ("slurm", {"ranks": 3}, "cannot be shared evenly"),
        ("slurm", {"ranks": 2, "external": True}, "equal shares"),
        ("slurm", {"ranks": 2, "algo": "maml"}, "equal shares"),
        ("ray", {"ranks": 2, "device": "cuda:0"}, "Give --device cuda"),
        ("slurm", {"device": "cuda:1"}, "Give --device cuda"),
        ("ray", {"worker_device": "cuda:1"}, "Give --worker-device cuda"),
        ("ray", {"external": True, "listen": "127.0.0.1:0"}, "fixed port"),
        ("ray", {"external": True, "spaces_from": "CartPole-v1"}, "Leave out one"),
        ("compose", {"external": True, "listen": "hub:7000", "insecure": True}, "IP address"),
        ("compose", {"external": True, "rllink": "127.0.0.1:7000"}, "RLlink has no token"),
        ("compose", {"eval_every": 9, "eval_tasks": [{}]}, "Save the eval_tasks as JSON"),
        ("ray", {"envs": 3, "envs_per_instance": 2}, "multiple"),
        ("ray", {"set": {"lrr": 1}}, "Did you mean 'lr'"),
        ("ray", {"prometheus": "0.0.0.0:9000"}, "Add --insecure"),
        ("ray", {"keys": "keys/worker.key"}, "their folder"),
        ("ray", {"algo": "pop"}, "Unknown algorithm"),
        ("compose", {"algo": "../own.py"}, "will not be there in a container"),
    ],
)
def test_what_could_not_start_is_refused_before_it_is_queued(engine, settings, message, keys):
    with pytest.raises(rollmq.UsageError, match=message):
        deploy(engine, "CartPole-v1", settings)


@pytest.mark.parametrize("engine", PLATFORMS)
def test_workers_get_the_wrappers_and_no_other_change_of_the_env(engine, keys):
    text = written(engine, wrappers=["ClipAction", "own.py:Noisy(a=1)"], frame_stack=4)
    assert text.count("--wrapper=ClipAction") == text.count("--wrapper=own.py:Noisy(a=1)") == 2
    assert text.count("--frame-stack=4") == 1


def services(engine, env="CartPole-v1", **settings):
    """By each part's name: its image, command, variables, replicas and GPUs."""
    documents = list(yaml.safe_load_all(written(engine, env, **settings)))
    found = {}
    for name, one in documents[0].get("services", {}).items():
        gpus = one["deploy"]["resources"].get("reservations", {"devices": [{"count": 0}]})["devices"][0]["count"]
        found[name] = Service(
            one["image"], one["command"], one.get("environment", []), one["deploy"].get("replicas", 1), gpus
        )
    for one in documents:
        if pod := one.get("spec", {}).get("template"):
            (box,), name = pod["spec"]["containers"], pod["metadata"]["labels"]["app.kubernetes.io/component"]
            variables, gpus = (
                [item["name"] for item in box.get("env", [])],
                box["resources"]["limits"].get("nvidia.com/gpu", 0),
            )
            found[name] = Service(box["image"], box["command"], variables, one["spec"].get("replicas", 1), int(gpus))
    return found


@CONTAINERS
def test_a_redis_of_the_users_own_replaces_the_runs(engine, keys):
    found = services(engine, redis=(url := "rediss+sentinel://me@a:1,b:2/main"))
    assert (
        list(found) == ["broker", "worker", "learner"] and "redis.pem" not in Path(PLATFORMS[engine].FILE).read_text()
    )
    for one in found.values():
        assert [word for word in one.command if word.startswith("--redis")] == [f"--redis={url}"]
        assert one.variables == ["ROLLMQ_REDIS_PASSWORD", "ROLLMQ_SENTINEL_PASSWORD"]


@CONTAINERS
def test_each_rank_has_a_gpu_a_broker_and_its_share_of_the_workers(engine, keys):
    found = services(engine, ranks=2, workers=6, device="cuda", run="a")
    sizes = {name: (one.replicas, one.gpus) for name, one in found.items()}
    assert sizes == dict.fromkeys(["redis", "broker-0", "broker-1"], (1, 0)) | {
        "worker-0": (3, 0),
        "worker-1": (3, 0),
        "learner": (1, 2),
    }
    assert "--run=a/1" in found["broker-1"].command and "--run=a/1" in found["worker-1"].command
    assert found["learner"].command[0] == "torchrun" and {"--nproc-per-node=2", "--run=a"} <= set(
        found["learner"].command
    )


@CONTAINERS
def test_workers_with_a_device_get_torch_the_factory_and_a_gpu(engine, keys):
    found = services(engine, worker_device="cuda", policy="own.py:Net", learner_image="mine")
    assert (found["worker"].image, found["worker"].gpus, found["learner"].gpus) == ("mine", 1, 0)
    assert "--policy=own.py:Net" in found["worker"].command and "--worker-device=cuda" in found["learner"].command
    worker = services(engine, worker_device="cpu", worker_image="other", out="cpu")["worker"]
    assert (worker.image, worker.gpus) == ("other", 0)
    assert "--policy=own.py:Net" not in services(engine, policy="own.py:Net", out="onnx")["worker"].command


@CONTAINERS
def test_external_simulators_get_a_port_and_only_the_learner_their_token(engine, keys):
    found = services(engine, None, external=True, spaces_from="spaces.json", listen="[::]:7000", insecure=True)
    assert {name: one.variables for name, one in found.items()} == {
        "redis": [],
        "broker": [],
        "learner": ["ROLLMQ_TOKEN"],
    }
    assert found["learner"].command[2].startswith("--") and "--listen=0.0.0.0:7000" in found["learner"].command
    assert {"compose": "'[::]:7000:7000'", "kubernetes": "port: 7000"}[engine] in Path(
        PLATFORMS[engine].FILE
    ).read_text()


def test_the_gateways_certificate_is_a_secret_of_the_learner(keys):
    settings = {"external": True, "tls_cert": "keys/server.crt", "tls_key": "keys/server.pem"}
    document = yaml.safe_load(written("compose", out="new", **settings))
    assert document["secrets"]["tls-key.pem"] == {"file": "../keys/server.pem"}
    assert [name for name, one in document["services"].items() if "tls-key.pem" in str(one)] == ["learner"]
    assert "--tls-cert=/keys/tls-cert.pem" in document["services"]["learner"]["command"]
    assert "--tls-key=keys/server.pem" in written("slurm", **settings)


def test_ray_watches_a_process_and_passes_on_no_thread_count_of_its_own(keys, monkeypatch):
    written("ray")
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(remote=lambda **_: lambda kind: kind))
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    script = 'echo "${OMP_NUM_THREADS-unset} $PASSED $(cat ${0#--keys=})" >>starts; exit 7'
    worker = runpy.run_path("fleet.py")["Worker"](["sh", "-c", script], b"key", ".", {"PASSED": "on"})
    assert until(worker.keep_running) == 7 and Path("starts").read_text() == "unset on key\n" * 3
    worker.stop()


def test_what_the_ray_script_started_ends_when_the_script_is_killed(keys, tag):
    written("ray")
    Path("ray.py").write_text("remote = lambda **_: lambda kind: kind")
    script = "import fleet, os; kept = fleet.Process(['sleep', '600']); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    until(lambda: not process_tree(tag))


def test_a_slurm_job_asks_for_the_learners_needs_apart_from_the_workers(keys):
    text = written("slurm", device="cuda", ranks=2, threads=3, workers=8, procs=4)
    learner, workers = (set(re.findall(r"#SBATCH (--\S+)", part)) for part in text.split("#SBATCH hetjob"))
    assert {"--ntasks=1", "--cpus-per-task=9", "--gpus-per-node=2"} <= learner
    assert workers == {"--ntasks=8", "--cpus-per-task=4"}
    plain = written("slurm", threads=3, workers=8, procs=4, out="plain")
    assert {"--ntasks=10", "--mincpus=5", "--no-kill"} <= set(re.findall(r"#SBATCH (--\S+)", plain))
    assert '"$SLURM_PROCID" -lt 2 ]' in plain and "hetjob" not in plain
    assert "hetjob" not in written("slurm", None, external=True, spaces_from="CartPole-v1", out="clients")
