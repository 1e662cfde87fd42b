"""Repeats a lost env's logged calls on a fresh one, and checks each episode against its checksum."""

from collections.abc import Generator
from typing import Any

from rollmq.schemas.fingerprint import listed
from rollmq.schemas.wire import plain_values
from rollmq.schemas.wire.step_messages import Answer, Episode, Outcome, Replay
from rollmq.workers.envs.adapter import EnvSpec
from rollmq.workers.envs.handle import EnvFailure
from rollmq.workers.supervision.watchdog import ACCESS, BUILD, RESET, STEP

POOL_CALLS = {"reset": RESET, "step": STEP, "autostep": STEP, "access": ACCESS}


def count_steps(replay: Replay) -> int:
    return sum(POOL_CALLS[entry.kind] == STEP for episode in replay.episodes for entry in episode.entries)


def repeat(replay: Replay, answer: Answer, env_spec: EnvSpec) -> Generator[tuple[int, Any], Any, Answer | EnvFailure]:
    """Yields calls for the pool, and is sent their results.

    The answer's `remark` says how the replay differed, if it did. Its `value` lists the env's attributes that count
    across episodes, if the replay has skipped steps and so has set them back.
    """
    if isinstance(built := (yield BUILD, None), EnvFailure):
        return built
    numbers = b""
    for number, episode in enumerate([Episode(replay.prelude, 0), *replay.episodes]):
        checksum = 0
        for entry in episode.entries:
            result = yield POOL_CALLS[entry.kind], (entry.kind, replay.argument_of(entry), entry.generator)
            if isinstance(result, EnvFailure):
                if result.kind == "crashed" or not replay.episodes:
                    return result
                answer.remark = f"it {result.summary}"
                return answer
            for fields in result[0]:
                outcome = Outcome(*fields)
                checksum = outcome.checksum
                numbers = outcome.numbers if entry.kind == "reset" else numbers
        if number and checksum != episode.checksum:
            answer.remark = "its observations or rewards differed"
            return answer
    if replay.skips_steps and (names := {*env_spec.counters, *_differing(numbers, replay.episodes[-1].numbers)}):
        answer.value = plain_values.encode(listed([f"self.{name}" for name in sorted(names)]))
    return answer


def _differing(ours: bytes, theirs: bytes) -> set[str]:
    return {name for name, _ in _pairs(ours) ^ _pairs(theirs)}


def _pairs(numbers: bytes) -> set[tuple[str, str]]:
    return set(plain_values.decode(numbers).items()) if numbers else set()
