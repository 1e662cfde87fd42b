"""Choosing actions for the entries that ask, with the networks of one order."""

from collections.abc import Mapping

import numpy as np

from rollmq.schemas.graphs import Network
from rollmq.schemas.messages import Order
from rollmq.schemas.spaces import Arrays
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
        table.widen_state(self._width)

    def act(self, picks: np.ndarray) -> Arrays:
        table, actions = self.table, self.table.actions
        if not len(picks):
            return table.layouts.action.empty(0)
        inputs = [column.take(picks, 0) for column in table.obs]
        meta = table.meta.take(picks)
        if self.simple:
            params = self.params(inputs)
        elif self._width:
            state = table.state[picks] = np.where(meta["t"][:, None] > 0, table.memory[meta["lane"]], 0)
            params, table.memory[meta["lane"]] = self._by_network(meta, inputs, state)
        else:
            params, _ = self._by_network(meta, inputs, table.state[picks])
        if table.mask.size:
            params = np.where(table.mask[picks], params, np.float32(-np.inf))
        noise = self._noise(meta["key"], meta["step"], self.random, self.order.deterministic)
        if self.order.opponents:  # they always sample, and one without a network does so at random
            which = self._which(meta)
            for index in np.unique(which[which >= self._own]).tolist():
                rows, random = which == index, self._networks[index] is None
                noise[rows] = self._noise(meta["key"][rows], meta["step"][rows], random, False)
        chosen = actions.sample(params, noise)
        table.params[picks] = params
        table.note_actions(picks, chosen)
        return chosen

    def params(self, obs: Arrays) -> np.ndarray:
        """Where the actor is `simple`."""
        if network := self._networks[0]:
            return network(obs)[0]
        return np.zeros((len(obs[0]), self.table.actions.width), np.float32)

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

    def _by_network(self, meta: np.ndarray, obs: Arrays, state: np.ndarray) -> Arrays:
        which = self._which(meta)
        params, next_state = np.zeros((len(meta), self.table.actions.width), np.float32), np.zeros_like(state)
        for index in np.unique(which).tolist():
            if network := self._networks[index]:
                rows, width = np.flatnonzero(which == index), network.info.state
                params[rows], *memory = network([*(array[rows] for array in obs), state[rows, :width]])
                if memory:
                    next_state[rows, :width] = memory[0]
        return [params, next_state]
