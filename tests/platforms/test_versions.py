"""rollmq with the lowest versions that it declares, and on the newest Python. `.ci/run` runs these with `-m versions`.

Each install has none of the extras. Python and torch come from conda-forge, whose CPU build of torch is small.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import tomllib
import urllib.request
from pathlib import Path

import pytest

from support.paths import FIXTURES, ROOT
from support.processes import Command, until

NEWEST_PYTHON = "3.14"  # ONNX Runtime has no wheels for 3.15
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SMALL = ("--envs", 4, "--horizon", 32, "--workers", 1)

pytestmark = [
    pytest.mark.versions,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not (shutil.which("micromamba") or os.environ.get("CI")),
        reason="install micromamba, which fetches Python and torch from conda-forge, or set CI=1 to try anyway",
    ),
]

VECTOR_ENV = """
import multiprocessing

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Generous(CartPoleEnv):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 2.0, *rest


def factory(num_envs):
    print("start method:", multiprocessing.get_start_method(), flush=True)
    return gymnasium.vector.AsyncVectorEnv([Generous] * num_envs)
"""

READ_ROWS = """
import importlib.util, rollmq
assert not importlib.util.find_spec("pandas")
batches = list(rollmq.read("rows"))
assert sum(batch.table.num_rows for batch in batches) == 256
assert all((batch.to_torch()["reward"] == 2).all() for batch in batches)
"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def wanted(versions):
    """The Python, and the requirements by name."""
    requirements = {re.match(r"\w+", line)[0]: line for line in PROJECT["dependencies"]}
    if versions == "newest":
        return NEWEST_PYTHON, requirements
    lowest = {name: line.partition(",")[0].replace(">=", "==") for name, line in requirements.items()}
    return PROJECT["requires-python"].removeprefix(">="), lowest


@pytest.fixture(
    scope="module", params=[pytest.param(v, marks=pytest.mark.xdist_group(v)) for v in ("lowest", "newest")]
)
def python(request):
    version, requirements = wanted(request.param)
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # torch does not govern those of this build, and they spin
        folder = Path(name)
        patch.setenv("CONDA_PKGS_DIRS", str(folder / "packages"))  # so that the two installs share no lock
        packages = [f"python={version}", "pip", f"py{requirements['torch']}=cpu_generic*", requirements["numpy"]]
        source = ("--override-channels", "--channel", "conda-forge", "--root-prefix", folder / "root")
        run("micromamba", "create", "--yes", "--quiet", "--no-pyc", *source, "--prefix", folder / "env", *packages)
        ignored = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
        shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)
        install = ("-m", "pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:")
        run(folder / "env/bin/python", *install, folder / "source", *requirements.values())
        # A wheel from PyPI may load the system's older copy first, which conda-forge's builds cannot use.
        patch.setenv("LD_PRELOAD", str(folder / "env/lib/libstdc++.so.6"))
        yield folder / "env/bin/python"


@pytest.fixture
def rollmq(python):
    return lambda *arguments: run(python, "-m", "rollmq", *arguments)


def summary(output):
    return json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("{")))


def test_ppo_learns_and_its_policy_is_played_exported_and_served(rollmq, python):
    rollmq("train", "CartPole-v1", "--steps", 30_000, "--workers", 1, "--compress", "zstd", "--out", "run")
    assert summary(rollmq("eval", "run", "--workers", 1, "--json"))["mean_return"] > 60  # random play gets 22
    rollmq("export", "run")
    server = Command(("serve", "run", "--listen", "127.0.0.1:0"), Path(), python=python)
    try:
        address = until(lambda: re.search(r"http://127.0.0.1:\d+", server.err) or server.process.poll())
        assert isinstance(address, re.Match), server.err
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{address[0]}/act", b'{"obs": [0, 0, 0.1, 1]}', timeout=60) as answer:
            assert json.load(answer)["action"] in (0, 1)
    finally:
        server.stop()


def test_sac_resumes_to_the_weights_of_an_unbroken_run(rollmq):
    train = ("train", "Pendulum-v1", "--algo", "sac", *SMALL, "--set", "warmup=64", "--json")
    whole = summary(rollmq(*train, "--iterations", 2, "--out", "whole"))
    rollmq(*train, "--iterations", 1, "--out", "broken")
    resumed = summary(rollmq(*train, "--iterations", 2, "--out", "broken", "--resume"))
    assert resumed["weights_sha256"] == whole["weights_sha256"] and resumed["bit_exact"]


def test_a_files_async_vector_env_is_recorded_and_read_without_pandas(rollmq, python):
    Path("envs").mkdir()
    Path("envs/cart.py").write_text(VECTOR_ENV)
    output = rollmq("sample", "envs/cart.py:factory", *SMALL, "--envs-per-instance", 2, "--steps", 256, "--out", "rows")
    assert ("start method: forkserver" in output) == (NEWEST_PYTHON in run(python, "--version"))
    run(python, "-c", READ_ROWS)


def test_the_other_commands_run(rollmq):
    assert "--envs-per-instance" in rollmq("train", "--help")
    assert summary(rollmq("eval", FIXTURES / "run-1", "--workers", 1, "--json"))["episodes"]
    rollmq("keygen", "keys")
    rollmq("deploy", "compose", "CartPole-v1")
