"""Making experience: envs, the rollout loop, inference, gateways and supervision. It never imports torch."""
