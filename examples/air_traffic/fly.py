"""Runs headless BlueSky with plugins/steering.py against a new run, and compares the returns before and after.

pip install -r examples/air_traffic/requirements.txt
python examples/air_traffic/fly.py
"""

import argparse
import contextlib
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import bluesky

HERE = Path(__file__).parent


def fly(address, flights, training):
    bluesky.stack.stack(f"STEER {address} {'ON' if training else 'OFF'}")
    bluesky.sim.step()
    plugin = sys.modules["bluesky.plugins.steering"].Steering.instance()
    if not plugin.episode:
        sys.exit(f"The plugin did not connect to {address}.")
    while len(plugin.returns) < flights:
        bluesky.sim.step()
    return plugin.returns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    tests, lessons = (5, 60) if parser.parse_args().quick else (300, 4000)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        shutil.copytree(HERE / "plugins", folder / "plugins")
        bluesky.init(mode="sim", detached=True, workdir=folder)
        bluesky.stack.stack("PLUGINS LOAD STEERING", "DT 3")
        bluesky.sim.step()
        train = [sys.executable, "-m", "rollmq", "train", "--external", "--spaces-from", HERE / "spaces.json"]
        train += ["--listen", address, "--batch-steps", "1024", "--steps", "150000", "--out", folder / "run"]
        stack.callback(stack.enter_context(subprocess.Popen(train)).terminate)

        def report(name):
            returns = fly(address, tests, training=False)  # they make no rows, so the policy stays as it is
            error = statistics.stdev(returns) / len(returns) ** 0.5
            print(f"{name}: mean return {statistics.mean(returns):.2f} ± {error:.2f} over {len(returns)} flights")

        report("untrained")
        fly(address, lessons, training=True)
        report("trained")


if __name__ == "__main__":
    main()
