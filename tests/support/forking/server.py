"""Imports what is slow to import, and then forks a program for each launcher that connects."""

import atexit
import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import traceback
import types

SLIM = (
    "gymnasium.envs.classic_control",
    "rollmq.brokers.data.proxy",
    "rollmq.workers.gateway.source",
    "rollmq.workers.service",
)
FULL = (
    "rollmq._api.sampler",
    "rollmq._cli.commands.evaluate",
    "rollmq._cli.commands.fleet",
    "rollmq._cli.commands.sample",
    "rollmq._cli.commands.train",
    "rollmq._serve.server",
    "torch._dynamo",  # which torch's optimisers and DistributedDataParallel import
    "torch.onnx",
)


def serve(listener):
    """Returns only in a fork, with its launcher's request. The server itself ends when its stdin does."""
    pids, launchers = {}, {}  # each by a file that becomes readable when the program ends
    while True:
        ready = select.select([sys.stdin, listener, *pids, *launchers.values()], [], [])[0]
        if sys.stdin in ready:
            os._exit(0)
        for ended in [file for file in pids if file in ready or launchers[file] in ready]:
            if ended not in ready:  # its launcher was killed
                os.kill(pids[ended], signal.SIGKILL)
            with launchers.pop(ended) as launcher:
                tell(launcher, os.waitstatus_to_exitcode(os.waitpid(pids.pop(ended), 0)[1]))
            os.close(ended)
        if listener in ready:
            launcher = listener.accept()[0]
            request, files, _, _ = socket.recv_fds(launcher, 1 << 20, 64)
            if not request:
                launcher.close()
                continue
            if not (pid := os.fork()):
                for file in (listener, launcher, *launchers.values()):
                    file.close()
                for file in pids:
                    os.close(file)
                return files, *marshal.loads(request)
            for file in files:
                os.close(file)
            ended = os.pidfd_open(pid)
            pids[ended], launchers[ended] = pid, launcher
            tell(launcher, pid)


def tell(launcher, number):
    with contextlib.suppress(ConnectionError):
        launcher.send(b"%d" % number)


def parent_of(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as file:
        return int(file.read().rpartition(")")[2].split()[1])
    return 1


def take_over(files, numbers, environment, folder, launcher):
    """Makes this fork what a process started in the launcher's place would be."""
    os.setsid()
    os.getppid = lambda: parent_of(launcher)  # workers and reapers watch for their parent's death
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    sys.stdin, sys.stdout, sys.stderr = (open(fd, mode, 1, closefd=False) for fd, mode in enumerate("rww"))  # noqa: SIM115
    sys.modules["numpy.random"].seed()
    if torch := sys.modules.get("torch"):
        torch.seed()


def run(words, safe_path):
    """As `python -m`, `python -c` and `python FILE` do."""
    if not safe_path:
        sys.path.insert(0, {"-m": os.getcwd(), "-c": ""}.get(words[0], os.path.dirname(os.path.realpath(words[0]))))
    if words[0] == "-m":
        sys.argv = list(words[1:])
        if not hasattr(sys.modules.get(words[1]), "__path__"):
            sys.modules.pop(words[1], None)  # or runpy warns that it has been imported
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(words[1], vars(main))
    else:
        sys.argv = list(words)
        runpy.run_path(os.path.abspath(words[0]), run_name="__main__")


def status_of(words, safe_path):
    try:
        run(words, safe_path)
    except SystemExit as stop:
        if not isinstance(stop.code, str):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def leave(status):
    """Skips the half second in which the interpreter takes its modules apart."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status())


def main(launchers):
    status = 1
    atexit.register(leave, lambda: status)  # first, so that it runs after the program's threads and its own hooks
    for name in SLIM:
        importlib.import_module(name)
    kind = "full" if os.fork() else "slim"
    for name in FULL if kind == "full" else ():
        importlib.import_module(name)
    sys.executable = os.path.join(launchers, "python")  # so that the programs' own children are forked too
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(os.path.join(launchers, kind))
    listener.listen()
    gc.freeze()  # or each fork's first collection would copy all of its memory
    print(os.getpid(), flush=True)
    files, words, safe_path, environment, folder, launcher, numbers = serve(listener)
    take_over(files, numbers, environment, folder, launcher)
    status = status_of(words, safe_path)


if __name__ == "__main__":
    main(sys.argv[1])
