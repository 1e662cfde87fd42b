"""`rollmq replay FILE`: repeats the calls of a crash file, up to the one that failed."""

import json
from pathlib import Path

from rollmq._replay import session
from rollmq._replay.options import Options
from rollmq._replay.session import Camera, say
from rollmq.learner.recovery import crash_file
from rollmq.learner.recovery.crash_file import Crash, Steps
from rollmq.learner.recovery.crash_folder import UNNAMED_ENV, replay_command, signing_key
from rollmq.learner.storage.file_io import read_bytes
from rollmq.schemas.errors import Error, UsageError, printable
from rollmq.schemas.wire.orders import LogSegment
from rollmq.schemas.wire.wrapper_calls import same_wrappers, wrapper_flags
from rollmq.workers.envs.handle import EnvFailure
from rollmq.workers.foreground_replay import ForegroundEnv, StepsReplay, replay_calls, with_tasks
from rollmq.workers.inference.noise import episode_seed


def replay_crash(path: Path, options: Options) -> int:
    """Returns 1 if the env fails, and 0 if it makes every call."""
    crash, signed = crash_file.decode(read_bytes(path, crash_file.MAX_FILE_BYTES), signing_key(), str(path))
    name, wrappers = _code_to_import(path, crash, signed, options)
    session.require_yes(crash.replayable, crash.spec, options)
    where = "the run's evaluation" if crash.spec.first_slot else "the run"
    when = f"{'at' if crash.complete else 'after'} step {crash.step:,}"
    say(f"In {where}, the env of slot {crash.slot} on {crash.host:.100}, {when}, {crash.summary:.1000}")
    if crash.kind == "crashed" and "--step-timeout" in crash.summary and not options.pdb:
        say(f"A call that takes over {crash.spec.step_timeout:g} s is ended. Ctrl-C shows sooner where it is.")
    with session.opened(name, wrappers, crash.slot, crash.spec, options) as (env, camera):
        if options.pdb and crash.kind != "raised":  # which leaves no exception to look at afterwards
            env.last_caller = session.call_in_debugger
        try:
            outcome = _repeat(crash, env, camera, options)
        except session.Quit:
            return 1
        if isinstance(outcome, EnvFailure):
            session.show_failure(env, outcome, _verdict(crash, outcome), options)
            return 1
    if outcome:
        raise Error(f"The env no longer behaves as it did in the run, so the replay has stopped: {outcome}.")
    if crash.complete:
        say("The env made every call without a failure. It has been mended, or the cause is not in its calls.")
    else:
        say("The env made every call that the file has. Those just before the failure were lost with the worker.")
    return 0


def _code_to_import(path: Path, crash: Crash, signed: bool, options: Options) -> tuple[str, tuple[str, ...]]:
    """Importing runs code, and a factory is any function, so a stranger's file must choose neither."""
    if (options.env or crash.env) in ("", UNNAMED_ENV):
        known_as = f" Its workers knew it as {crash.fingerprint.name:.200}." * bool(crash.fingerprint.name)
        advice = f"Give it in place of {UNNAMED_ENV}: {replay_command(path, crash, signed)}"
        raise UsageError(printable(f"The run's env had no name to import it by.{known_as} {advice}"))
    if signed:
        return options.env or crash.env, options.wrappers or crash.spec.wrappers
    arguments = f"{json.dumps(crash.spec.env_args):.2000}" if crash.spec.env_args else ""
    if not options.env:
        calls = f" and call the env with {arguments}" * bool(arguments)
        raise UsageError(
            printable(
                f"{path} was not written by this user on this machine, or has been edited, so it may not choose the "
                f"code to run. To import what it names{calls}, if you trust that, or else with your own ENV:\n"
                f"{replay_command(path, crash, signed).replace(chr(10), '?'):.4000}"
            )
        )
    if not same_wrappers(crash.spec.wrappers, options.wrappers):
        wanted = f"{wrapper_flags(crash.spec.wrappers):.2000}" or "no --wrapper"
        raise UsageError(printable(f"Only the wrappers that you name are imported, and the run had {wanted}"))
    if arguments:
        say(f"The env's arguments are {arguments}")
    return options.env, options.wrappers


def _repeat(crash: Crash, env: ForegroundEnv, camera: Camera, options: Options) -> EnvFailure | str:
    """Returns the failure, or else how the env differed from the run's, if it did."""
    env.is_last = lambda call: crash.complete and not (crash.steps or crash.calls)
    if isinstance(env_spec := session.build(env, crash.fingerprint, crash.spaces, options), EnvFailure):
        return env_spec
    if crash.calls:
        return replay_calls(env, env_spec, crash.calls.replay, crash.calls.last, camera)
    if not crash.steps:
        return ""
    log = with_tasks(crash.steps.log, crash.steps.tasks)
    _announce(crash, crash.steps, log)
    if crash.spec.instance_size == 1:
        camera.episode = log.resets[-1].episodes[0]
    elif options.video:
        raise UsageError("A crash file does not tell which of an env's sub-envs failed. Leave out --video.")
    replay = StepsReplay(env, camera)
    return replay.play(log, crash.steps.last_step, ends_in_last_call=crash.complete) or replay.difference


def _announce(crash: Crash, steps: Steps, log: LogSegment) -> None:
    first = log.resets[0]
    seed = episode_seed(crash.spec.seed, crash.slot, first.episodes[0])
    say(f"Repeating {steps.last_step - first.step:,} steps, from episode {first.episodes[0]:,} with seed {seed}.")


def _verdict(crash: Crash, failure: EnvFailure) -> str:
    when = "" if failure.step is None else f" at step {failure.step:,}"
    if failure.step not in (None, crash.step) or _without_message(failure.summary) != _without_message(crash.summary):
        how = f"differently{when}"
    elif failure.summary == crash.summary:
        how = f"in the same way{when}"
    else:  # as when it has an address or a time
        how = f"in the same call{when}, with another message"
    return f"It failed {how}: it {failure.summary}"


def _without_message(summary: str) -> str:
    return summary.partition(":")[0]
