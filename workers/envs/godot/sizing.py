"""Sizes a run for a Godot game, whose number of agents only the game itself can tell."""

import contextlib
import functools
import json
import logging
import math
from pathlib import Path
from typing import Any

from rollmq.schemas.errors import EnvError, Error
from rollmq.schemas.settings import EnvSettings
from rollmq.workers.envs.godot.naming import editor_port, game_files, game_path

log = logging.getLogger("rollmq")

MAX_DEFAULT_GAMES = 4


def with_game_size(env: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that were given, over `envs_per_instance` and `envs` that fit the game."""
    if editor_port(env) is not None:
        return {"envs": given.get("envs_per_instance", 1)} | given
    if not (path := game_path(env)):
        return given
    agents = given.get("envs_per_instance")
    if not agents and given.get("workers") == 0:
        return given  # the game may be only on the fleet's machines, whose workers will name its number
    if not agents:
        stamps = tuple((name, file.stat().st_mtime_ns) for name, file in game_files(path).items())
        arguments = json.dumps(given.get("env_args", {}), default=repr)
        agents = _count_agents(path.absolute(), arguments, given.get("step_timeout", EnvSettings.step_timeout), stamps)
    games = min(math.ceil(EnvSettings.envs / agents), MAX_DEFAULT_GAMES)
    return {"envs_per_instance": agents, "envs": games * agents} | given


@functools.cache  # a sweep checks many settings with one game
def _count_agents(path: Path, arguments: str, step_timeout: float, _stamps: tuple) -> int:
    from rollmq.workers.envs.godot.env import GameSource  # the learner of any other run needs no Gymnasium
    from rollmq.workers.envs.godot.game import GameFailure
    from rollmq.workers.supervision.supervisor import Supervisor

    source = GameSource(path)
    with contextlib.closing(Supervisor()) as supervisor:  # for its reaper
        try:
            with contextlib.closing(source.open(json.loads(arguments), 0, supervisor.tree_tag, step_timeout)) as env:
                log.info("The game has %d agents (--envs-per-instance)", env.num_envs)
                return env.num_envs
        except (Error, GameFailure) as error:
            kind = type(error) if isinstance(error, Error) else EnvError
            raise kind(f"Could not start {path.name}: {str(error).rstrip('.')}.") from None
