"""The Python client for external simulators."""
