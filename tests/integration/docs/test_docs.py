"""Runs the commands and snippets of the docs, and checks their links and their reference."""

import dataclasses
import re
import sys
from pathlib import Path

import pytest
import typer

from rollmq._cli.app import app
from rollmq._config import command_settings
from rollmq._config.algorithm import BUILT_IN_ALGORITHMS, find_algorithm
from rollmq.schemas import settings
from support.paths import ROOT
from support.processes import free_port, needs_cpp

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The first is how these tests were started, and test_installation.py does the installs in a venv of its own.
ELSEWHERE = re.compile(r"^(\./run test|pip install|python benchmarks/).*$", re.M)


def blocks(page):
    return re.findall(r"^```(python|sh|toml|output|output varies)\n(.*?)^```", page.read_text(), re.M | re.S)


def shortened(code, ports):
    code = re.sub(r"--steps \d+\b", "--steps 2048", re.sub(r"steps=\d+_000", "steps=2048", code))
    code = re.sub(r"--iterations \d+", "--iterations 1", code)
    code = re.sub(r"\./run train \S+", r"\g<0> --steps 2048", ELSEWHERE.sub("", code)).replace("./run ", "rollmq ")
    return re.sub(r"\b(6379|5555|7878)\b", lambda port: ports[port[0]], code)


def check_output(expected, printed, exact):
    """Each expected line must be printed, in this order. `...` stands for any text."""
    at = 0
    for line in filter(None, map(str.strip, expected.splitlines())):
        pattern = ""
        for part in re.split(r"(\.\.\.|\s+|-?\d[\d,]*(?:\.\d+)?(?:e-?\d+)?)", line):
            if part == "...":
                pattern += ".*"
            elif part.isspace():
                pattern += r"[ \t]+"
            elif not exact and re.match(r"-?\d", part):
                pattern += r"(?:-?\d[\d,.e+-]*|-|nan)"
            else:
                pattern += re.escape(part)
        found = re.compile(pattern).search(printed, at)
        assert found, f"{line!r} is not in:\n{printed[at:]}"
        at = found.end()


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[needs_cpp] if "cpp" in page.stem else []) for page in PAGES if blocks(page)],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs(page, shell):
    """The page's commands run in order. Its Python snippets then run as one program."""
    ports = {port: str(free_port()) for port in ("6379", "5555", "7878")}
    program, program_output, printed, last = "", [], "", ""
    for language, code in blocks(page):
        if name := re.match(r"# (\S+\.(py|toml))\n", code):
            Path(name[1]).write_text(code)
        elif language == "sh":
            printed, last = shell("bash", "-ec", shortened(code, ports)), language
        elif language == "python":
            program, last = program + shortened(code, ports), language
        elif language.startswith("output") and last == "python":
            program_output.append((code, language == "output"))
        elif language.startswith("output"):
            check_output(code, printed, exact=language == "output")
    if program:
        printed = shell(sys.executable, "-c", program)
        for expected, exact in program_output:
            check_output(expected, printed, exact)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_reference_has_every_setting():
    text = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    kinds = [kind for kind in (vars(settings) | vars(command_settings)).values() if dataclasses.is_dataclass(kind)]
    names = {settings.flag(field) for kind in kinds for field in dataclasses.fields(kind)}
    found = typer.main.get_command(app).commands.values()
    names |= {word for command in found for option in command.params for word in option.opts if word[:2] == "--"}
    names |= {field.name for name in BUILT_IN_ALGORITHMS for field in dataclasses.fields(find_algorithm(name).settings)}
    assert not [name for name in names if not re.search(f"`{name}[` ]", text)]
