"""The files of `rollmq deploy`, given to real engines in a network namespace. Run with `-m engines`, as root."""

import base64
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import namedtuple
from pathlib import Path

import pytest
import yaml

import rollmq
from rollmq._cli.commands.deploy import deploy
from rollmq.brokers.security.tls import client_address, find_certificate
from rollmq.workers.supervision.process_tree import process_tree
from support.paths import ROOT
from support.processes import until
from support.programs import output, run
from support.training import metrics

pytestmark = [pytest.mark.engines, pytest.mark.timeout(600)]
RUN = {"envs": 4, "horizon": 32, "iterations": 400, "set": {"epochs": 2}, "checkpoint_seconds": 0}
RANKS = {"envs": 4, "horizon": 32, "iterations": 5, "ranks": 2, "worker_device": "cpu"}
EXTERNAL = {"external": True, "spaces_from": "CartPole-v1", "batch_steps": 128, "iterations": 3}
EXTERNAL |= {"listen": "0.0.0.0:7000", "tls_cert": "keys/server.pem"}
SECRETS = "ROLLMQ_REDIS_PASSWORD", "ROLLMQ_TOKEN"
CONTAINERS = pytest.mark.parametrize("engine", ["compose", "kubernetes"])
FOLDER = "runs/rollmq-default"
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return rollmq.train("CartPole-v1", workers=1, out=tmp_path_factory.mktemp("calm") / "run", **RUN).weights_sha256


@pytest.fixture(scope="module")
def calm_ranks(tmp_path_factory):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in RANKS.items()]
    train = [
        "rollmq",
        "train",
        "CartPole-v1",
        *flags,
        "--workers=1",
        "--json",
        "--out",
        tmp_path_factory.mktemp("ranks") / "run",
    ]
    return last_hash(output(*torchrun, "--nproc-per-node=2", "-m", "--", *train))


@pytest.fixture(autouse=True)
def path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.fixture
def short():
    """A folder whose path is short enough for Unix sockets."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def last_hash(text):
    return json.loads([line for line in text.splitlines() if "weights_sha256" in line][-1])["weights_sha256"]


def commands(tag, word):
    """The test's processes of `rollmq WORD`."""
    pythons = [one for one in process_tree(tag) if "python" in one.exe()]
    return [one for one in pythons if f"rollmq {word} " in " ".join(one.cmdline()[:4]) + " "]


def own_redis(hosts, host, monkeypatch):
    monkeypatch.setenv("ROLLMQ_REDIS_PASSWORD", password := secrets.token_hex(8))
    hosts.start(host, "redis-server", "--port", 6400, "--requirepass", password, "--save", "", **QUIET)


SIMULATOR = """
import sys, gymnasium, rollmq
env = gymnasium.make("CartPole-v1")
with rollmq.Client(sys.argv[1]) as client:
    while True:
        episode, (obs, _), ended = client.start_episode(), env.reset(), False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(client.get_action(episode, obs))
            client.add_reward(episode, reward)
            ended = terminated or truncated
        client.end_episode(episode, obs, truncated=not terminated)
"""


def simulator(hosts, host, learner):
    address = client_address(f"{hosts.addresses[learner]}:7000", find_certificate(EXTERNAL["tls_cert"], None))
    hosts.start(host, sys.executable, "-c", SIMULATOR, address)


def test_compose_accepts_its_file(keys):
    deploy("compose", "CartPole-v1", {"env_args": {"k": "$HOME"}, "device": "cuda", "workers": 3})
    services = json.loads(output("docker-compose", "config", "--format", "json"))["services"]
    assert services["worker"]["deploy"]["replicas"] == 3 and '--env-arg=k="$$HOME"' in services["learner"]["command"]
    own = {"redis": "redis://hub", "ranks": 2, "device": "cuda", "worker_device": "cuda"}
    for folder, env, settings in [("own", "CartPole-v1", own), ("clients", None, EXTERNAL | {"listen": "[::]:7000"})]:
        deploy("compose", env, settings | {"out": folder})
        output("docker-compose", "--file", f"{folder}/compose.yaml", "config")
    Path("compose.yaml").write_text(Path("compose.yaml").read_text().replace("cap_drop", "cap_dropped"))
    assert "cap_dropped" in run("docker-compose", "config").stderr


def test_a_real_api_server_accepts_the_manifests_under_the_restricted_standard(hosts, keys, monkeypatch):
    hosts.connect("hub")
    Path("tokens").write_text("token,admin,admin,system:masters\n")
    output("openssl", "genrsa", "-out", "accounts.pem")
    hosts.start("hub", "etcd", **QUIET)
    accounts = [f"--service-account-{flag}" for flag in ("key-file=accounts.pem", "signing-key-file=accounts.pem")]
    server = [*accounts, "--service-account-issuer=https://hub", "--token-auth-file=tokens", "--cert-dir=certs"]
    server += ["--etcd-servers=http://127.0.0.1:2379", f"--advertise-address={hosts.addresses['hub']}"]
    hosts.start("hub", "kube-apiserver", *server, "--shutdown-watch-termination-grace-period=1s", **QUIET)
    cluster = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    entries = {"cluster": cluster, "user": {"token": "token"}, "context": {"cluster": "a", "user": "a"}}
    config = {f"{kind}s": [{"name": "a", kind: entry}] for kind, entry in entries.items()}
    Path("config").write_text(json.dumps(config | {"current-context": "a"}))
    monkeypatch.setenv("KUBECONFIG", "config")
    monkeypatch.setenv("KUBECACHEDIR", "cache")
    kubectl = [*hosts.on("hub"), "kubectl", "--warnings-as-errors"]
    strict = [*kubectl, "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"]
    until(lambda: run(*strict).returncode == 0, 120)

    for step in deploy("kubernetes", "CartPole-v1", {"run": "My run!", "device": "cuda"})[1:]:
        output(*kubectl, *shlex.split(step)[1:])
    workers = "deployment", "-l", "app.kubernetes.io/component=worker"
    output(*kubectl, "scale", *workers, "--replicas=50")
    assert json.loads(output(*kubectl, "get", *workers, "-o", "json"))["items"][0]["spec"]["replicas"] == 50
    made = output(*kubectl, "get", "secrets", "-o", "name")
    text = Path("kubernetes.yaml").read_text()
    assert sorted(made.replace("secret/", "").split()) == sorted(
        line.split()[-1] for line in text.splitlines() if "secretName" in line
    )
    monkeypatch.setenv("ROLLMQ_REDIS_PASSWORD", "a b$c")
    own = {"redis": "redis+sentinel://hub:1/main", "ranks": 2, "device": "cuda", "worker_device": "cuda"}
    for name, env, settings in [("own", "CartPole-v1", own), ("clients", None, EXTERNAL)]:
        for step in deploy("kubernetes", env, settings | {"run": name, "out": name})[1:]:
            output(*hosts.on("hub"), "bash", "-ec", step.replace("kubectl", "kubectl --warnings-as-errors"))
    secret = output(*kubectl, "get", "secret", "rollmq-own-redis-password", "-o", "jsonpath={.data.value}")
    assert base64.b64decode(secret) == b"a b$c"
    Path("loose.yaml").write_text(text.replace("runAsNonRoot: true", "runAsNonRoot: false"))
    assert "violate PodSecurity" in run(*kubectl, "apply", "-f", "loose.yaml").stderr


# A read-only root with this machine's programs, the role's own /keys, /tmp and /runs, and no privileges.
CONTAINER = """
box=$1; shift
mount -t tmpfs -o mode=755 none "$box/root"
for path in keys tmp runs; do mkdir "$box/root/$path"; mount --bind "$box/$path" "$box/root/$path"; done
for path in $SHARED; do mkdir -p "$box/root$path"; mount --rbind -o ro "$path" "$box/root$path"; done
mount --bind hosts "$box/root/etc/hosts"
HOME=/tmp USER=rollmq exec chroot --userspec 10001:10001 "$box/root" "$@"
"""
Box = namedtuple("Box", "host command files probe variables")


def boxes_of(engine, env, settings):
    """By each part's name."""
    steps = deploy(engine, env, settings)
    if engine == "compose":
        document = yaml.safe_load(Path("compose.yaml").read_text())
        for name, one in document["services"].items():
            files, probe = (
                {secret["source"]: document["secrets"][secret["source"]]["file"] for secret in one["secrets"]},
                one["healthcheck"]["test"][1:],
            )
            yield name, Box(name, one["command"], files, probe, one.get("environment", []))
        return
    files = {
        words[4]: dict(word.split("=")[1:] for word in words[5:])
        for words in map(shlex.split, steps[1:-1])
        if words[0] == "kubectl"
    }
    for one in yaml.safe_load_all(Path("kubernetes.yaml").read_text()):
        if pod := one["spec"].get("template", {}).get("spec"):
            (box,), secret = pod["containers"], pod["volumes"][0]["secret"]["secretName"]
            check, variables = box["livenessProbe"], [item["name"] for item in box.get("env", [])]
            port = check.get("tcpSocket", {}).get("port")
            probe = ["bash", "-c", f": </dev/tcp/127.0.0.1/{port}"] if port else check["exec"]["command"]
            name = one["metadata"]["labels"]["app.kubernetes.io/component"]
            yield name, Box(one["metadata"]["name"], box["command"], files[secret], probe, variables)


class Containers:
    """Each part on a host of its own, beside the host `outside`."""

    def __init__(self, hosts, engine, env, settings):
        self.hosts, self.boxes = hosts, dict(boxes_of(engine, env, settings))
        hosts.connect("outside", *self.boxes)
        lines = [f"{hosts.addresses[name]} {box.host}\n" for name, box in self.boxes.items()]
        Path("hosts").write_text("".join(["127.0.0.1 localhost\n", f"{hosts.addresses['outside']} outside\n", *lines]))
        for name, box in self.boxes.items():
            for folder in ("root", "keys", "tmp", "runs"):
                Path(name, folder).mkdir(parents=True)
            for file, source in box.files.items():
                shutil.copy(source, Path(name, "keys", file))
            output("chown", "-R", "10001", name)

    def inside(self, name, command=None):
        box = self.boxes[name]
        shared = {"/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sys", "/usr", sys.base_prefix, sys.prefix, ROOT}
        variables = [f"--unset={variable}" for variable in SECRETS if variable not in box.variables]
        variables.append("SHARED=" + " ".join(sorted(str(path) for path in shared if Path(path).exists())))
        return ["env", *variables, "unshare", "--mount", "sh", "-ec", CONTAINER, "sh", name, *(command or box.command)]

    def start(self, name, **options):
        return self.hosts.start(name, *self.inside(name), **options)

    def healthy(self):
        probes = ([*self.hosts.on(name), *self.inside(name, box.probe)] for name, box in self.boxes.items())
        return [not run(*probe).returncode for probe in probes]

    def train(self):
        return last_hash(output(*self.hosts.on("learner"), *self.inside("learner")))


@CONTAINERS
def test_the_exact_commands_train_and_resume_without_root(engine, hosts, keys, calm):
    containers = Containers(hosts, engine, "CartPole-v1", RUN)
    assert not any(containers.healthy())
    started = {name: containers.start(name) for name in containers.boxes}
    until(lambda: all(containers.healthy()) and len(metrics(f"learner/{FOLDER}")) > 3, 120)
    started["learner"].kill()
    assert len(metrics(f"learner/{FOLDER}")) < RUN["iterations"]
    assert containers.train() == calm


@CONTAINERS
def test_containers_have_ranks_torch_in_workers_and_a_redis_of_the_users(engine, hosts, keys, calm_ranks, monkeypatch):
    containers = Containers(hosts, engine, "CartPole-v1", RANKS | {"redis": "redis://outside:6400"})
    own_redis(hosts, "outside", monkeypatch)
    for name in containers.boxes.keys() - {"learner"}:
        containers.start(name)
    assert containers.train() == calm_ranks


@CONTAINERS
def test_a_simulator_outside_the_containers_feeds_the_run(engine, hosts, keys, monkeypatch):
    monkeypatch.setenv("ROLLMQ_TOKEN", secrets.token_hex(16))
    containers = Containers(hosts, engine, None, EXTERNAL)
    for name in ("redis", "broker"):
        containers.start(name)
    simulator(hosts, "outside", "learner")
    assert containers.train() and len(metrics(f"learner/{FOLDER}")) == EXTERNAL["iterations"]


SLURM = """
ClusterName=test
SlurmctldHost=hub({hub})
SlurmUser=root
AuthInfo=socket={0}/munge,cred_expire=10
StateSaveLocation={0}
SlurmdSpoolDir={0}/%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=1
MailProg=/bin/true
KillOnBadExit=1
GresTypes=gpu
NodeName=hub NodeAddr={hub} CPUs=8 Gres=gpu:2
NodeName=one NodeAddr={one} CPUs=3
NodeName=two NodeAddr={two} CPUs=3
PartitionName=all Nodes=ALL Default=YES
PartitionName=small Nodes=one,two
"""


@pytest.fixture
def slurm(hosts, keys, short, monkeypatch):
    """Runs a command on a cluster of three nodes, of which `hub` has two make-believe GPUs."""
    hosts.connect("hub", "one", "two")
    (short / "slurm.conf").write_text(SLURM.format(short, **hosts.addresses))
    (short / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (short / "gres.conf").write_text("NodeName=hub Name=gpu File=/dev/zero,/dev/full\n")
    names = "".join(f"{address} {name}\n" for name, address in hosts.addresses.items())
    (short / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    monkeypatch.setenv("SLURM_CONF", str(short / "slurm.conf"))
    output("mungekey", "--keyfile", short / "key")
    files = [f"--{name}-file={short}/{name}" for name in ("key", "pid", "seed", "log")]
    hosts.start("hub", "munged", "--foreground", "--force", f"--socket={short}/munge", *files, **QUIET)
    until((short / "munge").exists)
    for node, daemon in [("hub", "slurmctld"), *((node, "slurmd") for node in hosts.addresses)]:
        script = f"hostname {node}; mount --bind {short}/hosts /etc/hosts; exec {daemon} -D"
        hosts.start(node, "unshare", "--uts", "--mount", "sh", "-ec", script, **QUIET)
    until(lambda: set(run(*hosts.on("hub"), "sinfo", "-Nho", "%t").stdout.split()) == {"idle"})

    def on_hub(*command):
        return output(*hosts.on("hub"), *command)

    yield on_hub
    on_hub("scancel", "--user=root")
    until(lambda: not on_hub("squeue", "-h"))


def completed(slurm):
    until(lambda: not slurm("squeue", "-h"), 300)
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", 1), Path("slurm-1.out").read_text()
    return last_hash(Path("slurm-1.out").read_text())


def advance():
    until(lambda done=len(metrics(FOLDER)): len(metrics(FOLDER)) > done + 3, 120)  # noqa: B008
    assert len(metrics(FOLDER)) < RUN["iterations"]


def test_slurm_runs_the_job_through_a_preemption_and_a_time_limit(slurm, calm):
    slurm(*shlex.split(deploy("slurm", "CartPole-v1", RUN)[1]))
    for restarts, command in enumerate((["scontrol", "requeue"], ["scancel", "--batch", "--signal=USR1"]), 1):
        advance()
        slurm(*command, 1)
        until(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", 1))
        assert f"Restarts={restarts}" in slurm("scontrol", "show", "job", 1)
    assert completed(slurm) == calm


def test_a_slurm_job_leaves_the_learner_its_cpus_and_outlives_a_workers_node(slurm, calm, tag):
    deploy("slurm", "CartPole-v1", RUN)
    slurm("sbatch", "--nodelist=hub,one,two", "job.sbatch")
    advance()
    assert sorted(one.environ()["SLURMD_NODENAME"] for one in commands(tag, "worker")) == ["one", "two"]
    slurm("scontrol", "update", "NodeName=one", "State=DOWN", "Reason=test")
    assert completed(slurm) == calm and "Restarts=0" in slurm("scontrol", "show", "job", 1)


def test_slurm_gives_gpus_to_the_learner_alone(slurm, calm):
    deploy("slurm", "CartPole-v1", RUN | {"device": "cuda"})
    Path("job.sbatch").write_text(Path("job.sbatch").read_text().replace("--device=cuda", ""))
    slurm("sbatch", "--partition=all", ":", "--partition=small", "job.sbatch")
    advance()
    learner, workers = slurm("scontrol", "--oneliner", "show", "job", 1).splitlines()
    assert {"NodeList=hub", "NumCPUs=3", "TresPerNode=gres:gpu:1"} <= set(learner.split())
    assert "Partition=small" in workers and "gpu" not in workers.partition("Command=")[0]
    slurm("scancel", "--batch", "--signal=USR1", "1+0")
    until(lambda: slurm("scontrol", "show", "job", 1).count("Restarts=1") == 2)

    def resumed(done=len(metrics(FOLDER))):  # noqa: B008
        slurm("scontrol", "update", "PartitionName=small", "State=UP")  # backfill rests while nothing changes
        return len(metrics(FOLDER)) > done

    until(resumed, 120)
    assert completed(slurm) == calm


def test_a_slurm_job_has_ranks_torch_in_workers_and_a_redis_of_the_users(slurm, hosts, calm_ranks, monkeypatch):
    own_redis(hosts, "two", monkeypatch)
    slurm(*shlex.split(deploy("slurm", "CartPole-v1", RANKS | {"redis": "redis://two:6400"})[1]))
    assert completed(slurm) == calm_ranks


def test_a_simulator_feeds_a_slurm_job(slurm, hosts, monkeypatch):
    monkeypatch.setenv("ROLLMQ_TOKEN", secrets.token_hex(16))
    slurm(*shlex.split(deploy("slurm", None, EXTERNAL)[1]))
    simulator(hosts, "two", "hub")
    until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", 1), 180)
    assert len(metrics(FOLDER)) == EXTERNAL["iterations"]


@pytest.fixture
def driver(hosts, keys, short, monkeypatch):
    """Writes a run's file for a Ray cluster of one node, and returns the command that starts it there."""
    hosts.connect("hub", "outside")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_TMPDIR", str(short))
    monkeypatch.setenv("RAY_ADDRESS", f"{(hub := hosts.addresses['hub'])}:6379")
    head = ["--head", "--block", "--num-cpus=2", f"--node-ip-address={hub}", "--object-store-memory=100000000"]
    hosts.start("hub", "ray", "start", *head, "--include-dashboard=false", "--disable-usage-stats")
    until(lambda: list(short.glob("ray/session_latest/sockets/raylet")), 120)
    return lambda env, settings: shlex.split(deploy("ray", env, settings)[1])


def test_ray_starts_killed_parts_again_and_leaves_each_worker_one_thread(driver, hosts, calm, tag):
    process = hosts.start("hub", *driver("CartPole-v1", RUN | {"workers": 1, "procs": 2}), stdout=subprocess.PIPE)
    advance()
    workers = [child for child in commands(tag, "worker")[0].children() if "rollmq.workers" in child.cmdline()]
    assert [worker.environ()["OMP_NUM_THREADS"] for worker in workers] == ["1", "1"]
    for word in ("worker", "broker"):
        commands(tag, word)[0].kill()
        advance()
    assert last_hash(process.communicate()[0].decode()) == calm and process.returncode == 0


def test_a_ray_driver_ends_when_its_workers_cannot_start(driver, hosts):
    done = run(*hosts.on("hub"), *driver("missing.py:make", RUN | {"wait": 3000}))
    assert done.returncode == 1 and "no workers left" in done.stderr and "missing.py" in done.stderr


def test_ray_has_ranks_torch_in_workers_and_a_redis_of_the_users(driver, hosts, calm_ranks, monkeypatch):
    own_redis(hosts, "outside", monkeypatch)  # whose password the cluster's own environment lacks
    command = driver("CartPole-v1", RANKS | {"redis": f"redis://{hosts.addresses['outside']}:6400"})
    assert last_hash(output(*hosts.on("hub"), *command)) == calm_ranks


def test_a_simulator_feeds_a_ray_driver(driver, hosts, monkeypatch):
    monkeypatch.setenv("ROLLMQ_TOKEN", secrets.token_hex(16))
    simulator(hosts, "outside", "hub")
    assert last_hash(output(*hosts.on("hub"), *driver(None, EXTERNAL)))
    assert len(metrics(FOLDER)) == EXTERNAL["iterations"]
