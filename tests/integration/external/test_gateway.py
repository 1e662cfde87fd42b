"""A real gateway: what it refuses, how it fills batches, and what it survives."""

import dataclasses
import itertools
import json
import re
import signal
import socket
import threading
from base64 import b64decode, b64encode
from pathlib import Path

import numpy as np
import psutil
import pytest

import rollmq
from rollmq.schemas.wire.client_protocol import Act, End, Start
from rollmq.schemas.wire.orders import SLOT_BLOCK
from support.external import PAIR, RawClient, collecting, counting, external, gateway_of, opened, running
from support.paths import FIXTURES
from support.processes import free_port, until
from support.training import metrics


def test_training_goes_on_with_the_same_client_after_the_learner_is_killed(cli):
    address = f"127.0.0.1:{free_port()}"
    Path("spaces.json").write_text(json.dumps(PAIR), "utf-8-sig")
    flags = ["--listen", address, "--batch-steps", 200, "--lag", 0, "--checkpoint-seconds", 0, "--out", "run"]
    first = cli("train", "--external", "--spaces-from", "spaces.json", "--iterations", 10**6, *flags)
    with running(counting(address, 0, timeout=90)):
        until(lambda: len(metrics("run")) >= 3)
        status = cli("status", "run").wait().out
        assert re.search(f"gateway .*\n.* {address} ", status) and re.search(
            r"client +used.*\n +\S+/\d+ +[1-9]", status
        )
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
            with RawClient(address, "bad", token="secret") as wire:
                wire.socket.sendall(data)
                wire.socket.shutdown(socket.SHUT_WR)
                assert message in wire.read()["message"]
        with pytest.raises(rollmq.Error, match="token is wrong"):
            rollmq.Client(address, token="guess")
        with RawClient(address) as wire:
            assert "must be HELLO" in wire.ask({"type": "GET_POLICY"})["message"]
        gateway = psutil.Process(gateway_of(sampler))
        before = gateway.memory_info().rss
        with RawClient(address, "deaf", token="secret") as wire, pytest.raises(TimeoutError):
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
            with RawClient(sampler.address, "same") as wire:
                answers.append(wire.events(start, act | {"obs": [0, 0]}))
        with RawClient(sampler.address, "same") as wire:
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
    with external(spaces_from=str(FIXTURES / "spaces-1.json"), agent_policies={"*": "pilot"}) as sampler:
        sampler.publish(tasks=[{"goal": 1}])
        with collecting(sampler, 2) as batches, RawClient(sampler.address) as wire:
            for request, expected in map(json.loads, (FIXTURES / "clients-1.jsonl").read_text().splitlines()):
                answer = wire.ask(request)
                assert {key: answer.get(key) for key in expected} == expected
    batch = batches[0]["pilot"]
    assert batch["next_obs"]["place"].tolist() == [[3, 4], [5, 6]] and batch["action"].tolist() == [-1, 1]
    assert batch["reward"].tolist() == [0.5, 0] and batch["logp"].tolist() == [0, -2] and batch["truncated"][1]


def test_the_stored_conversation_of_version_2_still_holds():
    """It replays what an earlier gateway of this learner gave its client to keep."""
    with external() as sampler:
        sampler.publish()
        with collecting(sampler, 3) as batches, RawClient(sampler.address) as wire:
            lines = (FIXTURES / "clients-2.jsonl").read_text().splitlines()
            mark = wire.ask(json.loads(lines[0])[0])["session"][:8].encode()
            for request, expected in map(json.loads, lines[1:]):
                for entry in request["events"] if request["type"] == "REPLAY" else ():
                    entry["keep"] = b64encode(b64decode(entry["keep"]).replace(b"00000000", mark)).decode()
                answer = wire.ask(request)
                assert {key: answer.get(key) for key in expected} == expected
            forgotten, numbers = list(answer["forget"]), itertools.count(9)
            while sum(stop - start for start, stop in forgotten) < 8:
                forgotten += wire.ask({"type": "EVENTS", "number": next(numbers), "first": 8, "events": []})["forget"]
    batch = batches[0]
    assert batch["action"].tolist() == [2, 0, 1] and batch["logp"].tolist() == [-0.5, -2, -1]
    assert batch["reward"].tolist() == [0.5, 0, 3] and batch["next_obs"][:, 1].tolist() == [1, 2, 3]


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
