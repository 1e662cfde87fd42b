"""The policies that `rollmq serve` holds: loading them, following a run, and answering in JSON. No HTTP."""

import hashlib
import logging
import time
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec
import numpy as np
from msgspec import Meta

from rollmq._api.loaded_policy import network_of
from rollmq._api.loading import load, policy_names
from rollmq.schemas.errors import Error, SpaceError, UsageError, suggest
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.run_file_names import policy_file
from rollmq.schemas.spaces.description import DEFAULT_POLICY
from rollmq.schemas.spaces.json_values import json_annotation, read_value, stack_advice, write_value
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.spaces.leaves import TextLeaf
from rollmq.schemas.spaces.spaces_file import write_space
from rollmq.workers.inference.request_runner import RequestRunner

log = logging.getLogger("rollmq")

MAX_BATCH = 1024
MAX_VALUES = 1 << 18  # in a request or an answer; as Python objects they take many times the room of their text
POLL_SECONDS = 0.25

Obs = Annotated[Any, Meta(description="Nested as its space is. An array is lists, or base64 of its bytes.")]
Action = Annotated[Any, Meta(description="Nested as its space is, and within its bounds.")]
Mask = Annotated[list[bool | Annotated[int, Meta(ge=0, le=1)]], Meta(description="Which actions are allowed.")]
State = Annotated[list[float], Meta(description="A recurrent policy's memory. Null at an episode's start.")]
Name = Annotated[str, Meta(max_length=255, description="Needed if the run has several.")]
Digest = Annotated[str, Meta(description="Of the policy's file, so it changes with the weights.")]


class Question(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    obs: Obs
    mask: Mask | None = None
    state: State | None = None
    deterministic: bool = True
    policy: Name | None = None


class Questions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    obs: Annotated[list[Obs], Meta(min_length=1)]
    mask: list[Mask | None] | None = None
    state: list[State | None] | None = None
    deterministic: bool = True
    policy: Name | None = None


class Answer(msgspec.Struct, frozen=True):
    action: Action
    state: State | None
    sha256: Digest


class Answers(msgspec.Struct, frozen=True):
    action: list[Action]
    state: list[State] | None
    sha256: Digest


class Description(msgspec.Struct, frozen=True):
    observation: dict[str, Any]
    action: dict[str, Any]
    state_size: int
    max_batch: int
    sha256: Digest


class Served:
    """One file's policy. A request keeps to the one that it began with."""

    def __init__(self, file: Path, rng: np.random.Generator) -> None:
        network = network_of(load(file))
        spaces = network.info.spaces
        self.runner = runner = RequestRunner(PolicyLayouts(spaces), network, rng)
        self.sha256, self.form = hashlib.sha256(network.data).hexdigest(), (spaces, runner.state_width)
        # A short request can ask for much: a state that is not sent is still returned, and a choice becomes one-hot.
        one_hot = sum(sum(leaf.counts) for leaf in runner.layouts.obs.leaves if leaf.categorical)
        padded = sum(leaf.size for leaf in runner.layouts.obs.leaves if leaf.in_sequence)
        values_per_row = runner.state_width + runner.layouts.action.params_width + one_hot + padded
        self.max_batch = min(max(MAX_VALUES // values_per_row, 1), MAX_BATCH)
        self._obs_type = json_annotation(spaces.observation)
        observation, action = write_space(spaces.observation), write_space(spaces.action)
        self.description = Description(observation, action, runner.state_width, self.max_batch, self.sha256)

    def example(self) -> Any:
        """An observation that is accepted: ones, because a mask of zeros is not."""
        layout = self.runner.layouts.obs
        leaves = [
            leaf.empty() if isinstance(leaf, TextLeaf) else np.ones_like(leaf.low).clip(leaf.low, leaf.high)
            for leaf in layout.leaves
        ]
        return write_value(layout, leaves, packed=layout.nbytes > 1024)

    def answer(self, asked: Question) -> Answer:
        actions, states = self._choose([self._row(asked.obs, asked.mask, asked.state)], asked.deterministic)
        return Answer(actions[0], states[0] if states else None, self.sha256)

    def answers(self, asked: Questions) -> Answers:
        if (count := len(asked.obs)) > self.max_batch:
            raise UsageError(f"the batch has {count:,} rows, and the limit is {self.max_batch:,}. Split it")
        masks, states = ([None] * count if given is None else given for given in (asked.mask, asked.state))
        for name, given in (("mask", masks), ("state", states)):
            if len(given) != count:
                raise UsageError(f"obs has {count} rows and {name} has {len(given)}. Give one, or null, for each")
        rows = []
        for index, row in enumerate(zip(asked.obs, masks, states, strict=True)):
            try:
                rows.append(self._row(*row))
            except SpaceError as error:
                raise SpaceError(f"row {index}: {error}") from None
        return Answers(*self._choose(rows, asked.deterministic), self.sha256)

    def _row(self, obs: Any, mask: Any, state: Any) -> tuple[Arrays, Any, np.ndarray]:
        try:
            obs = msgspec.convert(obs, self._obs_type)
        except msgspec.ValidationError as error:
            advice = stack_advice(self.runner.layouts.obs, obs)
            raise SpaceError(f"obs does not fit its space: {str(error).replace('`$', '`obs')}{advice}") from None
        leaves = read_value(self.runner.layouts.obs, obs)
        width = self.runner.state_width
        with np.errstate(over="ignore"):
            memory = np.zeros(width, np.float32) if state is None else np.array(state, np.float32)
        if len(memory) != width or not np.isfinite(memory).all():
            raise SpaceError(f"state must be null, or the {width} finite numbers that the last answer held")
        return leaves, self.runner.mask(leaves, mask), memory

    def _choose(self, rows: list[tuple[Arrays, Any, np.ndarray]], deterministic: bool) -> tuple[list[Any], Any]:
        runner, (leaves, masks, states) = self.runner, zip(*rows, strict=True)
        choice = runner.choose_each(leaves, masks, states, deterministic)
        columns = runner.layouts.env_action.for_env(choice.actions)
        actions = [write_value(runner.layouts.env_action, list(row)) for row in zip(*columns, strict=True)]
        return actions, None if choice.next_state is None else choice.next_state.tolist()


class Policies:
    def __init__(self, path: Path, seed: int | None) -> None:
        self.served: dict[str, Served] = {}  # replaced, never changed, because other threads read it
        self._path, self._rng = path, np.random.default_rng(seed)
        self._seen: dict[str, tuple[int, int, int]] = {}

    def pick(self, name: str | None) -> Served:
        served = self.served
        if name is None and len(served) == 1:
            return next(iter(served.values()))
        if name not in served:
            problem = "the run has several policies, so give `policy`" if name is None else f"no policy is {name!r}"
            raise UsageError(f"{problem}. {suggest(name or '', served)}")
        return served[name]

    def files(self) -> dict[str, Path]:
        named = {name: self._path / policy_file(name) for name in policy_names(self._path)}
        return named or {DEFAULT_POLICY: self._path if self._path.is_file() else self._path / policy_file()}

    def load(self) -> None:
        for name, file in self.files().items():
            self._load(name, file)

    def follow(self) -> NoReturn:
        """A file that cannot be used is reported once, and the policy before it stays."""
        while True:
            time.sleep(POLL_SECONDS)
            for name, file in self.files().items():
                if _file_signature(file) not in (None, self._seen.get(name)):
                    try:
                        self._load(name, file)
                        log.info("Loaded %s, sha256 %.12s", file, self.served[name].sha256)
                    except Error as error:
                        log.warning("The policy stays as it was. %s", error)

    def _load(self, name: str, file: Path) -> None:
        if signature := _file_signature(file):  # before reading, so that a file replaced meanwhile is read again
            self._seen[name] = signature
        new = Served(file, self._rng)
        if name in self.served and new.form != self.served[name].form:
            raise Error(f"{file} has other spaces or another size of state. Restart the server to use it.")
        self.served = self.served | {name: new}


def _file_signature(file: Path) -> tuple[int, int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
