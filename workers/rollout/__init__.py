"""The rollout loop, which steps envs and turns their results into fragments of rows."""
