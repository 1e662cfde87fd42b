"""EnvPool's own env. The setup is its number of threads, and torch's for pixels."""

import loop
import torch
import work

options = work.arguments()
torch.set_num_threads(int(options.setup) if options.workload == "pixels" else 1)
envs = work.pooled(options.slots, options.workload, int(options.setup))
loop.race(options, getattr(envs, "single_action_space", envs.action_space), envs.reset()[0], envs.step)
