"""How long the dashboard takes to show a run of 200,000 iterations, and to refresh a table of 1,000 workers."""

import json
import random
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
from common import ENV, command, finish, free_address, last_json, spread, until
from playwright.sync_api import sync_playwright

ITERATIONS, WORKERS, ROUNDS = 200_000, 1000, 5
DRAWN = "() => document.querySelector('[data-name=mean_return]')?.chart.plot?.data[0].length > 100"
REFRESH = """async (count) => {
    fleetTable.showsAll = true;
    find("#fleet").hidden = false;
    find("#fleet").scrollIntoView();
    const rows = Array.from({ length: count }, (_, pid) => ({ id: `${pid}`, name: `worker-${pid}`, kind: "worker",
        host: "host", pid, slots: 8, version: 1, restarts: 0, steps: 1e6 * Math.random(),
        steps_per_second: Math.random() }));
    const started = performance.now();
    fleetTable.show(rows);
    document.body.offsetHeight;
    return performance.now() - started;
}"""


def make_long_run(folder):
    """A real line of PPO's metrics, repeated with noise on each of its fractions."""
    last_json(command("train", ENV, "--iterations", 3, "--workers", 1, "--out", folder, "--json"))
    path = folder / "metrics.jsonl"
    line = json.loads(path.read_text().splitlines()[-1])
    with path.open("wb") as file:
        for number in range(1, ITERATIONS + 1):
            noisy = {name: value * random.random() for name, value in line.items() if isinstance(value, float)}
            file.write(msgspec.json.encode(line | noisy | {"iteration": number, "steps": 1024 * number}) + b"\n")
    return path.stat().st_size


def listens(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return not probe.connect_ex((host, int(port)))


def seconds_to_open(page, address):
    page.goto("about:blank")
    started = time.perf_counter()
    page.goto(f"http://{address}", wait_until="commit")
    page.wait_for_function(DRAWN)
    return time.perf_counter() - started


def one_round(page, folder):
    address = free_address()
    with subprocess.Popen(command("dashboard", folder, "--listen", address), stderr=subprocess.PIPE) as server:
        try:
            server.stderr.readline()  # which has the address
            until(lambda: listens(address), "the dashboard")
            first, again = seconds_to_open(page, address), seconds_to_open(page, address)
            refreshes = [page.evaluate(REFRESH, WORKERS) for _ in range(3)]
            return first, again, refreshes[-1], psutil.Process(server.pid).memory_info().rss / 1e6
        finally:
            server.terminate()


def main():
    with tempfile.TemporaryDirectory() as out, sync_playwright() as playwright:
        size = make_long_run(folder := Path(out, "run"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-proxy-server"])
        page = browser.new_page()
        rounds = [one_round(page, folder) for _ in range(ROUNDS)]
    names = "first_open_seconds", "later_open_seconds", "table_refresh_ms", "server_mb"
    figures = {name: spread(values) for name, values in zip(names, zip(*rounds, strict=True), strict=True)}
    targets = {"the first opening takes about a second: under 1.5 s": figures["first_open_seconds"]["median"] < 1.5}
    finish("dashboard", {"metrics_mb": round(size / 1e6)} | figures, targets)


if __name__ == "__main__":
    main()
