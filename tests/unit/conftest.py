"""Here every run is in memory, and no test starts Redis, a broker or a worker."""

import gc
import logging
import signal
import sys
from types import SimpleNamespace

import pytest

from rollmq import _cli


@pytest.fixture(autouse=True, scope="module")
def fleet_in_memory():
    """`rollmq.train`, `rollmq.Sampler` and the commands get a fleet in memory, in a module's fixtures too."""
    from rollmq._api import startup  # late, as pytest's main process loads this file too
    from rollmq.workers.supervision import supervisor
    from support.memory_fleet import StartedInMemory

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "StartedSampler", StartedInMemory)
        patch.setattr(supervisor, "spawn", lambda *_: pytest.fail("A test that starts processes is no unit test."))
        yield


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """`run_cli("eval", "run", status=2)` runs a command in this process, and returns its `out` and `err`."""

    def run(*arguments, status=0):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
            # The command takes the process for its own.
            patch.setattr(sys, "argv", ["rollmq", *map(str, arguments)])
            patch.setattr(sys, "path", sys.path[:])
            patch.setattr(signal, "signal", lambda *_: None)
            patch.setattr(signal, "set_wakeup_fd", lambda *_, **__: None)
            patch.setattr(gc, "freeze", lambda: None)
            patch.setattr(logger, "handlers", [])
            patch.setattr(logger, "propagate", True)
            _cli.main()
        logger.setLevel(logging.NOTSET)
        out, err = capsys.readouterr()
        assert (stopped.value.code or 0) == status, err
        return SimpleNamespace(out=out, err=err)

    logger = logging.getLogger("rollmq")
    return run
