"""PufferLib's vectoriser, with a process on each core. Setups: whole, or halves, which step and act in turns."""

import loop
import torch
import work
from ale_py.registration import register_v5_envs
from pufferlib import emulation, vector

register_v5_envs()  # which ale-py does by itself only for a newer Gymnasium
options = work.arguments()
torch.set_num_threads(1)
envs = vector.make(
    lambda **_: emulation.GymnasiumPufferEnv(env_creator=options.make),
    backend=vector.Multiprocessing,
    num_envs=options.slots,
    num_workers=work.CORES,
    batch_size=options.slots // (2 if options.setup == "halves" else 1),
)
envs.async_reset()
loop.race(options, envs.single_action_space, envs.recv()[0], lambda actions: envs.send(actions) or envs.recv())
envs.close()
