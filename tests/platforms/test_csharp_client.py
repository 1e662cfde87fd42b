"""The C# client in the real .NET SDK, against real gateways. test_docs.py runs its example as its page says."""

import contextlib
import http.server
import socket
import subprocess
import threading

import numpy as np
import psutil
import pytest

import rollmq
from support.external import PAIR, collecting, external, gateway_of, opened
from support.leaks import tagged
from support.network.relay import Relay
from support.paths import ROOT, SUPPORT
from support.platforms import needs_dotnet
from support.processes import free_port

pytestmark = [*needs_dotnet, pytest.mark.xdist_group("dotnet")]

TOKEN = "a-secret-of-this-test-é"


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("csharp")
    options = ["--artifacts-path", folder, "--disable-build-servers", "-warnaserror"]
    subprocess.run(["dotnet", "build", SUPPORT / "csharp", *options], check=True)
    return folder / "bin/Driver/debug/Driver.dll"


@pytest.fixture
def play(driver, monkeypatch):
    """`play(scenario, address)` starts a scenario of tests/support/csharp/Driver.cs."""
    monkeypatch.setenv("ROLLMQ_TOKEN", TOKEN)
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(["dotnet", driver, *arguments], **pipes))
            stack.callback(process.kill)
            return process

        yield start


def printed(process):
    lines = process.communicate("\n", timeout=100)[0].splitlines()
    assert process.returncode == 0
    return [line for line in lines if not line.startswith("log: Waiting for a gateway")]


def check_lines(lines, parts):
    assert len(lines) == len(parts) and all(part in line for part, line in zip(parts, lines, strict=True)), lines


def test_the_library_is_for_netstandard_2_1_and_needs_no_package(driver):
    assert b".NETStandard,Version=v2.1" in (driver.parent / "Rollmq.dll").read_bytes()
    assert {path.name for path in driver.parent.glob("*.dll")} == {"Driver.dll", "Rollmq.dll"}


def test_agents_act_log_and_end_and_see_their_task(play):
    with external(spaces_from=PAIR | {"multi_agent": True}) as sampler:
        sampler.publish(tasks=[{"goal": 2**53 + 1, "name": '"é\U0001f600\\\n'}])
        process = play("agents", sampler.address)
        batch = sampler.collect(3, timeout=60)
        lines = [process.stdout.readline().strip() for _ in range(4)]
        sampler.publish(tasks=[{"goal": 2}])
        opened(sampler)
        assert lines + printed(process) == ["3", f"{2**53 + 1} True", "0 2", "stale: False", "closed: True"]
    rows = {agent: index for index, agent in enumerate(batch["agent"])}
    assert len(batch) == 3 and batch["reward"][rows["é"]] == 2500 and batch["next_obs"][rows["é"]].tolist() == [7, 7]
    assert batch["truncated"].tolist() == [agent == "é" for agent in rows] == (~batch["terminated"]).tolist()
    assert batch["action"][rows["c"]] == 1 and batch["logp"][rows["c"]] == -0.25


def test_values_keep_their_bits_in_both_directions(play):
    observed = {
        "grid": {"type": "box", "shape": [2, 3]},
        "image": {"type": "box", "shape": [2, 2], "dtype": "uint8", "low": 0, "high": 255},
        "pair": {"type": "tuple", "spaces": [{"type": "discrete", "n": 7}, {"type": "multi_binary", "n": 2}]},
        "text": {"type": "text", "max_length": 9},
    }
    actions = {
        "push": {"type": "box", "shape": [2, 2], "low": -1e-5, "high": 1e-5},
        "keys": {"type": "multi_discrete", "nvec": [5, 5], "start": [-9, 0]},
    }
    spaces = {"observation": {"type": "dict", "spaces": observed}, "action": {"type": "dict", "spaces": actions}}
    with external(spaces_from=spaces) as sampler, collecting(sampler, 2) as batches:
        action, closed = printed(play("values", sampler.address))
    obs, chosen = batches[0]["obs"], batches[0]["action"]
    assert np.array_equal(obs["grid"], np.float32([[[0.1, -1e-30, 3e38], [first, 5, 6]] for first in (4, 40)]))
    assert obs["image"][0].tolist() == [[0, 1], [2, 255]] and obs["text"][0] == '"é\\\n'
    assert [part[0].tolist() for part in obs["pair"]] == [2, [1, 0]] and closed == "closed: True"
    pushed = np.clip(chosen["push"][0], np.float32(-1e-5), np.float32(1e-5))
    assert list(map(int, action.split())) == [*pushed.view(np.int32).flat, *chosen["keys"][0]]


def test_a_refused_call_changes_nothing(play):
    with external() as sampler, collecting(sampler, 1) as batches:
        lines = printed(play("refusals", sampler.address))
    of_obs = ["shape", "over the limit", "obs must be finite", "holds a Vector3", "itself", "surrogate", "null"]
    logged = ["Rewards for that step go to the agent's action before it.", "Its last steps are dropped"]
    others = ["is not a string", "reward must be a finite", *logged, "episode is over", "True"]
    check_lines(lines, of_obs + others)
    assert batches[0]["obs"].tolist() == [[5, 5]] and batches[0]["reward"].tolist() == [0]


def test_no_call_waits_for_a_gateway(play):
    lines = printed(play("unconnected", f"127.0.0.1:{free_port()}"))
    check_lines(lines, ["False False False -1", "limit of 64 MiB", "3 unanswered", "closed: False", "client is closed"])


def test_tls_tokens_and_wrong_addresses(play, keys, monkeypatch):
    with (
        external(tls_cert=keys / "server.pem") as secure,
        external() as plain,
        http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as web,
    ):
        opened(secure), opened(plain)
        threading.Thread(target=web.handle_request, daemon=True).start()
        unpinned = secure.address.partition("#")[0]
        outcomes = {
            f"{secure.address} {TOKEN} 60": "ok",
            f"{secure.address} wrong 60": "refused this client",
            f"{unpinned}#{'0' * 64} {TOKEN} 60": f"has the fingerprint {secure.address[-64:]}",
            f"{unpinned} {TOKEN} 60": "is not trusted",
            f"tls://{plain.address} {TOKEN} 60": "leave out tls://",
            f"{plain.address}#{'0' * 64} {TOKEN} 60": "is not an address",
            f"127.0.0.1:{web.server_port} {TOKEN} 60": "is not a rollmq gateway",
            f"localhost:{free_port()} {TOKEN} 1": "GatewayTimeoutException: No answer from localhost",
        }
        check_lines(printed(play("connect", *outcomes)), outcomes.values())
        monkeypatch.setenv("SSL_CERT_FILE", str(keys / "server.crt"))
        assert printed(play("connect", f"{unpinned} {TOKEN} 60")) == ["ok"]


class LosesAnswers(Relay):
    """Cuts each connection in place of an answer, when the gateway has carried out the request."""

    def _copy(self, source, sink, upward):
        with contextlib.suppress(OSError):
            for _ in range(10**9 if upward else 100):
                if not (data := source.recv(1 << 16)):
                    break
                sink.sendall(data)
            source.recv(1)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def test_killed_gateways_and_lost_answers_lose_and_repeat_no_step(play, keys):
    rows = []

    def take(sampler, steps):
        batch = sampler.collect(steps, timeout=60)
        rows.extend(zip(*batch["obs"].T.tolist(), batch["action"].tolist(), batch["reward"].tolist(), strict=True))

    port = free_port()
    with external(tls_cert=keys / "server.pem", listen=f"127.0.0.1:{port}") as sampler, LosesAnswers(port) as relay:
        process = play("count", f"{relay.url.replace('redis', 'tls')}#{sampler.address[-64:]}")
        for _ in range(2):
            take(sampler, 300)
            psutil.Process(killed := gateway_of(sampler)).kill()
            while gateway_of(sampler) == killed:
                take(sampler, 300)
        take(sampler, 300)
        actions, closed = printed(process)
        made = [
            (player, step, int(one), int(one))
            for player, digits in enumerate(actions.split())
            for step, one in enumerate(digits)
        ]
        while len(rows) < len(made):
            take(sampler, 1)
    assert sorted(rows) == made and closed == "closed: True"


def test_cartpole_is_learned_although_the_gateway_is_killed(play, tag):
    def serves_the_client(process):
        return any(one.raddr and one.laddr.port == port for one in process.net_connections("tcp"))

    play("cartpole", address := f"127.0.0.1:{(port := free_port())}")
    settings = {"spaces_from": "CartPole-v1", "listen": address, "lag": 0, "batch_steps": 1024}
    for number, iteration in enumerate(rollmq.iterate(external=True, steps=200_000, out="run", **settings)):
        if number == 3:
            (gateway,) = filter(serves_the_client, map(psutil.Process, tagged(tag)))
            gateway.kill()
        if (iteration.metrics["mean_return"] or 0) > 200:
            break
    assert iteration.metrics["mean_return"] > 200 and number > 3


def test_the_unity_component_makes_rows_beside_a_stand_in_for_unity(play):
    with external(spaces_from=ROOT / "clients/csharp/examples/Unity/reach_target.json") as sampler:
        process = play("unity", sampler.address)
        batch = sampler.collect(110, timeout=60)
        printed(process)
    assert np.allclose(batch["next_obs"], batch["obs"] - 0.2 * batch["action"].clip(-1, 1), atol=1e-5)
    assert np.allclose(batch["reward"], -np.linalg.norm(batch["next_obs"], axis=1), atol=1e-5)
    assert (batch["terminated"] | batch["truncated"]).any()
