"""rollmq on Windows' Python, under Wine. `./run test -m windows` installs what these need, and runs them."""

import json
import os
import re
import shutil
import signal
import subprocess
import urllib.request
from pathlib import Path

import fmpy
import pytest
from fmpy.fmi2 import FMU2Slave

import rollmq
from rollmq.brokers.control.redis_messaging import statuses
from support.envs.windows import noted
from support.fmu import pack
from support.keys import locked_redis
from support.paths import FIXTURES, ROOT, SUPPORT
from support.processes import Command, Redis, free_port, until
from support.training import metrics
from support.wine import GCC, GXX, OFFLINE, PROGRAMS, SETUP, WINE, Windows, run, windows_path, windows_processes

pytestmark = [
    pytest.mark.windows,
    pytest.mark.xdist_group("windows"),
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not (all(map(shutil.which, PROGRAMS)) or os.environ.get("CI")),
        reason="install wine, wine64, g++-mingw-w64-x86-64-posix and micromamba, or set CI=1 to try anyway",
    ),
]

CART = SUPPORT / "envs/windows.py"
ON_LINUX, ON_WINDOWS = f"{CART}:Cart", f"{windows_path(CART)}:Cart"
SMALL = {"envs": 2, "horizon": 16, "set": {"epochs": 1, "lr_schedule": "constant"}}
SMALL_FLAGS = "--envs", 2, "--horizon", 16, "--set", "epochs=1", "--set", "lr_schedule=constant"


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    with Windows(folder := tmp_path_factory.mktemp("windows")) as windows:
        windows.install()
        yield windows
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def start(windows, tmp_path):
    """Starts a command on Windows, or with `linux=True` here."""
    commands = []

    def start(*arguments, linux=False):
        wine = {"python": windows.python, "on": WINE, "env": os.environ | windows.settings}
        commands.append(Command(arguments, tmp_path, stdin=subprocess.DEVNULL, **({} if linux else wine)))
        return commands[-1]

    yield start
    for command in commands:
        if command.process.poll() is None:
            command.signal(signal.SIGINT)
    for command in commands:
        command.process.wait(60)


@pytest.fixture
def redis(tag):
    server = Redis().start()
    yield server.url
    server.kill()


@pytest.fixture
def locked(keys):
    with locked_redis(keys) as url:
        yield url


def check_nothing_is_left(windows):
    (temporary,) = windows.folder.glob("prefix/drive_c/users/*/**/Temp")
    until(lambda: not windows_processes() and not list(temporary.glob("rollmq-*")), 30, "all to be gone")


def taskkill(windows, pid):
    windows.run(*WINE, "taskkill", "/F", "/PID", pid)


@pytest.mark.slow
def test_pip_builds_it_without_a_compiler(windows):
    log = windows.run(
        *WINE, windows.python, "-m", "pip", "wheel", "-v", *OFFLINE, windows_path(windows.folder / "clone")
    )
    assert "the native engine is left out" in log and list(Path().glob("rollmq-*-py3-none-any.whl"))


def test_pip_installs_it_from_a_clone_without_links(windows):
    (kernels,) = windows.folder.glob("venv/Lib/site-packages/rollmq/native/*.pyd")
    libraries = re.findall(r"DLL Name: (\S+)", run("x86_64-w64-mingw32-objdump", "-p", kernels))
    assert [name for name in libraries if name.startswith(("python", "lib"))] == ["python3.dll"]
    problems = windows.run(*WINE, windows.python, "-m", "pip", "check", status=1)
    assert re.findall(r"rollmq \S+ requires (\S+),", problems) == ["torch"]
    assert "rollmq 0." in windows.run(*WINE, windows.python.with_name("rollmq.exe"), "--version")
    where = "import rollmq.brokers.system as system; print(system.__file__)"
    assert r"clone\brokers" in windows.run(*WINE, windows.python, "-c", where, cwd=windows.folder / "clone")


def test_the_kernels_have_the_bits_that_they_have_on_linux(windows):
    sources = SUPPORT / "kernel_driver.c", *(ROOT / source for source in SETUP["SOURCES"])
    run(GCC, *SETUP["MINGW_FLAGS"], "-Wall", "-Werror", "-I", ROOT / "native", *sources, "-o", "driver.exe")
    hashes = dict(map(str.split, windows.run(*WINE, "driver.exe").splitlines()))
    assert "portable" in hashes and set(hashes.values()) == {"9fce4dd766cc139c"}  # as in test_kernel_builds.py


@pytest.mark.parametrize("concurrency", ["none", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_worker_that_is_killed_crashes_and_hangs_changes_no_byte_of_a_linux_run(
    windows, locked, keys, start, concurrency, caplog
):
    start("broker", "--redis", locked, "--keys", keys, linux=True)
    worker = start("worker", ON_WINDOWS, "--redis", locked, "--keys", windows_path(keys / "worker.key"), "--procs", 1)
    faults = ["hold the GIL", "crash", "abort"] if concurrency == "none" else ["hang", "crash"]
    settings = SMALL | {"iterations": 2 * len(faults) + 4, "engine": "native", "env_concurrency": concurrency}
    settings["horizon"] = 128  # so many steps lie between two faults that the first is forgiven
    fleet = {"workers": 0, "redis": locked, "keys": str(keys), "step_timeout": 4 if concurrency == "none" else 20}
    for number, _ in enumerate(rollmq.iterate(ON_LINUX, out="run", **fleet, **settings)):
        if number == 1:
            taskkill(windows, dict(noted("built"))[0])
        elif number % 2 and faults:
            Path("fault").write_text(faults.pop(0))
    assert not faults and not Path("fault").exists()
    assert "passed the deadline" in caplog.text and "access violation" in caplog.text
    assert "bit-exact" not in caplog.text

    worker.signal(signal.SIGINT)  # Wine makes Ctrl-C of it
    worker.wait(130)
    check_nothing_is_left(windows)
    rollmq.train(ON_LINUX, out="calm", workers=1, **settings)
    assert Path("run/policy.onnx").read_bytes() == Path("calm/policy.onnx").read_bytes()


@pytest.mark.parametrize("how", ["Ctrl-C", "taskkill"])
def test_a_worker_leaves_nothing_behind(windows, start, redis, how):
    start("broker", "--redis", redis, linux=True)
    worker = start("worker", ON_WINDOWS, "--redis", redis, "--procs", 2, "--drain", 1)
    with rollmq.Sampler(redis=redis, envs=2, env_args={"child": True}) as sampler:
        sampler.collect(4)
        assert windows_processes("simulator")
        Path("fault").write_text("hang")
        with pytest.raises(rollmq.Timeout):
            sampler.collect(4, timeout=1)
        until(lambda: not Path("fault").exists())
        if how == "Ctrl-C":
            worker.signal(signal.SIGINT)
            assert "Traceback" not in worker.wait(130).err and noted("closed") == noted("built")
        else:
            parent = f"import psutil; print(psutil.Process({dict(noted('built'))[1]}).ppid())"
            taskkill(windows, int(windows.run(*WINE, windows.python, "-c", parent)))
        check_nothing_is_left(windows)


@pytest.mark.slow
def test_train_is_stopped_and_resumed_to_the_weights_of_linux(windows, start, redis):
    assert "docker run" in start("train", "CartPole-v1").wait(1).err
    flags = "--redis", redis, "--out", "rün", "--workers", 1
    train = start("train", ON_WINDOWS, *SMALL_FLAGS, "--steps", 10**7, "--checkpoint-seconds", 0.1, *flags)
    until(lambda: len(metrics("rün")) > 3)
    assert "Another learner is running" in start("train", "--resume", *flags).wait(1).err
    assert start("status", "rün", "--json").summary()
    train.signal(signal.SIGINT)
    assert "Saved a checkpoint" in train.wait(130).err and noted("closed") == noted("built")
    check_nothing_is_left(windows)
    assert not Path("rün/.lock").exists()

    steps = 32 * (len(metrics("rün")) + 3)
    summary = start("train", "--resume", "--steps", steps, "--json", *flags).summary()
    assert summary["bit_exact"] and summary["steps"] == steps
    assert summary["weights_sha256"] == rollmq.train(ON_LINUX, workers=1, steps=steps, **SMALL).weights_sha256
    assert start("eval", "rün", "--episodes", 3, "--workers", 1, "--redis", redis, "--json").summary()["episodes"] == 3


def test_check(windows, start):
    report = start("check", ON_WINDOWS, "--env-arg", "child=true").wait().out
    assert re.findall(r"(\w+) +ok", report)[:4] == ["spaces", "replay", "copies", "close"]
    check_nothing_is_left(windows)


@pytest.mark.slow
def test_check_of_an_fmu(windows, start):
    example, names = ROOT / "examples/fmu", [name for name in dir(FMU2Slave) if name.startswith("fmi2")]
    Path("stubs.c").write_text("".join(f"int {name}(void) {{ return 3; }}\n" for name in names))
    options = "-shared", "-Wl,--allow-multiple-definition,--export-all-symbols"
    run(GCC, *options, "-I", Path(fmpy.__file__).parent / "c-code", example / "tank.c", "stubs.c", "-o", "tank.dll")
    files = {"modelDescription.xml": example / "tank.xml", "binaries/win64/tank.dll": Path("tank.dll")}
    pack("tank.fmu", {name: path.read_bytes() for name, path in files.items()})
    report = start("check", f"fmu:{windows_path('tank.fmu')}", "--config", windows_path(example / "tank.toml"))
    assert len(re.findall(r"\w+ +ok", report.wait().out)) >= 4
    check_nothing_is_left(windows)


@pytest.mark.slow
def test_load_and_serve_choose_the_actions_of_linux(windows, start):
    folder, rows = FIXTURES / "run-1", [[0, 0, angle, angle] for angle in (-0.2, -0.1, 0.1, 0.2)]
    actions = [int(rollmq.load(folder).act(row)) for row in rows]
    load = f"import rollmq; policy = rollmq.load({windows_path(folder)!r}); print([int(policy.act(r)) for r in {rows}])"
    assert str(actions) in windows.run(*WINE, windows.python, "-c", load)
    serve = start("serve", windows_path(folder), "--listen", "127.0.0.1:0")
    address = until(lambda: re.search(r"http://([\d.:]+)", serve.err), what="the server's address")
    for row, action in zip(rows, actions, strict=True):
        with urllib.request.urlopen(f"{address[0]}/act", json.dumps({"obs": row}).encode()) as answer:
            assert json.load(answer)["action"] == action
    assert "Cannot listen on" in start("serve", windows_path(folder), "--listen", address[1]).wait(1).err
    serve.signal(signal.SIGINT)
    assert "Traceback" not in serve.wait(130).err


VECTOR_ENV = """
import sys, rollmq
envs = rollmq.VectorEnv("CartPole-v1", envs=2, workers=1, redis=sys.argv[1])
envs.reset(seed=0)
print("rewards:", envs.step([0, 1])[1].tolist())
envs.close()
"""


def test_a_vector_env(windows, redis):
    assert "rewards: [1.0, 1.0]" in windows.run(*WINE, windows.python, "-c", VECTOR_ENV, redis)


@pytest.mark.slow
def test_what_does_not_run_there_is_refused(start):
    for command in (
        start("sweep", "CartPole-v1", "--out", "sweep"),
        start("train", "CartPole-v1", "--wandb", "project"),
        start("worker", "CartPole-v1", "--redis", "unix:///redis.sock"),
    ):
        assert "does not run on Windows" in command.wait(2).err


@pytest.mark.slow
def test_both_clients_feed_a_run_through_a_gateway_that_is_killed(windows, start, redis):
    Path("include").mkdir()
    Path("include/nlohmann").symlink_to("/usr/include/nlohmann")
    cpp, address = ROOT / "clients/cpp", f"127.0.0.1:{free_port()}"
    options = "-std=c++17", "-Wall", "-Wextra", "-Werror", "-static", "-isystem", "include", "-I", cpp / "include"
    run(GXX, *options, cpp / "examples/cartpole.cpp", "-lws2_32", "-o", "cartpole.exe")
    spaces = "--spaces-from", windows_path(cpp / "examples/cartpole.json")
    flags = "--listen", address, "--redis", redis, "--steps", 10**7, "--out", "run"
    train = start("train", "--external", *spaces, *SMALL_FLAGS, *flags)

    def feeds_the_run(*command, meanwhile=lambda: None):
        environment = os.environ | windows.settings
        with subprocess.Popen([*WINE, *command], env=environment, start_new_session=True) as client:
            for step in (meanwhile, lambda: None):
                wanted = len(metrics("run")) + 10
                until(lambda wanted=wanted: len(metrics("run")) > wanted or client.poll() is not None, 120)
                assert client.poll() is None, train.err
                step()
            os.killpg(client.pid, signal.SIGINT)

    def gateways():
        return statuses(redis, "default")["default"]["gateways"]

    def kill_the_gateway():
        taskkill(windows, until(gateways)[0]["pid"])
        until(lambda: any(gateway["restarts"] for gateway in gateways()))

    feeds_the_run("cartpole.exe", address, meanwhile=kill_the_gateway)
    feeds_the_run(windows.python, windows_path(ROOT / "examples/client.py"), address, "--inference", "client")
