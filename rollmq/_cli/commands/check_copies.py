"""The part of `rollmq check` that runs two copies of an env in one process, which is this module run on its own."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import msgspec

from rollmq.brokers.system import inherited_file
from rollmq.schemas.errors import EnvError
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.pools import InlinePool
from rollmq.workers.supervision.launch_spec import EnvSource
from rollmq.workers.supervision.process_tree import (
    describe_exit,
    kill_process_tree,
    python_command,
    read_crash_report,
    spawn,
    write_stdin,
)
from rollmq.workers.supervision.watchdog import Watchdog
from rollmq.workers.user_code.shared_state import StateWatch
from rollmq.workers.user_code.side_by_side import play, try_copies, within

SECONDS = 0.4  # for one copy alone
ADVICE = "Give each env a process of its own, with --env-concurrency processes"
_Start = tuple[EnvSource, RunSpec, tuple[Task, ...]]


def copies_problem(start: _Start, tree_tag: str, timeout: float) -> str:
    """What goes wrong with two copies, if anything does."""
    with tempfile.TemporaryFile() as answer:
        tag = f"{tree_tag}copies/"
        process = spawn(python_command(__name__, str(answer.fileno())), tag, runs_envs=True, pass_fds=[answer.fileno()])
        try:
            write_stdin(process, msgspec.msgpack.encode(start))
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            return f"two copies in one process did not finish in {timeout:.0f} s. {ADVICE}"
        finally:
            kill_process_tree(tag, [process.pid])
            process.wait()
        problem = read_crash_report(answer)
    return f"a process with two copies {describe_exit(status)}. {ADVICE}" if status else problem


def _find_problem(source: EnvSource, spec: RunSpec, tasks: tuple[Task, ...]) -> str:
    factory, watchdog = source.factory(), Watchdog()
    watch = StateWatch(factory, spec, partial(try_copies, factory, spec, watchdog, seconds=SECONDS), always_try=True)
    try:
        play(InlinePool(factory, spec, watchdog, watch), spec, tasks, 2, within(SECONDS))
    except EnvError as error:
        problem = str(error).partition("\n")[0].replace("The env", "beside another, the env", 1)
        return problem if "--env-concurrency" in problem else f"{problem}. {ADVICE}"
    return "; ".join(watch.verdict().inexact_causes)


if __name__ == "__main__":
    answer_fd = inherited_file(int(sys.argv[1]))
    os.write(answer_fd, _find_problem(*msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Start)).encode())
    os._exit(0)  # an env's threads must not keep it alive
