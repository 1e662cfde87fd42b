"""CartPole that runs its own loop, and asks a run for its actions.

rollmq train --external --spaces-from CartPole-v1 --set normalise_obs=false &
python examples/client.py 127.0.0.1:7878

Without an address, it starts such a run itself.
"""

import argparse
import contextlib
import socket
import subprocess
import sys
import tempfile

import gymnasium

import rollmq


def play(address, inference):
    env = gymnasium.make("CartPole-v1")
    with rollmq.Client(address, inference=inference) as client:
        while True:
            episode, (obs, _), over = client.start_episode(), env.reset(), False
            while not over:
                obs, reward, terminated, truncated, _ = env.step(client.get_action(episode, obs))
                client.add_reward(episode, reward)
                over = terminated or truncated
            client.end_episode(episode, obs, truncated=not terminated)


def train_beside(steps, inference):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with subprocess.Popen([sys.executable, __file__, address, "--inference", inference]) as simulator:
        with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
            stack.callback(simulator.terminate)
            settings = {"steps": steps, "set": {"normalise_obs": False}}  # as in the preset for CartPole
            result = rollmq.train(external=True, spaces_from="CartPole-v1", listen=address, out=out, **settings)
        print(f"mean return {result.mean_return:.0f} after {result.steps:,} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("address", nargs="?")
    parser.add_argument("--inference", choices=("server", "client"), default="client")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.address:
        play(options.address, options.inference)
    else:
        train_beside(2048 if options.quick else 100_000, options.inference)
