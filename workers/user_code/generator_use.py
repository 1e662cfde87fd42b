"""Judges, from snapshots around an env's calls, whether its random numbers follow from the seed of its resets."""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollmq.schemas.fingerprint import listed
from rollmq.workers.user_code.source_files import SourceFiles
from rollmq.workers.user_code.state_snapshot import Place, StateSnapshot, attribute_name

# The functions of these modules are the methods of one hidden generator.
GLOBAL_GENERATORS: dict[str, Any] = {
    "np.random": vars(np.random)["random"].__self__,
    "random": vars(random)["random"].__self__,
}

_TORCH = Place("torch", "torch.random")
_RESEED = ". If the env makes a new generator at each reset, from the seed if it gets one, pass --reseed-steps 0"
_numpys_default_rng = np.random.default_rng
_watching = threading.local()


@functools.wraps(_numpys_default_rng)
def _default_rng(seed: Any = None) -> np.random.Generator:
    if seed is None and (unseeded := getattr(_watching, "unseeded", None)) is not None:
        unseeded.add("a new np.random.default_rng()")
    return _numpys_default_rng(seed)


class GeneratorUse:
    def __init__(self) -> None:
        self.env_as_built = StateSnapshot()  # the one whose steps are watched
        self._used_outside: set[str] = set()  # the generators that belong to no one env
        self._unseeded: set[str] = set()
        self._seeded_in_reset: set[Place] = set()
        self._differ_between_copies: set[Place] = set()

    @contextlib.contextmanager
    def watching_new_ones(self) -> Iterator[None]:
        """A generator that is made and dropped within a call is in no snapshot."""
        np.random.default_rng, _watching.unseeded = _default_rng, self._unseeded
        try:
            yield
        finally:
            _watching.unseeded = None

    def see_process(self, before: StateSnapshot, now: StateSnapshot, building: bool) -> None:
        if not building and before.torch_seed not in (None, now.torch_seed):
            self._seeded_in_reset.add(_TORCH)
        for place in now.generators_used_since(before):
            if place == _TORCH and building:
                continue  # a network's initial weights, which loaded ones then replace
            if not _just_seeded(now.generators[place]):
                self._used_outside.add(place.variable)
            if place in now.unseeded or (place == _TORCH and place not in self._seeded_in_reset):
                self._unseeded.add(place.variable)
            elif place.root in GLOBAL_GENERATORS and not building and place not in self._seeded_in_reset:
                if _follows(now.generators[place], before.generators[place]):
                    self._unseeded.add(place.variable)
                else:
                    self._seeded_in_reset.add(place)

    def see_first_build(self, at_start: StateSnapshot, now: StateSnapshot, files: SourceFiles) -> None:
        """Libraries draw names and ports from `random`, so that counts only if the user's own files import it."""
        for place in now.generators_used_since(at_start):
            counts = place.root == "np.random" or files.imports("random")
            if counts and _follows(now.generators[place], at_start.generators[place]):
                self._unseeded.add(place.variable)

    def see_second_copy(self, as_built: StateSnapshot) -> None:
        """A Mersenne Twister does not tell what seeded it. If two equal envs differ in one, the system has."""
        ours, theirs = self.env_as_built.generators, as_built.generators
        twisters = (place for place in ours.keys() & theirs if isinstance(ours[place], tuple))
        self._differ_between_copies = {place for place in twisters if ours[place] != theirs[place]}

    def see_env(self, before_step: StateSnapshot, now: StateSnapshot) -> None:
        in_step = now.generators_used_since(before_step)
        for place in now.generators_used_since(self.env_as_built):
            if "/action_space" in place.path and place not in in_step:
                continue  # `reset` may sample an action only to fill its `info`, as highway-env's does
            if place in self._differ_between_copies:
                self._differ_between_copies.remove(place)
                if _follows(now.generators[place], self.env_as_built.generators[place]):
                    self._unseeded.add(attribute_name(place.path))
            elif place in now.unseeded:
                self._unseeded.add(attribute_name(place.path))

    def inexact_causes(self, shared_process: bool, flags: str, can_reseed: bool) -> tuple[str, ...]:
        """`flags` are those that would give each env a process of its own."""
        if self._unseeded:
            return (
                f"the env draws from {listed(sorted(self._unseeded))}, which `reset` does not seed. Draw only from "
                f"`self.np_random`, which `super().reset(seed=seed)` seeds{_RESEED * can_reseed}",
            )
        if shared_process and self._used_outside:
            return (
                f"the envs of a worker share the generator {listed(sorted(self._used_outside))}, so their rows "
                f"depend on the number of workers. Draw only from `self.np_random`, or pass {flags}",
            )
        return ()


def add_torchs_generator(snapshot: StateSnapshot) -> None:
    if torch := sys.modules.get("torch"):
        state, seed = torch.get_rng_state(), torch.initial_seed()
        snapshot.roots.add(_TORCH.root)
        snapshot.torch_seed = seed
        if not state.equal(torch.Generator().manual_seed(seed).get_state()):
            snapshot.generators[_TORCH] = state.numpy().tobytes()


def _just_seeded(state: Any) -> bool:
    """A Mersenne Twister's position is then at the end of its words."""
    return isinstance(state, tuple) and state[-1] == len(state) - 1


def _follows(later: tuple[int, ...], earlier: tuple[int, ...]) -> bool:
    """Whether a Mersenne Twister has come to this state by drawing, and so was not seeded on the way."""
    twister = random.Random(0)
    twister.setstate((3, earlier, None))
    for _ in range(200):
        if twister.getstate()[1][:-1] == later[:-1]:
            return True
        twister.getrandbits(32 * (len(later) - 1))
    return False
