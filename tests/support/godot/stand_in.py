"""Answers as a game with Godot RL Agents' plugin does. As a program, it needs nothing but the standard library.

Agent i counts its steps, and its episode ends after i + 2 of them. Its reward is its action.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path


class StandIn:
    def __init__(self, agents=3):
        self.steps = [0] * agents

    def answer(self, message):
        agents = range(len(self.steps))
        if message["type"] == "env_info":
            return {
                "type": "env_info",
                "n_agents": len(agents),
                "observation_space": [{"obs": {"size": [2], "space": "box"}} for _ in agents],
                "action_space": [{"move": {"size": 5, "action_type": "discrete"}} for _ in agents],
                "agent_policy_names": ["shared_policy" for _ in agents],
            }
        if message["type"] == "reset":
            self.steps = [0 for _ in agents]
            return {"type": "reset", "obs": self._obs(), "info": [{} for _ in agents]}
        if message["type"] == "action":
            self.steps = [(self.steps[agent] + 1) % (agent + 2) for agent in agents]
            done = [not steps for steps in self.steps]
            reward, info = [action["move"] for action in message["action"]], [{} for _ in agents]
            return {"type": "step", "obs": self._obs(), "reward": reward, "done": done, "info": info}
        return None

    def _obs(self):
        return [{"obs": [agent, steps]} for agent, steps in enumerate(self.steps)]


def main():
    """`--fault=NAME` misbehaves. Each start adds a line to the file `starts`, and each `close` one to `closes`."""
    options = dict(word.lstrip("-").split("=") for word in sys.argv[1:] if "=" in word)
    is_first, fault, game = not Path("starts").exists(), options.get("fault"), StandIn()
    with open("starts", "a") as starts:
        print(json.dumps(sys.argv[1:]), file=starts)
    if fault == "exit":
        sys.exit(3)
    if fault == "no_sync":
        time.sleep(600)
    with socket.create_connection(("127.0.0.1", int(options["port"]))) as peer, peer.makefile("rwb") as stream:
        for count in range(sys.maxsize):
            message = json.loads(stream.read(int.from_bytes(stream.read(4), "little")))
            if fault == "mute" or (fault == "hang" and is_first and count == 10):
                time.sleep(600)
            if fault == "crash" and is_first and count == 10:
                subprocess.Popen(["sleep", "600"], pass_fds=[peer.fileno()])
                os._exit(4)
            if message["type"] == "close":
                with open("closes", "a") as closes:
                    print(file=closes)
                return
            if reply := game.answer(message):
                data = json.dumps(reply).encode()
                stream.write((b"GET " if fault == "http" else len(data).to_bytes(4, "little")) + data)
                stream.flush()


if __name__ == "__main__":
    main()
