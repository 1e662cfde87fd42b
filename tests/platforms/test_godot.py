"""The example game in the real engine, which is Debian's godot3-server."""

import shutil

import psutil

import rollmq
from support.leaks import tagged
from support.paths import ROOT
from support.platforms import needs_godot

pytestmark = needs_godot


def test_catch_is_learned_although_a_game_is_killed(tag):
    for number, iteration in enumerate(
        rollmq.iterate(f"godot:{ROOT}/examples/godot", workers=1, steps=16_384, out="a")
    ):
        if number == 0:
            assert iteration.metrics["mean_return"] < 0.4
            games = [one for one in map(psutil.Process, tagged(tag)) if one.name() == "godot3-server"]
            assert len(games) == 2
            games[0].kill()
    shutil.copytree(ROOT / "examples/godot", "copy")  # another game, as far as the run knows
    assert rollmq.evaluate("a", "godot:./copy", episodes=48, workers=1).success_rate > 0.8
