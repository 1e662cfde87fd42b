"""The examples in which another framework owns the loop."""

import contextlib
import os
import re
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT

import rollmq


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
