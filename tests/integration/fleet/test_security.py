"""Keys, on servers that each test starts on loopback."""

import contextlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import redis as redis_py
import zmq

import rollmq
from rollmq._cli.commands.keygen import keygen
from rollmq.brokers.control.redis_connection import reach
from rollmq.brokers.control.redis_url import client
from rollmq.brokers.security import credentials
from support.keys import locked_redis, secrets_in
from support.memory_fleet import MemorySampler, fingerprint
from support.processes import free_port, needs_tls, until
from support.training import metrics


@pytest.fixture
def locked(keys):
    with locked_redis(keys) as url:
        yield url


@pytest.mark.fresh_interpreter
@needs_tls
def test_a_locked_fleet_trains_and_shows_no_secret(cli, keys, locked):
    where = ("--redis", locked, "--keys", keys)
    parts = [cli("broker", *where), cli("worker", "CartPole-v1", "--redis", locked, "--keys", keys / "spare.key")]
    parts.append(cli("train", "CartPole-v1", "--workers", 1, "--steps", 10**8, "--out", "run", *where))
    until(lambda: len(metrics("run")) > 2)
    report = until(lambda: len((r := cli("status", "run", "--json").summary()["default"])["workers"]) == 2 and r)
    assert len(report["brokers"]) == 2
    Path("tasks.json").write_text("[{}]")
    cli("tasks", "tasks.json", "run").wait()
    processes = [p for part in parts for p in (psutil.Process(part.pid), *psutil.Process(part.pid).children(True))]
    public = [json.dumps(report), Path("run/.lock").read_text(), *(f"{p.cmdline()} {p.environ()}" for p in processes)]
    for part in reversed(parts):
        part.stop()
    public += [part.out + part.err for part in parts] + [file.read_text("latin-1") for file in Path("run").iterdir()]
    assert not [secret for secret in secrets_in(keys) if secret in "".join(public)]


@needs_tls
def test_redis_gives_each_role_its_rights_and_no_more(keys, locked):
    def as_role(role):
        return client(credentials.login(locked, credentials.read(keys, role)))

    with as_role("learner") as learner, as_role("worker") as worker, as_role("broker") as broker:
        learner.set("rollmq:{r}:policy:a", "graph")
        assert worker.get("rollmq:{r}:policy:a") == b"graph"
        for forbidden in (
            lambda: worker.eval("return redis.call('PEXPIRE', ARGV[1], 1)", 0, "rollmq:{r}:policy:a"),
            lambda: worker.hset("rollmq:{r}:board", "message", "x"),
            lambda: worker.xadd("rollmq:{r}:board", {"message": "x"}),
            lambda: broker.get("rollmq:{r}:policy:a"),
            lambda: learner.set("other", "x"),
            lambda: learner.config_get("dir"),
        ):
            with pytest.raises(redis_py.ResponseError, match=r"permissions|can't access"):
                forbidden()
    with pytest.raises(redis_py.AuthenticationError):
        redis_py.Redis.from_url(locked, ssl_cert_reqs="none", ssl_check_hostname=False).ping()


@needs_tls
def test_a_key_file_of_another_fleet_sends_no_password(keys, locked):
    keygen(Path("other"), [], [])
    with client(credentials.login(locked, credentials.read("other", "worker"))) as stranger:
        for _ in range(2):
            with pytest.raises(rollmq.Error, match="another certificate"):
                stranger.ping()


@needs_tls
def test_a_url_or_a_worker_without_keys_is_told_what_it_lacks(locked):
    with pytest.raises(rollmq.Error, match="add --keys; for a Redis of your own"):
        reach(locked, 600)
    with pytest.raises(rollmq.Timeout, match="write rediss://"):
        reach(locked.replace("rediss", "redis"), 0)


def test_a_worker_with_a_wrong_key_is_told_so_and_the_run_goes_on(cli, keys, redis):
    shutil.copy(keys / "spare.key", "revoked.key")
    cli("keygen", keys, "--revoke", "spare").wait()
    keygen(Path("other"), [], [])
    where, calm = ("--redis", redis.url), MemorySampler("CartPole-v1", envs=2)
    cli("broker", *where, "--keys", keys)
    with rollmq.Sampler(redis=redis.url, keys=keys, envs=2, compress="zstd") as sampler:
        for flags, words in (
            (("--keys", "revoked.key"), "refused the key 'spare', which is not on its allow-list"),
            (("--keys", "other"), "has another key than --keys expects"),
            ((), "needs a key. Add --keys"),
        ):
            assert words in cli("worker", "CartPole-v1", *where, *flags).wait(1).err
        cli("worker", "CartPole-v1", *where, "--keys", keys)
        assert fingerprint(sampler.collect(20)) == fingerprint(calm.collect(20))


def test_only_listed_keys_get_a_message_into_a_broker_or_out_of_it(cli, keys, redis):
    port = free_port()
    broker = cli("broker", "--redis", redis.url, "--keys", keys, "--bind", f"127.0.0.1:{port}")
    until(lambda: "workers connect" in broker.err)
    worker, learner = (credentials.read(keys, role) for role in ("worker", "learner"))
    unlisted = SimpleNamespace(**dict(zip(("public", "secret"), map(bytes.decode, zmq.curve_keypair()), strict=True)))
    with contextlib.ExitStack() as stack:
        context = zmq.Context()
        stack.callback(context.destroy, 0)

        def end(kind, pair):
            socket = stack.enter_context(context.socket(kind))
            socket.linger = 0
            if pair:
                socket.curve_publickey, socket.curve_secretkey = pair.public.encode(), pair.secret.encode()
                socket.curve_serverkey = worker.broker.encode()
            socket.connect(f"tcp://127.0.0.1:{port + (kind == zmq.PULL)}")
            return socket

        takers = [end(zmq.PULL, pair) for pair in (None, unlisted, worker)]
        for pair, text in ((None, b"plain"), (unlisted, b"unlisted"), (worker, b"listed")):
            end(zmq.PUSH, pair).send(text)
        assert not any(taker.poll(300) for taker in takers)
        taker = end(zmq.PULL, learner)
        assert taker.poll(20_000) and taker.recv() == b"listed" and not taker.poll(300)


def test_a_learner_without_keys_says_why_it_skips_a_broker(cli, keys, redis, caplog):
    cli("broker", "--redis", redis.url, "--keys", keys)
    with rollmq.Sampler("CartPole-v1", redis=redis.url, envs=1) as sampler:
        until(lambda: "needs a key. Add --keys" in caplog.text)
        assert len(sampler.collect(3)) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["broker", "--bind", "0.0.0.0:0"], "faces the network. Make keys"),
        (["broker", "--bind", "*:0"], "faces the network. Make keys"),
        (["broker", "--advertise", "hub:5555"], "needs fixed ports"),
        (["dashboard", "--listen", "0.0.0.0:0"], "faces the network"),
        (["train", "CartPole-v1", "--prometheus", "0.0.0.0:0"], "Add --insecure"),
    ],
)
def test_facing_the_network_without_a_key_is_refused(cli, redis, words, message):
    assert message in cli(*words, "--redis", redis.url).wait(2).err


def test_a_redis_of_ones_own_takes_its_password_from_the_environment(cli, idle_redis, monkeypatch):
    idle_redis.start("--requirepass", password := "p@ss:/#?word%")
    monkeypatch.setenv(credentials.PASSWORD, password)
    rollmq.train("CartPole-v1", redis=idle_redis.url, envs=1, steps=64, out="run")
    assert password not in Path("run/settings.json").read_text()
    assert (
        "any user can read a command line"
        in cli("status", "--redis", f"redis://:x@127.0.0.1:{idle_redis.port}").wait(1).err
    )
