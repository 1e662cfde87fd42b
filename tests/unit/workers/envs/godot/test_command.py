"""From ENV and its arguments to a game's command line."""

import os
from pathlib import Path

import pytest

from rollmq._config.saved import code_name, same_code
from rollmq.schemas.errors import UsageError
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.godot.command import game_arguments, program, read_options
from rollmq.workers.envs.godot.naming import game_path
from rollmq.workers.user_code.fingerprinting import learner_fingerprint

PATHS = ["./game", "../game", "/games/a", "game.x86_64", "Game.EXE", r"C:\games\a", "a.pck"]


def test_a_users_module_named_godot_keeps_its_factories_and_ids(write, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    assert game_path("godot:games/pong") == Path("games/pong") and not game_path("godot:studio/Pong-v0")
    with pytest.raises(UsageError, match=r"as in godot:\./game"):
        resolve("godot:make", {})
    write("godot.py", "def make(): ...")
    assert resolve("godot:make", {}).source.__name__ == "make"
    assert not game_path("godot:studio/Pong") and code_name("godot:make") == "godot:make"
    assert [game_path(f"godot:{text}") for text in PATHS] == list(map(Path, PATHS))


def test_a_game_is_stored_by_its_whole_path_and_may_move():
    assert code_name("godot:./a/project.godot") == f"godot:{Path.cwd()}/a"
    assert same_code("godot:/old/a", "godot:./a") and not same_code("godot:/old/a", "godot:./b")


def test_the_fingerprint_has_scripts_and_packs_but_no_caches(write):
    for name in ("a/project.godot", "a/x/player.gd", "a/y/player.gd", "a/.godot/z.gd", "a/icon.png", "b.exe", "b.pck"):
        write(name, name)
    project, export = (learner_fingerprint(f"godot:./{name}", {}, {}, []).files for name in ("a", "b.exe"))
    assert set(project) == {"project.godot", "x/player.gd", "y/player.gd"} and len(set(project.values())) == 3
    assert set(export) == {"b.exe", "b.pck"}


def test_a_project_gets_the_engine_of_its_version(write, monkeypatch):
    monkeypatch.delenv("ROLLMQ_GODOT", raising=False)
    monkeypatch.setenv("PATH", os.getcwd())
    write("old/project.godot", "config_version=4\n"), write("new/project.godot", "config_version=5\n")
    for name in ("godot3-server", "mine", "A.app/Contents/MacOS/A"):
        Path(write(name, "")).chmod(0o755)
    assert program(Path("old")) == [os.path.abspath("godot3-server"), "--path", os.path.abspath("old")]
    assert program(Path("A.app")) == [os.path.abspath("A.app/Contents/MacOS/A")]
    with pytest.raises(UsageError, match=r"no program godot4 or godot\. Set ROLLMQ_GODOT"):
        program(Path("new"))
    monkeypatch.setenv("ROLLMQ_GODOT", "mine")
    assert program(Path(write("a.pck", "")))[:2] == [os.path.abspath("mine"), "--main-pack"]


@pytest.mark.parametrize(
    ("env", "error"),
    [("./none", "no Godot game at"), ("./", "has no project.godot"), ("a.x86_64", "chmod"), ("70000", "not a port")],
)
def test_what_is_no_game_is_refused_before_anything_is_built(write, env, error):
    write("a.x86_64", "")
    with pytest.raises(UsageError, match=error):
        resolve(f"godot:{env}", {})


def test_arguments_become_the_plugins_options():
    def words(**arguments):
        return " ".join(game_arguments(read_options(arguments), 5, 6))

    assert words() == "--port=5 --env_seed=6 --headless --disable-render-loop --fixed-fps 60"
    assert words(show_window=True, action_repeat=4, game_args={"hard": True}) == (
        "--port=5 --env_seed=6 --action_repeat=4 --hard=true"
    )
    assert words(show_window=True, real_time=False).endswith("seed=6 --fixed-fps 60")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"speed_up": 2}, "speedup"),
        ({"action_repeat": 0}, "action_repeat"),
        ({"game_args": {"main-pack": "a"}}, "cannot have the key"),
        ({"game_args": {"port": 1}}, "cannot have the key"),
        ({"game_args": {"level": "a=b"}}, "would not reach the game"),
        ({"game_args": {"level": "b/project.godot"}}, "would not reach the game"),
    ],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(UsageError, match=error):
        read_options(arguments)


def test_a_sweep_refuses_a_misspelled_argument_before_its_first_trial(write, run_cli):
    Path(write("a.x86_64", "")).chmod(0o755)
    write("space.toml", "env_args.action_repeet = { choices = [2, 4] }")
    flags = ["--space", "space.toml", "--envs-per-instance", 8, "--trials", 2, "--out", "out"]
    assert "takes no argument 'action_repeet'" in run_cli("sweep", "godot:a.x86_64", *flags, status=2).err
