"""Three agents that share one policy learn to cover three landmarks. Needs `pip install mpe2`."""

import sys
import tempfile
from typing import Any

from mpe2 import simple_spread_v4

import rollmq


def spread() -> Any:
    return simple_spread_v4.parallel_env()


if __name__ == "__main__":
    size = {"iterations": 1, "envs": 2, "workers": 1} if "--quick" in sys.argv else {}
    with tempfile.TemporaryDirectory() as out:
        result = rollmq.train(spread, set={"gamma": 0.9}, out=out, **size)
    print(f"Each agent earns {result.mean_return:.1f} in an episode.")
