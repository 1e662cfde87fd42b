"""Answers the learner's requests with the envs that a worker has leased. It knows no socket."""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from rollmq.schemas.errors import Error
from rollmq.schemas.wire import step_messages
from rollmq.schemas.wire.messages import MAX_MESSAGE_BYTES, Failure, Restore
from rollmq.schemas.wire.orders import Lease
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.schemas.wire.step_messages import Answer, Reply, Request
from rollmq.workers.envs.handle import EnvFailure, failure_of
from rollmq.workers.envs.pools import Pool
from rollmq.workers.leased_envs import LeasedEnvs
from rollmq.workers.stepping.replay import POOL_CALLS, count_steps, repeat
from rollmq.workers.supervision.watchdog import BUILD, STEP


@dataclass(eq=False)
class _Env:
    slot: int
    token: int
    step: int
    used: bool = False
    replay: Generator[tuple[int, Any], Any, Answer | EnvFailure] | None = None
    replayed: int = 0  # steps, of `to_replay`
    to_replay: int = 0


class StepServer(LeasedEnvs):
    def __init__(self, spec: RunSpec, pool: Pool) -> None:
        super().__init__(spec, pool)
        self.steps = 0
        self.inexact_causes: tuple[str, ...] = ()
        self._envs: dict[int, _Env] = {}
        self._unbuilt: set[_Env] = set()
        self._owing: set[_Env] = set()
        self._under_way: Reply | None = None
        self._last_number, self._last_reply = 0, b""

    @property
    def building(self) -> bool:
        return bool(self._unbuilt)

    @property
    def answering(self) -> bool:
        return self._under_way is not None

    # Leases.

    def open(self, leases: Sequence[Lease]) -> None:
        self.drop([lease.slot for lease in leases])
        if not self.building:
            self._building_since = time.monotonic()
        for lease in leases:
            env = self._envs[lease.slot] = _Env(lease.slot, lease.token, lease.position.step)
            self._unbuilt.add(env)
            self._pool.submit(BUILD, [(env, None)])

    def drop(self, slots: list[int]) -> None:
        for slot in slots:
            self.failures.pop(slot, None)
            if env := self._envs.pop(slot, None):
                self.build_seconds.pop(env.token, None)
                self._unbuilt.discard(env)
                self._owing.discard(env)
        self._pool.close(slots)

    def close(self) -> None:
        self.drop(list(self._envs))

    def inspect(self) -> None:
        """Looks for state that the envs share. That may play further envs, so it is done between requests."""
        self.free_replaced_envs()
        self.inexact_causes, refusal = self._pool.inspect(())
        for env in list(self._envs.values()) if refusal else ():
            self._fail(env, EnvFailure("invalid", refusal))

    def _restores(self) -> list[Restore]:
        return [Restore(env.slot, env.replayed, env.to_replay) for env in self._owing if env.replay and env.to_replay]

    def _fail(self, env: _Env, failure: EnvFailure) -> None:
        self.drop([env.slot])
        step = env.step + env.used
        self.failures[env.slot] = Failure(
            env.slot, env.token, step, failure.kind, failure.summary, failure.traceback, call=failure.call
        )

    # Requests.

    def take(self, request: Request) -> bytes | None:
        """Begins a request that is new. For a repeat of the last one, it returns the reply again."""
        if request.number <= self._last_number or self.answering:
            return self._last_reply if request.number == self._last_number and not self.answering else None
        self._last_number, self._under_way = request.number, Reply(request.incarnation, request.number, [])
        for call in request.calls:
            env = self._envs.get(call.slot)
            if not env or env.token != call.token or env in self._unbuilt or env in self._owing:
                continue
            self._owing.add(env)
            if call.kind == "restore":
                self._restore(env, call.argument)
            else:
                self._pool.submit(POOL_CALLS[call.kind], [(env, (call.kind, call.argument, b""))])
            env.used = True
        return None

    def _restore(self, env: _Env, argument: bytes) -> None:
        assert self.env_spec
        replay = step_messages.decode_replay(argument)
        if env.used:  # by a replay that differed, or it is being recycled
            self._pool.close([env.slot])
        env.step, env.replay = replay.step, repeat(replay, Answer(env.slot, env.token, []), self.env_spec)
        env.replayed, env.to_replay = 0, count_steps(replay)
        call, first = next(env.replay)
        self._pool.submit(call, [(env, first)])

    def advance(self, wait: float) -> bytes | None:
        """Takes the results that are ready. Returns the reply when the last has come."""
        failures = []
        for call, results in self._pool.results(wait) if self._owing or self._unbuilt else ():
            for env, result in results:
                if failure := self._take_result(call, env, result):
                    failures.append((env, failure))
        for env, failure in failures:
            self._fail(env, failure)
        if self._owing or not self._under_way:
            return None
        reply, self._under_way = self._under_way, None
        self._last_reply = self._encoded(reply)
        return self._last_reply

    def _take_result(self, call: int, env: _Env, result: Any) -> EnvFailure | None:
        if env.replay:
            if call == BUILD and self._spec.recycle_steps:
                self._note_rebuilt()
            env.replayed += call == STEP
            self.replayed_steps += call == STEP
            try:
                next_call, argument = env.replay.send(result)
                self._pool.submit(next_call, [(env, argument)])
                return None
            except StopIteration as ended:
                env.replay, result = None, ended.value
        elif not isinstance(result, EnvFailure):
            if call == BUILD:
                return self._finish_build(env, result)
            result = Answer(env.slot, env.token, *result)
            env.step += call == STEP
            self.steps += call == STEP
        if isinstance(result, EnvFailure):
            return result
        assert self._under_way
        self._owing.remove(env)
        self._under_way.answers.append(result)
        return None

    def _finish_build(self, env: _Env, env_spec: Any) -> EnvFailure | None:
        try:
            self._check_built(env_spec)
        except Error as error:
            return failure_of(error, "build")
        self._unbuilt.remove(env)
        self._note_ready(env.token)
        return None

    def _encoded(self, reply: Reply) -> bytes:
        if len(data := step_messages.encode(reply)) <= MAX_MESSAGE_BYTES:
            return data
        size = f"{len(data):,} bytes together with the other envs of its worker, and the limit is {MAX_MESSAGE_BYTES:,}"
        for env in filter(None, [self._envs.get(answer.slot) for answer in reply.answers]):
            self._fail(env, EnvFailure("invalid", f"returned {size}. Use more workers"))
        return step_messages.encode(Reply(reply.incarnation, reply.number, []))
