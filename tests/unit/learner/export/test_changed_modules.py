"""A module that changes between two publishes: workers run its new function, or it is refused."""

import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rollmq
from rollmq.learner.export import onnx_export
from rollmq.learner.export.torch_serialisation import TorchDeserialiser, TorchSerialiser
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.workers.inference.onnx_network import OnnxNetwork

BOX, WIDE = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(1e6, 2e6, (2,))
OBS = torch.tensor([[0.5, -1, 0.2, 2], [60, 70, -80, 90]])
LIMIT, INNER_LIMIT, OPTIONS = 100.0, 100.0, {"shift": 0.0}


class Own(nn.Linear):
    gain = 1.0

    def __init__(self, *_):
        super().__init__(4, 4)
        self.temperature = 1.0

    def forward(self, obs):
        return (self.finish(super().forward(obs.clamp(max=LIMIT))) * self.gain / self.temperature,)

    def finish(self, out):
        return out + OPTIONS["shift"]


class LimitInNestedCode(Own):
    def forward(self, obs):
        return (nn.Linear.forward(self, torch.cat(tuple(half.clamp(max=INNER_LIMIT) for half in obs.split(2, 1)), 1)),)


@pytest.fixture(autouse=True)
def same_weights():
    """Some weights put a mean of WIDE near zero, where its rounding exceeds any relative tolerance."""
    torch.manual_seed(0)


def built_in():
    policy = rollmq.Policy(BOX, WIDE, hidden=(16,))
    nn.init.normal_(policy.actor.head.weight)
    return policy


def exporter():
    return onnx_export.OnnxExporter(describe_both(BOX, WIDE), OnnxNetwork)


def serialiser():
    return TorchSerialiser(describe_both(BOX, WIDE), SamplingSettings(worker_device="cpu").spec())


def raise_log_stds(_, __, out):
    return (out[0] + torch.tensor([0, 0, 0.1, 0.1]), *out[1:])


CHANGES = [
    (Own, lambda module, _: module.register_forward_hook(raise_log_stds)),
    (Own, lambda _, patch: patch.setattr(Own, "gain", 1.002)),
    (Own, lambda _, patch: patch.setitem(OPTIONS, "shift", 0.5)),
    (Own, lambda _, patch: patch.setattr(Own, "finish", lambda self, out: -out)),
    (Own, lambda module, _: setattr(module, "finish", torch.tanh)),
    (built_in, lambda module, _: module.register_forward_hook(raise_log_stds)),
    (built_in, lambda module, _: setattr(module.actor.body[1], "forward", torch.sin)),
    (built_in, lambda _, patch: patch.setattr(torch, "tanh", torch.sin)),
]
BEYOND_THE_PROBES = [
    (Own, lambda _, patch: patch.setattr(sys.modules[__name__], "LIMIT", 20.0)),
    (LimitInNestedCode, lambda _, patch: patch.setattr(sys.modules[__name__], "INNER_LIMIT", 20.0)),
    (Own, lambda module, _: module.register_forward_pre_hook(lambda _, given: given[0].clamp(min=-20))),
]


@pytest.mark.parametrize(("build", "change"), CHANGES + BEYOND_THE_PROBES)
def test_the_graph_follows_the_change(build, change, monkeypatch):
    module, export = build(), exporter()
    before = OnnxNetwork(export(module))([OBS.numpy()])[0]
    change(module, monkeypatch)
    after = OnnxNetwork(export(module))([OBS.numpy()])[0]
    np.testing.assert_allclose(after, module(OBS)[0].detach(), rtol=1e-4, atol=1e-5)
    assert not np.array_equal(before, after)


@pytest.mark.parametrize(("build", "change"), CHANGES)
def test_a_change_that_cannot_reach_workers_that_run_torch_is_refused(build, change, monkeypatch):
    module, serialise = build(), serialiser()
    serialise(module)
    change(module, monkeypatch)
    with pytest.raises(rollmq.UsageError, match="cannot reach workers"):
        serialise(module)


def test_numbers_still_reach_workers_that_run_torch():
    module, serialise, deserialise = Own(), serialiser(), TorchDeserialiser("cpu", Own)
    for name, value in (("temperature", 1.0), ("temperature", 2.0), ("gain", 3.0)):
        setattr(module, name, value)
        np.testing.assert_allclose(deserialise(serialise(module))([OBS.numpy()])[0], module(OBS)[0].detach(), 1e-4)


def test_a_worker_notices_that_a_built_in_policy_was_patched_from_the_start(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "tanh", torch.sin)
        data = serialiser()(built_in())
    with pytest.raises(rollmq.UsageError, match="does not compute"):
        TorchDeserialiser("cpu", None)(data)


def test_a_change_that_onnx_cannot_follow_is_refused(monkeypatch):
    module, export = Own(), exporter()
    export(module)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *_: x - x.mean(0))
    with pytest.raises(rollmq.UsageError, match="treat rows separately"):
        export(module)


def test_the_check_leaves_the_module_and_the_generator_alone():
    class Counting(Own):
        def forward(self, obs):
            self.called = True
            return super().forward(obs)

    module, export = Counting(), exporter()
    state = torch.get_rng_state()
    assert export(module) == export(module)
    assert module.training and not hasattr(module, "called") and torch.equal(state, torch.get_rng_state())


def test_an_attribute_that_always_changes_leaves_few_graphs_behind():
    alive = weakref.WeakSet()

    def load(graph):
        alive.add(network := OnnxNetwork(graph))
        return network

    module, export = Own(), onnx_export.OnnxExporter(describe_both(BOX, WIDE), load)
    for step in range(10):
        module.temperature = 1.0 + step
        export(module)
    assert len(alive) == len(export._templates) == 1 + onnx_export.SPARE_TEMPLATES


def test_a_module_for_each_task_is_traced_once(monkeypatch):
    modules, export = [Own() for _ in range(onnx_export.SPARE_TEMPLATES + 3)], exporter()
    for index, module in enumerate(modules):
        module.temperature += index
    graphs = list(map(export, modules))
    monkeypatch.setattr(torch.onnx, "export", None)
    assert list(map(export, modules)) == graphs


def test_a_module_may_come_to_hold_what_cannot_be_copied():
    module, export = Own(), exporter()
    module.notes, module.logger = types.SimpleNamespace(), types.SimpleNamespace()
    before = export(module)
    module.notes.last_output, module.logger.lock = module(OBS), threading.Lock()
    assert export(module) == before


def test_a_buffer_outside_the_state_dict_travels_as_it_is(monkeypatch):
    class Limited(Own):
        def forward(self, obs):
            return obs.clamp(max=self.limit)

    module, export = Limited(), exporter()
    module.register_buffer("limit", torch.tensor(20.0), persistent=False)
    assert OnnxNetwork(export(module))([OBS.numpy()])[0].max() == 20
    monkeypatch.setattr(torch.onnx, "export", None)
    module.limit.fill_(30)
    assert OnnxNetwork(export(module))([OBS.numpy()])[0].max() == 30
