"""Making experience: envs, the rollout loop, inference and the supervisor. No torch. Private to rollmq."""
