"""Stands in for `python`, or for one of its scripts, while server.py runs the program. It imports little."""

import marshal
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGCONT, signal.SIGVTALRM)
SLIM_MODULES = ("rollmq.brokers", "rollmq.workers")


def open_files():
    """Without the one through which they were listed."""
    return [int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{name}")]


def main(path, *arguments):
    folder, name = os.path.split(path)
    if name != "python":
        arguments = (os.path.join(os.path.dirname(sys.executable), name), *arguments)
    words = arguments[1:] if arguments[:1] in (("-P",), ("-u",)) else arguments
    if not words or (words[0].startswith("-") and words[0] not in ("-m", "-c")):  # options that a fork cannot take
        os.execv(sys.executable, [sys.executable, *arguments])

    files = open_files()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(
            os.path.join(folder, "slim" if words[0] == "-m" and words[1].startswith(SLIM_MODULES) else "full")
        )
        request = words, arguments[0] == "-P", dict(os.environ), os.getcwd(), os.getpid(), files
        socket.send_fds(server, [marshal.dumps(request)], files)
        pid = int(server.recv(16))
        with open("/proc/self/comm", "w") as title:  # for `program_pid`
            title.write(f"forked:{pid}")

        def pass_on(number, _):
            if os.path.exists(f"/proc/{pid}"):
                os.kill(pid, number)

        for number in PASSED_ON:
            signal.signal(number, pass_on)
        status = int(server.recv(16))
    if status < 0:
        if -status in PASSED_ON:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv)
