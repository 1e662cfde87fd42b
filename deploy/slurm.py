"""A Slurm batch script."""

import shlex

from rollmq.deploy.deployment_spec import GRACE_SECONDS, DeploymentSpec

FILE = "job.sbatch"

_SCRIPT = """\
#!/bin/bash
#SBATCH --job-name={name}
#SBATCH --ntasks={deployment.workers}
#SBATCH --cpus-per-task={deployment.procs}
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@{grace}
{gpu}
# All nodes must see this folder, and have rollmq on their PATH. The first also runs Redis, the broker and the learner.
keys=$(realpath -- {keys})
port=$((20000 + SLURM_JOB_ID % 4000 * 3))
redis=rediss://$(hostname):$port

redis-server "$keys/redis.conf" --dir "$keys" --tls-port "$port" --loglevel warning &
{broker} \\
  --redis="$redis" --keys="$keys" --bind="0.0.0.0:$((port + 1))" &
srun --overlap --cpus-per-task={deployment.procs} {worker} \\
  --redis="$redis" --keys="$keys" &
{learner} \\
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


def steps(deployment: DeploymentSpec, file: str) -> list[str]:
    return [f"sbatch {file}"]


def render(deployment: DeploymentSpec) -> str:
    commands = {role: shlex.join(deployment.words(role)) for role in ("broker", "worker", "learner")}
    gpu = "#SBATCH --gpus-per-node=1\n" * deployment.gpu
    return _SCRIPT.format(
        deployment=deployment,
        name=deployment.name,
        grace=2 * GRACE_SECONDS,
        gpu=gpu,
        keys=shlex.quote(deployment.keys),
        **commands,
    )
