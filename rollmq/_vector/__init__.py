"""Vector envs whose sub-envs run on workers."""
