"""Envs that misbehave, or that care where they run. They tell of what happens by files in the working directory."""

import os
import signal
import sqlite3
import threading
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

from support.envs.batched import Counter


def first_time(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Nested(Counter):
    """Its results depend on the exact types of its actions, and its `info` holds things that are no data."""

    observation_space = spaces.Dict(
        seen=spaces.Tuple([Counter.observation_space, spaces.Box(0, 255, (2, 3), np.uint8)]),
        types=spaces.MultiBinary(2),
        slot=spaces.Discrete(8),
    )
    action_space = spaces.Dict(pick=spaces.Discrete(3), push=spaces.Tuple([spaces.Box(-1, 1, (2,))]))

    def __init__(self, slot):
        super().__init__(0)
        self.slot, self.types = slot, [1, 1]

    def step(self, action):
        self.types = [type(action["pick"]) is np.int64, type(action["push"]) is tuple]
        return super().step((action["push"][0] * action["pick"] / 7).sum())

    def show(self, action):
        image = np.arange(6, dtype=np.uint8).reshape(3, 2).T + self.t
        return {"seen": (super().show(action), image), "types": self.types, "slot": self.slot}

    def info(self):
        return super().info() | {"lock": threading.Lock()}


class Gated(Counter):
    """Slot 0's second reset returns only after slot 1 has taken 20 steps. SQLite insists on one thread."""

    def __init__(self, slot):
        super().__init__(2)
        self.slot, self.steps, self.database = slot, 0, sqlite3.connect(":memory:")
        Path(f"place-{slot}").write_text(f"{os.getpid()} {threading.get_ident()}")

    def reset(self, **options):
        self.database.execute("select 1")
        while self.slot == 0 and self.steps == 2 and not Path("gate").exists():
            time.sleep(0.005)
        return super().reset(**options)

    def step(self, action):
        self.database.execute("select 1")
        self.steps += 1
        if self.slot == 1 and self.steps == 20:
            Path("gate").touch()
        return super().step(action)

    def close(self):
        self.database.close()
        Path(f"closed-{self.slot}").touch()


class Fragile(Counter):
    """Once in a run, slot 1 dies of a segfault and slot 2 hangs."""

    def __init__(self, slot):
        super().__init__(0)
        self.slot, self.steps = slot, 0
        with Path("builds").open("a") as file:
            file.write(f"{slot}\n")

    def step(self, action):
        self.steps += 1
        if self.steps == 7 and self.slot == 1 and first_time("crashed"):
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.steps == 8 and self.slot == 2 and first_time("hung"):
            time.sleep(1000)
        return super().step(action)


class Broken(Counter):
    def step(self, action):
        raise ValueError("no fuel")
