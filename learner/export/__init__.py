"""Turning a torch module into bytes that workers, or other programs, can run."""
