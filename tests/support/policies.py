"""Policies whose weights make their actions vary: as modules, as graphs, and saved in a folder."""

from pathlib import Path

import numpy as np
import torch

import rollmq
from rollmq.learner.export.onnx_export import OnnxExporter
from rollmq.learner.policies.normalisation import Moments, Normalised
from rollmq.learner.storage.file_io import replace_file
from rollmq.schemas.policy_file import PolicyGraph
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


def sensitive_policy(sampler, seed=0, name=None, **options):
    """Its weights are large, so that observation and state matter to every action."""
    torch.manual_seed(seed)
    spaces = [space[name] if name else space for space in (sampler.observation_space, sampler.action_space)]
    policy = rollmq.Policy(*spaces, hidden=[8], **options)
    with torch.no_grad():
        policy.actor.head.weight.mul_(100)
    return policy


def policy_graph(sampler, seed=0, name=None, **options):
    key = name or "default"
    return PolicyGraph(
        sampler._sampler.serialise(key, sensitive_policy(sampler, seed, name, **options)),
        sampler._sampler.spaces.policies[key],
    )
