"""Keys, on servers that each test starts on loopback."""

import contextlib
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
import redis as redis_py
import zmq
from conftest import ROOT, free_port, metrics, needs_tls, until
from google.protobuf.message import DecodeError
from hosts import running
from memory import MemorySampler, fingerprint
from onnx import helper, numpy_helper

import rollmq
from rollmq._cli.commands.keygen import keygen
from rollmq.brokers.control.redis_connection import client, reach
from rollmq.brokers.data.sockets import validation_error
from rollmq.brokers.security import credentials
from rollmq.workers.inference.onnx_external_data import has_external_data
from rollmq.workers.inference.onnx_network import OnnxNetwork


@pytest.fixture
def locked(keys):
    """The URL of a Redis that runs on the configuration from `rollmq keygen`."""
    url, options = f"rediss://127.0.0.1:{(port := free_port())}", ("--bind", "127.0.0.1", "--loglevel", "warning")
    with running("redis-server", keys / "redis.conf", "--dir", keys, "--tls-port", port, *options):
        reach(credentials.login(url, credentials.read(keys, "learner")), 20, quiet=20)
        yield url


def secrets_in(keys):
    fields = [json.loads(file.read_text()) for file in keys.glob("*.key")]
    return [one[name] for one in fields for name in ("secret", "redis_password")]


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
    family = [p for part in parts for p in (psutil.Process(part.pid), *psutil.Process(part.pid).children(True))]
    public = [json.dumps(report), Path("run/.lock").read_text(), *(f"{p.cmdline()} {p.environ()}" for p in family)]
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


def test_a_part_with_keys_talks_in_the_clear_only_on_loopback(keys):
    ours = credentials.read(keys, "worker")
    assert validation_error("tcp://127.0.0.1:1", "", ours) == validation_error("tcp://hub:1", "", None) == ""
    assert all("does not encrypt" in validation_error(f"tcp://{host}:1", "", ours) for host in ("hub", "10.0.0.1", "["))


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


def test_keygen_keeps_its_files_closed_and_overwrites_none(keys):
    before = {file.name: file.read_bytes() for file in keys.iterdir()}
    assert {file.stat().st_mode & 0o777 for file in (keys, *keys.iterdir())} == {0o700, 0o600}
    assert not [secret for secret in secrets_in(keys) if secret.encode() in before["redis.conf"]]
    for add, revoke, message in (
        ([], [], "already holds keys"),
        (["spare"], [], "already called"),
        (["../x"], [], "cannot name"),
        (["default"], [], "cannot name"),
        (["new"], ["nobody"], "No worker's key"),
    ):
        with pytest.raises(rollmq.UsageError, match=message):
            keygen(keys, add, revoke)
    with pytest.raises(rollmq.UsageError, match="holds no keys"):
        keygen(Path("kyes"), ["new"], [])
    assert before == {file.name: file.read_bytes() for file in keys.iterdir()}
    keygen(keys, ["new"], ["spare"])
    assert sorted(credentials.read(keys, "broker").workers) == ["new", "worker"]
    users = [line.split()[1] for line in (keys / "redis.conf").read_text().splitlines() if line.startswith("user")]
    assert users == ["default", "broker", "learner", "worker", "new"]


def test_key_files_read_as_people_copy_them(keys):
    text, file = (keys / "worker.key").read_text(), Path("copy.key")
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert credentials.read(file, "worker") == credentials.read(keys, "worker")
    with pytest.raises(rollmq.UsageError, match="holds a worker's keys, and this needs a learner's"):
        credentials.read(file, "learner")
    for spoilt in (text[:-9], text.replace('"secret": "', '"secret": "x'), "[]"):
        file.write_text(spoilt)
        with pytest.raises(rollmq.UsageError, match=r"^copy.key is not a key file"):
            credentials.read(file, "worker")
    assert credentials.read(ROOT / "tests/fixtures/keys-1.json", "worker").name == "worker"


def model(place=None, name="weight"):
    """It adds a tensor to its input. Given a place, that tensor's bytes are in the file `private`."""
    Path("private").write_bytes(np.float32([7]).tobytes())
    tensor, value = numpy_helper.from_array(np.float32([7]), name), helper.make_tensor_value_info
    if place:
        onnx.external_data_helper.set_external_data(tensor, "private")
        tensor.ClearField("raw_data")
    nodes, initializers = [helper.make_node("Add", ["obs_0", name], ["params"])], []
    if place == "constant":
        nodes.insert(0, helper.make_node("Constant", [], [name], value=tensor))
    elif place == "branch":
        branch = helper.make_graph(
            [helper.make_node("Identity", [name], ["b"])], "b", [], [value("b", 1, [1])], [tensor]
        )
        nodes = [helper.make_node("If", ["yes"], ["params"], then_branch=branch, else_branch=branch)]
        initializers = [numpy_helper.from_array(np.array(True), "yes")]
    else:
        initializers = [tensor]
    graph = helper.make_graph(nodes, "g", [value("obs_0", 1, [1])], [value("params", 1, [1])], initializers)
    result = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    stored = onnx.load(ROOT / "tests/fixtures/run-1/policy.onnx")
    result.metadata_props.extend(stored.metadata_props)
    return result


@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
def test_a_graph_reads_no_file(place):
    with pytest.raises(rollmq.Error, match="keeps tensors in other files"):
        OnnxNetwork(model(place).SerializeToString())


def test_a_graph_chooses_no_options_and_no_library(monkeypatch):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    graph = model(name="location")
    assert OnnxNetwork(graph.SerializeToString())([np.float32([1])])[0].tolist() == [8]
    graph.graph.node[0].domain = graph.opset_import.add(domain="libplugin.so", version=1).domain
    with pytest.raises(rollmq.Error, match="not a registered function/op"):
        OnnxNetwork(graph.SerializeToString())
    graph.metadata_props.add(key="ort_config", value=json.dumps({"session_options": {"enable_profiling": 1}}))
    with pytest.raises(rollmq.Error, match="may choose no options"):
        OnnxNetwork(graph.SerializeToString())


def test_no_changed_graph_hides_a_file_that_protobuf_would_find():
    rng, data, found = random.Random(0), model("constant").SerializeToString(), 0
    for _ in range(3000):
        changed = bytearray(data)
        changed[rng.randrange(200)] = rng.randrange(256)
        try:
            refused = has_external_data(bytes(changed))
        except DecodeError:
            refused = True
        with contextlib.suppress(DecodeError):
            tensors = [a.t for node in onnx.load_from_string(bytes(changed)).graph.node for a in node.attribute]
            if any(entry.key == "location" for tensor in tensors for entry in tensor.external_data):
                found += 1
                assert refused
    assert found > 500


def test_a_leftover_draft_does_not_open_a_key_to_others():
    Path("keys").mkdir()
    Path("keys/.worker.key.partial").touch(0o644)
    keygen(Path("keys"), [], [])
    assert Path("keys/worker.key").stat().st_mode & 0o777 == 0o600
