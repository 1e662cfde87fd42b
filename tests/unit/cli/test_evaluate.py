"""`rollmq eval`."""

import json
from pathlib import Path

import pytest

import rollmq
from rollmq._cli.commands.evaluate import evaluate
from support.envs.multi_agent import SPECIES, two_species
from support.paths import FIXTURES, ROOT, SUPPORT

NAVIGATION, BANDIT = f"{ROOT}/examples/navigation.py:Navigation", f"{SUPPORT}/envs/tasks.py:Bandit"


def test_mapped_policies_are_trained_evaluated_and_loaded():
    options = {"envs": 2, "horizon": 16, "workers": 1, "iterations": 2, "set": {"recurrent": "gru"}}
    rollmq.train(
        "support.envs.multi_agent:two_species", agent_policies=SPECIES, info_keys=["step"], out="run", **options
    )
    summary = evaluate(Path("run"), None, {"episodes": 2, "workers": 1})
    assert summary["policy_returns"].keys() == {"birds", "walkers"}
    assert 6 <= summary["policy_returns"]["birds"] <= 25
    env = two_species()
    obs, _ = env.reset(seed=0)
    for agent, name in (("a", "walkers"), ("bird_0", "birds")):
        assert env.action_space(agent).contains(rollmq.load("run", name).act(obs[agent]))
    with pytest.raises(rollmq.UsageError, match="name one"):
        rollmq.load("run")


def test_eval_adapts_a_saved_policy_to_each_task():
    Path("arms.json").write_text(json.dumps([{"arm": 0}, {"arm": 1}]))
    rollmq.train(BANDIT, algo="maml", tasks="arms.json", iterations=2, envs=4, workers=1, out="run")
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["steps"] == 2 * 2 * 2 * 20
    assert last["mean_return"] > last["return_before_adaptation"] + 0.15
    summary = evaluate(Path("run"), None, {"tasks": [{"arm": 1}, {"arm": 0}], "adapt_steps": 1, "workers": 1})
    assert (summary["return_before_adaptation"], summary["task_returns"]) == (0.5, [1, 1])


def test_eval_leaves_no_task_out(run_cli):
    assert "some would not be played" in run_cli("eval", FIXTURES / "run-1", "--episodes", 1, status=2).err
