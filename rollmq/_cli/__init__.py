"""The `rollmq` command."""

from rollmq._cli.app import main

__all__ = ["main"]
