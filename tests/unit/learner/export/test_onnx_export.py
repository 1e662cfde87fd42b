"""From a torch module to the ONNX graph that workers run."""

import copy

import numpy as np
import onnx
import psutil
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rollmq
from rollmq.learner.export import onnx_export
from rollmq.learner.export.probe_rows import PAD_ROWS
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.gymnasium_spaces import describe
from rollmq.schemas.spaces.layout import layout
from rollmq.workers.inference.onnx_network import OnnxNetwork
from support.envs.single_agent import NESTED

BOX, CHOICE = spaces.Box(-1, 1, (4,)), spaces.Discrete(4)


def exporter(obs=BOX, action=CHOICE):
    return onnx_export.OnnxExporter(Spaces(describe(obs, "obs"), describe(action, "action")), OnnxNetwork)


def check(graph, module, space=BOX):
    space.seed(0)
    flat = layout(describe(space, "obs"), "obs")
    leaves = [np.stack(parts) for parts in zip(*(flat.flatten(space.sample()) for _ in range(5)), strict=True)]
    expected = module.eval()(flat.nest(list(map(torch.from_numpy, leaves))))
    expected = expected[0] if isinstance(expected, tuple) else expected
    np.testing.assert_allclose(OnnxNetwork(graph)(leaves)[0], expected.detach(), atol=1e-4, rtol=1e-4)


def shake(module):
    with torch.no_grad():
        for weight in module.parameters():
            weight += torch.randn_like(weight) * 0.02


@pytest.mark.parametrize(
    ("obs", "action"),
    [
        (NESTED, NESTED),
        (spaces.Discrete(5, start=2), BOX),
        (spaces.Box(0, 255, (4, 40, 40), np.uint8), CHOICE),
        (spaces.Dict({"eye": spaces.Box(0, 255, (2, 36, 40, 3), np.uint8), "arm": BOX}), spaces.MultiBinary(2)),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), CHOICE),
    ],
)
def test_onnx_gives_torchs_heads_in_torchs_sequence_and_is_traced_once(obs, action, monkeypatch):
    policy, exporting = rollmq.Policy(obs, action), exporter(obs, action)
    check(exporting(policy), policy, obs)
    monkeypatch.setattr(torch.onnx, "export", None)
    shake(policy := copy.deepcopy(policy))  # as MAML makes for each task
    check(exporting(policy), policy, obs)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
        self.layers[3].weight = self.layers[0].weight
        self.temperature, self.offset = 1.0, torch.zeros(4)

    def forward(self, obs):
        return self.layers(obs) / self.temperature + self.offset


def test_whatever_changes_in_a_module_reaches_the_graph():
    module, exporting = Tempered(), exporter()
    for change in (
        shake,
        lambda m: m.train()(torch.randn(8, 4)),
        lambda m: setattr(m, "temperature", 0.3),
        lambda m: m.offset.add_(1),
    ):
        exporting(module)
        change(module)
        check(exporting(module), module)


class Baked(nn.Linear):
    def forward(self, obs):
        return super().forward(obs) * self.bias.sum().item()


def test_weights_that_a_trace_bakes_in_are_exported_each_time():
    module, exporting = Baked(4, 4), exporter()
    exporting(module)
    shake(module)
    check(exporting(module), module)


def module_of(forward):
    return type("Own", (nn.Linear,), {"forward": forward})(4, 4)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(4, 3), r"shape \(3, 3\), not \(3, 4\)"),
        (nn.Linear(5, 4), "forward raised RuntimeError: .*mat1"),
        (module_of(lambda self, obs: torch.special.bessel_j0(obs)), "cannot be exported"),
        (module_of(lambda self, obs: obs + torch.rand_like(obs)), "does not compute what torch does"),
        (module_of(lambda self, obs: obs - obs.mean(0)), "treat rows separately"),
        (module_of(lambda self, obs: {"logits": obs}), "forward returns params"),
        (module_of(lambda self, obs: obs.double().atan()), "(?s)does not run.*--worker-device cpu"),
        (lambda obs: obs, "torch.nn.Module"),
    ],
)
def test_modules_that_break_the_contract_are_refused(module, message):
    with pytest.raises(rollmq.UsageError, match=message):
        exporter()(module)


def test_a_rare_branch_is_warned_of_or_refused_and_a_failure_prints_nothing(caplog, capfd):
    rare = module_of(lambda self, obs: -obs if (obs.abs() > 9).any() else obs)
    exporter()(module_of(lambda self, obs: obs * self.bias.sum().item() if obs.shape[1] == 4 else None))
    exporter()(rollmq.Policy(BOX, CHOICE, recurrent="lstm"))
    assert not caplog.text
    exporter()(rare)
    assert "only one branch" in caplog.text
    with pytest.raises(rollmq.UsageError, match="only one branch"):
        onnx_export.OnnxExporter(exporter()._layouts.spaces, OnnxNetwork, optional=True)(rare)
    with pytest.raises(rollmq.UsageError, match="cannot be exported"):
        exporter()(module_of(lambda self, obs: torch.special.bessel_j0(obs)))
    assert not capfd.readouterr().out


def test_weights_that_are_not_finite_are_never_published():
    module = nn.Linear(4, 4)
    module.bias.data[0] = torch.inf
    with pytest.raises(rollmq.Error, match="bias holds NaN or infinity"):
        exporter()(module)


def test_a_runtime_whose_rows_depend_on_the_batch_size_gets_a_fixed_one(monkeypatch):
    run = OnnxNetwork.run
    monkeypatch.setattr(OnnxNetwork, "run", lambda self, x: [y + np.float32(1e-6 * len(y)) for y in run(self, x)])
    network = OnnxNetwork(exporter()(nn.Linear(4, 4)))
    obs = np.random.default_rng(0).random((21, 4), np.float32)
    assert network.info.block == PAD_ROWS
    assert network([obs])[0][18:].tobytes() == network([obs[18:]])[0].tobytes()


def test_publishing_again_and_again_keeps_no_copies_of_the_weights():
    policy, publish, process = rollmq.Policy(BOX, CHOICE, hidden=(512, 512)), exporter(), psutil.Process()
    size, before = len(publish(policy)), process.memory_info().rss
    for _ in range(200):
        publish(policy)
    assert process.memory_info().rss - before < 50 * size


@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_large_weights_are_kept_from_the_exporter_and_give_the_same_file(monkeypatch, recurrent):
    policy = rollmq.Policy(BOX, CHOICE, hidden=[200], recurrent=recurrent)
    usual, export, given = exporter(BOX, CHOICE)(policy), torch.onnx.export, []
    monkeypatch.setattr(onnx_export, "LARGE_BYTES", 0)
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: given.append(k["export_params"]) or export(*a, **k))
    assert exporter(BOX, CHOICE)(policy) == usual == onnx.load_from_string(usual).SerializeToString()
    assert given == [False]
