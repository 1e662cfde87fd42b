"""An off-policy RLlink client that plays CartPole, since Ray's runs only on-policy. Its argument is the port."""

import base64
import gzip
import json
import socket
import sys
import time

import gymnasium as gym
import numpy as np
import onnxruntime


def send(link, message):
    link.sendall(b"%08d%b" % (len(body := json.dumps(message).encode()), body))


def receive(file):
    return file.read(int(file.read(8)))


def connect(port):
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port))
        except ConnectionRefusedError:
            time.sleep(0.1)


def network_of(state):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(gzip.decompress(base64.b64decode(state["onnx_file"])), options)


def play(env, obs, network, steps, rng):
    """Returns the chunks, and the observation to go on from."""
    chunks, chunk = [], None
    for _ in range(steps):
        if not chunk:
            chunks.append(chunk := {"obs": [obs.tolist()], "actions": [], "rewards": [], "action_dist_inputs": []})
        logits = network.run(None, {"onnx::Gemm_0": obs[None]})[0][0]
        action = int(np.argmax(logits + rng.gumbel(size=2)))
        obs, reward, chunk["is_terminated"], chunk["is_truncated"], _ = env.step(action)
        for name, value in zip(chunk, (obs.tolist(), action, reward, logits.tolist()), strict=False):
            chunk[name].append(value)
        if chunk["is_terminated"] or chunk["is_truncated"]:
            obs, chunk = env.reset()[0], None
    return chunks, obs


def main():
    with connect(int(sys.argv[1])) as link, link.makefile("rb") as file, gym.make("CartPole-v1") as env:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def ask(kind):
            send(link, {"type": kind})
            return json.loads(receive(file))

        ask("PING")
        steps, obs, rng = ask("GET_CONFIG")["env_steps_per_sample"], env.reset()[0], np.random.default_rng()
        network = network_of(ask("GET_STATE"))
        while True:
            chunks, obs = play(env, obs, network, steps, rng)
            state = ask("GET_STATE")  # first, or it would wait behind the chunks
            send(link, {"type": "EPISODES", "episodes": chunks, "timesteps": steps})
            network = network_of(state)


if __name__ == "__main__":
    main()
