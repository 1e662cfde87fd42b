"""Runs the examples."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq._cli.commands.export import export
from support.paths import ROOT
from support.policies import save_policy

BOX, CHOICE, ROWS = spaces.Box(-1, 1, (4,)), spaces.Discrete(4, start=2), 64


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, shell):
    shell(sys.executable, f"examples/{example.name}", "--quick")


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


@pytest.mark.timeout(600)
def test_the_bluesky_plugin_flies_and_feeds_a_run():
    example = ROOT / "examples/air_traffic"
    install = ["install", "--quiet", "--no-compile", "--target", "packages", "-r", example / "requirements.txt"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    environment = os.environ | {"PYTHONPATH": os.path.abspath("packages"), "HOME": os.getcwd()}
    done = subprocess.run(
        [sys.executable, example / "fly.py", "--quick"], env=environment, capture_output=True, text=True
    )
    assert re.findall(r"^(\w+): mean return -?\d", done.stdout, re.M) == ["untrained", "trained"], done.stderr
    assert re.search(r"\d,\d{3} steps", done.stderr), done.stderr


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node and npm")
def test_node_acts_as_the_loaded_policy_does():
    folder = save_policy("run", spaces.Box(-9, 9, (4,)), CHOICE)
    shutil.copy(ROOT / "examples/node/act.mjs", ".")
    subprocess.run(["npm", "install", "--silent", "--prefix", ".", "onnxruntime-web"], check=True)
    rows = np.random.default_rng(0).normal(0, 3, (20, 4)).astype(np.float32)
    printed = subprocess.check_output(["node", "act.mjs", export(folder, None, None), json.dumps(rows.tolist())])
    expected = [rollmq.load(folder).act(row) for row in rows]
    assert json.loads(printed) == expected and len(set(expected)) > 1
    shutil.rmtree("node_modules")
