"""TLS and tokens at the ports that other programs connect to."""

import base64
import http.client
import json
import re
import socket
import ssl
import threading
from pathlib import Path

import gymnasium
import pytest
from cryptography.hazmat.primitives import serialization

import rollmq
from rollmq._cli.commands.keygen import keygen
from rollmq.brokers.security.certificates import server_files
from rollmq.brokers.security.listeners import check_exposure
from rollmq.brokers.security.tls import find_certificate, open_http_port
from rollmq.schemas.wire.client_protocol import proof
from support.external import RawClient, collecting, external, opened
from support.policies import save_policy
from support.processes import until

SECRET = "a sécret of this test"


def test_a_client_trusts_a_gateway_by_its_fingerprint_or_by_an_authority(keys, monkeypatch):
    monkeypatch.setenv("ROLLMQ_TOKEN", SECRET)
    wide = {"observation": {"type": "box", "shape": [50_000]}, "action": {"type": "discrete", "n": 2}}
    with external(spaces_from=wide, tls_cert=str(keys / "server.pem")) as sampler, collecting(sampler, 2) as batches:
        unpinned = sampler.address.partition("#")[0]
        for address, options, message in [
            (unpinned, {}, "not trusted.*#FINGERPRINT"),
            (f"{unpinned}#{'0' * 64}", {}, "has the fingerprint"),
            (f"{unpinned}#abc", {}, "64 hexadecimal digits"),
            (unpinned.removeprefix("tls://"), {}, "speaks only TLS"),
            (sampler.address, {"token": "guess"}, "token is wrong"),
            (sampler.address, {"name": "two\nlines"}, "printable"),
        ]:
            with pytest.raises(rollmq.Error, match=message):
                rollmq.Client(address, **options)
        monkeypatch.setenv("SSL_CERT_FILE", str(keys / "server.crt"))
        with pytest.raises(rollmq.Error, match=r"for another host than '127\.1'\. .*#FINGERPRINT"):
            rollmq.Client(unpinned.replace("127.0.0.1", "127.1"))  # the same address, by a name that it does not list
        for count, address in enumerate((sampler.address, unpinned)):
            with rollmq.Client(address) as client:
                client.get_action(episode := client.start_episode(), [count] * 50_000)
                client.end_episode(episode)
    assert batches[0]["obs"][:, -1].tolist() == [0, 1]


def test_without_tls_the_token_is_proved_and_a_proof_works_only_once(monkeypatch):
    monkeypatch.setenv("ROLLMQ_TOKEN", SECRET)
    hello = {"type": "HELLO", "protocol": 2, "client": "c"}
    with external() as sampler, RawClient(opened(sampler).address) as first, RawClient(sampler.address) as second:
        proved = hello | {"proof": proof(SECRET, first.ask(hello)["nonce"])}
        assert first.ask(proved)["type"] == "WELCOME"
        assert second.ask(proved | {"token": SECRET})["type"] == "CHALLENGE"
        assert "token is wrong" in second.ask(proved)["message"]
        with pytest.raises(rollmq.Error, match="leave out tls://"):
            rollmq.Client(f"tls://{sampler.address}")


def test_a_client_does_not_send_its_token_to_whoever_listens():
    heard = []

    def listen():
        with server.accept()[0] as link:
            for answer in (b'{"type":"CHALLENGE","nonce":"1"}', b'{"type":"OTHER"}'):
                heard.append(link.recv(4096))
                link.sendall(b"%08d%b" % (len(answer), answer))

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=listen)).start()
        with pytest.raises(rollmq.Error, match="not a rollmq gateway"):
            rollmq.Client(f"127.0.0.1:{server.getsockname()[1]}", token="hunter2")
        thread.join()
    assert b"hunter2" not in b"".join(heard) and proof("hunter2", "1").encode() in heard[1]


def test_serve_and_the_dashboard_speak_https(cli, keys, monkeypatch):
    monkeypatch.setenv("ROLLMQ_TOKEN", "secret")
    save_policy(Path("run"), gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(1))
    flags = "--listen", "127.0.0.1:0", "--tls-cert", keys / "server.crt", "--tls-key", keys / "server.pem"
    server, dashboard = cli("serve", "run", *flags), cli("dashboard", "run", *flags)
    context = ssl.create_default_context(cafile=keys / "server.crt")
    context.verify_flags |= ssl.VERIFY_X509_STRICT

    def ask(command, login, *request):
        port = until(lambda: re.search(r"https://127.0.0.1:(\d+)", command.err))[1]
        link = http.client.HTTPSConnection("localhost", int(port), context=context, timeout=60)
        link.request(*request, headers={"authorization": login})
        with link.getresponse() as answer:
            status, body = answer.status, answer.read()
        link.close()
        return status, body

    assert json.loads(ask(server, "Bearer secret", "POST", "/act", '{"obs": [0, 1]}')[1])["action"] == 0
    assert ask(dashboard, f"Basic {base64.b64encode(b':secret').decode()}", "GET", "/")[0] == 200
    assert ask(server, "", "GET", "/health")[0] == ask(dashboard, "", "GET", "/state")[0] == 401


def test_http_may_not_face_the_network_with_a_token_in_the_clear(monkeypatch):
    monkeypatch.setenv("ROLLMQ_TOKEN", "secret")
    with pytest.raises(rollmq.UsageError, match=r"--tls-cert.*--insecure"):
        open_http_port("0.0.0.0:0", None, None, insecure=False)
    check_exposure("0.0.0.0:0", "--listen", insecure=True, token_in_clear=True)
    check_exposure("0.0.0.0:0", "--listen")  # as a gateway does


def test_a_certificate_that_cannot_work_is_refused_with_the_cause(keys):
    pem, certificate = (keys / "server.pem").read_text(), str(keys / "server.crt")
    key = serialization.load_pem_private_key(pem.encode(), None)
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    Path("locked").write_bytes(key.private_bytes(*formats, serialization.BestAvailableEncryption(b"x")))
    Path("other").write_text(server_files()["server.pem"])
    Path("own").write_bytes(key.private_bytes(*formats, serialization.NoEncryption()))
    for files, message in [
        (("missing", None), "Cannot read"),
        ((None, "own"), "Add --tls-cert"),
        (("own", None), "holds no certificate"),
        ((certificate, None), "holds no private key"),
        ((certificate, "other"), "its own key"),
        ((certificate, "locked"), "has a password"),
    ]:
        with pytest.raises(rollmq.UsageError, match=message):
            find_certificate(*files)
    assert find_certificate(certificate, "own") == (certificate, str(Path("own").absolute()))


def test_keygen_adds_a_certificate_to_a_set_and_replaces_none(keys):
    with pytest.raises(rollmq.UsageError, match="would be overwritten"):
        keygen(keys, [], [], hosts=["sim.example"])
    for name in ("server.pem", "server.crt"):
        (keys / name).unlink()
    with pytest.raises(rollmq.UsageError, match="without a port"):
        keygen(keys, [], [], hosts=["sim.example:80"])
    conf = (keys / "redis.conf").read_text()
    keygen(keys, [], [], hosts=["sim.example", "192.0.2.1"])
    assert "PRIVATE" not in (keys / "server.crt").read_text() and (keys / "redis.conf").read_text() == conf
    assert find_certificate(str(keys / "server.pem"), None)
