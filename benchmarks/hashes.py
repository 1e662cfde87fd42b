"""Prints, as JSON, the hashes of what varied short runs produce. It uses only the public API, so any release runs it.

`benchmarks/regression.py` compares this output between two revisions. Arguments choose some of the runs by name.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow as pa

import rollmq

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
SMALL = {"envs": 4, "horizon": 32, "iterations": 4, "workers": 2}
GOALS = [{"goal": [0.3, 0.1]}, {"goal": [-0.2, 0.4]}]


class EverySpace(gym.Env):
    """Has each kind of space in its observation and in its action."""

    observation_space = action_space = gym.spaces.Dict(
        move=gym.spaces.Box(-1, 1, (2,), np.float32),
        pick=gym.spaces.Discrete(3, start=-1),
        more=gym.spaces.Tuple([gym.spaces.MultiBinary([2, 2]), gym.spaces.MultiDiscrete([2, 5], start=[1, 0])]),
        dial=gym.spaces.Box(0, 9, (), np.int32),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, float(action["move"].sum() + action["pick"]), self.np_random.random() < 0.1, False, {}


def example(name):
    return str(EXAMPLES / name)


RUNS = {
    "ppo": ("CartPole-v1", {}),
    "ppo, lag": ("CartPole-v1", {"lag": 2}),
    "ppo, threads and flushes": ("Pendulum-v1", {"env_concurrency": "threads", "flush_every_iteration": True}),
    "ppo, whole episodes": ("CartPole-v1", {"episodes_per_iteration": 10}),
    "ppo, torch in workers": ("CartPole-v1", {"worker_device": "cpu", "workers": 1}),
    "a2c": ("Acrobot-v1", {"algo": "a2c", "max_episode_steps": 50}),
    "impala": ("CartPole-v1", {"algo": "impala", "lag": 1, "set": {"lr": 3e-3, "normalise_obs": True}}),
    "dqn": ("CartPole-v1", {"algo": "dqn", "set": {"warmup": 100, "target_every": 5}}),
    "sac": ("Pendulum-v1", {"algo": "sac", "set": {"warmup": 300}}),
    "maml": (
        example("navigation.py:Navigation"),
        {"algo": "maml", "tasks": GOALS, "iterations": 2, "max_episode_steps": 10},
    ),
    "a user's algorithm": ("CartPole-v1", {"algo": example("reinforce.py")}),
    "gru": (example("memory.py:Recall"), {"set": {"recurrent": "gru"}}),
    "lstm, lag": ("CartPole-v1", {"set": {"recurrent": "lstm"}, "lag": 1}),
    "agents with two policies": (example("spread.py:spread"), {"agent_policies": {"agent_0": "one", "*": "rest"}}),
    "self-play": (example("tictactoe.py:tictactoe"), {"self_play": 1}),
    "vector env": (example("vector.py:factory"), {"envs": 8, "envs_per_instance": 4}),
    "batched simulator": (example("entangled.py:factory"), {"envs": 8, "envs_per_instance": 4}),
    "masks and info": (example("masks.py:factory"), {"info_keys": ["distance"]}),
    "every kind of space": (f"{Path(__file__).resolve()}:EverySpace", {}),
}


def short_hash(data):
    return hashlib.sha256(data).hexdigest()[:16]


def batches_hash(folder, policies):
    sink = pa.BufferOutputStream()
    for policy in policies:
        for batch in rollmq.read(folder, policy):
            with pa.ipc.new_stream(sink, batch.table.schema) as writer:
                writer.write_table(batch.table)
    return short_hash(sink.getvalue().to_pybytes())


def metrics_hash(folder):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return short_hash(json.dumps([line | {"steps_per_second": None} for line in lines]).encode())


def hashes(env, settings):
    policies = sorted(set(settings.get("agent_policies", {}).values())) or [None]
    with tempfile.TemporaryDirectory() as out:
        result = rollmq.train(env, **SMALL | settings, record=True, out=out)
        folder = Path(out)
        return {
            "weights_sha256": result.weights_sha256,
            "batches": batches_hash(folder, policies),
            "metrics": metrics_hash(folder),
            "onnx": short_hash(b"".join(path.read_bytes() for path in sorted(folder.glob("*.onnx")))),
        }


if __name__ == "__main__":
    print(json.dumps({name: hashes(*RUNS[name]) for name in sys.argv[1:] or RUNS}))
