"""Which of a script's changes to the user's modules are sent to its workers."""

import pytest

from rollmq.workers.user_code.importing import import_code
from rollmq.workers.user_code.script_constants import changed_constants
from rollmq.workers.user_code.source_files import SourceFiles

MODULE = """
import dataclasses, enum, time
import numpy as np

@dataclasses.dataclass
class Config:
    wind: float = 0.5

class Colour(enum.Enum):
    RED = 1

pay = 1
DATA = "/data/old/prices.csv"
GOAL = np.array([1.0, 2 * np.pi])
TABLE = dict(a=1)
CONFIG = Config()
BEGAN = time.time()
LEVEL = 0
T = 0
SIMULATOR = None
KINDS = {}

def register(kind):
    KINDS[kind.__name__] = kind
    return kind

def set_level(level):
    global LEVEL
    LEVEL = level

@register
class Env:
    length = 10

    def step(self, action):
        global T, SIMULATOR
        T, SIMULATOR = T + 1, object()
        pay = self.length = action
        return pay
"""


@pytest.mark.parametrize(
    ("script", "changed"),
    [
        ("pass", []),
        ("env.Env().step(1)", []),
        ("env.pay = 2", ["env:pay"]),
        ("env.pay = 1.0", ["env:pay"]),
        ("env.DATA = '/data/new/prices.csv'", ["env:DATA"]),
        ("env.GOAL[0] = 3", ["env:GOAL"]),
        ("env.TABLE['a'] = 2", ["env:TABLE"]),
        ("env.CONFIG.wind = 0", ["env:CONFIG"]),
        ("env.Env.length = 3", ["env:Env.length"]),
        ("env.set_level(2)", ["env:LEVEL"]),
        ("env.Env.step = lambda self, action: 0", ["env:Env.step"]),
    ],
)
def test_constants_are_told_from_the_envs_own_state(write, script, changed):
    exec(script, {"env": import_code(write("env.py", MODULE)), "__name__": "__main__"})
    files = SourceFiles()
    files.add("env.py")
    assert list(changed_constants(files)) == changed
