"""The command line that starts a game.

The env's arguments may come from the network, so none of them can name a program or an option of the engine.
"""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from rollmq.schemas.errors import UsageError, suggest
from rollmq.workers.envs.godot.naming import PROJECT_FILE

ENGINE_VARIABLE = "ROLLMQ_GODOT"
_GODOT_3, _GODOT_4 = ("godot3-server", "godot3"), ("godot4",)
_PHYSICS_FPS = 60  # the plugin's, whatever the project says


class Options(msgspec.Struct, frozen=True):
    """The env's arguments."""

    action_repeat: Annotated[int, msgspec.Meta(ge=1)] | None = None
    speedup: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    show_window: bool = False
    real_time: bool | None = None
    game_args: dict[str, str | int | float | bool] = {}


def read_options(arguments: Mapping[str, Any]) -> Options:
    for name in arguments.keys() - Options.__struct_fields__:
        advice = f"{suggest(name, Options.__struct_fields__)} A game's own arguments go in game_args."
        raise UsageError(f"a Godot game takes no --env-arg {name}. {advice}")
    try:
        options = msgspec.convert(dict(arguments), Options)
    except msgspec.ValidationError as error:
        raise UsageError(f"an --env-arg of the Godot game is wrong: {error}") from None
    for name, value in options.game_args.items():
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in ("port", "env_seed", "action_repeat", "speedup"):
            raise UsageError(f"game_args cannot have the key {name!r}. Use a name of the game's own, without dashes")
        # The plugin cuts a value at "=", and the engine opens any argument with such an ending.
        if re.search(r"[=\0]|\.(godot|t?scn|escn|t?res)$", str(value)):
            raise UsageError(f"game_args.{name} is {value!r}, which would not reach the game as it is")
    return options


def program(path: Path) -> list[str]:
    """An export is a program itself. A project or a pack needs the engine."""
    path = path.absolute()
    if not path.exists():
        raise UsageError(f"There is no Godot game at {path}. Name an exported game, or a project's folder.")
    if (project := path / PROJECT_FILE).is_file():
        is_old = re.search(rb"^config_version=[34]\b", project.read_bytes(), re.M)
        return [_engine(_GODOT_3 if is_old else _GODOT_4), "--path", str(path)]
    if path.suffix == ".pck":
        return [_engine(_GODOT_4 + _GODOT_3), "--main-pack", str(path)]
    if path.suffix == ".app":
        path = next(path.glob("Contents/MacOS/*"), path)
    if path.is_dir():
        raise UsageError(f"{path} has no {PROJECT_FILE}. Name a project's folder, or an exported game's program.")
    if not os.access(path, os.X_OK):
        raise UsageError(f"{path} may not be run. If it is an exported game, allow that with chmod +x.")
    return [str(path)]


def _engine(names: tuple[str, ...]) -> str:
    chosen = os.environ.get(ENGINE_VARIABLE)
    candidates = [chosen] if chosen else [*names, "godot"]
    if found := next(filter(None, map(shutil.which, candidates)), None):
        return found
    raise UsageError(
        f"This game needs the Godot engine, and there is no program {' or '.join(candidates)}. Set {ENGINE_VARIABLE} "
        "to the engine's path, or name an exported game."
    )


def game_arguments(options: Options, port: int, seed: int) -> list[str]:
    named = {"port": port, "env_seed": seed, "action_repeat": options.action_repeat, "speedup": options.speedup}
    words = [
        f"--{name}={str(value).lower() if isinstance(value, bool) else value}"
        for name, value in (named | options.game_args).items()
        if value is not None
    ]
    if not options.show_window:
        words += ["--headless", "--disable-render-loop"]
    if not (options.show_window if options.real_time is None else options.real_time):
        words += ["--fixed-fps", str(_PHYSICS_FPS)]  # the same frames, without a wait for the clock between them
    return words
