"""Starting, watching and ending a game's process. The game is a stand-in, and tests/platforms has the real engine."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import rollmq
from rollmq.workers.envs.godot.env import GameSource
from support.paths import SUPPORT
from support.processes import free_port, until

PYTHON = os.path.realpath(sys.executable)  # before a fixture replaces it


@pytest.fixture
def game(tag):
    path = Path("my game.x86_64")
    path.write_text(f"#!{PYTHON} -S\n{(SUPPORT / 'godot/stand_in.py').read_text()}")
    path.chmod(0o755)
    return path


def starts():
    return [json.loads(line) for line in Path("starts").read_text().splitlines()]


def test_a_run_is_sized_for_its_game_and_each_copy_has_its_own_seed(game):
    with rollmq.Sampler(f"godot:{game}", workers=1, env_args={"action_repeat": 2}) as sampler:
        assert set(sampler.collect(48)["slot"]) == set(range(12))
    assert len({words[1] for words in starts()[1:]}) == 4 and all("--action_repeat=2" in words for words in starts())
    assert Path("closes").read_text() == "\n" * 5


@pytest.mark.parametrize("fault", ["crash", pytest.param("hang", marks=pytest.mark.godot)])
def test_a_game_that_fails_is_started_again(game, fault):
    settings = {"envs": 3, "envs_per_instance": 3, "step_timeout": 2 if fault == "hang" else 60}
    with rollmq.Sampler(f"godot:{game}", workers=1, env_args={"game_args": {"fault": fault}}, **settings) as sampler:
        batches = [sampler.collect(15) for _ in range(3)]
    assert len(starts()) >= 2 and all(batch["obs"][:, 1].tolist() == batch["t"].tolist() for batch in batches)
    assert [len(batch) for batch in batches] == [15] * 3


@pytest.mark.parametrize(
    ("fault", "seconds", "error"),
    [
        ("exit", 60, "Could not start my game.x86_64: the game exited with status 3 before it connected"),
        ("no_sync", 0.2, r"did not connect within 0.18 s .* Sync node"),
        pytest.param("mute", 2, "did not describe itself", marks=pytest.mark.godot),
        ("http", 60, "announced a message of 542,393,671 bytes"),
    ],
)
def test_a_game_that_does_not_start_is_explained_and_ended(game, fault, seconds, error):
    with pytest.raises(rollmq.Error, match=error):
        rollmq.Sampler(f"godot:{game}", env_args={"game_args": {"fault": fault}}, step_timeout=seconds)


def test_a_game_from_the_editor_connects_to_the_named_port(game, caplog):
    source, played = GameSource(port := free_port()), []
    with socket.create_server(("127.0.0.1", port)), pytest.raises(rollmq.Error, match=f"port {port} is not free"):
        source.open({}, 0, "", 60)

    def press_play():
        until(lambda: "Press Play" in caplog.text)
        played.append(subprocess.run([game.absolute(), f"--port={port}"]).returncode)

    (editor := threading.Thread(target=press_play)).start()
    env = source.open({}, 0, "", 60)
    env.close()
    editor.join()
    assert (env.num_envs, played) == (3, [0])
