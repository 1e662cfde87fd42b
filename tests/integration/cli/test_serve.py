"""`rollmq serve`, over HTTP."""

import base64
import contextlib
import hashlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import rollmq
from rollmq._serve.connection_limits import MAX_CONNECTIONS, MAX_HELD_BYTES
from support.envs.single_agent import NESTED
from support.forking import program_pid
from support.policies import samples, save_policy
from support.processes import Command, until

BOX, CHOICE, OBS = spaces.Box(-1, 1, (4,)), spaces.Discrete(3, start=1), [0.1, -0.5, 0.3, 0.9]
ANY_PORT = ("--listen", "127.0.0.1:0")


def encode(value):
    return msgspec.json.encode(value, enc_hook=lambda array: array.tolist())


def head(length, path="/act"):
    return f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n".encode()


class Client:
    def __init__(self, command):
        self.command = command
        self.port = until(self._port, what="the server's address")

    def _port(self):
        found = re.search(r"http://127.0.0.1:(\d+)", self.command.err)
        assert found or self.command.process.poll() is None, self.command.err
        return found and int(found[1])

    def ask(self, path, body=None, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as link:
            link.request("GET" if body is None else "POST", path, body, headers)
            response = link.getresponse()
            return response.status, json.load(response)

    def act(self, obs, path="/act", **fields):
        status, answer = self.ask(path, encode({"obs": obs, **fields}))
        assert status == 200, answer
        return answer

    def connect(self, data=b""):
        link = socket.create_connection(("127.0.0.1", self.port), 60)
        with contextlib.suppress(ConnectionError):
            link.sendall(data)
        return link

    def caught_up(self, *links):
        """Waits until the server has accepted these and read all that they sent, which `sendall` does not."""
        ours, theirs = {f"{link.getsockname()[1]:04X}" for link in links}, f"{self.port:04X}"
        ends = {pair for port in ours for pair in ((port, theirs), (theirs, port))}

        def settled():
            rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
            # The fifth column has the two queues. The tenth is the inode, which `accept` gives.
            return {(row[1][-4:], row[2][-4:]) for row in rows if row[4] == "00000000:00000000" and row[9] != "0"}

        until(lambda: ends <= settled(), what="the server to catch up")

    def is_well(self):
        return self.act(OBS, policy="plain")["action"] in CHOICE and "Traceback" not in self.command.err


def refusal(link):
    with link, contextlib.closing(http.client.HTTPResponse(link)) as response:
        response.begin()
        return response.status, response.read().decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    save_policy(folder, BOX, CHOICE, "plain")
    save_policy(folder, NESTED, NESTED, "nested")
    return save_policy(folder, BOX, spaces.Box(-9, 9, (150,)), "memory", recurrent="gru")


@pytest.fixture(scope="module")
def server(folder):
    command = Command(["serve", folder, *ANY_PORT], folder)
    try:
        yield Client(command)
    finally:
        command.stop()


def test_it_acts_as_the_loaded_policy_does_and_without_torch(server, folder):
    policy, seen = rollmq.load(folder, "nested"), samples(NESTED, 8)
    wanted = [json.loads(encode(policy.act(obs))) for obs in seen]
    assert [server.act(obs, policy="nested")["action"] for obs in seen] == wanted
    batched = server.act(seen, "/act/batch", policy="nested")["action"]
    for got, one in zip(batched, wanted, strict=True):
        assert (got["pick"], got["more"]) == (one["pick"], one["more"])
        assert got["move"] == pytest.approx(one["move"], abs=1e-5)
    packed = base64.b64encode(np.float32(OBS).tobytes()).decode()
    assert server.act(packed, policy="memory") == server.act(OBS, policy="memory")
    assert not [part for part in psutil.Process(server.command.pid).memory_maps() if "libtorch" in part.path]


def test_masks_hold_for_the_likeliest_and_for_sampled_actions(server):
    masks = [[1, 0, 0], [False, True, False], [0, 0, 1]]
    assert [server.act(OBS, policy="plain", mask=mask)["action"] for mask in masks] == [1, 2, 3]
    free = server.act(OBS, policy="plain")["action"]
    assert server.act([OBS] * 4, "/act/batch", policy="plain", mask=[*masks, None])["action"] == [1, 2, 3, free]
    others = [action != free for action in (1, 2, 3)]
    sampled = server.act([OBS] * 1000, "/act/batch", policy="plain", mask=[others] * 1000, deterministic=False)
    assert set(sampled["action"]) == {1, 2, 3} - {free}


def test_the_state_goes_out_and_comes_back(server, folder):
    policy, states, actions = rollmq.load(folder, "memory"), [None], []
    for _ in range(3):
        answer = server.act(OBS, policy="memory", state=states[-1])
        assert answer["action"] == policy.act(OBS).tolist() and answer["action"] not in actions
        states, actions = [*states, answer["state"]], [*actions, answer["action"]]
    answer = server.act([OBS] * 3, "/act/batch", policy="memory", state=states[:3])
    np.testing.assert_allclose(answer["action"], actions, atol=1e-5)
    np.testing.assert_allclose(answer["state"], states[1:], atol=1e-5)


def test_it_describes_itself(server, folder):
    assert server.ask("/health") == (200, {"status": "ok"})
    assert server.ask("/policies")[1]["plain"] == {
        "observation": {"type": "box", "shape": [4], "low": -1, "high": 1, "dtype": "float32"},
        "action": {"type": "discrete", "n": 3, "start": 1},
        "state_size": 0,
        "max_batch": 1024,
        "sha256": hashlib.sha256((folder / "policy-plain.onnx").read_bytes()).hexdigest(),
    }
    document = server.ask("/openapi.json")[1]
    assert list(document["paths"]) == ["/act", "/act/batch", "/policies", "/health"]
    assert set(re.findall(r"#/components/schemas/(\w+)", str(document))) == document["components"]["schemas"].keys()
    for path in ("/act", "/act/batch"):
        described = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        assert described["schema"]["required"] == ["obs"] and server.ask(path, encode(described["example"]))[0] == 200


BAD = [
    ("/act", {"obs": [1, 2]}, 422, r"obs has shape \(2,\), but its space has shape \(4,\)"),
    ("/act", {"obs": [0, "text", 0, 0]}, 422, r"got `str` - at `obs\[1\]`"),
    ("/act", {"obs": [1e300, 0, 0, 0]}, 422, "NaN or infinity"),
    ("/act", {"obs": "AAAA"}, 422, "not base64 of float32"),
    ("/act", {"obs": samples(NESTED, 1)[0] | {"pick": 7}, "policy": "nested"}, 422, "outside its space"),
    ("/act", {"mask": [0, 0, 0]}, 422, "allows no action"),
    ("/act", {"mask": [1]}, 422, r"needs \(3,\)"),
    ("/act", {"mask": [1], "policy": "memory"}, 422, "only Discrete"),
    ("/act", {"state": [0], "policy": "memory"}, 422, "32 finite numbers"),
    ("/act", {"state": [1e300] * 32, "policy": "memory"}, 422, "32 finite numbers"),
    ("/act", {"policy": None}, 422, "several policies"),
    ("/act", {"policy": "plane"}, 422, "Did you mean 'plain'"),
    ("/act", {"determinist": False}, 422, "unknown field `determinist`"),
    ("/act", b'{"obs": [NaN, 0, 0, 0]}', 400, "JSON has no NaN"),
    ("/act", b'{"obs": "\xff"}', 400, "(?i)utf-8"),
    ("/act", b'{"obs": ' + b"[" * 200_000, 400, "nested too deeply"),
    ("/act", {"obs": [[]] * 200_000}, 413, "262,144 JSON values"),
    ("/act", [b" " * (1 << 20)] * 5, 413, "4,194,304 bytes"),  # in chunks, so with no declared length
    ("/act/batch", {"obs": []}, 422, "length >= 1"),
    ("/act/batch", {"obs": [OBS, [1]]}, 422, "row 1: obs has shape"),
    ("/act/batch", {"obs": [OBS], "mask": []}, 422, "obs has 1 rows and mask has 0"),
    ("/act/batch", {"obs": [OBS] * 1025}, 422, "the limit is 1,024"),
    ("/act/batch", {"obs": [OBS] * 1000, "policy": "memory"}, 422, "the limit is 789"),
]


@pytest.mark.parametrize(("path", "body", "status", "message"), BAD, ids=[case[-1] for case in BAD])
def test_bad_requests_are_refused_with_the_reason(server, path, body, status, message):
    got, answer = server.ask(path, encode({"obs": OBS, "policy": "plain"} | body) if isinstance(body, dict) else body)
    assert got == status and re.search(message, answer["detail"]), answer
    assert server.is_well()


def test_a_huge_length_head_or_count_of_chunks_is_refused_before_its_end(server):
    assert refusal(server.connect(head(10**15)))[0] == 413
    assert refusal(server.connect(b"GET /health HTTP/1.1\r\nx: " + b"x" * 20_000))[0] == 400
    chunked = b"POST /act HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n" + b"1\r\n \r\n" * 130
    assert "many chunks" in refusal(server.connect(chunked))[1]
    server.connect(head(100) + b"{").close()
    assert server.is_well()


def test_a_flood_of_connections_loses_its_oldest(server):
    with contextlib.ExitStack() as stack:
        links = []
        while len(links) < MAX_CONNECTIONS:  # in parts that fit the backlog
            links += [stack.enter_context(server.connect()) for _ in range(64)]
            server.caught_up(*links[-64:])
        assert server.is_well()
        status, text = refusal(links[0])
    assert status == 503 and "512 connections" in text


def test_unfinished_bodies_are_dropped_from_the_largest_down(server):
    body, size = encode({"obs": OBS, "policy": "plain"}), 3 << 20
    with contextlib.ExitStack() as stack:
        modest, largest = server.connect(head(len(body))), server.connect(head(4 << 20) + b" " * (size + (1 << 19)))
        server.caught_up(largest)
        for _ in range(MAX_HELD_BYTES // size + 2):
            stack.enter_context(server.connect(head(4 << 20) + b" " * size))
        status, text = refusal(largest)
        modest.sendall(body)
        assert status == 503 and "the most for this one" in text and refusal(modest)[0] == 200


def test_a_client_that_asks_and_never_reads_is_dropped(server):
    with server.connect() as link, pytest.raises(ConnectionError):
        body = encode({"obs": [OBS] * 700, "policy": "memory"}).ljust(1 << 20)
        for _ in range(20):  # their answers are less than all connections together may hold
            link.sendall(head(len(body), "/act/batch") + body)
    assert server.is_well()


def test_silent_stalled_and_deaf_clients_lose_their_connections(folder):
    code = (
        "from rollmq import _cli; from rollmq._serve import connection_limits as c; c.DEADLINE_SECONDS = 1; _cli.main()"
    )
    with subprocess.Popen([sys.executable, "-c", code, "serve", folder, *ANY_PORT], stderr=subprocess.PIPE) as process:
        try:
            address = "127.0.0.1", int(re.search(rb"127.0.0.1:(\d+)", process.stderr.readline())[1])
            silent, stalled, deaf = (socket.create_connection(address, 10) for _ in range(3))
            stalled.sendall(head(100) + b"{")
            body = encode({"obs": [OBS] * 700, "policy": "memory"})
            with deaf:
                deaf.sendall((head(len(body), "/act/batch") + body) * 8)
                assert [refusal(link)[0] for link in (silent, stalled)] == [408, 408]
                until(
                    lambda: len(psutil.Process(program_pid(process.pid)).net_connections()) == 1,
                    what="only the listener to be open",
                )
        finally:
            process.terminate()
        assert b"Traceback" not in process.stderr.read()


def test_a_token_guards_every_route_and_a_seed_repeats_samples(cli, folder):
    command = cli(
        "serve", folder / "policy-plain.onnx", *ANY_PORT, "--seed", 3, env=os.environ | {"ROLLMQ_TOKEN": "s3"}
    )
    server, body = Client(command), encode({"obs": [OBS] * 200, "deterministic": False})
    for headers in ({}, {"authorization": "Bearer s"}, {"authorization": "Basic s3"}, {"authorization": "Bearer é"}):
        assert {server.ask(path, **headers)[0] for path in ("/health", "/policies", "/openapi.json")} == {401}
        assert server.ask("/act/batch", body, **headers)[0] == 401
    wanted = rollmq.load(folder, "plain", seed=3).act([OBS] * 200, deterministic=False)
    assert server.ask("/act/batch", body, authorization="Bearer s3")[1]["action"] == wanted.tolist()


def test_it_does_not_start_without_a_policy_or_unguarded(cli, folder, monkeypatch):
    monkeypatch.delenv("ROLLMQ_TOKEN", raising=False)
    empty, unguarded = cli("serve", ".", *ANY_PORT), cli("serve", ".", "--listen", "0.0.0.0:0")
    assert "Cannot read policy.onnx" in empty.wait(2).err and "ROLLMQ_TOKEN" in unguarded.wait(2).err


def test_it_follows_a_run_and_keeps_its_policy_when_a_new_one_is_unfit(cli):
    command, file = cli("serve", "run", "--follow", *ANY_PORT), Path("run/policy.onnx")
    until(lambda: "Waiting" in command.err)
    save_policy("run", BOX, BOX)
    server = Client(command)
    first = server.act(OBS)
    file.write_bytes(b"torn")
    until(lambda: "cannot load" in command.err)
    save_policy("run", BOX, CHOICE)
    until(lambda: "other spaces" in command.err)
    assert server.act(OBS) == first
    save_policy("run", BOX, BOX, seed=1)
    until(lambda: server.act(OBS)["sha256"] == hashlib.sha256(file.read_bytes()).hexdigest())
    assert server.act(OBS)["action"] == rollmq.load("run").act(OBS).tolist() != first["action"]
