"""`--help` in a narrow terminal."""

import re

import pytest
import typer

from rollmq._cli.app import app

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch, tag):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_shows_every_flag_whole(name, run_cli):
    text = run_cli(name, "--help").out
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"\{|\.{4}", text.partition("\n\n")[0]), "the usage line has bare names, and one ellipsis"
    shown = dict(re.findall(r"^  (--[\w-]+)(?: (\S+))?", text, re.MULTILINE))
    for option in COMMANDS[name].params:
        if option.param_type_name == "option" and not option.hidden:
            assert bool(shown[option.opts[0]]) != option.is_flag, f"{option.opts[0]} shows a value only if it takes one"


def test_the_list_of_commands_cuts_no_description(run_cli):
    text = run_cli("--help").out
    assert max(map(len, text.splitlines())) <= 80
    listed = dict(re.findall(r"^  (\w+) +(.+)$", text.partition("Commands:")[2], re.MULTILINE))
    assert listed.keys() == COMMANDS.keys() and not [line for line in listed.values() if line.endswith("...")]
