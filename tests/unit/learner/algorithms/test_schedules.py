"""Schedules of the learning rate, the clip range and the entropy's weight, and the rule of `target_kl`."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import rollmq
from rollmq.learner.algorithms import defaults, excess_kl, scheduled_values
from rollmq.learner.algorithms.common.hyperparameters import NetworkSettings
from support.envs.single_agent import Counter
from support.native import ENGINES
from support.training import metrics, untimed_metrics

SMALL = {"envs": 2, "horizon": 8, "iterations": 4}


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (defaults.PPO(lr=8), {"lr": 6}),
        (defaults.PPO(anneal_lr=False), {}),
        (defaults.PPO(lr_schedule="constant", final_lr=1), {}),
        (defaults.PPO(lr=8, final_lr=4, clip=4, clip_schedule="linear"), {"lr": 7, "clip": 3}),
        (defaults.A2C(anneal_lr=False, final_ent_coef=4), {"ent_coef": 1}),
        (defaults.SAC(), {}),
        (defaults.DQN(lr=8, final_lr=0), {"lr": 6}),
        (NetworkSettings(), {}),
    ],
)
def test_which_settings_give_a_schedule(settings, wanted):
    assert scheduled_values(settings, 0.25) == wanted


def test_the_cosine_is_libms_and_ends_exactly():
    settings = defaults.SAC(lr=0.3, lr_schedule="cosine", final_lr=0.1)
    for progress in np.linspace(0, 1, 101).tolist():
        wanted = 0.1 + 0.2 * (1 + math.cos(math.pi * progress)) / 2
        assert scheduled_values(settings, progress)["lr"] == pytest.approx(wanted, abs=1e-15)
    assert [scheduled_values(settings, progress)["lr"] for progress in (0, 1, 1.2)] == [0.3, 0.1, 0.1]


@pytest.mark.parametrize(("estimates", "wanted"), [([0.5, 2.0], None), ([0.0, 4.0], 2.0), ([1.5], None), ([1.6], 1.6)])
def test_ranks_stop_by_the_mean_of_their_estimates(estimates, wanted):
    group = SimpleNamespace(gather=lambda _: estimates)
    agent = SimpleNamespace(process_group=group, settings=defaults.PPO(target_kl=1))
    assert [excess_kl(agent, own) for own in estimates] == [wanted] * len(estimates)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_reports_its_schedules_and_resumes_them(engine, tmp_path, caplog):
    chosen = {"lr_schedule": "cosine", "clip": 0.5, "final_clip": 0.25, "target_kl": 1e-12}
    whole = rollmq.train(Counter, engine=engine, set=chosen, out=tmp_path / "a", **SMALL)
    lines = metrics(whole.out)
    assert [line["clip"] for line in lines] == [0.5, 0.4375, 0.375, 0.3125] and lines[2]["lr"] == 1.5e-3
    assert lines[0]["epochs"] == 1 and "ent_coef" not in lines[0] and "ignoring" not in caplog.text.lower()

    run = rollmq.iterate(Counter, engine=engine, set=chosen, out=tmp_path / "b", **SMALL)
    next(run)
    run.close()
    resumed = rollmq.train(Counter, out=tmp_path / "b", resume=True)
    assert resumed.weights_sha256 == whole.weights_sha256
    assert untimed_metrics(resumed.out) == untimed_metrics(whole.out)


def test_an_algorithm_that_does_not_report_a_schedule_gets_a_warning(tmp_path, caplog):
    own = type("Own", (), {"Settings": defaults.PPO, "update": lambda *_: {"clip": 0.2}})
    rollmq.train(Counter, algo=own, set={"final_lr": 0, "final_clip": 0}, out=tmp_path, **SMALL)
    assert caplog.text.count("may be ignoring") == caplog.text.count("--set final_lr") == 1


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"lr_schedule": "step"}, "choose from 'constant', 'linear', 'cosine'"),
        ({"final_clip": -1}, "final_clip cannot be -1"),
        ({"final_lr": "nan"}, "final_lr cannot be 'nan'"),
        ({"target_kl": 0}, "target_kl cannot be 0"),
    ],
)
def test_bad_values_are_refused(chosen, message, tmp_path):
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train(Counter, set=chosen, out=tmp_path)
