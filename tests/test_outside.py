"""Clients, a real gateway and a real learner."""

import asyncio
import contextlib
import dataclasses
import json
import re
import signal
import socket
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from conftest import ROOT, free_port, metrics, until
from outsiders import PAIR, Wire, collecting, counter, external, gateway_of, opened, rllink_network, running

import rollmq
from rollmq.schemas.wire.client_protocol import Act, End, Start
from rollmq.schemas.wire.orders import SLOT_BLOCK


def hang_up(client):
    """Ends a call that is waiting for a learner which has gone."""

    def refuse(*_):
        raise rollmq.Error("hung up")

    client._requests._connection.lost = client._requests._connection.connect = refuse
    with contextlib.suppress(AttributeError, OSError):
        client._requests._connection._socket.shutdown(socket.SHUT_RDWR)


def counting(address, name, log=None, **options):
    def loop(stop):
        with rollmq.Client(address, **options) as client:
            threading.Thread(target=lambda: stop.wait() and hang_up(client), daemon=True).start()
            counter(client, name, stop, log)

    return loop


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


def test_a_client_outlives_its_gateway_and_no_step_comes_twice():
    steps = []

    def hear_from_both():
        names = set()
        while names != {1, 2}:
            obs = sampler.collect(200, timeout=60)["obs"]
            steps.extend(map(tuple, obs.tolist()))
            names.update(obs[:, 0].tolist())

    with (
        external(lag=0) as sampler,
        running(counting(sampler.address, 1), counting(sampler.address, 2, inference="client")),
    ):
        for _ in range(2):
            hear_from_both()
            psutil.Process(pid := gateway_of(sampler)).kill()
            until(lambda: gateway_of(sampler) != pid)
            hear_from_both()  # what was in flight may be enough for that, but not for the next
            hear_from_both()
    assert len(set(steps)) == len(steps)


def test_training_goes_on_with_the_same_client_after_the_learner_is_killed(cli):
    address = f"127.0.0.1:{free_port()}"
    Path("spaces.json").write_text(json.dumps(PAIR), "utf-8-sig")
    flags = ["--listen", address, "--batch-steps", 200, "--lag", 0, "--checkpoint-seconds", 0, "--out", "run"]
    first = cli("train", "--external", "--spaces-from", "spaces.json", "--iterations", 10**6, *flags)
    with running(counting(address, 0, timeout=90)):
        until(lambda: len(metrics("run")) >= 3)
        assert re.search(f"gateway .*\n.* {address} ", cli("status", "run").wait().out)
        first.signal(signal.SIGKILL)
        first.process.wait()
        until(
            lambda: (
                not any(
                    c.status == "LISTEN" and c.laddr.port == int(address.split(":")[1])
                    for c in psutil.net_connections()
                )
            )
        )
        count = len(metrics("run")) + 12
        summary = cli("train", "--resume", "--out", "run", "--iterations", count, "--json").summary()
    assert summary["steps"] == 200 * count and not summary["bit_exact"]
    assert summary["mean_return"] > 8  # guessing earns 5, and the best is 10


def test_clients_and_workers_feed_one_batch_also_through_a_gateway_of_its_own(redis, cli):
    address = f"127.0.0.1:{free_port()}"
    cli("gateway", "--redis", redis.url, "--listen", address)
    with external(spaces_from=None, env="CartPole-v1", envs=2, workers=1, redis=redis.url) as sampler:
        blocks = set()
        opened(sampler, 64)
        with rollmq.Client(address) as far, rollmq.Client(sampler.address) as near:
            while blocks != {0, 1, 2}:
                for client in (far, near):
                    client.get_action(episode := client.start_episode(), np.zeros(4))
                    client.end_episode(episode)
                blocks.update((sampler.collect(64, timeout=60)["slot"] // SLOT_BLOCK).tolist())
        assert sampler._sampler.steps > 64


def test_rllink_on_policy_and_off_policy():
    chunk = {"obs": [[0, 0], [0, 1], [0, 2]], "actions": [0, 2], "rewards": [1, 1], "is_terminated": True}
    for lag, kind in ((0, "EPISODES_AND_GET_STATE"), (None, "EPISODES")):
        with external(listen=None, rllink="127.0.0.1:0", lag=lag) as sampler:
            sampler.publish(policy := rollmq.Policy(sampler.observation_space, sampler.action_space))
            with Wire(opened(sampler, 2).address) as wire, Wire(sampler.address, "extension") as other:
                assert wire.ask({"type": "PING"}) == {"type": "PONG"}
                assert wire.ask({"type": "GET_CONFIG"})["force_on_policy"] == (lag == 0)
                logits = rllink_network(wire.ask({"type": "GET_STATE"}))([1, 2])
                np.testing.assert_allclose(logits, policy(torch.tensor([[1.0, 2]]))[0][0].detach(), atol=1e-6)
                asked = other.events({"do": "start", "episode": "e"}, {"do": "act", "episode": "e", "obs": [0, 0]})
                assert asked[1]["action"] in range(3)
                wire.send({"type": kind, "episodes": [chunk], "timesteps": 2})
                batch = sampler.collect(2, timeout=60)
                assert batch["action"].tolist() == [0, 2] and batch["version"].tolist() == [1, 1]
                if lag == 0:
                    sampler.publish()
                    opened(sampler)
                    assert wire.read()["weights_seq_no"] == 2


def test_bad_clients_are_refused_by_name_and_harm_nobody(monkeypatch):
    monkeypatch.setenv("ROLLMQ_TOKEN", "secret")
    deep = b'{"type":"EVENTS","number":1,"events":[' + b"[" * 500_000 + b"]" * 500_000 + b"]}"
    bad = {
        b"GET / HTTP/1.1\r\n\r\n": "8 ASCII digits",
        b"99999999": "over the limit of 2,097,152",
        b"00000100{": "middle of a message",
        b"%08d%b" % (len(deep), deep): "nested too deeply",
        b"00000007\x81\xa4type\x00": "Ray 2.49",
        b'00000015{"type":"PING"}': "--rllink",
        b'00000015{"type":"WHAT"}': "unknown message type 'WHAT'",
        b'00000043{"type":"EVENTS","number":1,"events":[NaN]}': "NaN and infinity",
    }
    with external() as sampler, running(counting(address := sampler.address, 1)):
        sampler.collect(10, timeout=60)
        for data, message in bad.items():
            with Wire(address, "bad", token="secret") as wire:
                wire.socket.sendall(data)
                wire.socket.shutdown(socket.SHUT_WR)
                assert message in wire.read()["message"]
        with pytest.raises(rollmq.Error, match="token is wrong"):
            rollmq.Client(address, token="guess")
        with Wire(address) as wire:
            assert "must be HELLO" in wire.ask({"type": "GET_POLICY"})["message"]
        gateway = psutil.Process(gateway_of(sampler))
        before = gateway.memory_info().rss
        with Wire(address, "deaf", token="secret") as wire, pytest.raises(TimeoutError):
            wire.socket.settimeout(2)
            while True:
                wire.send({"type": "EVENTS", "number": 1, "events": [{"do": "end", "episode": "e"}] * 1000})
        assert gateway.memory_info().rss < before + 100e6
        sampler.flush()
        assert len(sampler.collect(100, timeout=60)) >= 100 and gateway_of(sampler) == gateway.pid


def test_a_request_that_is_sent_again_on_another_connection_gets_the_same_answer():
    start, act, end = ({"do": do, "episode": "e"} for do in ("start", "act", "end"))
    with (
        external(spaces_from=PAIR | {"action": {"type": "box", "shape": [1]}}) as sampler,
        collecting(sampler, 1) as got,
    ):
        answers = []
        for _ in range(2):
            with Wire(sampler.address, "same") as wire:
                answers.append(wire.events(start, act | {"obs": [0, 0]}))
        with Wire(sampler.address, "same") as wire:
            wire.number = 1
            wire.events(end)
    assert answers[0] == answers[1] and got[0]["action"].tolist() == [answers[0][1]["action"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"listen": "0.0.0.0:0"}, "ROLLMQ_TOKEN"),
        ({"rllink": "0.0.0.0:0"}, "--insecure"),
        ({"listen": "7878"}, "HOST:PORT"),
        ({"rllink": "127.0.0.1:0", "tasks": [{"a": 1}]}, "no message for tasks"),
        ({"lag": 1}, "follow no schedule"),
        ({"external": False}, "Add --external"),
        ({"spaces_from": None}, "--spaces-from"),
        ({"env": "CartPole-v1"}, "Leave out one"),
        ({"episodes_per_iteration": 4}, "their own episodes"),
        ({"spaces_from": {"policies": {"a": PAIR}}}, "--agent-policy"),
        ({"spaces_from": PAIR | {"action": {"type": "discreet"}}}, "Did you mean 'discrete'"),
        ({"spaces_from": PAIR | {"action": {"type": "box", "shape": [10**9, 10**9]}}}, "over the limit"),
        ({"spaces_from": "Nowhere-v0"}, "Nowhere"),
    ],
)
def test_wrong_settings_are_refused_at_the_start(settings, message, monkeypatch):
    monkeypatch.delenv("ROLLMQ_TOKEN", raising=False)
    with pytest.raises(rollmq.Error, match=re.escape(message)):
        rollmq.train(**{"external": True, "spaces_from": PAIR, "listen": "127.0.0.1:0", "wait": 20} | settings)


def test_the_stored_spaces_file_and_conversation_of_version_1_still_hold():
    fixtures = ROOT / "tests/fixtures"
    with external(spaces_from=str(fixtures / "spaces-1.json"), agent_policies={"*": "pilot"}) as sampler:
        sampler.publish(tasks=[{"goal": 1}])
        with collecting(sampler, 2) as batches, Wire(sampler.address) as wire:
            for request, expected in map(json.loads, (fixtures / "clients-1.jsonl").read_text().splitlines()):
                answer = wire.ask(request)
                assert {key: answer.get(key) for key in expected} == expected
    batch = batches[0]["pilot"]
    assert batch["next_obs"]["place"].tolist() == [[3, 4], [5, 6]] and batch["action"].tolist() == [-1, 1]
    assert batch["reward"].tolist() == [0.5, 0] and batch["logp"].tolist() == [0, -2] and batch["truncated"][1]


def test_nobody_waits_in_silence():
    with pytest.raises(rollmq.Timeout, match=r"No gateway at .*rollmq train --external"):
        rollmq.Client(f"127.0.0.1:{free_port()}", timeout=0.3)
    with external(spaces_from="CartPole-v1") as sampler:
        assert sampler.observation_space.shape == (4,)
        coordinator = sampler._sampler.collector.coordinator
        coordinator.settings = dataclasses.replace(coordinator.settings, wait=1)
        with pytest.raises(rollmq.Timeout, match=f"external simulators, at {sampler.address}"):
            sampler.collect(10)


def test_closing_a_sampler_ends_another_threads_wait():
    with external() as sampler:
        closer = threading.Timer(0.3, opened(sampler).close)
        closer.start()
        with pytest.raises(rollmq.UsageError, match="closed the sampler"):
            sampler.collect(10**6, timeout=10)
        closer.join()


def test_rows_that_piled_up_at_the_gateway_do_not_swell_a_batch():
    with external() as sampler:
        with collecting(sampler, 256) as batches, rollmq.Client(sampler.address) as client:
            episode = client.start_episode()
            for step in range(3000):
                client.log_action(episode, [0, step], 0)
            client.end_episode(episode)
        batches += [sampler.collect(256, timeout=60) for _ in range(5)]
    assert all(256 <= len(batch) <= 320 for batch in batches), [len(batch) for batch in batches]


def test_an_on_policy_rllink_client_waits_only_with_the_chunk_that_fills_the_batch():
    def chunk(first):
        steps = {"obs": [[0, first], [0, first + 1], [0, first + 2]], "actions": [0, 2], "rewards": [1, 1]}
        return {"type": "EPISODES_AND_GET_STATE", "episodes": [steps]}

    with external(listen=None, rllink="127.0.0.1:0", lag=0) as sampler:
        sampler.publish(rollmq.Policy(sampler.observation_space, sampler.action_space))
        with Wire(opened(sampler, 6).address) as wire:
            asked = ({"type": "GET_STATE"}, chunk(0), chunk(2))
            assert [wire.ask(message)["weights_seq_no"] for message in asked] == [1, 1, 1]
            wire.send(chunk(4))
            batch = sampler.collect(6, timeout=60)
            assert batch["t"].tolist() == list(range(6)) and set(batch["version"].tolist()) == {1}
            sampler.publish()
            opened(sampler)
            assert wire.read()["weights_seq_no"] == 2


@pytest.mark.parametrize("first", [20, 1000])
def test_a_collect_of_another_size_after_a_timeout_loses_no_row(first):
    with external() as sampler, rollmq.Client(opened(sampler, first).address) as client:
        episode = client.start_episode()
        for step in range(50):
            client.log_action(episode, [0, step], 0)
        client.end_episode(episode)
        until(lambda: sampler._sampler.collector.coordinator.membership.gateways[0].steps == 50)
        assert sampler.collect(50, timeout=10)["obs"][:, 1].tolist() == list(range(50))


def test_the_user_hears_when_workers_outrun_the_clients(caplog):
    with external(spaces_from=None, env="CartPole-v1", envs=2, workers=1, lag=0) as sampler:
        with rollmq.Client(opened(sampler, 8).address) as client:
            for _ in range(30):
                client._requests.post(
                    [Start(name := str(_)), Act(name, [0] * 4, action=0, version=0), End(name)], False
                )
            with running(lambda stop: client.flush()):
                until(lambda: sampler.publish() and sampler.collect(8, timeout=60) and "fresh enough" in caplog.text)
        assert "Only 0 of" in caplog.text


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
