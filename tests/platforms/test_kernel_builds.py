"""The kernels give the same bits with every set of instructions, and run clean under the sanitizers."""

import os
import runpy
import shutil
import subprocess

import pytest

from support.paths import ROOT, SUPPORT

pytestmark = pytest.mark.kernels

SETUP = runpy.run_path(str(ROOT / "setup.py"))
# What the driver prints on any CPU. Stored runs resume to their own weights only while it stays the same.
HASHES = "9fce4dd766cc139c", "934b9210529745a8"


def hashes(compiler, *options, runner=()):
    if not (all(map(shutil.which, (compiler, *runner))) or os.environ.get("CI")):
        pytest.skip(f"install {' and '.join((compiler, *runner))}")
    sources = [ROOT / source for source in SETUP["SOURCES"]]
    command = [compiler, *SETUP["FLAGS"], "-Wall", "-Werror", *options, "-I", ROOT / "native"]
    subprocess.run([*command, SUPPORT / "kernel_driver.c", *sources, "-lm", "-o", "driver"], check=True)
    outputs = (subprocess.check_output([*runner, "./driver", *more], text=True) for more in ((), ("critic-only",)))
    plain, critic_only = (dict(map(str.split, output.splitlines())) for output in outputs)
    return {name: (plain[name], critic_only[name]) for name in plain}


@pytest.mark.parametrize(
    "options", [(), ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")], ids=["as built", "sanitized"]
)
def test_this_cpu(options):
    assert set(hashes("cc", *options).values()) == {HASHES}


def test_aarch64():
    assert hashes("aarch64-linux-gnu-gcc", "-static", runner=["qemu-aarch64"]) == {"portable": HASHES, "neon": HASHES}
