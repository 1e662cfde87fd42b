"""Runs the commands and snippets of the docs, and checks their links and their reference."""

import collections
import dataclasses
import re
import sys
from pathlib import Path

import pytest
import typer

from rollmq._cli.app import app
from rollmq._config import per_command_settings
from rollmq._config.algorithm_lookup import BUILT_IN_ALGORITHMS, find_algorithm
from rollmq.schemas import settings
from support.output import check_output
from support.paths import ROOT
from support.platforms import needs_dotnet, needs_godot
from support.processes import free_port, needs_cpp

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The first is how these tests were started, and test_installation.py does the installs in a venv of its own.
ELSEWHERE = re.compile(r"^(\./run test|pip install|python benchmarks/).*$", re.M)
SOURCES = ["rollmq", "schemas", "brokers", "workers", "learner", "deploy", "clients", "examples", "benchmarks", "tests"]
SOURCES += [".ci", "run", "pyproject.toml", "constraints.txt", "requirements-worker.txt"]
MARKS = {
    "install.md": [pytest.mark.fresh_interpreter],
    "csharp-client.md": [*needs_dotnet, pytest.mark.xdist_group("dotnet")],
    "godot.md": needs_godot,
    "cpp-client.md": [needs_cpp, pytest.mark.xdist_group("cpp")],
}


def blocks(page):
    return re.findall(r"^```(python|sh|toml|output|output varies)\n(.*?)^```", page.read_text(), re.M | re.S)


def shortened(code, ports):
    code = re.sub(r"--steps \d+\b", "--steps 2048", re.sub(r"steps=\d+_000", "steps=2048", code))
    code = re.sub(r"--iterations \d+", "--iterations 1", code)
    code = re.sub(r"--trials \d+", "--trials 2", code)
    code = re.sub(r"\./run train \S+", r"\g<0> --steps 2048", ELSEWHERE.sub("", code)).replace("./run ", "rollmq ")
    return re.sub(r"\b(6379|5555|7878)\b", lambda port: ports[port[0]], code)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=MARKS.get(page.name, ())) for page in PAGES if blocks(page)],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs(page, shell, request):
    """The page's commands run in order. Its Python snippets then run as one program."""
    ports = {port: str(free_port()) for port in ("6379", "5555", "7878")}
    program, program_output, printed, last = "", [], "", ""
    for language, code in blocks(page):
        if name := re.match(r"# (\S+\.(py|toml))\n", code):
            Path(name[1]).write_text(code)
        elif language == "sh":
            if build := re.search(r"cmake --build (\S+)", code):  # the C++ client's tests have compiled the example
                code = code.replace(build[0], f"cp {request.getfixturevalue('cpp_program')} {build[1]}/cartpole")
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


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them from headings. One that is repeated gets a number."""
    titles = [re.sub(r"\]\(.*?\)", "", title) for title in re.findall(r"^#+ (.*)", prose(page), re.M)]
    counts = collections.Counter(re.sub(r"[^\w -]", "", title.strip().lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{number}" if number else name for name, count in counts.items() for number in range(count)}


def leads_somewhere(target, page):
    """`target` is relative to the folder of `page`."""
    path, _, anchor = target.partition("#")
    file = page.parent / path if path else page
    return file.exists() and (not anchor or anchor in anchors(file))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)]+)", prose(page))
    assert not [target for target in targets if not leads_somewhere(target, page)]


def test_the_pages_that_the_source_names_exist():
    files = [file for name in SOURCES for file in (ROOT / name, *(ROOT / name).rglob("*")) if file.is_file()]
    named = [
        (str(file.relative_to(ROOT)), target)
        for file in files
        if file.suffix not in (".md", ".pyc")
        for target in re.findall(r"\bdocs/[\w./-]+\.md(?:#[\w-]+)?", file.read_text("latin-1"))
    ]
    assert named and not [(file, target) for file, target in named if not leads_somewhere(target, ROOT / "README.md")]


def test_the_reference_has_every_setting():
    text = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    kinds = [kind for kind in (vars(settings) | vars(per_command_settings)).values() if dataclasses.is_dataclass(kind)]
    names = {settings.flag(field) for kind in kinds for field in dataclasses.fields(kind)}
    found = typer.main.get_command(app).commands.values()
    names |= {word for command in found for option in command.params for word in option.opts if word[:2] == "--"}
    names |= {field.name for name in BUILT_IN_ALGORITHMS for field in dataclasses.fields(find_algorithm(name).settings)}
    assert not [name for name in names if not re.search(f"`{name}[` ]", text)]


def test_the_reference_names_the_flags_of_train_that_deploy_lacks():
    commands = typer.main.get_command(app).commands
    train, deploy = ({word for option in commands[name].params for word in option.opts} for name in ("train", "deploy"))
    text = (ROOT / "docs/reference/commands.md").read_text()
    excepted = re.search(r"`deploy` takes the flags of `train`, except(.*?)\. ", text, re.S)[1]
    assert set(re.findall(r"`(--[\w-]+)`", excepted)) == {word for word in train - deploy if word[:2] == "--"}
