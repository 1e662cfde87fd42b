"""Stepping the fleet's envs one call at a time, for a caller that chooses the actions."""
