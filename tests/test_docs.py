"""Runs the commands and snippets of the docs, and the examples."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from conftest import ROOT, free_port, needs_cpp

from rollmq._cli.app import app
from rollmq._config import command_settings
from rollmq._config.algorithm import BUILT_IN_ALGORITHMS, find_algorithm
from rollmq.schemas import settings

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# The first is how these tests were started, and test_packaging.py does the installs in a venv of its own.
ELSEWHERE = re.compile(r"^(\./run test|pip install|python benchmarks/).*$", re.M)


def blocks(page):
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text(), re.M | re.S)


def shortened(code, ports):
    code = re.sub(r"--steps \d+\b", "--steps 2048", re.sub(r"steps=\d+_000", "steps=2048", code))
    code = re.sub(r"--iterations \d+", "--iterations 1", code)
    code = re.sub(r"\./run train \S+", r"\g<0> --steps 2048", ELSEWHERE.sub("", code)).replace("./run ", "rollmq ")
    return re.sub(r"\b(6379|5555|7878)\b", lambda port: ports[port[0]], code)


@pytest.fixture
def shell(monkeypatch):
    for folder in ("examples", "clients"):
        Path(folder).symlink_to(ROOT / folder)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    def run(*command):
        with open("output", "w") as output:
            status = subprocess.run(command, stdout=output, stderr=output).returncode
        assert status == 0, f"{command[-1]}\n{Path('output').read_text()}"

    return run


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[needs_cpp] if page.stem == "cpp" else []) for page in PAGES if blocks(page)],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs(page, shell):
    ports, program = {port: str(free_port()) for port in ("6379", "5555", "7878")}, ""
    for language, code in blocks(page):
        if language == "toml":
            Path(code.split()[1]).write_text(code)  # its first line is a comment that names it
        elif language == "sh":
            shell("bash", "-ec", shortened(code, ports))
        else:
            program += shortened(code, ports)
    if program:
        shell(sys.executable, "-c", program)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, shell):
    shell(sys.executable, f"examples/{example.name}", "--quick")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_reference_has_every_setting():
    text = (ROOT / "docs/reference.md").read_text()
    kinds = [kind for kind in (vars(settings) | vars(command_settings)).values() if dataclasses.is_dataclass(kind)]
    names = {settings.flag(field) for kind in kinds for field in dataclasses.fields(kind)}
    found = typer.main.get_command(app).commands.values()
    names |= {word for command in found for option in command.params for word in option.opts if word[:2] == "--"}
    names |= {field.name for name in BUILT_IN_ALGORITHMS for field in dataclasses.fields(find_algorithm(name).settings)}
    assert not [name for name in names if not re.search(f"`{name}[` ]", text)]
