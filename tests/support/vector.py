"""For tests of the vector envs."""

import numpy as np


def exactly(value):
    """A form in which == compares types, dtypes and every byte."""
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, exactly(list(value.flat)) if value.dtype == object else value.tobytes()
    return type(value), value


def fleet_of(envs):
    """The fleet in memory behind a vector env."""
    return envs._envs._started.fleet


def replace_workers(envs, count=None):
    fleet = fleet_of(envs)
    holders = [name for name, worker in fleet.coordinator.membership.workers.items() if worker.tokens]
    for name in [name for name in holders if name in fleet.workers][:count]:
        fleet.kill(name)
        fleet.join()


def weights(model):
    return exactly({name: tensor.numpy() for name, tensor in model.policy.state_dict().items()})
