"""PufferLib's vectoriser. Setups: inline; or a process on each core, which step together (sync) or in turns (async)."""

import contextlib
import tempfile

import gymnasium
import loop
import torch
import work
from ale_py.registration import register_v5_envs

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # its import leaves a link in the folder
    from pufferlib import emulation, vector


class WithoutInfo(gymnasium.Wrapper):
    """It would send each step's info through a pipe, beside the shared memory, and the loop reads none."""

    def step(self, action):
        return *self.env.step(action)[:4], {}


def make(buf=None, seed=0):
    env = options.make()
    return emulation.GymnasiumPufferEnv(env if options.workload == "cheap" else WithoutInfo(env), buf=buf, seed=seed)


register_v5_envs()  # which ale-py does by itself only for a newer Gymnasium
options = work.arguments()
torch.set_num_threads(work.CORES if (options.workload, options.setup) == ("pixels", "inline") else 1)
if options.setup == "inline":
    envs = vector.make(make, backend=vector.Serial, num_envs=options.slots)
else:
    settings = {"num_workers": work.CORES, "batch_size": options.slots // (2 if options.setup == "async" else 1)}
    envs = vector.make(make, backend=vector.Multiprocessing, num_envs=options.slots, overwork=True, **settings)
envs.async_reset(options.seed)
loop.race(options, envs.single_action_space, envs.recv()[0], lambda actions: envs.send(actions) or envs.recv())
envs.close()
