"""The gateway: a worker whose steps come from simulators that own their loop."""
