"""The weights and normalisers of an earlier run, for --init-from, and whether they fit a new one."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollmq.learner.export.probe_rows import PROBE_ROWS, probe_observations
from rollmq.learner.storage.checkpoint import Checkpoint
from rollmq.schemas.errors import UsageError
from rollmq.schemas.policy_file import Network
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.run_file_names import policy_file
from rollmq.schemas.spaces.description import EnvSpaces, Spaces
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces
from rollmq.schemas.spaces.layout import Part
from rollmq.schemas.spaces.leaves import Leaf, TextLeaf

log = logging.getLogger("rollmq")

Tensors = Mapping[str, np.ndarray]
_MAY_BE_ABSENT = ("policy.module.critic.", "policy.module.env_units")  # from a checkpoint of MAML


@dataclass(frozen=True)
class InitialWeights:
    folder: Path
    checkpoint: Checkpoint
    load_network: Callable[[bytes], Network]

    def check_spaces(self, spaces: EnvSpaces) -> None:
        for name, ours in spaces.policies.items():
            theirs = self.checkpoint.state.spaces.policies[self._source_of(name)]
            source, env = (format_spaces(EnvSpaces({name: pair})) for pair in (theirs, ours))
            if _shapes(theirs) != _shapes(ours):
                raise UsageError(
                    f"The policy of {self.folder} does not fit this env. It has {source}; the env has {env}. "
                    "Start from a run with the same shapes, or leave out --init-from."
                )
            if theirs.action != ours.action:
                log.warning("The actions' bounds are not those that %s learned in. It has %s", self.folder, source)

    def over(self, fresh: Tensors) -> dict[str, np.ndarray]:
        """A new run's tensors, with the networks and normalisers replaced. Its optimiser and buffer stay new."""
        result = dict(fresh)
        for name in {key.partition("/")[0] for key in fresh}:
            ours, theirs = _of_agent(fresh, name), _of_agent(self.checkpoint.tensors, self._source_of(name))
            for key in sorted(ours.keys() | theirs.keys()):
                shapes = [tensors[key].shape if key in tensors else None for tensors in (theirs, ours)]
                if shapes[0] == shapes[1]:
                    result[f"{name}/agent/{key}"] = theirs[key]
                elif None not in shapes or (key.startswith("policy.") and not key.startswith(_MAY_BE_ABSENT)):
                    there, here = ("is absent" if shape is None else f"has the shape {shape}" for shape in shapes)
                    raise UsageError(
                        f"The network of {self.folder} is not this run's: {key} {there} there, and {here} here. "
                        "Use that run's --policy and network settings, or leave out --init-from."
                    )
        return result

    def check_outputs(self, graphs: Mapping[str, bytes | None]) -> None:
        """The same weights may act differently, as when a user's module has been edited since."""
        several = len(self.checkpoint.state.spaces.policies) > 1
        for name, graph in graphs.items():
            file = self.folder / policy_file(name if several else None)
            if graph and file.is_file() and not _agree(self.load_network(file.read_bytes()), self.load_network(graph)):
                log.warning(
                    "This run's policy has the weights of %s, but does not act as %s does. Has its code changed?",
                    self.folder,
                    file.name,
                )

    def _source_of(self, name: str) -> str:
        """A run's only policy can start each of several."""
        names = sorted(self.checkpoint.state.spaces.policies)
        if name not in names and len(names) > 1:
            raise UsageError(f"{self.folder} has the policies {names}, and no {name!r}. Correct --agent-policy.")
        return name if name in names else names[0]


def _of_agent(tensors: Tensors, name: str) -> dict[str, np.ndarray]:
    prefix = f"{name}/agent/"
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def _shapes(spaces: Spaces) -> list[list[Any]]:
    """All that a network depends on, which leaves out the bounds of a Box and the limits of texts and sequences."""
    layouts = PolicyLayouts(spaces)
    return [list(map(_shape, layout.parts)) for layout in (layouts.obs, layouts.env_action)]


def _shape(part: Part) -> tuple:
    if not isinstance(part, Leaf):
        return part.path, list(map(_shape, part.item.parts))
    if isinstance(part, TextLeaf):
        return TextLeaf, part.path
    return type(part), part.path, part.shape, part.is_image, part.continuous or (part.low.tolist(), part.counts)


def _agree(source: Network, new: Network) -> bool:
    layouts = [PolicyLayouts(network.info.spaces).obs for network in (source, new)]
    probes, results = probe_observations(layouts[0], np.random.default_rng(0)), []
    # Where the limits of texts or sequences differ, both get what fits the lower.
    pairs = zip(*(layout.leaves for layout in layouts), strict=True)
    shared: list[Any] = [(..., *map(slice, map(min, a.shape, b.shape))) for a, b in pairs]
    for network, layout in zip((source, new), layouts, strict=True):
        inputs = layout.empty(PROBE_ROWS)
        for array, probe, where in zip(inputs, probes, shared, strict=True):
            array[where] = probe[where]
        state = [np.zeros((PROBE_ROWS, network.info.state), np.float32)] if network.info.state else []
        results.append(network(inputs + state)[0])
    return np.allclose(results[0], results[1], rtol=1e-3, atol=1e-3)
