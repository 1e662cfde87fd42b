"""Envs whose memory grows with each step."""

import os
import time
from pathlib import Path

import gymnasium as gym

LEAK_BYTES = 500_000
kept_by_the_process = []


class Leaking(gym.Wrapper):
    """CartPole that keeps half a megabyte at each step: itself, or with `in_process` where closing it frees nothing."""

    def __init__(self, pids, in_process=False, seconds=0.001):
        Path(pids, str(os.getpid())).touch()
        super().__init__(gym.make("CartPole-v1"))
        self.kept, self.seconds, self.itself = kept_by_the_process if in_process else [], seconds, self

    def step(self, action):
        self.kept.append(b"x" * LEAK_BYTES)
        time.sleep(self.seconds)
        return super().step(action)
