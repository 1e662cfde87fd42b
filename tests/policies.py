"""Runs' folders that hold only a policy, with weights and a normaliser that make its actions vary."""

from pathlib import Path

import numpy as np
import torch

import rollmq
from rollmq.learner.export.onnx_export import OnnxExporter
from rollmq.learner.policies.normalisation import Moments, Normalised
from rollmq.learner.storage.file_io import replace_file
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.run_file_names import policy_file
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.gymnasium_spaces import describe
from rollmq.workers.inference.onnx_network import OnnxNetwork


def save_policy(folder, obs, action, name=None, seed=0, squash=False, epsilon=None, recurrent=None):
    torch.manual_seed(seed)
    spaces = Spaces(describe(obs, "obs"), describe(action, "action"))
    module = rollmq.Policy(obs, action, hidden=(16,), recurrent=recurrent)
    torch.nn.init.normal_(module.actor.head.weight)
    policy = Normalised(module, PolicyLayouts(spaces).obs, True)
    policy.squash, policy.epsilon = squash, epsilon and torch.tensor(epsilon)
    for moments in policy.moments:
        if isinstance(moments, Moments):
            moments.update(np.random.default_rng(seed).normal(0.2, 0.5, (50, *moments.mean.shape)))
    replace_file(Path(folder) / policy_file(name), OnnxExporter(spaces, OnnxNetwork)(policy))
    return Path(folder)


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]
