"""The files of `rollmq deploy`, given to real engines in a network namespace. Run with `-m engines`, as root."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

import rollmq
from rollmq._cli.commands.deploy import deploy
from support.paths import ROOT
from support.processes import until
from support.training import metrics

pytestmark = [pytest.mark.engines, pytest.mark.timeout(600)]
RUN = {"envs": 4, "horizon": 32, "iterations": 150, "set": {"epochs": 2}, "checkpoint_seconds": 0}
FOLDER = "runs/rollmq-default"
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return rollmq.train("CartPole-v1", workers=1, out=tmp_path_factory.mktemp("calm") / "run", **RUN).weights_sha256


@pytest.fixture(autouse=True)
def path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.fixture
def short():
    """A folder whose path is short enough for Unix sockets."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def output(*command):
    done = run(*command)
    assert done.returncode == 0, done.stderr
    return done.stdout


def last_hash(text):
    return json.loads([line for line in text.splitlines() if "weights_sha256" in line][-1])["weights_sha256"]


def test_compose_accepts_its_file(keys):
    deploy("compose", "CartPole-v1", {"env_args": {"k": "$HOME"}, "device": "cuda", "workers": 3})
    services = json.loads(output("docker-compose", "config", "--format", "json"))["services"]
    assert services["worker"]["deploy"]["replicas"] == 3 and '--env-arg=k="$$HOME"' in services["learner"]["command"]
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
    Path("loose.yaml").write_text(text.replace("runAsNonRoot: true", "runAsNonRoot: false"))
    assert "violate PodSecurity" in run(*kubectl, "apply", "-f", "loose.yaml").stderr


# A read-only root with this machine's programs, the role's own /keys, /tmp and /runs, and no privileges.
CONTAINER = """
box=$1; shift
mount -t tmpfs -o mode=755 none "$box/root"
for path in $SHARED; do mkdir -p "$box/root$path"; mount --rbind -o ro "$path" "$box/root$path"; done
for path in keys tmp runs; do mkdir "$box/root/$path"; mount --bind "$box/$path" "$box/root/$path"; done
mount --bind hosts "$box/root/etc/hosts"
HOME=/tmp USER=rollmq exec chroot --userspec 10001:10001 "$box/root" "$@"
"""


def containers(engine):
    """Each role's host name, command, secret files and probe."""
    steps = deploy(engine, "CartPole-v1", RUN)
    if engine == "compose":
        for role, one in yaml.safe_load(Path("compose.yaml").read_text())["services"].items():
            yield role, role, one["command"], [s["source"] for s in one["secrets"]], one["healthcheck"]["test"][1:]
        return
    files = {words[4]: [word.split("=")[1] for word in words[5:]] for words in map(shlex.split, steps[1:-1])}
    for one in yaml.safe_load_all(Path("kubernetes.yaml").read_text()):
        if pod := one["spec"].get("template", {}).get("spec"):
            (box,), secret = pod["containers"], pod["volumes"][0]["secret"]["secretName"]
            check = box["livenessProbe"]
            port = check.get("tcpSocket", {}).get("port")
            probe = ["bash", "-c", f": </dev/tcp/127.0.0.1/{port}"] if port else check["exec"]["command"]
            yield box["name"], one["metadata"]["name"], box["command"], files[secret], probe


@pytest.mark.parametrize("engine", ["compose", "kubernetes"])
def test_the_exact_commands_train_and_resume_without_root(engine, hosts, keys, calm, monkeypatch):
    parts = {role: rest for role, *rest in containers(engine)}
    hosts.connect(*parts)
    Path("hosts").write_text("".join(f"{hosts.addresses[role]} {part[0]}\n" for role, part in parts.items()))
    shared = {"/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sys", "/usr", sys.base_prefix, sys.prefix, ROOT}
    monkeypatch.setenv("SHARED", " ".join(sorted(str(path) for path in shared if Path(path).exists())))
    for role, (_, _, files, _) in parts.items():
        for name in ("root", "keys", "tmp", "runs"):
            Path(role, name).mkdir(parents=True)
        for name in files:
            shutil.copy(keys / name, Path(role, "keys"))
        output("chown", "-R", "10001", role)

    def inside(role, command):
        return ["unshare", "--mount", "sh", "-ec", CONTAINER, "sh", role, *command]

    def healthy():
        return [not run(*hosts.on(role), *inside(role, part[3])).returncode for role, part in parts.items()]

    assert not any(healthy())
    started = {role: hosts.start(role, *inside(role, part[1])) for role, part in parts.items()}
    until(lambda: all(healthy()) and len(metrics(f"learner/{FOLDER}")) > 3, 120)
    started["learner"].kill()
    assert len(metrics(f"learner/{FOLDER}")) < RUN["iterations"]
    assert last_hash(output(*hosts.on("learner"), *inside("learner", parts["learner"][1]))) == calm


SLURM = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={0}/munge,cred_expire=10
StateSaveLocation={0}
SlurmdSpoolDir={0}
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
MailProg=/bin/true
NodeName=localhost CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def test_slurm_runs_the_job_through_a_preemption_and_a_time_limit(hosts, keys, calm, short, monkeypatch):
    hosts.connect("hub")
    (short / "slurm.conf").write_text(SLURM.format(short))
    (short / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    monkeypatch.setenv("SLURM_CONF", str(short / "slurm.conf"))
    output("mungekey", "--keyfile", short / "key")
    files = [f"--{name}-file={short}/{name}" for name in ("key", "pid", "seed", "log")]
    hosts.start("hub", "munged", "--foreground", "--force", f"--socket={short}/munge", *files, **QUIET)
    until((short / "munge").exists)
    for daemon in ("slurmctld", "slurmd"):
        hosts.start("hub", "unshare", "--uts", "sh", "-c", f"hostname localhost; exec {daemon} -D")
    on = hosts.on("hub")
    until(lambda: "idle" in run(*on, "sinfo").stdout)

    output(*on, *shlex.split(deploy("slurm", "CartPole-v1", RUN)[1]))
    for restarts, command in enumerate((["scontrol", "requeue"], ["scancel", "--batch", "--signal=USR1"]), 1):
        until(lambda done=len(metrics(FOLDER)): len(metrics(FOLDER)) > done + 3, 120)  # noqa: B008
        output(*on, *command, 1)
        until(lambda: "JobState=PENDING" in output(*on, "scontrol", "show", "job", 1))
        assert f"Restarts={restarts}" in output(*on, "scontrol", "show", "job", 1)
        assert len(metrics(FOLDER)) < RUN["iterations"]
    until(lambda: "JobState=COMPLETED" in output(*on, "scontrol", "show", "job", 1), 180)
    assert last_hash(Path("slurm-1.out").read_text()) == calm


def test_a_ray_cluster_runs_the_fleet(hosts, keys, calm, short, monkeypatch):
    hosts.connect("hub")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_TMPDIR", str(short))
    monkeypatch.setenv("RAY_ADDRESS", f"{(hub := hosts.addresses['hub'])}:6379")
    head = ["--head", "--block", "--num-cpus=2", f"--node-ip-address={hub}", "--object-store-memory=100000000"]
    hosts.start("hub", "ray", "start", *head, "--include-dashboard=false", "--disable-usage-stats")
    until(lambda: list(short.glob("ray/session_latest/sockets/raylet")), 120)
    assert last_hash(output(*hosts.on("hub"), *shlex.split(deploy("ray", "CartPole-v1", RUN)[1]))) == calm
    assert len(metrics(FOLDER)) == RUN["iterations"]
