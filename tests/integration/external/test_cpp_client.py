"""The C++ client, against a real gateway. test_docs.py trains with its example."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import rollmq
from rollmq.schemas.wire.client_protocol import proof
from support.external import PAIR, collecting, external, gateway_of, opened
from support.processes import free_port, needs_cpp, suspended, until

pytestmark = [needs_cpp, pytest.mark.xdist_group("cpp")]
ERRORS = Path("cpp-errors.txt")


@pytest.fixture
def cpp(cpp_program, monkeypatch):
    monkeypatch.setenv("ROLLMQ_TOKEN", "a secret of this test")
    monkeypatch.setenv("SSL_CERT_FILE", str(Path("trusted.crt").absolute()))

    def call(name, **arguments):
        print(json.dumps({"call": name} | arguments), file=process.stdin, flush=True)
        answer = json.loads(process.stdout.readline())
        if "kind" in answer:
            raise getattr(rollmq, answer["kind"])(answer["message"])
        return answer["value"]

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ERRORS.open("w") as errors, subprocess.Popen([cpp_program], stderr=errors, **pipes) as process:
        yield call
    assert process.returncode == 0, ERRORS.read_text()  # the sanitisers found nothing


def test_agents_act_log_and_end_and_see_their_task(cpp):
    with external(spaces_from=PAIR | {"multi_agent": True}) as sampler:
        sampler.publish(tasks=[{"goal": 1}])
        with collecting(sampler, 3) as batches:
            assert cpp("connect", address=sampler.address)["policies"]["default"]["action"]["n"] == 3
            cpp("start", episode="unscored", training=False)
            cpp("act", episode="unscored", agent="a", obs=[9, 9])
            cpp("end", episode="unscored")
            assert cpp("start") == {"goal": 1}
            assert cpp("acts", obs={"b": [0, 0], "a": [1, 0]}, masks={"a": [0, 0, 1], "b": [1, 0, 0]}) == {
                "a": 2,
                "b": 0,
            }
            cpp("reward", agent="a", reward=0.5, times=5000)  # more than one request may hold
            cpp("log", agent="c", obs=[2, 0], action=1, logp=-0.25)
            cpp("end_agent", agent="a", obs=[7, 7], truncated=True)
            cpp("end")
        rows = {agent: index for index, agent in enumerate(batches[0]["agent"])}
        a, c, batch = rows["a"], rows["c"], batches[0]
        assert len(batch) == 3 and batch["reward"][a] == 2500 and batch["next_obs"][a].tolist() == [7, 7]
        assert batch["truncated"].tolist() == [agent == "a" for agent in rows] == (~batch["terminated"]).tolist()
        assert batch["action"][c] == 1 and batch["logp"][c] == -0.25
        cpp("start")
        assert not cpp("stale")
        sampler.publish(tasks=[{"goal": 2}])
        opened(sampler)
        until(lambda: cpp("flush") and cpp("stale"))


def test_a_refused_call_changes_nothing(cpp):
    with external() as sampler, collecting(sampler, 1) as batches:
        cpp("connect", address=sampler.address)
        cpp("start")
        for call, arguments, message in [
            ("act", {"obs": [1, 2, 3]}, "shape"),
            ("act", {"obs": [0.5] * 10**6}, "over the limit"),
            ("nan", {}, "obs must be finite"),
            ("reward", {}, "must be finite"),
            ("log", {"obs": [0, 0], "action": None, "logp": 0}, "cannot be null"),
        ]:
            with pytest.raises(rollmq.UsageError, match=message):
                cpp(call, **arguments)
        action = cpp("act", obs=[1, 2])
        cpp("end")
        with pytest.raises(rollmq.UsageError, match="is over"):
            cpp("act", obs=[1, 2])
        cpp("close")
    assert batches[0]["obs"].tolist() == [[1, 2]] and batches[0]["action"] == action


def test_it_says_why_it_cannot_connect(cpp, monkeypatch):
    for address in ("7878", ":7878", "127.0.0.1:", "127.0.0.1:99999"):
        with pytest.raises(rollmq.UsageError, match="HOST:PORT"):
            cpp("connect", address=address)
    with pytest.raises(rollmq.Timeout, match=r"refused.*--listen"):
        cpp("connect", address=f"127.0.0.1:{free_port()}", timeout=0.3)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(rollmq.Timeout, match="first policy"):
        cpp("connect", address=f"127.0.0.1:{mute.getsockname()[1]}", timeout=0.3)
    monkeypatch.setenv("ROLLMQ_TOKEN", "another secret than the client's")
    with external() as sampler, pytest.raises(rollmq.Error, match=r"refused this client.*token"):
        cpp("connect", address=opened(sampler).address)


def test_an_episode_outlives_a_timeout_and_its_gateway_and_no_step_comes_twice(cpp):
    def patiently(*call, **arguments):
        while True:
            with contextlib.suppress(rollmq.Timeout):
                return cpp(*call, **arguments)

    with external() as sampler:
        with collecting(sampler, 2) as batches:
            patiently("connect", address=sampler.address, timeout=0.5)
            patiently("start")
            first = patiently("act", obs=[0, 0])
            (gateway := psutil.Process(gateway_of(sampler))).suspend()
            until(
                lambda: gateway.status() == psutil.STATUS_STOPPED
            )  # until one thread takes the signal, the others run
            cpp("reward", reward=1)
            with pytest.raises(rollmq.Timeout):
                cpp("act", obs=[0, 1])
            gateway.resume()
            second = patiently("act", obs=[0, 1])
            third = patiently("act", obs=[0, 2])
        assert batches[0]["obs"].tolist() == [[0, 0], [0, 1]] and batches[0]["next_obs"][:, 1].tolist() == [1, 2]
        assert batches[0]["action"].tolist() == [first, second] and batches[0]["reward"].tolist() == [1, 0]
        gateway.kill()
        with collecting(sampler, 2) as batches:
            cpp("reward", reward=5)
            patiently("act", obs=[0, 3])
            patiently("end")
            cpp("close")
        assert batches[0]["obs"].tolist() == [[0, 2], [0, 3]] and batches[0]["reward"].tolist() == [5, 0]
        assert batches[0]["action"][0] == third and batches[0]["t"].tolist() == [2, 3]


def test_it_says_when_it_ends_before_its_steps_are_acknowledged(cpp):
    with external() as sampler:
        cpp("connect", address=opened(sampler).address)
        with suspended("rollmq.brokers"):
            cpp("start")
            cpp("act", obs=[0, 0])
            cpp("act", obs=[0, 1])
            cpp("end")
            cpp("close")
    assert "2 steps that the learner has not acknowledged" in ERRORS.read_text()


def test_its_proof_of_a_token_is_pythons_at_every_length(cpp):
    for length in range(140):
        token, nonce = "é" + "t" * length, "n" * length
        assert cpp("prove", token=token, nonce=nonce) == proof(token, nonce)


def test_it_speaks_tls_and_accepts_only_the_right_certificate(cpp, keys):
    if not (cpp("has_tls") or os.environ.get("CI")):
        pytest.skip("install libssl-dev")
    with external(tls_cert=str(keys / "server.pem")) as sampler, collecting(sampler, 1) as batches:
        unpinned = sampler.address.partition("#")[0]
        for address, message in [
            (f"{unpinned}#{'0' * 64}", "has the fingerprint"),
            (f"{unpinned}#abc", "64 hexadecimal digits"),
            (unpinned.removeprefix("tls://"), "speaks only TLS"),
            (unpinned, "not trusted"),
        ]:
            with pytest.raises(rollmq.Error, match=message):
                cpp("connect", address=address)
        Path("trusted.crt").write_text((keys / "server.crt").read_text())
        cpp("connect", address=unpinned)
        cpp("connect", address=sampler.address)
        cpp("start")
        cpp("act", obs=[1, 2])
        cpp("reward", reward=1, times=3000)  # many records of TLS
        cpp("end")
        cpp("close")
    assert batches[0]["reward"] == 3000
