"""`rollmq.Client` and `rollmq.AsyncClient`, against a real gateway."""

import asyncio
import contextlib
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rollmq
from support.external import PAIR, collecting, counting, external, opened, running
from support.policies import save_policy
from support.processes import free_port, started, suspended, until


@pytest.mark.parametrize("lag", [None, 0])
def test_each_step_of_each_client_is_one_row_with_the_logp_of_its_version(lag):
    log, seen, policies = {}, [], {}
    with external(lag=lag, max_lag=None if lag == 0 else 1000) as sampler:
        address = sampler.address
        with running(counting(address, 1, log), counting(address, 2, log, inference="client")):
            while len(seen) < 4 or len({int(name) for batch in seen for name in batch["obs"][:, 0]}) < 2:
                policy = rollmq.Policy(sampler.observation_space, sampler.action_space)
                for weight in policy.parameters():
                    torch.nn.init.normal_(weight, std=0.2)
                policies[sampler.publish(policy)] = policy
                seen.append(sampler.collect(300, timeout=60))
                assert lag is None or (seen[-1]["version"] == sampler.version).all()
    obs, action, reward = (np.concatenate([batch[name] for batch in seen]) for name in ("obs", "action", "reward"))
    steps = [tuple(row) for row in obs.astype(int).tolist()]
    assert len(set(steps)) == len(steps) and [log[step] for step in steps] == action.tolist() == reward.tolist()
    if lag is None:
        for name in (1, 2):
            assert sorted(count for who, count in steps if who == name) == list(range(sum(obs[:, 0] == name)))
    for batch in seen:
        assert (batch["next_obs"] == batch["obs"] + [0, 1]).all() and (batch["terminated"] == (batch["t"] == 4)).all()
        for version in np.unique(batch["version"]):
            rows, data = batch["version"] == version, batch.to_torch()
            params = policies[version](data["obs"][rows])[0]
            logp = rollmq.Distribution(sampler.action_space, params).log_prob(data["action"][rows])
            np.testing.assert_allclose(batch["logp"][rows], logp.detach(), atol=1e-4)


@pytest.mark.parametrize("inference", ["server", "client"])
def test_clients_wait_for_the_learner_only_under_lag_0_and_a_repeated_ask_makes_one_row(inference):
    with external(lag=0) as strict, rollmq.Client(opened(strict, 4).address, inference=inference) as client:
        client._requests._timeout, episode, count = 1.0, client.start_episode(), 0
        with pytest.raises(rollmq.Timeout, match="--lag 0"):
            while True:
                client.get_action(episode, [0, count])
                count += 1
        first = strict.collect(4, timeout=60)
        strict.publish()
        client._requests._timeout = 60
        with collecting(strict, 1) as later:
            action = client.get_action(episode, [0, count])
            client._requests._timeout = 1.0
            with contextlib.suppress(rollmq.Timeout):  # it may fill the batch
                client.end_episode(episode)
        assert first["obs"][:4, 1].tolist() == [0, 1, 2, 3]
        assert later[0]["obs"].tolist() == [[0, count]] and later[0]["action"] == action and later[0]["version"] == 1
    with external() as stream, rollmq.Client(opened(stream, 4).address, inference=inference) as client:
        episode = client.start_episode()
        assert len([client.get_action(episode, [0, count]) for count in range(500)]) == 500


def test_agents_have_policies_masks_and_tasks_and_a_recurrent_state_on_either_side():
    spaces = {"policies": {"big": PAIR, "small": PAIR | {"action": {"type": "box", "shape": [1], "low": 0, "high": 1}}}}
    with external(spaces_from=spaces, agent_policies={"b*": "big", "s*": "small"}) as sampler:
        policies = {
            n: rollmq.Policy(sampler.observation_space[n], sampler.action_space[n], recurrent="gru")
            for n in spaces["policies"]
        }
        sampler.publish(policies, tasks=[{"goal": 1}])
        with collecting(sampler, 18) as batches:
            for inference in ("server", "client"):
                with rollmq.Client(sampler.address, inference=inference) as client:
                    episode = client.start_episode()
                    assert client.task(episode) == {"goal": 1}
                    for step in range(3):
                        seen = dict.fromkeys(("b1", "b2", "s1"), (step, 1))
                        actions = client.get_actions(episode, seen, masks={"b1": [0, 0, 1]})
                        assert actions["b1"] == 2 and client.action_space["small"].contains(actions["s1"])
                        client.add_reward(episode, {"b1": 1, "s1": 2})
                    with pytest.raises(rollmq.UsageError, match="'other' has no policy"):
                        client.get_action(episode, [0, 0], agent="other")
                    client.end_episode(episode, {"s1": [7, 7]}, truncated=True)
        big, small = batches[0]["big"], batches[0]["small"]
        assert sorted(big["reward"].tolist()) == [0] * 6 + [1] * 6 and big["action_mask"].sum() == 6 + 18
        assert small["next_obs"][:, 0].tolist() == [1, 2, 7] * 2 and small["truncated"].sum() == 2
        assert not small["state"][0].any() and small["state"][1].any()
        np.testing.assert_array_equal(small["state"][:3], small["state"][3:])
        with rollmq.Client(sampler.address) as client:
            episode = client.start_episode()
            assert not client.is_stale(episode)
            sampler.publish(tasks=[{"goal": 2}])
            opened(sampler)
            until(lambda: client.flush() or client.is_stale(episode))
            assert client.task(client.start_episode()) == {"goal": 2}


def test_threads_and_coroutines_share_a_client():
    async def play(client, name):
        episode = await client.start_episode()
        for count in range(3):
            await client.add_reward(episode, await client.get_action(episode, [name, count]))
        await client.end_episode(episode)

    async def many(address):
        async with rollmq.AsyncClient(address) as client:
            await asyncio.gather(*(play(client, name) for name in range(1000)))

    with external() as sampler, collecting(sampler, 3000) as batches:
        asyncio.run(many(sampler.address))
    (batch,) = batches
    assert sorted(batch["obs"].tolist()) == [[name, count] for name in range(1000) for count in range(3)]
    assert (batch["reward"] == batch["action"]).all() and (batch["t"] == batch["obs"][:, 1]).all()


def test_clients_that_number_their_steps_lose_and_repeat_none_when_gateways_and_brokers_are_killed():
    log, batches = {}, []

    def collect_beyond_all_so_far():
        wanted = set(log.copy()) | {(1, 0), (2, 0)}
        while not wanted <= {tuple(obs) for batch in batches for obs in batch["obs"].tolist()}:
            assert len(batches) < 500, "steps were lost"
            batches.append(sampler.collect(200, timeout=60))

    with (
        external(pace_clients=True) as sampler,
        running(counting(sampler.address, 1, log), counting(sampler.address, 2, log, inference="client")),
    ):
        for victim in ("rollmq.workers", "rollmq.brokers", "rollmq.workers"):
            collect_beyond_all_so_far()
            until(partial(started, victim))[0].kill()  # the only worker is the gateway
        for _ in range(2):
            collect_beyond_all_so_far()
    obs, action, reward = (np.concatenate([batch[name] for batch in batches]) for name in ("obs", "action", "reward"))
    for name in (1, 2):
        assert sorted(obs[obs[:, 0] == name, 1]) == list(range(sum(obs[:, 0] == name)))
    assert [log[tuple(step)] for step in obs.tolist()] == action.tolist() == reward.tolist()


def test_a_client_that_closes_before_its_steps_are_acknowledged_says_so(caplog):
    def play_and_close(client, timeout):
        episode = client.start_episode()
        for count in range(3):
            client.get_action(episode, [0, count])
        client.end_episode(episode)
        client.close(timeout=timeout)
        return [text for text in caplog.messages if "has closed" in text]

    with external() as sampler:
        assert not play_and_close(rollmq.Client(opened(sampler).address), timeout=60)
        with suspended("rollmq.brokers"):
            (warning,) = play_and_close(rollmq.Client(sampler.address), timeout=1)
    assert "3 steps that the learner has not acknowledged" in warning


def test_a_client_at_the_port_of_serve_is_told_that_it_is_no_gateway(cli):
    save_policy(Path("run"), gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2))
    cli("serve", "run", "--listen", address := f"127.0.0.1:{free_port()}")
    with pytest.raises(rollmq.Error, match="not a rollmq gateway: it speaks HTTP"):
        rollmq.Client(address)


def test_a_clients_slips_are_named():
    with external(spaces_from={"policies": {"p": PAIR}}, agent_policies={"a*": "p"}) as sampler:
        with rollmq.Client(opened(sampler).address) as client:
            episode = client.start_episode()
            for call, message in (
                (lambda: client.get_action(episode, [0, 0]), "agent=NAME"),
                (lambda: client.get_actions(episode, {"a": [0, 0]}, masks={"ab": [1, 0, 0]}), "no observation"),
                (lambda: client.log_action(episode, [0, 0], 1, agent="a", mask=[1, 0, 1]), "mask forbids"),
                (lambda: client.log_action(episode, [0, 0], 1, agent="a", logp=0.5), "cannot be 0.5"),
            ):
                with pytest.raises(rollmq.UsageError, match=message):
                    call()
            client.log_action(episode, [0, 0], 2, agent="a", mask=[1, 0, 1], logp=0)
        with pytest.raises(rollmq.Error, match="is closed"):
            client.start_episode()


def test_a_loaded_policy_refuses_a_label_outside_its_space_as_a_gateway_does():
    policy = rollmq.load(save_policy(Path("run"), gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2)))
    assert policy.act([0, 2]).shape == (2,)
    for obs in (3, [0, -1]):
        with pytest.raises(rollmq.Error, match=r"obs.*outside its space"):
            policy.act(obs)
