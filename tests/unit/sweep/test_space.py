"""What a space file may say, and that every mistake shows before any training."""

import math
import tomllib
from pathlib import Path

import pytest

from rollmq._sweep.config_file import to_toml

LR = "set.lr = { low = 1e-4, high = 1e-2 }\n"


@pytest.mark.parametrize(
    ("space", "flags", "message"),
    [
        ("", (), "names no setting to search"),
        ("set.lr = {", (), "space.toml is not valid TOML"),
        ("horzon = { choices = [1] }", (), "Did you mean 'horizon'?"),
        ("lr = { choices = [1] }", (), "written as set.lr"),
        ("set.gama = { choices = [0.9] }", (), "Did you mean 'gamma'?"),
        ("seed = { low = 0, high = 9 }", (), "--seeds"),
        ("eval_episodes = { choices = [1, 2] }", (), "must be the same in all trials"),
        ("set.hidden = [64, 128]", (), "neither choices nor a range"),
        ("set = 3", (), "set is a table"),
        ("'horizon.x' = { choices = [1] }", (), "horizon is one value"),
        (LR + "'set.lr' = { choices = [1] }", (), "given twice"),
        ("set.lr = { choices = [] }", (), "there are no choices"),
        ("set.lr = { choices = [0.1, 0.1] }", (), "listed twice"),
        ("set.lr = { choices = [2020-01-01] }", (), "Put it in quotes"),
        ("set.lr = { choices = [1], log = true }", (), "unknown field log"),
        ("set.lr = { min = 0, max = 1 }", (), "unknown field min"),
        ("set.lr = { low = 0 }", (), "missing required field high"),
        ("set.lr = { low = '0', high = 1 }", (), "got str"),
        ("set.lr = { low = 1, high = 1 }", (), "must be below high"),
        ("set.lr = { low = nan, high = inf }", (), "must be finite"),
        ("set.lr = { low = 0, high = 1, log = true }", (), "low must be above 0"),
        ("set.lr = { low = 1, high = 2, log = true, step = 1 }", (), "either log = true or a step"),
        ("set.lr = { low = 0, high = 1, step = 0 }", (), "step must be above 0"),
        ("set.lr = { low = 0, high = 1, step = 0.3 }", (), "never reach 1"),
        (LR + "set.gamma = { low = 0.9, high = 1.1 }", (), "allows set.gamma=1.1, which no run can have"),
        (LR + "set.epochs = { low = 1, high = 1e1 }", (), "allows set.epochs=3.865"),
        (LR + "set.activation = { choices = ['relu', 'gelu'] }", (), "allows set.activation=gelu"),
        ("algo = { choices = ['ppo', 'dqn'] }\nset.epochs = { choices = [1] }", (), "algo=dqn, which does not go with"),
        ("env_args.gravity = { low = 1.0, high = 2.0 }", (), "CartPole-v1 takes no argument 'gravity'"),
        ("wrappers = { choices = [[], ['TimeLimt']] }", (), "Did you mean 'TimeLimit'?"),
        ("wrappers = { choices = [[], ['ClipAction']] }", ("--redis", "redis://memory.invalid"), "same in all trials"),
        (LR, ("--set", "gamma=2"), "Error: --set, for ppo: gamma cannot be 2"),
        (LR, ("--env-arg", "sutton_barto_reward=null"), "env_args.sutton_barto_reward holds null"),
        (LR, ("--metric", "eval/success_rate"), "Add --eval-every"),
        (LR, ("--direction", "up"), "choose from 'max', 'min'"),
        (LR, ("--parallel", 2, "--prometheus", "127.0.0.1:0"), "cannot share one port"),
        (None, (), "--space FILE.toml"),
    ],
)
def test_a_mistake_is_refused_before_any_training(space, flags, message, sweep):
    result = sweep(space, *flags, status=2)
    assert message in result.err and not result.started and not Path("out").exists()


def test_an_unknown_env_is_refused(sweep):
    assert "Unknown env" in sweep(LR, env="Cartpole-v9", status=2).err


def test_each_kind_of_dimension_gives_its_values(sweep):
    space = """
        horizon = { low = 8, high = 32, step = 8 }
        env-arg.g = { low = 9, high = 11 }
        [set]
        lr = { low = 1e-8, high = 1.0, log = true }
        ent-coef = { low = 0.0, high = 0.4, step = 0.1 }
        gamma = { low = 0, high = 1 }
        hidden = { choices = [[8], [8, 8]] }
    """
    started = sweep(space, "--trials", 10, "--set", "epochs=2", env="Pendulum-v1").started
    values = {key: [run["set"][key] for run in started] for key in started[0]["set"]}
    assert {run["horizon"] for run in started} <= {8, 16, 24, 32}
    assert {repr(run["env_args"]["g"]) for run in started} == {"9", "10", "11"}
    assert sum(1e-8 <= lr < 0.01 for lr in values["lr"]) >= 5
    assert 0.3 in values["ent_coef"] and set(values["ent_coef"]) <= {0.0, 0.1, 0.2, 0.3, 0.4}
    assert all(0 < gamma < 1 for gamma in values["gamma"]), "it takes fractions, however its ends are written"
    assert set(map(tuple, values["hidden"])) == {(8,), (8, 8)} and set(values["epochs"]) == {2}


def test_what_may_fail_or_is_ignored_is_pointed_out(sweep):
    space = "set.warmup = { choices = [10, 500] }\nset.buffer = { choices = [100, 2000] }"
    err = sweep(space, "--algo", "dqn", "--set", "buffer=600", "--trials", 2).err
    assert "Some trials may fail. One with set.warmup=500, set.buffer=100 would" in err
    assert "Ignoring the base setting set.buffer" in err
    assert err.count("Ignoring --set bptt") == 1 and "Using the native engine" not in err


def test_a_config_file_keeps_every_value():
    odd = {'a "b".c': "\\ \n\x7f\0 é 😀", "n": [1e-7, 1e22, -math.inf, True, {"k": []}], "": 2**70}
    settings = {"env_args": odd, "policy": "it's.py:f", "tasks": [{"goal": 1.0}]}
    assert tomllib.loads(to_toml(settings)) == settings
