#!/bin/bash
#SBATCH --job-name=rollmq-sample
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
#SBATCH --ntasks=5
#SBATCH --cpus-per-task=1
#SBATCH --mincpus=3
#SBATCH --no-kill

# All nodes must see this folder, and have rollmq on their PATH. The first runs all that is not a worker.
keys=$(realpath -- keys)
port=$((20000 + SLURM_JOB_ID % 4000 * 3))
redis=rediss://$(hostname):$port

redis-server "$keys/redis.conf" --dir "$keys" --tls-port "$port" --loglevel warning &
rollmq broker --run=sample --connect-timeout=300 \
  --redis="$redis" --keys="$keys" --bind="0.0.0.0:$((port + 1))" &
srun --distribution=block --cpus-per-task=1 --no-kill --kill-on-bad-exit=0 --wait=0 \
  sh -c '[ "$SLURM_PROCID" -lt 3 ] || exec "$@"' worker \
  rollmq worker CartPole-v1 --procs=1 --run=sample --connect-timeout=300 \
  --redis="$redis" --keys="$keys" &
rollmq train CartPole-v1 --envs=32 --lag=1 --steps=200000 --workers=0 --resume --json --run=sample --connect-timeout=300 \
  --redis="$redis" --keys="$keys" --out=runs/rollmq-sample &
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
