"""Writes settings as the TOML that `--config` reads."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rollmq.schemas.errors import UsageError


def to_toml(settings: Mapping[str, Any]) -> str:
    tables = {name: value for name, value in settings.items() if isinstance(value, dict)}
    lines = [f"{_key(name)} = {_value(value, name)}" for name, value in settings.items() if name not in tables]
    for name, table in tables.items():
        lines += ["", f"[{_key(name)}]"]
        for key, value in table.items():
            # TOML has no null. An algorithm's settings have types, by which this text is read as one.
            written = "null" if value is None and name == "set" else value
            lines.append(f"{_key(key)} = {_value(written, f'{name}.{key}')}")
    return "\n".join(lines).lstrip() + "\n"


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key, key)


def _value(value: Any, name: str) -> str:
    if isinstance(value, str):
        if re.search("[\ud800-\udfff]", value):
            raise UsageError(f"{name!a} is not UTF-8 text, which a trial's config file requires. Rename what it names.")
        return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    if isinstance(value, int | float):
        return repr(value).lower()
    if isinstance(value, list | tuple):
        return f"[{', '.join(_value(item, name) for item in value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)} = {_value(item, name)}" for key, item in value.items()) + "}"
    kind = "null" if value is None else f"a {type(value).__name__}"
    raise UsageError(
        f"{name} holds {kind}, which a trial's config file cannot. Make it your own code's default instead."
    )
