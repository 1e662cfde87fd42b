"""The memory of `rollmq.episodes` and `export --minari` on recordings of two sizes, and d3rlpy on an exported dataset.

It needs `pip install ".[minari]"`. d3rlpy pins another Gymnasium, so the script installs it in a venv of its own.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import gymnasium
import numpy as np
from common import command, finish, last_json

ROOT = Path(__file__).absolute().parent.parent
STEPS, FRAME, LENGTH = (16_384, 131_072), (84, 84), 200
# The docs' own program, with an evaluation after it.
OFFLINE = re.search(r"# offline.py\n(.*?)```", (ROOT / "docs/how-to/training/record.md").read_text(), re.S)[1]
SCORE = """
import json
env = dataset.recover_environment()
env.reset(seed=0)
score = d3rlpy.metrics.evaluate_qlearning_with_environment(cql, env, n_trials=20)
print(json.dumps({"d3rlpy": d3rlpy.__version__, "minari": minari.__version__, "return": score}))
"""


class Frames(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 255, FRAME, np.uint8), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(256, size=FRAME, dtype=np.uint8), 1.0, False, False, {}


def cost(arguments):
    started, process = time.monotonic(), subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return {"peak_mb": round(usage.ru_maxrss / 1024), "seconds": round(time.monotonic() - started, 1)}


def memory(steps):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"], rows = folder, f"{folder}/rows"
        flags = "--steps", steps, "--max-episode-steps", LENGTH, "--envs", 16, "--workers", 1, "--out", rows, "--json"
        last_json(command("sample", f"{__file__}:Frames", *flags))
        return {
            "observations_mb": round(steps * np.prod(FRAME) / 2**20),
            "episodes": cost([sys.executable, "-c", f"import rollmq; sum(map(len, rollmq.episodes({rows!r})))"]),
            "export": cost(command("export", rows, "--minari", "frames-v0")),
        }


def offline_learning():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ |= {"MINARI_DATASETS_PATH": "datasets", "OMP_NUM_THREADS": "1"}
        venv.create("venv", symlinks=True)  # it also sees our packages, so that torch is not installed again
        python, (packages,) = os.path.abspath("venv/bin/python"), Path("venv/lib").glob("*/site-packages")
        (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", "d3rlpy"], check=True)
        recorded = last_json(command("sample", "CartPole-v1", "--steps", 10_000, "--out", "rows", "--json"))
        subprocess.run(command("export", "rows", "--minari", "cartpole/random-v0", "--env", "CartPole-v1"), check=True)
        return {"recorded_return": round(recorded["mean_return"], 1)} | last_json([python, "-c", OFFLINE + SCORE])


if __name__ == "__main__":
    small, large = sizes = [memory(steps) for steps in STEPS]
    learned = offline_learning()
    targets = {
        f"{name} needs under 25% more memory for 8 times the rows": large[name]["peak_mb"]
        < 1.25 * small[name]["peak_mb"]
        for name in ("episodes", "export")
    }
    targets["d3rlpy learns thrice the recorded return"] = learned["return"] > 3 * learned["recorded_return"]
    finish("offline", {"memory": sizes, "offline_learning": learned}, targets)
