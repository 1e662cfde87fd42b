"""Choosing actions for the entries that ask, with the networks of one order."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollmq.schemas.graphs import Network
from rollmq.schemas.messages import Order
from rollmq.schemas.spaces import Arrays
from rollmq.workers.actions import steered
from rollmq.workers.noise import uniforms
from rollmq.workers.table import Table


class Actor:
    def __init__(self, table: Table, policy: str, order: Order, networks: Mapping[str, Network]) -> None:
        self.table, self.order = table, order
        own = order.policies.get(policy, ("",))
        self.random = policy not in order.policies
        self._own = len(own)
        self._networks = [networks[name] if name else None for name in (*own, *order.opponents)]
        self._width = max(network.info.state if network else 0 for network in self._networks)
        self.simple = len(self._networks) == 1 and not self._width
        self._squashes = np.array([bool(network and network.info.squash) for network in self._networks])
        self.squash = bool(self._squashes.any())
        table.widen_state(self._width)

    def act(self, picks: np.ndarray) -> Arrays:
        table, actions = self.table, self.table.actions
        if not len(picks):
            return table.layouts.action.empty(0)
        inputs = [column.take(picks, 0) for column in table.obs]
        meta = table.meta.take(picks)
        mask = table.mask[picks] if table.mask.size else None
        if self.simple:
            params = self.params(inputs, mask)
        elif self._width:
            state = table.state[picks] = np.where(meta["t"][:, None] > 0, table.memory[meta["lane"]], 0)
            params, table.memory[meta["lane"]] = self._by_network(meta, inputs, state, mask)
        else:
            params, _ = self._by_network(meta, inputs, table.state[picks], mask)
        noise = self._noise(meta["key"], meta["step"], self.random, self.order.deterministic)
        if self.order.opponents:  # they always sample, and one without a network does so at random
            which = self._which(meta)
            for index in np.unique(which[which >= self._own]).tolist():
                rows, random = which == index, self._networks[index] is None
                noise[rows] = self._noise(meta["key"][rows], meta["step"][rows], random, False)
        chosen = actions.sample(params, noise, self._squashed(picks))
        self.note(picks, params, chosen)
        return chosen

    def note(self, picks: np.ndarray, params: np.ndarray, actions: Arrays) -> None:
        self.table.params[picks] = params
        self.table.note_actions(picks, actions)
        self.table.unstamped[picks] = True

    def stamp(self) -> None:
        """Gives entries the log-probability and version of their actions, which is cheaper in bulk."""
        table = self.table
        if not len(picks := np.flatnonzero(table.unstamped)):
            return
        table.unstamped[picks] = False
        actions = [column.take(picks, 0) for column in table.action]
        logp = table.actions.logp(table.params.take(picks, 0), actions, self.random, self._squashed(picks))
        table.meta["logp"][picks] = logp
        # A frozen opponent's rows are marked with version -1, and stay here.
        rival = table.meta["rival"][picks] if self.order.opponents else False
        table.meta["version"][picks] = np.where(rival, -1, self.order.version)

    def params(self, obs: Arrays, mask: np.ndarray | None = None) -> np.ndarray:
        """Where the actor is `simple`."""
        return self._run(self._networks[0], obs, mask)[0]

    @property
    def forward(self) -> Callable[[Arrays], Arrays]:
        """The same without a mask, by the shortest way."""
        network = self._networks[0]
        if network and not network.info.block and network.info.epsilon is None:
            return network.run
        return lambda obs: [self.params(obs)]

    def _run(self, network: Network | None, inputs: Arrays, mask: np.ndarray | None) -> Arrays:
        outputs = network(inputs) if network else [np.zeros((len(inputs[0]), self.table.actions.width), np.float32)]
        outputs[0] = steered(outputs[0], mask, network, self.order.deterministic)
        return outputs

    def _squashed(self, picks: np.ndarray) -> Any:
        return self.squash and (self.simple or self._squashes[self._which(self.table.meta[picks]), None])

    def noise_ahead(self, picks: np.ndarray, turns: int) -> np.ndarray:
        meta = self.table.meta[picks]
        steps = (meta["step"] + np.arange(turns)[:, None]).ravel()
        noise = self._noise(np.tile(meta["key"], turns), steps, self.random, self.order.deterministic)
        return noise.reshape(turns, len(picks), -1)

    def _noise(self, keys: np.ndarray, steps: np.ndarray, random: bool, deterministic: bool) -> np.ndarray:
        actions = self.table.actions
        if deterministic and not random:
            return np.zeros((len(keys), actions.width))
        return actions.noise(uniforms(keys, steps.astype(np.uint64), actions.width), random)

    def _which(self, meta: np.ndarray) -> np.ndarray:
        """Each entry's place in `_networks`."""
        which = meta["task"] % self._own
        if rivals := len(self.order.opponents):
            # By episode pairs, so that every opponent is met from both sides.
            which = np.where(meta["rival"], self._own + (meta["slot"] // 2 + meta["episode"] // 2) % rivals, which)
        return which

    def _by_network(self, meta: np.ndarray, obs: Arrays, state: np.ndarray, mask: np.ndarray | None) -> Arrays:
        which = self._which(meta)
        params, next_state = np.zeros((len(meta), self.table.actions.width), np.float32), np.zeros_like(state)
        for index in np.unique(which).tolist():
            network, rows = self._networks[index], np.flatnonzero(which == index)
            width = network.info.state if network else 0
            inputs = [*(array[rows] for array in obs), state[rows, :width]]
            params[rows], *memory = self._run(network, inputs, None if mask is None else mask[rows])
            if memory:
                next_state[rows, :width] = memory[0]
        return [params, next_state]
