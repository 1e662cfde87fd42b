"""`rollmq export`."""

import shutil
from pathlib import Path

import pytest

import rollmq
from rollmq._cli.commands.export import export
from support.paths import FIXTURES


def test_the_command_overwrites_only_an_earlier_export(run_cli):
    folder = Path(shutil.copytree(FIXTURES / "run-1", "run"))
    assert run_cli("export", "run").out.strip() == "run/export.onnx"
    run_cli("export", folder, "--masks", "--out", "masked.onnx")
    assert b"action_mask" in Path("masked.onnx").read_bytes()
    assert export(folder, None, None) == Path("run/export.onnx")
    shutil.copy("run/policy.onnx", "copy.onnx")
    Path("notes.onnx").write_text("notes")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for out, message in {
        "run/policy.onnx": "kept for the run",
        "run/policy-new.onnx": "kept for the run",
        "run/tasks.jsonl": "ends in .onnx",
        "copy.onnx": "not an earlier export",
        "notes.onnx": "not an earlier export",
        "notes.onnx/inside.onnx": "Cannot write",
    }.items():
        with pytest.raises(rollmq.Error, match=message):
            export(folder, Path(out), None)
    with pytest.raises(rollmq.UsageError, match="single policy"):
        export(folder, None, "thief")
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
