"""Uploads to a device. Without a GPU, the CPU takes the GPU's path."""

import numpy as np
import pytest
import torch

import rollmq
from rollmq.learner import devices
from support.devices import DEVICES

SMALL = {"envs": 4, "horizon": 16, "steps": 192, "set": {"epochs": 2}}


@pytest.fixture
def staged(monkeypatch):
    monkeypatch.setattr(devices, "STAGED", ("cpu", "cuda"))
    monkeypatch.setattr(devices, "STAGED_BYTES", 0)
    monkeypatch.setattr(devices, "CHUNK_BYTES", 64)


@pytest.mark.parametrize("device", DEVICES)
def test_an_upload_is_a_copy_of_any_array(device, staged):
    upload, numbers = devices.Uploader(torch.device(device)), np.arange(210).reshape(5, 6, 7)
    for array in (
        numbers.astype(np.uint8),
        numbers / 7,
        numbers % 2 > 0,
        numbers[:, ::2].T,
        numbers[:0],
        np.array(3.0),
    ):
        kept, tensor = array.copy(), upload(array)
        array[...] = 0
        assert tensor.device.type == device
        np.testing.assert_array_equal(tensor.cpu().numpy(), kept, strict=True)


def test_staged_uploads_change_no_bit_of_a_run(request):
    plain = rollmq.train("Pendulum-v1", workers=1, **SMALL)
    request.getfixturevalue("staged")
    assert rollmq.train("Pendulum-v1", workers=1, **SMALL).weights_sha256 == plain.weights_sha256
