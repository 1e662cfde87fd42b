"""Whole runs on Redis as it is run in production. `.ci/run` runs these with `-m servers`."""

import contextlib
import datetime
import functools
import ipaddress
import socket
import subprocess
from pathlib import Path

import pytest
import redis as redis_py
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import rollmq
from rollmq._monitor.metric_exporters import prometheus
from rollmq.brokers.control.redis_connection import Connection, RedisDown, reach
from rollmq.brokers.control.redis_messaging import statuses
from rollmq.brokers.control.redis_server import binary
from support.memory_fleet import MemorySampler, fingerprint
from support.network.relay import Relay
from support.processes import Command, free_port, needs_tls, until

pytestmark = pytest.mark.servers


class Servers(contextlib.ExitStack):
    """Starts Redis servers and rollmq's commands, and ends them."""

    def __init__(self):
        super().__init__()
        self.processes, self.access = {}, {}

    def start(self, *lines, host="127.0.0.1", sentinel=False):
        port = free_port()
        own = [f"port {port}", f"bind {host}"] + ([] if sentinel else ['save ""', "repl-diskless-sync-delay 0"])
        if self.access:
            own += ["port 0", f"tls-port {port}", "tls-replication yes", "tls-cluster yes", "tls-auth-clients no"]
            own += [f"tls-{name}-file {Path('tls.pem').absolute()}" for name in ("cert", "key", "ca-cert")]
            own += ["requirepass secret"] + ([] if sentinel else ["masterauth secret"])
        (folder := Path(str(port))).mkdir()
        (folder / "redis.conf").write_text("\n".join([*own, *lines, ""]).format(next_port=port + 1))
        command = [binary(), "redis.conf", *["--sentinel"] * sentinel]
        self.processes[port] = self.enter_context(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL))
        self.callback(self.processes[port].kill)
        until(lambda: self._answers(port, host))
        return port

    def client(self, port, host="127.0.0.1"):
        return self.enter_context(redis_py.Redis(host, port, decode_responses=True, **self.access))

    def _answers(self, port, host):
        with contextlib.suppress(OSError), socket.create_connection((host, port)):
            return True

    def wait_for_replica(self, port):
        client = self.client(port)
        until(lambda: client.info().get("master_link_status") == "up")

    def command(self, *arguments):
        self.callback((command := Command(arguments, Path())).stop)
        return command


@pytest.fixture
def servers(tag):
    with Servers() as started:
        yield started


@pytest.fixture(params=["plain", pytest.param("tls", marks=needs_tls)])
def url_of(request, servers, monkeypatch):
    """Sets the servers up with or without TLS and passwords, and writes URLs for them."""
    scheme, query = "redis", ""
    if request.param == "tls":
        Path("tls.pem").write_bytes(certificate())
        servers.access = {"ssl": True, "ssl_ca_certs": "tls.pem", "password": "secret"}
        scheme, query = "rediss", f"?ssl_ca_certs={Path('tls.pem').absolute()}"
        for name in ("ROLLMQ_REDIS_PASSWORD", "ROLLMQ_SENTINEL_PASSWORD"):
            monkeypatch.setenv(name, "secret")
    return lambda kind, ports, path="": f"{scheme}{kind}://{','.join(f'127.0.0.1:{p}' for p in ports)}{path}{query}"


def certificate():
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")]), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed, pem = builder.add_extension(hosts, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return signed.public_bytes(pem) + secret


def sample_through(servers, url, faults, hidden=(8,), broker=(), **settings):
    """After each fault, new weights give the batch that they would give without it."""
    servers.command("broker", "--redis", url, *broker)
    servers.command("worker", "CartPole-v1", "--redis", url)
    calm = MemorySampler("CartPole-v1", envs=2)
    with rollmq.Sampler(redis=url, envs=2, wait=60, **settings) as sampler:
        for fault in (lambda: None, *faults):
            policy = rollmq.Policy(sampler.observation_space, sampler.action_space, hidden=hidden)
            fault()
            for each in (sampler, calm):
                each.publish(policy)
            assert fingerprint(sampler.collect(20)) == fingerprint(calm.collect(20))


def test_the_name_moves_to_a_new_primary(servers):
    old = servers.start()
    servers.wait_for_replica(new := servers.start(f"replicaof 127.0.0.1 {old}"))
    relay = servers.enter_context(Relay(old))

    def fail_over():
        servers.client(new).replicaof("no", "one")
        relay.target = new
        servers.client(old).replicaof("127.0.0.1", new)

    sample_through(servers, relay.url, [fail_over])


def test_a_sentinel_promotes_a_replica(servers, url_of):
    primary = servers.start()
    servers.wait_for_replica(servers.start(f"replicaof 127.0.0.1 {primary}"))
    watching = [f"monitor main 127.0.0.1 {primary} 1", "down-after-milliseconds main 1000"]
    watching += ["failover-timeout main 2000", *["auth-pass main secret"] * bool(servers.access)]
    sentinel = servers.start(*(f"sentinel {line}" for line in watching), sentinel=True)
    until(functools.partial(servers.client(sentinel).sentinel_slaves, "main"))
    dead_sentinel = servers.start(sentinel=True)
    servers.processes[dead_sentinel].kill()
    sample_through(servers, url_of("+sentinel", [dead_sentinel, sentinel], "/main"), [servers.processes[primary].kill])
    with pytest.raises(rollmq.Error, match=r"redis\+sentinel://"):
        rollmq.Sampler(redis=url_of("", [sentinel]))


def test_a_cluster_fails_over(servers, url_of):
    lines = "cluster-enabled yes", "cluster-port {next_port}", "cluster-node-timeout 1000"
    lines += ("cluster-replica-validity-factor 0",)
    *primaries, replica = ports = [servers.start(*lines) for _ in range(4)]
    owner, clients = primaries[0], {port: servers.client(port) for port in ports}
    slot = clients[owner].execute_command("CLUSTER KEYSLOT", "default")
    shares = (slot, slot), (0, slot - 1), (slot + 1, 16383)
    for epoch, (port, slots) in enumerate(zip(primaries, shares, strict=True)):
        clients[port].execute_command("CLUSTER ADDSLOTSRANGE", *slots)
        clients[port].execute_command("CLUSTER SET-CONFIG-EPOCH", epoch + 1)
    for port in primaries:
        clients[replica].execute_command("CLUSTER MEET", "127.0.0.1", port, port + 1)

    def all_know(word, count):
        return all(str(client.execute_command("CLUSTER NODES")).count(word) == count for client in clients.values())

    until(lambda: all_know("master'", 4))
    clients[replica].execute_command("CLUSTER REPLICATE", clients[owner].execute_command("CLUSTER MYID"))
    servers.wait_for_replica(replica)
    until(lambda: all_know("slave'", 1))
    until(lambda: all(client.cluster("info")["cluster_state"] == "ok" for client in clients.values()))
    with pytest.raises(rollmq.Error, match=r"in cluster mode.*redis\+cluster://"):
        rollmq.Sampler(redis=url_of("", [primaries[1]]))
    url = url_of("+cluster", primaries[:2])

    def is_listed():
        assert until(lambda: list(statuses(url.replace("://", "://:secret@") if servers.access else url, None)))

    sample_through(servers, url, [is_listed, servers.processes[owner].kill])


def test_a_cluster_without_slots_is_waited_for(servers):
    port = servers.start("cluster-enabled yes", "cluster-port {next_port}")
    url, node = f"redis+cluster://127.0.0.1:{port}", servers.client(port)
    with pytest.raises(rollmq.Timeout, match=r"no hash slots\. Finish setting the cluster up"):
        reach(url, 0)
    node.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    until(lambda: node.cluster("info")["cluster_state"] == "ok")
    with contextlib.closing(Connection(url)) as connection:
        with pytest.raises(IndexError), connection.use() as cluster:
            cluster.keys()[0]  # our own mistake is no outage
        node.execute_command("CLUSTER RESET")
        for _ in ("on the old connection", "on a new one"):
            with pytest.raises(RedisDown), connection.use() as cluster:
                cluster.get("key")


def test_sentinels_that_name_no_primary_say_why(servers):
    plain, dead = servers.start(), free_port()
    sentinel = servers.start(f"sentinel monitor main 127.0.0.1 {plain} 1", sentinel=True)
    for ports, message in [
        ([sentinel], r"No Sentinel names a working primary called 'mian'\. Check that name"),
        ([dead, sentinel], rf"called 'mian' \(.*127\.0\.0\.1:{dead}.*refused\)\. Check that name"),
        ([plain], r"is no Sentinel\)\. Check that name"),
    ]:
        with pytest.raises(rollmq.Timeout, match=message) as refusal:
            reach(f"redis+sentinel://{','.join(f'127.0.0.1:{port}' for port in ports)}/mian", 0)
        assert len(str(refusal.value)) < 350


def test_a_large_policy_crosses_a_slow_link_once_and_silences_no_worker(servers, caplog):
    relay = servers.enter_context(Relay(servers.start(), bytes_per_second=2e6))
    sample_through(servers, relay.url, [], hidden=(1320, 1320), worker_timeout=2)
    assert 7e6 < relay.uploaded < 9e6 and "silent" not in caplog.text and "Lost Redis" not in caplog.text


def test_a_redis_that_evicts_the_policy_is_named(servers, caplog):
    url = f"redis://127.0.0.1:{servers.start('maxmemory 8mb', 'maxmemory-policy volatile-lru')}"
    servers.command("broker", "--redis", url)
    worker = servers.command("worker", "CartPole-v1", "--redis", url)
    until(lambda: "is waiting" in worker.err)
    with rollmq.Sampler(redis=url, envs=1, wait=10) as sampler:
        sampler.publish(rollmq.Policy(sampler.observation_space, sampler.action_space, hidden=(2000, 2000)))
        with pytest.raises(rollmq.Timeout, match=r"\(--wait\) of waiting for Redis, which .* evicts keys"):
            sampler.collect(1)
    assert "Redis keeps losing" in caplog.text


def test_ipv6(servers, caplog):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    sample_through(servers, f"redis://[::1]:{servers.start(host='::1')}", [], broker=("--bind", "[::1]:0"))
    with caplog.at_level("INFO", "rollmq"), prometheus("[::1]:0", False, "run", dict):
        assert "at http://[::1]:" in caplog.text
