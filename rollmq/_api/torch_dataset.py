"""The public Sampler, which is a torch IterableDataset wherever torch is installed."""

import importlib.util

from rollmq._api.sampler import Sampler

if importlib.util.find_spec("torch"):
    from torch.utils.data import IterableDataset

    IterableDataset.register(Sampler)
