"""How ENV names a Godot game, and which files that game consists of."""

import os
import re
from pathlib import Path
from typing import Any

from rollmq.workers.user_code.importing import has_module

PREFIX, PROJECT_FILE = "godot:", "project.godot"
_GAME_SUFFIXES = (".x86_64", ".x86_32", ".arm64", ".arm32", ".exe", ".app", ".pck", ".sh", ".godot")
_SOURCE_SUFFIXES = (".gd", ".cs", ".tscn", ".scn", ".tres", ".godot")


def editor_port(env: Any) -> int | None:
    """That of `godot:PORT`, on which a game connects that somebody else starts."""
    found = isinstance(env, str) and re.fullmatch(f"{PREFIX}([0-9]{{1,9}})", env)
    return int(found[1]) if found else None


def game_path(env: Any) -> Path | None:
    """What could be a factory or an id in a module `godot` of the user's is left to that module."""
    if not (isinstance(env, str) and env.startswith(PREFIX)):
        return None
    text = env.removeprefix(PREFIX)
    is_plainly_a_path = re.match(r"[./\\~]|[A-Za-z]:[/\\]", text) or text.lower().endswith(_GAME_SUFFIXES)
    may_be_a_path = re.search(r"[/\\]", text) and not re.search(r"-v\d+$", text)  # an id's namespace ends in a slash
    if is_plainly_a_path or (may_be_a_path and not has_module("godot")):
        path = Path(os.path.expanduser(text))
        return path.parent if path.name == PROJECT_FILE else path
    return None


def game_files(path: Path) -> dict[str, Path]:
    """An export's program and pack, or a project's scripts and scenes, by names that are the same in any folder."""
    if not (path / PROJECT_FILE).is_file():
        files = [path, path.with_suffix(".pck"), *path.glob("Contents/Resources/*.pck")]
        return {file.name: file for file in files if file.is_file()}
    found: list[Path] = []
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]  # Godot keeps its caches in those
        found += [Path(folder, name) for name in names if name.endswith(_SOURCE_SUFFIXES)]
    return {file.relative_to(path).as_posix(): file for file in sorted(found)}
