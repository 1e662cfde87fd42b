"""docs/architecture.md tells the truth about the code."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

import rollmq
from rollmq.workers.rollout import loop
from support.paths import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
SOURCE_FOLDERS = ("schemas", "brokers", "workers", "learner", "native", "deploy", "rollmq")


def table(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    assert len(lines) > 2, heading
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines[2:]]


def source_files():
    return [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py") if "samples" not in path.parts]


def calls_of_a_run():
    calls = []

    def note(frame, event, _):
        if event == "call":
            calls.append((frame.f_code.co_filename, frame.f_code.co_qualname))

    run = rollmq.iterate("CartPole-v1", envs=1, horizon=3, iterations=2, set={"epochs": 1})
    next(run)  # so that imports and the policy's first export are not traced
    sys.setprofile(note)
    try:
        next(run)
    finally:
        sys.setprofile(None)
        run.close()
    files = {name: Path(name).resolve() for name, _ in calls}
    return [(files[name], function) for name, function in calls]


def test_a_step_passes_through_the_listed_functions_in_their_order(monkeypatch):
    monkeypatch.setattr(loop, "can_take_fast_path", lambda *_: False)
    path, remaining = table("One step, from `env.step` to the loss"), iter(calls_of_a_run())
    assert len({file for file, _, _ in path}) == len(path) <= 15
    for file, function, _ in path:
        assert (ROOT / file, function) in remaining, f"{function} in {file} is not called after the one before it"


def test_every_path_on_the_page_exists():
    paths = re.findall(rf"`((?:{'|'.join(SOURCE_FOLDERS)})/[\w/.]*)`", PAGE)
    assert len(paths) > 30 and not [path for path in paths if not (ROOT / path).exists()]


@pytest.mark.parametrize("file", [file for file, _ in table("The arithmetic")])
def test_the_arithmetic_imports_no_protocol_and_no_io(file):
    imported = set()
    for node in ast.walk(ast.parse((ROOT / file).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else {alias.name for alias in node.names}
    ours = r"rollmq\.(schemas\.(errors|policy_file|rows|spaces\..*)|workers\.inference\.\w+)"
    allowed = rf"collections\.abc|fractions|functools|hashlib|math|msgspec|numpy|typing|{ours}"
    assert "numpy" in imported and not [name for name in imported if not re.fullmatch(allowed, name)]


def test_libraries_whose_private_names_we_use_have_an_upper_bound():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounded = {re.match(r"\w+", line)[0] for line in requirements if "<" in line}
    assert bounded == {library for library, *_ in table("Other libraries' private names")}


def test_no_source_folder_has_over_12_modules():
    folders = [path.parent for path in source_files() if path.name != "__init__.py"]
    assert not {folder: count for folder in folders if (count := folders.count(folder)) > 12}
