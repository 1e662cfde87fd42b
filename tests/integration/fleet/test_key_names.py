"""A key acts only in its own name, on a Redis and a broker that each test starts on loopback."""

import contextlib
import hashlib
import re

import gymnasium
import numpy as np
import pytest
import redis as redis_py
import zmq
from msgspec.structs import replace

import rollmq
from rollmq._cli.commands.keygen import keygen
from rollmq.brokers.control.redis_messaging import FleetControl, LearnerControl, statuses
from rollmq.brokers.control.redis_url import client
from rollmq.brokers.data.sender import Sender
from rollmq.brokers.security import credentials
from rollmq.schemas.wire import messages
from rollmq.schemas.wire.messages import Broker, Busy, DataMessage, Death, NewTasks
from support.keys import locked_redis
from support.memory_fleet import MemorySampler, fingerprint
from support.paths import FIXTURES
from support.processes import free_port, needs_tls, until
from support.vector import exactly

pytestmark = needs_tls


def key_of(keys, name):
    return credentials.read(keys / f"{name}.key", name if name in ("learner", "broker") else "worker")


def login(url, keys, name):
    return credentials.login(url, key_of(keys, name))


def test_redis_lets_no_key_touch_the_reports_of_another(keys):
    with locked_redis(keys) as url, contextlib.ExitStack() as stack:
        learner = stack.enter_context(contextlib.closing(LearnerControl(login(url, keys, "learner"), "r", "me")))
        honest = stack.enter_context(contextlib.closing(FleetControl(login(url, keys, "worker"), "r")))
        spare, broker = (stack.enter_context(client(login(url, keys, name))) for name in ("spare", "broker"))
        learner.claim()
        assert honest.report(news := Busy("worker@host", 0, "step", 1.0))
        for user, other in ((spare, "broker"), (broker, "spare")):
            for key in ("reports", "reports:worker", f"reports:{other}", "senders"):
                for verb, *rest in (("HSET", "a", "b"), ("PEXPIRE", 0), ("DEL",), ("HVALS",), ("SREM", "worker")):
                    with pytest.raises(redis_py.exceptions.NoPermissionError):
                        user.execute_command(verb, f"rollmq:{{r}}:{key}", *rest)
                    with pytest.raises(redis_py.ResponseError, match=r"can't (access|run)|permissions"):
                        user.eval("return redis.call(unpack(ARGV))", 0, verb, f"rollmq:{{r}}:{key}", *rest)
        # Its pattern also matches this key, which must not pass for some further user's.
        spare.hset("rollmq:{r}:reports:x}:reports:spare", "a", "b")
        spare.sadd("rollmq:{r}:senders", "x}:reports:spare", b"\xff")
        assert learner.exchange([], {}, read=True) == [("worker", messages.encode(news))]
        assert learner.exchange([], {}, read=True) == []


def test_a_run_ignores_what_a_key_says_in_another_name(cli, keys, caplog):
    calm = MemorySampler("CartPole-v1", envs=2)
    with locked_redis(keys) as url, rollmq.Sampler(redis=url, keys=keys, envs=2) as sampler:
        parts = [cli(*role, "--redis", url, "--keys", keys) for role in (["broker"], ["worker", "CartPole-v1"])]
        assert fingerprint(sampler.collect(20)) == fingerprint(calm.collect(20))
        collector = sampler._sampler.collector
        membership = collector.coordinator.membership
        ((name, victim),), (broker,) = membership.workers.items(), membership.brokers
        assert victim.identity.ticket not in str(collector.status.fleet)

        local = replace(victim.identity, name="spare@host", parent=victim.report.incarnation)
        with contextlib.closing(FleetControl(login(url, keys, "spare"), "default")) as spare:
            for message in (
                Death(name, 0, "died"),
                replace(victim.report, serial=10**9, leaving=True),
                replace(victim.report, worker=local),
                Broker("tcp://127.0.0.1:1", "tcp://127.0.0.1:2", broker.key),
                NewTasks("request", ({},)),
            ):
                assert spare.report(message)
        for role in ("the worker 'worker@", "one of the learner's own", "a broker", "the learner or `rollmq tasks`"):
            until(lambda role=role: f"the key 'spare' spoke as {role}" in caplog.text)

        # With the next number, this would take the place of the worker's next rows.
        forged = DataMessage(victim.report.incarnation, name, victim.received + 1, (), ())
        with contextlib.closing(Sender(key_of(keys, "spare"))) as sender:
            sender.connect(broker.front, 0, broker.key)
            assert sender.send([messages.encode(forged)])
            until(lambda: "which did not send it" in caplog.text)
        assert fingerprint(sampler.collect(20)) == fingerprint(calm.collect(20))
        assert list(membership.workers.values()) == [victim] and list(membership.brokers) == [broker]
        assert collector.status.new_tasks is None
        for part in parts:
            part.stop()


def test_a_key_cannot_take_another_workers_place_at_a_relay(cli, keys, redis):
    where, theirs = ("--redis", redis.url, "--keys", keys), gymnasium.make_vec("CartPole-v1", 1, "sync")
    cli("broker", *where)
    cli("worker", "CartPole-v1", *where)
    with rollmq.VectorEnv(envs=1, redis=redis.url, keys=keys, wait=20) as ours:
        assert exactly(ours.reset(seed=0)) == exactly(theirs.reset(seed=0))
        with contextlib.closing(FleetControl(redis.url, "default")) as control:
            ((relay, key),) = control.read(None)[0].broker_keys.items()
        (name,) = until(lambda: [one["name"] for one in statuses(redis.url, None)["default"]["workers"]])
        with contextlib.closing(Sender(key_of(keys, "spare"))) as impostor:
            impostor.connect(relay, 0, key, name)
            with impostor._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED, "inproc://joined") as joined:
                joined.poll(500)
            for _ in range(200):
                assert exactly(ours.step(np.array([0]))) == exactly(theirs.step(np.array([0])))
            assert impostor.receive(0.0) is None


def test_a_set_of_the_first_release_works_and_is_upgraded_under_a_running_fleet(keys):
    keygen(keys, [], ["spare"])
    conf = (FIXTURES / "redis-1.conf").read_text()
    for name in ("broker", "learner", "worker"):
        password = hashlib.sha256(key_of(keys, name).redis_password.encode()).hexdigest()
        conf = re.sub(rf"(?<=user {name} on #)\w+", password, conf)
    (keys / "redis.conf").write_text(conf)
    assert "End that with --upgrade" in keygen(keys, ["lab"], [])[-1]
    key_files = {file: file.read_bytes() for file in keys.glob("*.key")}

    port, names = free_port(), ["broker", "lab", "worker"]
    url = f"rediss://127.0.0.1:{port}"
    fleet = [FleetControl(login(url, keys, name), "r") for name in names]
    learner = LearnerControl(login(url, keys, "learner"), "r", "me")
    for senders in ([""] * 3, names):
        with locked_redis(keys, port):
            learner.claim()
            assert all(part.report(Busy(name, 0, "step", 1.0)) for name, part in zip(names, fleet, strict=True))
            assert sorted(sender for sender, _ in learner.exchange([], {}, read=True)) == senders
            for part in (learner, *fleet):
                part.close()
        assert "--upgrade" not in keygen(keys, [], [], upgrade=True)[-1]
    assert key_files == {file: file.read_bytes() for file in keys.glob("*.key")}
