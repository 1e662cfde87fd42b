"""A Slurm batch script."""

import math
import shlex

from rollmq.deploy.deployment_spec import GRACE_SECONDS, DeploymentSpec, Part

FILE = "job.sbatch"
FIRST_PORT, PORTS = 20000, 12000

_SCRIPT = """\
#!/bin/bash
{directives}

# All nodes must see this folder, and have rollmq on their PATH. The first runs all that is not a worker.
keys=$(realpath -- {keys})
port=$(({first_port} + SLURM_JOB_ID % {blocks} * {block}))
{redis}
{fleet}{learner} \\
  --redis="$redis" --keys="$keys" --out=runs/{name} &
learner=$!

# Shortly before the time limit: save, and queue up again. After any requeue, the learner resumes.
trap 'again=1; kill $learner' USR1
trap 'kill $learner' TERM
while wait $learner; status=$?; kill -0 $learner 2>/dev/null; do :; done
kill $(jobs -p) 2>/dev/null
wait
if [ -n "$again" ] && [ $status != 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""
_REDIS = """\
redis=rediss://$(hostname):$port

redis-server "$keys/redis.conf" --dir "$keys" --tls-port "$port" --loglevel warning &"""


def steps(deployment: DeploymentSpec, file: str) -> list[str]:
    return [f"sbatch {file}"]


def render(deployment: DeploymentSpec) -> str:
    block = 1 + 2 * deployment.ranks  # Redis's port, and each broker's two
    return _SCRIPT.format(
        directives="\n".join(f"#SBATCH {option}" for option in _options(deployment)),
        keys=shlex.quote(deployment.keys),
        first_port=FIRST_PORT,
        blocks=PORTS // block,
        block=block,
        redis=f"redis={shlex.quote(deployment.redis)}\n" if deployment.redis else _REDIS,
        fleet=_brokers(deployment) + _workers(deployment),
        learner=shlex.join(deployment.on_host(Part("learner"))),
        name=deployment.name,
    )


def _options(deployment: DeploymentSpec) -> list[str]:
    options = [
        f"--job-name={deployment.name}",
        "--requeue",
        "--open-mode=append",
        f"--signal=B:USR1@{2 * GRACE_SECONDS}",
    ]
    gpus, cpus = deployment.resources("learner").gpus, _cpus_of_script(deployment)
    if idle := _idle_tasks(deployment):
        tasks = [f"--ntasks={idle + deployment.workers}", f"--cpus-per-task={deployment.procs}", f"--mincpus={cpus}"]
        return [*options, *tasks, "--no-kill"]
    options += ["--ntasks=1", f"--cpus-per-task={cpus}", *[f"--gpus-per-node={gpus}"] * bool(gpus)]
    if deployment.workers:
        options += ["hetjob", f"--ntasks={deployment.workers}", f"--cpus-per-task={deployment.procs}"]
        options += ["--gpus-per-task=1"] * deployment.worker_gpu
    return options


def _cpus_of_script(deployment: DeploymentSpec) -> int:
    return deployment.resources("learner").cpus + 1  # for Redis and the brokers


def _idle_tasks(deployment: DeploymentSpec) -> int:
    """The first tasks run no worker, and so leave their CPUs to the script.

    Only a heterogeneous job can have GPUs on some of its nodes, and its first component is the script's. Other jobs
    are not of that kind, because Slurm ends one when any of its nodes fails, even with --no-kill.
    """
    if deployment.gpu or deployment.worker_gpu or not deployment.workers:
        return 0
    return math.ceil(_cpus_of_script(deployment) / deployment.procs)


def _brokers(deployment: DeploymentSpec) -> str:
    return "".join(
        f"{shlex.join(deployment.on_host(part))} \\\n"
        f'  --redis="$redis" --keys="$keys" --bind="0.0.0.0:$((port + {1 + 2 * index}))" &\n'
        for index, part in enumerate(deployment.parts_of("broker"))
    )


def _workers(deployment: DeploymentSpec) -> str:
    if not deployment.workers:
        return ""
    idle, words = _idle_tasks(deployment), deployment.on_host(Part("worker"))
    srun = ["srun", "--distribution=block" if idle else "--het-group=1", f"--cpus-per-task={deployment.procs}"]
    srun += ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]  # whatever the cluster's defaults, the others go on
    task = f'[ "$SLURM_PROCID" -lt {idle} ] || exec "$@"' if idle else 'exec "$@"'
    name = "worker"
    if deployment.ranks > 1:  # the tasks take the ranks in turn
        words.remove(f"--run={deployment.run}")
        task, name = f'{task} --run="$0/$((SLURM_PROCID % {deployment.ranks}))"', deployment.run
    lines = [*map(shlex.join, (srun, ["sh", "-c", task, name], words)), '--redis="$redis" --keys="$keys" &\n']
    return " \\\n  ".join(lines)
