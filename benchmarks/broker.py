"""A broker beside a bare ZeroMQ proxy, with 10, 100 and 1,000 senders, and what compression does for images."""

import contextlib
import multiprocessing
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import zmq
from common import command, finish, free_address, spread

from rollmq._cli.commands.keygen import keygen
from rollmq.brokers.control.redis_server import binary
from rollmq.brokers.data.sockets import open_socket
from rollmq.brokers.security import credentials

SIZES, ROUNDS, SECONDS = (10, 100, 1000), 5, 1.5
FRAMES = [bytes(size) for size in (8_000, 130_000, 3_000)]  # about a data message of 32 CartPoles and 64 steps
WINDOW = 64  # messages under way; in a run, credit bounds them
PONG = f"{Path(__file__).parent}/contestants/work.py:pixels"
SPAWN = multiprocessing.get_context("spawn")


def bare_proxy(port, keys):
    ends = [zmq.Context.instance().socket(kind) for kind in (zmq.PULL, zmq.PUSH)]
    for offset, end in enumerate(ends):
        end.backlog = 4096
        if keys:
            end.curve_secretkey, end.curve_server = credentials.read(keys, "broker").secret.encode(), True
        end.bind(f"tcp://127.0.0.1:{port + offset}")
    zmq.proxy(*ends)


def megabytes_per_second(port, senders, keys):
    def connect(kind, role, port):
        end = open_socket(context, kind)
        if keys:
            own = credentials.read(keys, role)
            end.curve_publickey, end.curve_secretkey = own.public.encode(), own.secret.encode()
            end.curve_serverkey = own.broker.encode()
        end.connect(f"tcp://127.0.0.1:{port}")
        return end

    def pass_on(count, ends):
        for number in range(count + WINDOW):
            if number < count:
                ends[number % len(ends)].send_multipart(FRAMES)
            if number >= WINDOW:
                taker.recv_multipart(copy=False)

    context = zmq.Context()
    context.max_sockets = 2 * max(SIZES)
    taker, ends = connect(zmq.PULL, "learner", port + 1), [connect(zmq.PUSH, "worker", port) for _ in range(senders)]
    taker.rcvtimeo = 30_000
    pass_on(senders, ends)
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < SECONDS:
        pass_on(1000, ends)
        count += 1000
    context.destroy(0)
    return count * sum(map(len, FRAMES)) / elapsed / 1e6


def compare(keys):
    with contextlib.ExitStack() as stack:

        def start(*words):
            stack.callback(stack.enter_context(subprocess.Popen(words, stdout=subprocess.DEVNULL)).terminate)

        server, ours, theirs = (int(free_address().split(":")[1]) for _ in range(3))
        start(binary(), "--bind", "127.0.0.1", "--port", str(server), "--save", "")
        flags = ["--redis", f"redis://127.0.0.1:{server}", "--bind", f"127.0.0.1:{ours}"]
        start(*command("broker", *flags, *(["--keys", keys] if keys else [])))
        (proxy := SPAWN.Process(target=bare_proxy, args=(theirs, keys))).start()
        stack.callback(proxy.kill)
        found = {}
        for size in SIZES:
            rounds = [[megabytes_per_second(port, size, keys) for port in (ours, theirs)] for _ in range(ROUNDS)]
            found[size] = {"mb_per_second": spread([a for a, _ in rounds], None)}
            found[size]["of_a_bare_proxy"] = spread([a / b for a, b in rounds])
        return found


def compression():
    import rollmq

    def turn(sampler):
        coordinator, sizes = sampler._sampler.collector.coordinator, []
        accept = coordinator.accept
        coordinator.accept = lambda frames, now: (sizes.extend(map(len, frames)), accept(frames, now))
        began, steps = time.perf_counter(), sum(len(sampler.collect(1024)) for _ in range(3))
        coordinator.accept = accept
        return steps / (time.perf_counter() - began), sum(sizes) / steps

    with contextlib.ExitStack() as stack:
        samplers = {
            codec: stack.enter_context(rollmq.Sampler(PONG, envs=16, workers=2, compress=codec))
            for codec in ("none", "lz4", "zstd")
        }
        _, *rounds = [{codec: turn(sampler) for codec, sampler in samplers.items()} for _ in range(ROUNDS + 1)]
    return {
        codec: {
            "bytes_per_step": spread([r[codec][1] for r in rounds], None),
            "steps_per_second": spread([r[codec][0] for r in rounds], None),
            "of_uncompressed_rate": spread([r[codec][0] / r["none"][0] for r in rounds]),
        }
        for codec in samplers
    }


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        keygen(Path(folder), [], [])
        found = {"plain": compare(None), "curve": compare(folder)}
    worst = min(one["of_a_bare_proxy"]["median"] for sizes in found.values() for one in sizes.values())
    finish("broker", found | {"pong": compression()}, {"at least 70% of a bare proxy": worst >= 0.7})


if __name__ == "__main__":
    main()
