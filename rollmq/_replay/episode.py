"""`rollmq replay DIR --slot S --episode E`: repeats an episode of a recorded run, and compares it with its rows."""

import zlib
from collections.abc import Iterator
from pathlib import Path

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
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.handle import EnvFailure
from rollmq.workers.foreground_replay import Filming, StepsReplay, with_tasks
from rollmq.workers.supervision.watchdog import BUILD

Step = tuple[int, str]  # its `t`, and its agent
_COMPARED = ("the observation", "the reward", "whether the episode ends")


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
        if not isinstance(outcome := env.call(BUILD), EnvFailure):
            session.require_yes(outcome.replayable, spec, options)
            session.check_env(outcome, read_fingerprint(folder), None)
            camera.deadline.suspend()
            check = _Comparison(slot, episode, camera)
            check.read(recorded, found.files, dict(outcome.spaces.policies))
            # An agent that comes back has a number of its own, within the env's episode.
            begun = [reset.episodes[0] for reset in found.log.resets if reset.episodes[0] <= episode]
            check.episode = begun[-1] if outcome.kind == "agents" else episode
            check.sub_env = camera.sub_env = sub_env
            replay = StepsReplay(env, check)
            outcome = replay.play(with_tasks(found.log, found.tasks), found.last_step, ends_in_last_call=False)
        if outcome:
            session.show_failure(env, outcome, f"The env no longer behaves as it did: it {outcome.summary}", options)
            return 1
    if difference := check.difference or replay.difference or check.missing:
        shown = " The video shows what it does now." * bool(camera.frames)
        raise Error(f"The env no longer behaves as it did: {difference}.{shown}")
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
        self._recorded: dict[Step, tuple[int, float, bool]] = {}
        self._rows, self._return = 0, 0.0
        self.difference = ""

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

    def _steps_in(self, rows: Rows) -> Iterator[tuple[Step, tuple[int, float, bool]]]:
        columns = rows.columns
        for row in np.flatnonzero((columns["slot"] == self._slot) & (columns["episode"] == self._episode)).tolist():
            obs = zlib.crc32(b"".join(leaf[row].tobytes() for leaf in rows.obs))
            step = int(columns["t"][row]), str(columns["agent"][row]) if "agent" in columns else ""
            yield step, (obs, float(columns["reward"][row]), bool(columns["terminated"][row]))

    def add_frame(self) -> None:
        self._camera.add_frame()

    def add_rows(self, rows: Rows) -> None:
        for step, now in sorted(self._steps_in(rows)):
            if then := self._recorded.pop(step, None):
                self._rows, self._return = self._rows + 1, self._return + now[1]
                if now != then and not self.difference:
                    what = next(name for name, one, other in zip(_COMPARED, now, then, strict=True) if one != other)
                    self.difference = f"{what} differs at {_in_words(step)}"

    @property
    def missing(self) -> str:
        return f"the episode no longer comes to {_in_words(min(self._recorded))}" if self._recorded else ""

    @property
    def summary(self) -> str:
        return f"{self._rows:,} rows, with a return of {self._return:.6g}"


def _in_words(step: Step) -> str:
    return f"step {step[0]:,} of the episode" + f", for agent {step[1]!r}" * bool(step[1])
