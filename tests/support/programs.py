"""Runs other projects' programs to their end."""

import subprocess


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL)


def output(*command):
    done = run(*command)
    assert done.returncode == 0, done.stderr
    return done.stdout
