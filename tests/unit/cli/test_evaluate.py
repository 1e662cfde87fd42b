"""`rollmq eval`."""

import json
from pathlib import Path

import pytest
from gymnasium import spaces

import rollmq
from rollmq._cli.commands.evaluate import evaluate
from support.envs.multi_agent import SPECIES, Turns, two_species
from support.paths import FIXTURES, ROOT, SUPPORT
from support.policies import save_policy

NAVIGATION, BANDIT = f"{ROOT}/examples/navigation.py:Navigation", f"{SUPPORT}/envs/tasks.py:Bandit"


def test_mapped_policies_are_trained_evaluated_and_loaded():
    options = {"envs": 2, "horizon": 16, "workers": 1, "iterations": 2, "set": {"recurrent": "gru"}}
    rollmq.train(
        "support.envs.multi_agent:two_species", agent_policies=SPECIES, info_keys=["step"], out="run", **options
    )
    summary = evaluate(Path("run"), None, {"episodes": 2, "workers": 1, "info_keys": ["step"]})
    assert 2 < summary["info/step"] < 6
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


def test_eval_reports_the_mean_of_an_info_key():
    env = "support.envs.multi_agent:Play"
    rollmq.train(env, env_args={"lives": [["a", 0, 4]]}, envs=1, horizon=4, iterations=1, out="run")
    assert evaluate(Path("run"), None, {"info_keys": ["step"]})["info/step"] == (1 + 2 + 3 + 4) / 4


class HigherWins(Turns):
    """A and B each name a number without seeing the other's."""

    def observe(self, agent):
        return super().observe(agent) * 0

    def step(self, action):
        first = self.last_move
        super().step(action)
        if action is not None and self.moves == 2:
            lead = int(action > first) - int(action < first)
            self.rewards = {"A": -lead, "B": lead}


@pytest.mark.parametrize("epsilon", [None, 0.9])
def test_a_policy_and_its_opponent_act_alike(epsilon):
    rollmq.train(HigherWins, envs=4, horizon=2, iterations=1, out="run")
    save_policy("run", HigherWins().observation_space("A"), spaces.Discrete(3), epsilon=epsilon)

    def shares(opponent, **flags):
        summary = evaluate(Path("run"), HigherWins, {"opponent": opponent, "episodes": 200, **flags})
        return summary["won"], summary["lost"]

    assert shares("run") == (0, 0)
    won, lost = shares("run", stochastic=True)
    assert won > 0.15 and abs(won - lost) < 0.15
    assert sum(shares("random")) == pytest.approx(2 / 3, abs=0.12)


def test_an_env_that_is_named_says_what_it_does_not_take_from_the_run(run_cli):
    env, other = "support.envs.single_agent:Counter", f"{SUPPORT}/envs/single_agent.py:Counter"
    rollmq.train(env, env_args={"length": 9}, max_episode_steps=7, envs=1, horizon=2, iterations=1, out="run")
    sample = ("sample", env, "--policy", "run", "--envs", 1, "--steps", 1)
    for command in (sample, ("eval", "run", other)):
        assert "trained with --env-arg length=9 --max-episode-steps 7, which" in run_cli(*command).err
        assert "trained with" not in run_cli(*command, "--env-arg", "length=3", "--max-episode-steps", 5).err
    assert not run_cli("eval", "run", env).err
