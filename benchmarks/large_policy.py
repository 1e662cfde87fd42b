"""The memory that a policy of 400 MB takes as it is published three times, and whether a worker is taken for lost."""

import argparse
import json
import logging
import os
import re
import sys
import time
from pathlib import Path

from common import ENV, children, finish, last_json

WIDTH, PUBLISHES, WORKER_TIMEOUT = 10_000, 3, 2
COPY_BYTES = 4 * WIDTH**2
KINDS = "native", "onnx"


def memory(pid, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def start_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return memory(pid, "VmRSS")


def measure(kind):
    import torch

    import rollmq

    class Own(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            linear, tanh = torch.nn.Linear, torch.nn.Tanh
            self.layers = torch.nn.Sequential(linear(4, width), tanh(), linear(width, width), tanh(), linear(width, 2))

        def forward(self, obs):
            return self.layers(obs)

    def build(width):
        if kind == "onnx":
            return Own(width)
        with torch.device("meta"):  # its orthogonal initialisation would take minutes
            module = rollmq.Policy(sampler.observation_space, sampler.action_space, hidden=[width, width])
        for weight in module.to_empty(device="cpu").parameters():
            torch.nn.init.uniform_(weight, -0.01, 0.01)
        return module

    warnings = []
    logging.getLogger("rollmq").addFilter(lambda record: warnings.append(record.getMessage()) or True)
    with rollmq.Sampler(ENV, envs=2, workers=2, worker_timeout=WORKER_TIMEOUT) as sampler:
        sampler.publish(build(8))  # so that all libraries are loaded
        sampler.collect(4)
        policy, workers = build(WIDTH), [child.pid for child in children(os.getpid(), "rollmq.workers")]
        before, seconds, learner = {pid: start_peak(pid) for pid in (os.getpid(), *workers)}, [], []
        for _ in range(PUBLISHES):
            started = time.perf_counter()
            sampler.publish(policy)
            sampler.collect(4)
            seconds.append(round(time.perf_counter() - started, 1))
            # The module itself, which was there before, is one copy.
            learner.append(round(1 + (memory(os.getpid(), "VmHWM") - before[os.getpid()]) / COPY_BYTES, 2))
            start_peak(os.getpid())
        worker = max(memory(pid, "VmHWM") - before[pid] for pid in workers) / COPY_BYTES
    alarms = [text for text in warnings if re.search("silent|Lost|rebuilt", text)]
    return {
        "copies in the learner": learner,
        "copies in a worker": round(worker, 2),
        "seconds": seconds,
        "alarms": alarms,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=KINDS, help="Measure one kind, and record nothing.")
    if kind := parser.parse_args().only:
        print(json.dumps(measure(kind)))
        return
    figures, targets = {kind: last_json([sys.executable, __file__, "--only", kind]) for kind in KINDS}, {}
    for kind, own in figures.items():
        targets[f"{kind}: under 4 copies in the learner"] = max(own["copies in the learner"]) < 4
        targets[f"{kind}: under 4 copies in a worker"] = own["copies in a worker"] < 4
        targets[f"{kind}: no false alarm"] = not own["alarms"]
    finish("large_policy", figures, targets)


if __name__ == "__main__":
    main()
