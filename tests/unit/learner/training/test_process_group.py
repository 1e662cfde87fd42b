"""Settings that a learner of several ranks refuses."""

import pytest
import torch

import rollmq
from rollmq.learner.export import torch_serialisation


@pytest.mark.parametrize(
    ("settings", "local", "message"),
    [
        ({"out": None}, 2, "Name it with --out"),
        ({"stream": True}, 2, "none of --stream"),
        ({"envs": 3}, 2, "cannot be shared evenly"),
        ({}, 1, "add --insecure"),
        ({"device": "cuda:0"}, 2, "all 2 ranks of this machine on one GPU"),
        ({"device": "cuda"}, 2, "has 2 ranks and torch sees 1"),
    ],
)
def test_what_ranks_cannot_do_is_refused(settings, local, message, monkeypatch):
    for name, value in {"WORLD_SIZE": 2, "RANK": 0, "LOCAL_WORLD_SIZE": local}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train("CartPole-v1", **{"out": "run"} | settings)


@pytest.mark.parametrize(("given", "taken"), [("cuda", "cuda:1"), ("cuda:3", "cuda:3")])
def test_the_workers_of_a_rank_take_its_gpu(given, taken, monkeypatch):
    for name, value in {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    asked = []
    monkeypatch.setattr(torch_serialisation, "usable_device", lambda name, _: asked.append(name) or torch.device("cpu"))
    torch_serialisation.TorchDeserialiser(given, None)
    assert asked == [taken]
