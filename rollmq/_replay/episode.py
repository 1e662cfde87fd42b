"""`rollmq replay DIR --slot S --episode E`: repeats an episode of a recorded run, and compares it with its rows."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollmq._config.loading import convert, setting_names
from rollmq._config.saved import CALLABLE, read_fingerprint, read_settings
from rollmq._replay import session
from rollmq._replay.options import Options
from rollmq._replay.session import say
from rollmq.learner.storage import recorded_logs, recording
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.rows import Rows
from rollmq.schemas.run_file_names import RECORDING
from rollmq.schemas.settings import EnvSettings, SamplingSettings
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.handle import EnvFailure
from rollmq.workers.foreground_replay import Filming, StepsReplay, with_tasks

Step = tuple[int, str]  # its `t`, and its agent


class _Row(NamedTuple):
    """What is compared of a row. Observations are checksums."""

    obs: int
    reward: float
    terminated: bool
    truncated: bool
    final_obs: int  # 0 while the episode goes on


_COMPARED = ("the observation", "the reward", *["whether the episode ends"] * 2, "the final observation")


def replay_episode(folder: Path, slot: int, episode: int, options: Options) -> int:
    """Returns 1 if the env raises. It is an error if it gives other rows than it did."""
    stored = read_settings(folder)
    spec = _spec(stored)
    if not 0 <= slot < spec.slots:
        raise UsageError(f"The run has the slots 0 to {spec.slots - 1}, and only those can be replayed.")
    if not (name := options.env or stored["env"]) or name == CALLABLE:
        raise UsageError("The run's env had no name to import it by. Add it after the folder, as FILE.py:FACTORY.")
    session.require_yes(True, spec, options)
    instance, sub_env = divmod(slot, spec.instance_size)
    rank, first_slot = instance % stored["ranks"], slot - sub_env
    recorded = (folder / f"rank-{rank}" if rank and (folder / f"rank-{rank}").is_dir() else folder) / RECORDING
    found = recorded_logs.find_episode(recorded, first_slot, sub_env, episode)

    with session.opened(name, options.wrappers or spec.wrappers, first_slot, spec, options) as (env, camera):
        built = session.build(env, read_fingerprint(folder), None, options)
        failure: EnvFailure | None
        if isinstance(built, EnvFailure):
            failure = built
        else:
            camera.deadline.suspend()
            check = _Comparison(slot, episode, camera)
            check.read(recorded, found.files, dict(built.spaces.policies))
            # An agent that comes back has a number of its own, within the env's episode.
            begun = [reset.episodes[0] for reset in found.log.resets if reset.episodes[0] <= episode]
            check.episode = begun[-1] if built.kind == "agents" else episode
            check.sub_env = camera.sub_env = sub_env
            replay = StepsReplay(env, check)
            failure = replay.play(with_tasks(found.log, found.tasks), found.last_step, ends_in_last_call=False)
        if failure:
            session.show_failure(env, failure, f"The env no longer behaves as it did: it {failure.summary}", options)
            return 1
    if difference := check.difference or replay.difference or check.missing:
        when = f", before episode {episode:,} began" * (not replay.reached_episode)
        shown = " The video shows what it does now." * bool(camera.frames)
        raise Error(f"The env no longer behaves as it did: {difference}{when}.{shown}")
    if check.goes_on:
        say("The last row is truncated, where the env now goes on. The run lost its env there, or the env has changed.")
    print(f"Episode {episode} of slot {slot} came out as it was recorded: {check.summary}.")
    return 0


def _spec(stored: dict) -> RunSpec:
    names = setting_names(EnvSettings) & stored.keys()
    if stored.get("spaces_from") is not None:
        raise UsageError("That run's steps came from external simulators, which rollmq cannot replay.")
    return SamplingSettings(**convert(EnvSettings, {name: stored[name] for name in names})).spec()


class _Comparison(Filming):
    """Of the replay's rows with those of the recording, which may lack some: a stream drops stale rows."""

    def __init__(self, slot: int, episode: int, camera: Filming) -> None:
        self._slot, self._episode, self._camera = slot, episode, camera
        self._recorded: dict[Step, _Row] = {}
        self._rows, self._return = 0, 0.0
        self.difference = ""
        self.goes_on = False  # where the recording is truncated

    def read(self, folder: Path, names: list[str], policies: dict[str, Spaces]) -> None:
        for policy, spaces in policies.items():
            for name in names:
                path = (folder / policy if len(policies) > 1 else folder) / name
                rows, _, layouts = recording.read_rows(path)
                if layouts.spaces != spaces:
                    raise UsageError(f"This env has other spaces than the rows in {path}. Name the run's env.")
                self._recorded.update(self._steps_in(rows))
        if not self._recorded:
            say("The recording has no rows of this episode, so the replay cannot be compared with them.")

    def _steps_in(self, rows: Rows) -> Iterator[tuple[Step, _Row]]:
        columns = rows.columns
        for row in np.flatnonzero((columns["slot"] == self._slot) & (columns["episode"] == self._episode)).tolist():
            step = int(columns["t"][row]), str(columns["agent"][row]) if "agent" in columns else ""
            terminated, truncated = bool(columns["terminated"][row]), bool(columns["truncated"][row])
            final_obs = _checksum(rows.next_obs, int(rows.next_at.searchsorted(row))) if terminated or truncated else 0
            yield step, _Row(_checksum(rows.obs, row), float(columns["reward"][row]), terminated, truncated, final_obs)

    def add_frame(self) -> None:
        self._camera.add_frame()

    def add_rows(self, rows: Rows) -> None:
        for step, now in sorted(self._steps_in(rows)):
            if then := self._recorded.pop(step, None):
                self._rows, self._return = self._rows + 1, self._return + now.reward
                if then.truncated and not (then.terminated or now.terminated or now.truncated):
                    then, self.goes_on = then._replace(truncated=False, final_obs=0), True  # a lost episode looks alike
                if now != then and not self.difference:
                    what = next(name for name, one, other in zip(_COMPARED, now, then, strict=True) if one != other)
                    self.difference = f"{what} differs at {_in_words(step)}"

    @property
    def missing(self) -> str:
        return f"the episode no longer comes to {_in_words(min(self._recorded))}" if self._recorded else ""

    @property
    def summary(self) -> str:
        return f"{self._rows:,} row{'s' * (self._rows != 1)}, with a return of {self._return:.6g}"


def _checksum(leaves: Arrays, row: int) -> int:
    return zlib.crc32(b"".join(leaf[row].tobytes() for leaf in leaves))


def _in_words(step: Step) -> str:
    return f"step {step[0]:,} of the episode" + f", for agent {step[1]!r}" * bool(step[1])
