"""Envs that step when the learner says so, with the actions that it sends."""
