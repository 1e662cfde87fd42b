"""`rollmq sample`."""

import rollmq
from support.envs.multi_agent import SPECIES


def test_a_run_brings_the_mapping_of_its_policies(run_cli):
    env = "support.envs.multi_agent:two_species"
    rollmq.train(env, agent_policies=SPECIES, envs=1, horizon=8, iterations=1, out="run")
    run_cli("sample", env, "--policy", "run", "--envs", 1, "--steps", 1, "--out", "rows")
    assert set(next(rollmq.read("rows", "birds"))["agent"]) == {"bird_0", "bird_1"}


def test_a_mean_of_only_the_shortest_episodes_is_pointed_out(run_cli):
    assert "that of the shortest" in run_cli("sample", "CartPole-v1", "--horizon", 13, "--steps", 1).err
    assert "that of the shortest" not in run_cli("sample", "CartPole-v1", "--horizon", 100, "--steps", 1).err
