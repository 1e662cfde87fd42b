"""Small envs with known answers and chosen faults."""

import ctypes
import os
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """The observation is the step within the episode, and each step pays 1."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=4):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == self.length, False, {}

    def observe(self):
        return np.array([self.t], np.float32)


def counter(observe=None, step=None, observation_space=None, action_space=None, length=4):
    """A factory of Counters with parts replaced."""
    parts = {"observe": observe, "step": step, "observation_space": observation_space, "action_space": action_space}
    kind = type("Changed", (Counter,), {name: part for name, part in parts.items() if part is not None})
    return lambda: kind(length)


NESTED = spaces.Dict(
    [
        ("move", spaces.Box(-1, 1, (2,), np.float32)),
        ("pick", spaces.Discrete(3, start=-1)),
        ("more", spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([2, 5], start=[1, 0])])),
        ("deep", spaces.Dict({"dial": spaces.Box(0, 9, (), np.int32), "wide": spaces.Box(-2, 2, (1, 2), np.float64)})),
    ]
)


class Echo(Counter):
    """Shows the last action as its observation."""

    observation_space = action_space = NESTED

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        NESTED.seed(int(self.np_random.integers(1000)))
        return NESTED.sample(), {}

    def step(self, action):
        assert NESTED.contains(action), action
        return action, *super().step(action)[1:]


class FaultyCartPole(gym.Wrapper):
    """CartPole that notes its life in `folder`, and can misbehave at one step of its slot's first env."""

    def __init__(self, folder, slot, fault="", at=30, times=1, seconds=0.0, child=False, noise=False, replayable=True):
        super().__init__(gym.make("CartPole-v1"))
        self.folder, self.slot, self.fault, self.at, self.times = Path(folder), slot, fault, at, times
        self.seconds, self.noise, self.replayable, self.steps = seconds, noise, replayable, 0
        self.note("built")
        if child:
            for detached in (False, True):
                command = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
                self.note("child", subprocess.Popen(command, start_new_session=detached).pid)
        self.misbehave("build")

    def note(self, name, value=None):
        with (self.folder / name).open("a") as file:
            file.write(f"{value or f'{self.slot}:{os.getpid()}'}\n")

    def misbehave(self, call):
        where, _, how = self.fault.partition(":")
        if where != call or (call == "step" and self.steps != self.at) or (self.slot != 1 and call != "build"):
            return
        if len(notes(self.folder, "faults")) >= self.times:
            return
        self.note("faults")
        if how == "segfault":
            ctypes.string_at(0)
        if how == "hang":
            time.sleep(600)
        if how == "hold the GIL":
            ctypes.PyDLL(None).sleep(4)
            return
        if how == "exit":
            os._exit(3)
        raise RuntimeError("the wing came off")

    def reset(self, **options):
        self.misbehave("reset")
        return super().reset(**options)

    def step(self, action):
        self.steps += 1
        self.misbehave("step")
        time.sleep(self.seconds)
        obs, *rest = super().step(action)
        return (obs + np.float32(np.random.default_rng().normal(0, 1e-3)) if self.noise else obs), *rest

    def close(self):
        self.note("closed")


def notes(folder, name):
    path = Path(folder) / name
    return path.read_text().split() if path.exists() else []


class Unpicklable(Counter):
    def __init__(self, length=4):
        super().__init__(length)
        self.database, self.pair = sqlite3.connect(":memory:"), socket.socketpair()

    def observe(self):
        assert "torch" not in sys.modules
        self.pair[0].send(b".")
        self.pair[1].recv(1)
        return np.array(self.database.execute("select ?", [self.t]).fetchone(), np.float32)


def pong():
    env = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def either():
    env = Counter()
    env.observation_space = spaces.Dict(
        {"inner": spaces.Tuple([spaces.Discrete(2), spaces.OneOf([spaces.Discrete(2)])])}
    )
    return env


class OutOfBounds(Counter):
    observation_space = spaces.Box(0, 2, (1,), np.float32)

    def close(self):
        raise OSError("stuck")


class Remembers(Counter):
    """Keeps state across a seeded reset."""

    resets = 0

    def reset(self, **options):
        self.resets += 1
        return super().reset(**options)

    def observe(self):
        return np.array([self.resets], np.float32)


class StepLogger(Counter):
    """Slow, and notes each step that it has made."""

    def step(self, action):
        time.sleep(0.02)
        with open("steps", "a") as file:
            file.write("step\n")
        return super().step(action)


def costly(seconds=0.005):
    return counter(step=lambda self, action: time.sleep(seconds) or Counter.step(self, action))()
