"""Runs Gymnasium's or Stable-Baselines3's own tests of vector envs, with rollmq's class in place of theirs.

Give it a clone of either repository. Only the tests that build such a vector env are counted.
"""

import argparse
import collections
import contextlib
import os
import re
import sys
from pathlib import Path

import gymnasium
import pytest

import rollmq

# By the first pattern that fits a file. Where tests compare two classes, the other one stays as the reference.
REPLACED = {
    r"vector/test_(async_vector_env|autoreset_mode|observation_mode|vector_env|vector_env_info)\.py": "AsyncVectorEnv",
    r"vector/test_(sync_vector_env|vector_wrapper)\.py|wrappers/vector/test_\w+\.py": "SyncVectorEnv",
    r"test_vec_envs\.py": "SubprocVecEnv",
    r"test_vec_(check_nan|monitor|normalize)\.py": "DummyVecEnv",
}
built = []


def stand_in(name, concurrency):
    """It drops the keywords that only say how the original starts its processes and moves its arrays."""

    class StandIn(rollmq.VectorEnv if name.endswith("VectorEnv") else rollmq.SB3VecEnv):
        def __init__(self, env_fns, shared_memory=None, copy=None, context=None, start_method=None, **keywords):
            sys.modules["__main__"].built.append(self)  # as a global, the list would go to the workers with this class
            super().__init__(list(env_fns), workers=1, env_concurrency=concurrency, **keywords)

    return StandIn


def replace(name, concurrency):
    if name.endswith("VectorEnv"):
        modules = [gymnasium.vector]
    else:
        from stable_baselines3.common import env_util, vec_env

        modules = [vec_env, env_util] if name == "DummyVecEnv" else [vec_env]
    replacement = stand_in(name, concurrency)
    for module in modules:
        setattr(module, name, replacement)


class Counter:
    def __init__(self):
        self.outcomes = collections.Counter()

    def pytest_collection_modifyitems(self, items):
        """Leaves out the cases for the reference class, and those without shared memory, which would be repeats."""
        unwanted = r"shared_memory(': |=)False|sync_vector_env\.SyncVectorEnv"
        parameters = [repr(item.callspec.params) if hasattr(item, "callspec") else "" for item in items]
        pairs = zip(items, parameters, strict=True)
        items[:] = [item for item, text in pairs if not re.search(unwanted, text)]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and built:
            self.outcomes[report.outcome] += 1
            if report.failed:
                print(f"\n{report.nodeid}: {report.longrepr.reprcrash.message!r:.300}", flush=True)
        while report.when == "teardown" and built:
            with contextlib.suppress(AttributeError):  # its start has failed
                built.pop().close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("replaced", choices=REPLACED.values())
    parser.add_argument("--env-concurrency", default="none")
    options, for_pytest = parser.parse_known_args()
    os.chdir(options.clone)
    (pattern,) = (pattern for pattern, name in REPLACED.items() if name == options.replaced)
    files = [str(file) for file in sorted(Path("tests").rglob("*.py")) if re.fullmatch(f"tests/({pattern})", str(file))]
    sys.path.append(os.getcwd())
    replace(options.replaced, options.env_concurrency)
    pytest.main([*files, "-q", "--tb=line", "--no-summary", *for_pytest], [counter := Counter()])
    print("With rollmq's class:", dict(counter.outcomes))


if __name__ == "__main__":
    main()
