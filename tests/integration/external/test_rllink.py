"""Clients that speak RLlib's RLlink, against a real gateway."""

import numpy as np
import torch

import rollmq
from support.external import RawClient, external, opened, rllink_network


def test_rllink_on_policy_and_off_policy():
    chunk = {"obs": [[0, 0], [0, 1], [0, 2]], "actions": [0, 2], "rewards": [1, 1], "is_terminated": True}
    for lag, kind in ((0, "EPISODES_AND_GET_STATE"), (None, "EPISODES")):
        with external(listen=None, rllink="127.0.0.1:0", lag=lag) as sampler:
            sampler.publish(policy := rollmq.Policy(sampler.observation_space, sampler.action_space))
            with RawClient(opened(sampler, 2).address) as wire, RawClient(sampler.address, "extension") as other:
                assert wire.ask({"type": "PING"}) == {"type": "PONG"}
                assert wire.ask({"type": "GET_CONFIG"})["force_on_policy"] == (lag == 0)
                logits = rllink_network(wire.ask({"type": "GET_STATE"}))([1, 2])
                np.testing.assert_allclose(logits, policy(torch.tensor([[1.0, 2]]))[0][0].detach(), atol=1e-6)
                asked = other.events({"do": "start", "episode": "e"}, {"do": "act", "episode": "e", "obs": [0, 0]})
                assert asked[1]["action"] in range(3)
                wire.send({"type": kind, "episodes": [chunk], "timesteps": 2})
                batch = sampler.collect(2, timeout=60)
                assert batch["action"].tolist() == [0, 2] and batch["version"].tolist() == [1, 1]
                if lag == 0:
                    sampler.publish()
                    opened(sampler)
                    assert wire.read()["weights_seq_no"] == 2


def test_an_on_policy_rllink_client_waits_only_with_the_chunk_that_fills_the_batch():
    def chunk(first):
        steps = {"obs": [[0, first], [0, first + 1], [0, first + 2]], "actions": [0, 2], "rewards": [1, 1]}
        return {"type": "EPISODES_AND_GET_STATE", "episodes": [steps]}

    with external(listen=None, rllink="127.0.0.1:0", lag=0) as sampler:
        sampler.publish(rollmq.Policy(sampler.observation_space, sampler.action_space))
        with RawClient(opened(sampler, 6).address) as wire:
            asked = ({"type": "GET_STATE"}, chunk(0), chunk(2))
            assert [wire.ask(message)["weights_seq_no"] for message in asked] == [1, 1, 1]
            wire.send(chunk(4))
            batch = sampler.collect(6, timeout=60)
            assert batch["t"].tolist() == list(range(6)) and set(batch["version"].tolist()) == {1}
            sampler.publish()
            opened(sampler)
            assert wire.read()["weights_seq_no"] == 2
