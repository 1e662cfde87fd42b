"""Runs the examples."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq._cli.commands.export import export
from support.paths import ROOT
from support.policies import save_policy

JAX_LEARNER = ROOT / "examples/jax_learner.py"
# What each prints with --quick. A figure is given where the seed alone decides it; one that depends on learning or on
# timing has a pattern for its range.
PRINTS = {
    "agents.py": (
        r"player_1 made 428 random moves and won 59 of 100 games\n"
        r"player_2 made 359 random moves and won 31 of 100 games\n"
        r"Against an opponent only one agent gives rows: 100 trajectories"
    ),
    "client.py": r"mean return [1-9]\d+ after [2-9],\d{3} steps",
    "curriculum.py": r"iteration 1: length 4, [1-9]\d% solved\niteration 2: length 4, [1-9]\d% solved",
    "entangled.py": r"task 0: 8 trips, 25 decisions\ntask 1: 8 trips, 169 decisions",
    "heavy.py": r"none: \d+ steps/s\nthreads: \d+ steps/s\nThe same rows: True",
    "masks.py": r"Choices at each step of a tour: \[4 3 2 1\]\nMean distance of a random tour: 8\.1",
    "memory.py": r"gru: -?0\.\d\d\nmlp: -?0\.\d\d",
    "navigation.py": r"1: -[12]\.\d before, -[12]\.\d after",
    "own_ppo.py": r"Return: ([89]|[1-9]\d+)\.\d+",
    "reinforce.py": r"[1-9]\d\.\d+",
    "single_file_ppo.py": r"2048 steps: mean return [2-9]\d\.\d, KL 0\.\d+",
    "spread.py": r"Each agent earns -[1-5]\d\.\d in an episode\.",
    "tictactoe.py": r"It won [1-9]\d of 100 games against a random player\.",
    "twisted_service.py": (
        r"profit a day in the first 24 months: -?\d+\.\d\d\n(.*\n)*profit a day in the last 24 months: -?\d+\.\d\d"
    ),
    "vector.py": (
        r"6400 steps gave 6155 rows: this env spends a step on each reset, and that is no row\n"
        r"100 whole episodes of random play lasted 22\.6 steps on average"
    ),
}


@pytest.mark.parametrize(
    "example", sorted({*(ROOT / "examples").glob("*.py")} - {JAX_LEARNER}), ids=lambda path: path.name
)
def test_an_example_runs(example, shell):
    printed = shell(sys.executable, f"examples/{example.name}", "--quick")
    assert re.search(f"^{PRINTS[example.name]}$", printed, re.M) and "Traceback" not in printed, printed


@pytest.mark.fresh_interpreter
def test_the_jax_learner_learns_where_torch_cannot_be_imported(monkeypatch):
    Path("torch.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
    printed = subprocess.check_output([sys.executable, JAX_LEARNER, "--quick"], text=True)
    assert float(re.search(r"^Return: (.*)", printed, re.M)[1]) > 50, printed  # random actions give 22


def test_each_row_of_the_twisted_service_is_one_day_of_its_ledger():
    subprocess.run([sys.executable, ROOT / "examples/twisted_service.py", "--quick", "--out", "out"], check=True)
    with contextlib.closing(sqlite3.connect("out/ledger.db")) as ledger:
        days = ledger.execute("select stock, forecast, ordered, profit from days").fetchall()
    rows = [
        tuple(row)
        for batch in rollmq.read("out/run")
        for row in np.column_stack([batch["obs"], batch["action"], batch["reward"]]).tolist()
    ]
    assert len(days) == 3000 and len(rows) >= 512
    assert len(set(rows)) == len(rows) and set(rows) <= set(map(tuple, np.float32(days).tolist()))


@pytest.mark.installs
@pytest.mark.fresh_interpreter
@pytest.mark.timeout(600)
def test_the_bluesky_plugin_flies_and_feeds_a_run():
    example = ROOT / "examples/air_traffic"
    # A venv that also sees our packages, so that pip adds only BlueSky's own, and changes none of ours.
    venv.create("bluesky", symlinks=True)
    python, (packages,) = os.path.abspath("bluesky/bin/python"), Path("bluesky/lib").glob("*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    install = ["install", "--quiet", "--no-compile", "-r", example / "requirements.txt"]
    subprocess.run([python, "-m", "pip", *install], check=True)
    environment = os.environ | {"HOME": os.getcwd()}
    done = subprocess.run([python, example / "fly.py", "--quick"], env=environment, capture_output=True, text=True)
    assert re.findall(r"^(\w+): mean return -?\d", done.stdout, re.M) == ["untrained", "trained"], done.stderr
    assert re.search(r"\d,\d{3} steps", done.stderr), done.stderr


@pytest.mark.installs
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node and npm")
def test_node_acts_as_the_loaded_policy_does():
    folder = save_policy("run", spaces.Box(-9, 9, (4,)), spaces.Discrete(4, start=2))
    shutil.copy(ROOT / "examples/node/act.mjs", ".")
    subprocess.run(["npm", "install", "--silent", "--prefix", ".", "onnxruntime-web"], check=True)
    rows = np.random.default_rng(0).normal(0, 3, (20, 4)).astype(np.float32)
    printed = subprocess.check_output(["node", "act.mjs", export(folder, None, None), json.dumps(rows.tolist())])
    expected = [rollmq.load(folder).act(row) for row in rows]
    assert json.loads(printed) == expected and len(set(expected)) > 1
    shutil.rmtree("node_modules")
