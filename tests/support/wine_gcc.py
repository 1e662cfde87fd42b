"""Stands in for MinGW's gcc.exe under Wine. It hands its arguments to the same compiler as built for Linux."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    words = shlex.join(word.replace("\\", "/").replace("Z:/", "/") for word in sys.argv[1:])
    name = f"gcc-{os.getpid()}-{time.time_ns()}"
    script = f"PATH=/usr/bin; x86_64-w64-mingw32-gcc {words} >{name}.log 2>&1; echo $? >{name}; mv {name} {name}.status"
    Path(f"{name}.sh").write_bytes(script.encode())
    with contextlib.suppress(OSError):  # Wine starts a program of Linux, but cannot wait for it
        subprocess.run([r"Z:\bin\sh", f"{name}.sh"], executable=r"Z:\bin\sh")
    deadline = time.monotonic() + 300
    while not (status := Path(f"{name}.status")).exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    print(Path(f"{name}.log").read_text())
    sys.exit(int(status.read_text()))
