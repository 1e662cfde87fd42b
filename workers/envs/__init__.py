"""Building users' envs, adapting each env API, and running envs inline, in threads or in subprocesses."""
