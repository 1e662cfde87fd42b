"""An env for the tests under Wine."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cart(gym.Env):
    """It only adds and multiplies, so it gives the same bits on every system. It notes its life in files.

    A step in slot 1 misbehaves once if it finds the file `fault`, which says how.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, slot, child=False):
        self.slot = slot
        self.note("built")
        if child and slot == 0:  # a simulator whose parent has ended, and which has lost its environment
            sleep = [sys.executable, "-S", "-c", "import time; time.sleep(600)", "simulator"]
            start = f"import subprocess; subprocess.Popen({sleep}, env={{'SYSTEMROOT': r'C:\\windows'}})"
            subprocess.run([sys.executable, "-S", "-c", start], check=True)

    def note(self, name):
        Path(f"{name}-{self.slot}-{os.getpid()}").touch()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.speed, self.t = self.np_random.random() - 0.5, 0.0, 0
        return np.float32([self.place, self.speed]), {}

    def step(self, action):
        if self.slot == 1 and (fault := Path("fault")).exists():
            how = fault.read_text()
            fault.unlink()
            self.misbehave(how)
        self.speed = 0.9 * self.speed + 0.1 * float(action[0])
        self.place, self.t = self.place + self.speed, self.t + 1
        return np.float32([self.place, self.speed]), -self.place * self.place, False, self.t == 20, {}

    def misbehave(self, how):
        if how == "hang":
            time.sleep(600)
        elif how == "hold the GIL":
            ctypes.PyDLL("kernel32").Sleep(600_000)
        elif how == "crash":  # in a thread of its own, since ctypes turns a fault in a call into an exception
            ctypes.windll.kernel32.CreateThread(None, None, ctypes.c_void_p(8), None, 0, None)
            time.sleep(600)
        elif how == "abort":
            os.abort()

    def close(self):
        self.note("closed")


def noted(name):
    """Each slot that has this note, with the pid of its process."""
    return {tuple(map(int, path.name.split("-")[1:])) for path in Path().glob(f"{name}-*")}
