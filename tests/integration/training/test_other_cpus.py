"""A native run ends on the same weights whichever instructions its processes use, and needs no torch."""

import json
import os

import numpy as np
import pytest

from support.envs.exact import RUNS
from support.native import kernels_or_skip
from support.paths import ROOT
from support.processes import until

kernels_or_skip()

pytestmark = pytest.mark.fresh_interpreter

ENV = f"{ROOT}/tests/support/envs/exact.py:Drift"
PLAIN_CPU = {
    "ROLLMQ_CPU": "portable",
    "NPY_DISABLE_CPU_FEATURES": " ".join(np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())),
    "ATEN_CPU_CAPABILITY": "default",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-AVX512F",
}


def flags(settings):
    for name, value in settings.items():
        flag = "--" + name.replace("env_args", "env-arg")
        pairs = value.items() if isinstance(value, dict) else ()
        yield from [f"{flag}={key}={json.dumps(item)}" for key, item in pairs] or [f"{flag}={value}"]


@pytest.mark.parametrize("name", RUNS)
def test_without_vector_instructions(cli, name):
    settings, expected = RUNS[name]
    environment = os.environ | PLAIN_CPU | {"PYTHONPROFILEIMPORTTIME": "1"}
    run = cli("train", ENV, *flags(settings), "--workers", 1, "--json", env=environment)
    assert run.summary()["weights_sha256"].startswith(expected) and "native engine (portable)" in run.err
    imported = {line.rpartition("|")[2].strip() for line in run.err.splitlines()}
    assert "numpy" in imported and "torch" not in imported


def test_on_a_fleet_that_mixes_them(cli, redis):
    (settings, expected), where = RUNS["ppo"], ("--redis", redis.url)
    cli("broker", *where)
    workers = [cli("worker", ENV, "--max-slots", 2, *where, env=os.environ | cpu) for cpu in ({}, PLAIN_CPU)]
    run = cli("train", ENV, *flags(settings), "--workers", 0, "--json", *where)
    until(lambda: all("joins run" in worker.err for worker in workers))
    assert run.summary()["weights_sha256"].startswith(expected)
