"""Replays one env in the calling process, by the same code with which a worker restores a lost one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import Rows
from rollmq.schemas.wire.orders import Lease, LogSegment, Order, Position, Reset, Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.schemas.wire.step_messages import Answer, Entry, Replay
from rollmq.workers.envs.adapter import EnvSpec
from rollmq.workers.envs.factory import Factory
from rollmq.workers.envs.handle import EnvFailure, EnvHandle, EnvObserver
from rollmq.workers.envs.pools import InlinePool
from rollmq.workers.rollout.instance import Instance, State
from rollmq.workers.rollout.loop import Rollout
from rollmq.workers.rollout.row_builder import build_rows
from rollmq.workers.rollout.timestep_writers import BatchedWriter
from rollmq.workers.stepping.replay import POOL_CALLS, repeat
from rollmq.workers.supervision.watchdog import BUILD, RESET, STEP, Watchdog

Caller = Callable[[Callable[[Any], Any], Any], Any]  # it is given a call of the env and its argument, and makes it


def call_plainly(call: Callable[[Any], Any], argument: Any) -> Any:
    return call(argument)


class ForegroundEnv(InlinePool, EnvObserver):
    """A pool of one env, which stays open after a failure, and keeps the exception for a debugger."""

    def __init__(self, factory: Factory, slot: int, spec: RunSpec) -> None:
        spec = replace(spec, concurrency="none", recycle_steps=0, record=False, ranks=1, rank=0)
        super().__init__(factory, spec, Watchdog())
        self.slot, self.spec = slot, spec
        self.env: Any = None
        self.error: BaseException | None = None
        self.is_last: Callable[[int], bool] = lambda call: False  # of the call that is about to be made
        self.before_call: Callable[[], None] = lambda: None
        self.last_caller: Caller = call_plainly
        self.last_call: int | None = None
        self._handle = self.envs[slot] = EnvHandle(factory, slot, spec, self)
        self._watch(self._handle.calls, BUILD)

    def built(self, slot: int, env: Any, calls: list[Any], replayable: bool, seconds: float) -> None:
        self.env = env
        for call in range(RESET, len(calls)):
            self._watch(calls, call)

    def _watch(self, calls: list[Any], call: int) -> None:
        function = calls[call]

        def watched(argument: Any) -> Any:
            self.before_call()
            self.last_call = call
            try:
                return (self.last_caller if self.is_last(call) else call_plainly)(function, argument)
            except (Exception, SystemExit) as error:
                self.error = error
                raise

        calls[call] = watched

    def call(self, call: int, argument: Any = None) -> Any:
        """Its result, or an EnvFailure."""
        ((_, result),) = self._run(call, [(self, argument)])
        return result

    def close(self, slots: Iterable[int]) -> None:
        pass

    def close_env(self) -> None:
        self._handle.close()


class Filming:
    """Which episode to show, and where its frames and rows go. This one shows nothing."""

    sub_env = 0
    episode: int | None = None  # the replay ends with this one

    def add_frame(self) -> None:
        pass

    def add_rows(self, rows: Rows) -> None:
        pass


class StepsReplay(Rollout):
    """The rollout loop with one lease, which stops at the end of its replay."""

    def __init__(self, env: ForegroundEnv, filming: Filming) -> None:
        super().__init__(env.spec, env)
        self._env, self._filming = env, filming
        self._last_reset: Reset | None = None
        self.difference = ""  # from the original, which made it stop early
        self.reached_episode = False

    def play(self, log: LogSegment, last_step: int, ends_in_last_call: bool) -> EnvFailure | None:
        env, position = self._env, Position(last_step, log.resets[0].step, running=True)
        self.leases.open([Lease(env.slot, 1, position, (log,))])
        self.run(0)
        if instance := self.leases.by_slot.get(env.slot):
            instance.writer.env_spec = replace(instance.writer.env_spec, replayable=True)  # the user has said so
            env.is_last = lambda call: ends_in_last_call and _is_last(instance, call)
            env.last_call = None
            try:
                self.begin(Order(0, steps=1), {})
            except ValueError:
                raise UsageError("The logged actions do not fit this env's action space. Name the run's env.") from None
        while instance and self.working:
            self.run(0.1)
            if instance.state in (State.READY, State.IDLE):
                self._pass_on_rows(instance)
        if failure := self.leases.failures.get(env.slot):
            return EnvFailure(failure.kind, failure.summary, failure.traceback, step=failure.step)
        return None

    def _pass_on_rows(self, instance: Instance) -> None:
        views = self.leases.views([instance])
        for view in views:
            ordered, has_outcome = view.by_trajectory, view.has_outcome
            if self.reached_episode and has_outcome.any():
                self._filming.add_rows(build_rows(view.buffer, ordered[has_outcome], ordered[1:][has_outcome[:-1]]))
        self.leases.retire_timesteps(views)

    def advance_all(self, instances: list[Instance]) -> None:
        """It is called whenever the result of a call has been written."""
        instance, filming, reset = self.leases.by_slot.get(self._env.slot), self._filming, self._last_reset
        call, self._env.last_call = self._env.last_call, None
        if instance and reset and filming.episode is not None and call in (RESET, STEP):
            # A vector env may begin episodes by itself, and an agent that comes back takes a number too.
            batched = isinstance(instance.writer, BatchedWriter)
            episode = instance.writer.episodes[filming.sub_env] if batched else reset.episodes[0]
            if episode > filming.episode:
                self.finish_replay(instance)
                return
            if episode == filming.episode and (call == STEP or filming.sub_env in reset.sub_envs):
                self.reached_episode = True
                filming.add_frame()
        super().advance_all(instances)

    def send_reset(self, instance: Instance, reset: Reset) -> None:
        if not (reset.seeded or set(reset.sub_envs) <= set(instance.writer.needs_reset)):  # only a seeded one cuts
            self.finish_replay(instance, f"an episode no longer ends at step {reset.step}")
        elif self.reached_episode and self._filming.sub_env in reset.sub_envs:
            self.finish_replay(instance)
        else:
            self._last_reset = reset
            super().send_reset(instance, reset)

    def finish_replay(self, instance: Instance, difference: str = "") -> None:
        self.difference = difference
        self.leases.move(instance, State.IDLE)


def with_tasks(log: LogSegment, tasks: Mapping[int, Task] | Sequence[Task]) -> LogSegment:
    """Puts the tasks in place of their indices."""
    return replace(log, resets=tuple(replace(reset, tasks=reset.whole_tasks(tasks)) for reset in log.resets))


def _is_last(instance: Instance, call: int) -> bool:
    steps_left = instance.history.position.step - instance.writer.step
    return bool(instance.replay and not instance.replay.resets and steps_left == (call == STEP))


def replay_calls(
    env: ForegroundEnv, env_spec: EnvSpec, replay: Replay, last: Entry | None, filming: Filming
) -> EnvFailure | str:
    """For an env of a vector env. Returns the failure, or else how it differed from the original, if it did."""
    resets_left = sum(entry.kind == "reset" for episode in replay.episodes for entry in episode.entries)
    resets_left += sum(entry.kind == "reset" for entry in replay.prelude)
    calls, result = repeat(replay, Answer(env.slot, 0, []), env_spec), None
    try:
        while True:
            call, argument = calls.send(result)
            if isinstance(result := env.call(call, argument), EnvFailure):
                return result
            resets_left -= call == RESET
            if not resets_left and call in (RESET, STEP):
                filming.add_frame()
    except StopIteration as ended:
        if ended.value.remark or not last:
            return ended.value.remark
    env.is_last = lambda call: True
    result = env.call(POOL_CALLS[last.kind], (last.kind, last.argument, last.generator))
    return result if isinstance(result, EnvFailure) else ""
