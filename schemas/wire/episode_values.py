"""What the steps' `info` says about whole episodes: the keys that ask for it, its column, and its bytes in a message.

The column has one entry for `is_success`, and then one for each `--episode-key`. NaN stands for a key that is absent.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollmq.schemas.errors import ProtocolError, UsageError

EPISODE_VALUES = "rollmq/episode_values"  # the column's name in rows. A batch does not show it
SUCCESS = "is_success"
# In place of a success, which lies between 0 and 1.
UNREADABLE = -1.0  # the env gave something else
UNREPORTED = -2.0  # the step came from a gateway, or from a worker that is too old to look
REDUCTIONS = ("last", "sum", "mean")


class EpisodeKey(NamedTuple):
    path: str
    reduction: str

    def __str__(self) -> str:
        return f"{self.path}:{self.reduction}"

    @property
    def metric(self) -> str:
        return f"episode/{self.path}"


def parse_episode_keys(texts: Sequence[str]) -> tuple[EpisodeKey, ...]:
    keys: dict[str, EpisodeKey] = {}
    for text in texts:
        key = EpisodeKey(*text.rsplit(":", 1)) if ":" in text else EpisodeKey(text, "last")
        if not key.path or key.reduction not in REDUCTIONS:
            raise UsageError(
                f"--episode-key takes KEY, KEY:last, KEY:sum or KEY:mean, not {text!r}. "
                "A key that has a colon of its own needs one of these endings."
            )
        if keys.setdefault(key.path, key) != key:
            raise UsageError(f"--episode-key {keys[key.path]} and {key} would both be {key.metric}. Choose one.")
    return tuple(keys.values())


def encode(column: np.ndarray | None) -> bytes:
    """The number and the values of each row that has any, which is often only the last of an episode."""
    if column is None:
        return b""
    rows = np.flatnonzero(~np.isnan(column).all(axis=1))
    return np.column_stack([rows, column[rows]]).astype("<f8").tobytes()


def decode(data: bytes, rows: int, keys: int) -> np.ndarray:
    if len(data) % (8 * (keys + 2)):
        raise ProtocolError("the episodes' values do not fit the run's --episode-key")
    records = np.frombuffer(data, "<f8").reshape(-1, keys + 2)
    numbers, values = records[:, 0], records[:, 1:]
    if not ((numbers >= 0) & (numbers < rows)).all() or np.isinf(values).any():
        raise ProtocolError("an episode's value is infinite, or belongs to no row")
    column = np.full((rows, keys + 1), np.nan)
    column[numbers.astype(np.intp)] = values
    return column


def unreported(rows: int, keys: int) -> np.ndarray:
    column = np.full((rows, keys + 1), np.nan)
    column[:, 0] = UNREPORTED
    return column
