"""Envs that share state within a process, or draw numbers that no seed controls."""

import sys
from types import ModuleType

import pytest

import rollmq
from support.envs.single_agent import notes
from support.memory_fleet import MemorySampler
from support.user_files import env_file

NOTE_STEP = "open('steps', 'a').write('step ')"
SHARING = {
    "a global": ({"top": "T = 0", "t": "T"}, "env.T"),
    "a class attribute": ({"body": "t = 0", "t": "Env.t"}, "Env.t"),
    "a dict": ({"top": "STATE = {}", "t": "STATE['t']"}, "env.STATE"),
    "an array": ({"top": "STATE = np.zeros(3)", "t": "STATE[1]"}, "env.STATE"),
    "a large array": ({"top": "STATE = np.zeros((300, 300))", "t": "STATE[7, 8]"}, "env.STATE"),
    "a huge array": ({"top": "STATE = np.zeros((1000, 1000))", "t": "STATE[7, 8]"}, "env.STATE"),
    "nested lists": ({"top": "STATE = [[0] * 300 for _ in range(300)]", "t": "STATE[200][200]"}, "env.STATE"),
    "a table": ({"top": "import pandas\nDF = pandas.DataFrame({'t': [0] * 9})", "t": "DF.loc[5, 't']"}, "env.DF"),
    "slots": ({"top": "class Sim: __slots__ = ['t']\nSIM = Sim()", "t": "SIM.t"}, "env.SIM"),
    "another module": ({"top": "import simulator", "t": "simulator.world.t"}, "simulator.world"),
    "a cached function": ({"top": "import functools\nstate = functools.cache(dict)", "t": "state()['t']"}, "env.state"),
    "a library's singleton": (
        {
            "top": "import sys",
            "init": "self.sim = vars(sys.modules['library']).setdefault('sim', {})",
            "t": "self.sim['t']",
        },
        "its sim",
    ),
    "a default argument": ({"top": "def state(kept={}): return kept", "t": "state()['t']"}, "env.state"),
}


def sampler(write, parts, name="make", **settings):
    write("simulator.py", "import types\nworld = types.SimpleNamespace()")
    return MemorySampler(f"{write('env.py', env_file(**parts))}:{name}", watch=True, **{"envs": 4} | settings)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize(("parts", "variable"), SHARING.values(), ids=SHARING)
def test_shared_episodes_stop_the_run_before_its_first_batch(write, monkeypatch, parts, variable, replay):
    monkeypatch.setitem(sys.modules, "library", ModuleType("library"))
    with pytest.raises(rollmq.EnvError, match=rf"shares state .*{variable}.*--env-concurrency processes"):
        sampler(write, parts, no_replay=not replay).collect(160)


@pytest.mark.parametrize(
    "parts",
    [
        {"top": "GOAL = [0]", "reset": "GOAL[0] = self.np_random.random()", "reward": "GOAL[0]"},
        {
            "top": "MAPS = [[0], [1], [2], [3]]\nclass Now: map = MAPS[0]",
            "reset": "Now.map = MAPS[self.np_random.integers(4)]",
            "reward": "Now.map[0]",
        },
        {"top": "SEEN = set()", "reset": "SEEN.clear()", "step": "SEEN.add(self.t)", "reward": "len(SEEN)"},
        {"top": "import ctypes\nC = ctypes.CDLL(None)", "reset": "C.srand(1)", "reward": "C.rand()"},
        {
            "top": "import sqlite3\nDB = sqlite3.connect(':memory:')\nDB.execute('create table steps (t)')",
            "step": "DB.execute('insert into steps values (1)')",
            "reward": "DB.execute('select count(*) from steps').fetchone()[0]",
            "reset": "DB.execute('delete from steps')",
        },
        {
            "top": "import mujoco\nM = mujoco.MjModel.from_xml_string('<mujoco/>')\nD = mujoco.MjData(M)",
            "step": "mujoco.mj_step(M, D)",
            "reward": "D.time",
            "reset": "mujoco.mj_resetData(M, D)",
        },
    ],
    ids=[
        "set by reset alone",
        "chosen from a list",
        "equal in lockstep",
        "in compiled code",
        "in a database",
        "in MuJoCo",
    ],
)
def test_a_trial_finds_what_snapshots_cannot_judge(write, parts):
    with pytest.raises(rollmq.EnvError, match="shares state"):
        sampler(write, parts).collect(160)


def test_a_factory_that_returns_one_object_is_refused(write):
    parts = {"top": "import functools\nONE = gym.make('CartPole-v1')\ndef same(): return ONE"}
    with pytest.raises(rollmq.EnvError, match="the very object that another slot has"):
        sampler(write, parts, "same").collect(160)


def test_sub_envs_of_one_vector_env_are_told_to_be_plain_ones(write):
    parts = {"top": "T = 0\ndef vector(num_envs): return gym.vector.SyncVectorEnv([make] * num_envs)", "t": "T"}
    with pytest.raises(rollmq.EnvError, match="--envs-per-instance 1 and --env-concurrency processes"):
        sampler(write, parts, "vector", envs_per_instance=4).collect(160)


def test_one_env_in_a_process_may_keep_its_state_anywhere(write):
    alone = sampler(write, SHARING["a global"][0], envs=1)
    assert alone.collect(episodes=2)["reward"].sum() == 40 and not alone.inexact_reasons


def test_an_ordinary_env_makes_only_the_steps_that_were_ordered(write):
    ordinary = sampler(write, {"top": "SIZES = [1, 2]", "step": NOTE_STEP, "reward": "self.np_random.random()"})
    ordinary.collect(160)
    assert len(notes(".", "steps")) == 160 and not ordinary.inexact_reasons


@pytest.mark.parametrize(
    "parts",
    [
        {"top": "LOG = []", "step": "LOG.append(action)", "reset": "LOG.append(None)"},
        {"body": "copies = 0", "init": "Env.copies += 1"},
        {"top": "CACHE = {}", "reward": "CACHE.setdefault(self.t, self.t / 2)"},
        {"top": "LAST = {}", "step": "LAST['t'] = self.t", "reset": "LAST['t'] = 0"},
    ],
    ids=["a log", "a count of copies", "a cache", "a value for debugging"],
)
def test_harmless_variables_are_let_be(write, parts):
    harmless = sampler(write, parts)
    assert len(harmless.collect(160)) == 160 and not harmless.inexact_reasons


@pytest.mark.parametrize(("body", "no_replay"), [("replayable = False", False), ("pass", True)])
def test_an_env_with_side_effects_gets_no_trial_and_so_a_warning(write, body, no_replay):
    parts = {"top": "LOG = []", "step": f"LOG.append(1); {NOTE_STEP}", "body": body}
    untried = sampler(write, parts, no_replay=no_replay)
    untried.collect(160)
    assert len(notes(".", "steps")) == 160 and "share env.LOG, and if that affects them" in untried.inexact_reasons[0]


def test_copies_that_number_themselves_are_not_exact(write):
    numbered = sampler(
        write, {"body": "copies = 0", "init": "self.n = Env.copies = Env.copies + 1", "reward": "self.n"}
    )
    numbered.collect(160)
    assert "Env.copies" in numbered.inexact_reasons[0]


SEEDED = "np.random.seed(seed) if seed is not None else None"
TORCH_SEEDED = "seed is None or torch.manual_seed(seed)"


@pytest.mark.parametrize(
    ("parts", "envs", "reason"),
    [
        ({"reset": SEEDED, "reward": "np.random.rand()"}, 4, "share the generator np.random"),
        ({"reset": SEEDED, "reward": "np.random.rand()"}, 1, None),
        ({"reward": "np.random.rand(2000)[0]"}, 1, "np.random, which `reset` does not seed"),
        ({"top": "import random", "reward": "random.random()"}, 1, "random, which `reset` does not seed"),
        ({"top": "import torch", "reward": "torch.rand(1)"}, 1, "torch.random, which `reset` does not seed"),
        ({"top": "import torch", "reset": TORCH_SEEDED, "reward": "torch.rand(1)"}, 4, "share the generator torch"),
        ({"top": "import torch", "reset": TORCH_SEEDED, "reward": "torch.rand(1)"}, 1, None),
        ({"top": "import torch", "init": "self.model = torch.nn.Linear(1, 1)"}, 4, None),
        ({"init": "self.goal = np.random.rand()"}, 1, "np.random, which `reset` does not seed"),
        ({"top": "import random\nMAZE = random.random()"}, 1, "random, which `reset` does not seed"),
        ({"top": "np.random.seed(7)\nMAZE = np.random.rand()"}, 4, None),
        ({"top": "RNG = np.random.default_rng(0)", "reward": "RNG.random()"}, 4, "share the generator env.RNG"),
        ({"top": "RNG = np.random.default_rng()", "reward": "RNG.random()"}, 1, "env.RNG, which `reset` does not"),
        ({"init": "self.rng = np.random.default_rng()", "reward": "self.rng.random()"}, 4, "its rng, which"),
        ({"init": "self.rng = np.random.default_rng(); self.rng.random()"}, 4, None),
        ({"init": "self.space = gym.spaces.Discrete(9)", "reward": "self.space.sample()"}, 4, "its space.np_random"),
        ({"init": "self.rng = np.random.RandomState()", "reward": "self.rng.rand()"}, 4, "its rng, which"),
        ({"init": "self.rng = np.random.RandomState(3)", "reward": "self.rng.rand()"}, 4, None),
        ({"init": "self.rng = np.random.RandomState()", "reset": "seed and self.rng.seed(seed)"}, 4, None),
        ({"reset": "self.action_space = gym.spaces.Discrete(2); self.action_space.sample()"}, 4, None),
        ({"init": "self.action_space = gym.spaces.Discrete(2)", "step": "self.action_space.sample()"}, 4, "its action"),
        ({"reset": "self.np_random = np.random.default_rng(); self.np_random.random()"}, 4, "its np_random"),
        ({"reward": "np.random.default_rng().random()"}, 1, "a new np.random.default_rng()"),
        ({"reset": "self.goal = np.random.default_rng(seed).random()"}, 1, "a new np.random.default_rng()"),
        (
            {"top": "import random, torch", "reset": f"{SEEDED}; random.seed(seed or 0); torch.manual_seed(seed or 0)"},
            4,
            None,
        ),
        ({"top": "import itertools\nLEVELS = itertools.cycle(range(7))", "reward": "next(LEVELS)"}, 4, "env.LEVELS"),
    ],
)
def test_generators_that_spoil_a_repeat_are_named(write, parts, envs, reason):
    drawing = sampler(write, parts, envs=envs)
    drawing.collect(160)
    found = "; ".join(drawing.inexact_reasons)
    assert reason in found and len(drawing.inexact_reasons) == 1 if reason else not found, found


def test_a_simulator_that_is_known_to_allow_one_copy_is_stopped_before_it_hangs(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "libsumo", ModuleType("libsumo"))
    with pytest.raises(rollmq.EnvError, match=r"libsumo.*--env-concurrency processes"):
        sampler(write, {}).collect(4)


def test_a_simulator_that_refuses_a_second_copy_is_given_the_flag(write):
    parts = {"top": "import threading\nLOCK = threading.Lock()", "init": "assert LOCK.acquire(False), 'it is running'"}
    with pytest.raises(rollmq.EnvError, match=r"it is running.*--env-concurrency processes"):
        sampler(write, parts, envs=2).collect(4)


def test_an_env_can_say_why_it_is_not_exact(write):
    declared = sampler(write, {"body": "inexact_cause = 'it follows the weather'"})
    declared.collect(8)
    assert list(declared.inexact_reasons) == ["it follows the weather"]
