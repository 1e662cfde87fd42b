"""A run's Redis keys. Names are escaped, so that no run's name can reach into another's keys."""

from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import quote, unquote

ALL_STATUS = "rollmq:{*}:status"


@dataclass(frozen=True)
class Keys:
    run: str

    def key(self, *parts: str) -> str:
        return _key(self.run, parts)

    @property
    def pattern(self) -> str:
        return self.key() + ":*"


@lru_cache(maxsize=4096)
def _key(run: str, parts: tuple[str, ...]) -> str:
    return ":".join([f"rollmq:{{{quote(run, safe='')}}}", *(quote(part, safe="") for part in parts)])


def run_of(key: str) -> str:
    return unquote(key[key.index("{") + 1 : key.index("}")])
