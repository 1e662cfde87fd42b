"""Many turns of the rollout loop at once, for plain single-agent envs in the worker's own thread.

There every env is ready at every turn, so compiled code can step them and write their ordinary results into the buffer.
Any other result, such as an episode's end, goes through the instance's own writer and resets, as it does in the loop.
A test holds the two paths to the same bytes.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollmq.native import kernels_version
from rollmq.schemas.errors import Error
from rollmq.schemas.rows import MASK
from rollmq.workers.envs.adapter import NUMBERS
from rollmq.workers.envs.handle import EnvFailure, failure_of
from rollmq.workers.envs.pools import InlinePool
from rollmq.workers.rollout.action_selection import ActionSelector
from rollmq.workers.rollout.instance import Instance
from rollmq.workers.rollout.timestep_writers import SingleAgentWriter
from rollmq.workers.supervision.watchdog import RESET, SLOT, STEP

if HAS_KERNELS := bool(kernels_version()):
    from rollmq.native._kernels import all_finite, step_envs

MAX_TURNS = 128
MAX_NOISE_VALUES = 1 << 17


def can_take_fast_path(selector: ActionSelector, instances: Sequence[Instance]) -> bool:
    buffer, runner = selector.buffer, selector.runner
    return (
        HAS_KERNELS
        and buffer.plain_obs[0] is not None
        and not (buffer.mask.size or buffer.layouts.info_keys or selector.order.episodes or runner.state_width)
        and all(key.reduction == "last" for key in buffer.layouts.episode_keys)
        and len(runner.networks) == 1
        and all(type(instance.writer) is SingleAgentWriter and not instance.replay for instance in instances)
    )


class FastPath:
    """In each turn every instance makes one step."""

    def __init__(self, selector: ActionSelector, instances: Sequence[Instance], pool: InlinePool) -> None:
        self._selector, self._buffer, self._instances, self._pool = selector, selector.buffer, instances, pool
        self._pending = SingleAgentWriter.gather([instance.writer for instance in instances], 0).astype(np.int64)
        self._first_steps = [instance.writer.step for instance in instances]
        slots = [instance.slot for instance in instances]
        env_steps, cell = [pool.envs[slot].calls[STEP] for slot in slots], pool.watchdog.cells[SLOT : SLOT + 1]
        self._envs = env_steps, np.array(slots, np.int64), cell, self._pending
        leaf = self._buffer.layouts.obs.leaves[0]
        self._surely_usable = all_finite if leaf.dtype.char in "fd" else lambda obs: not leaf.may_be_unusable(obs)
        self._ordinary = np.ndarray, leaf.dtype, NUMBERS, MASK
        self._turns_done = 0
        self._must_stop = False  # at the end of this turn, because an env has failed or needs a closer look
        self.failures: dict[Instance, EnvFailure] = {}

    @property
    def steps(self) -> int:
        return self._turns_done * len(self._instances)

    def run(self, deadline: float, max_steps: int) -> Error | None:
        """Returns the error that kept the policy from acting, if there was one."""
        buffer, pending = self._buffer, self._pending
        choose, deterministic = self._selector.runner.choose, self._selector.order.deterministic
        each_for_env = buffer.layouts.env_action.each_for_env
        obs = buffer.obs[0].take(pending, 0)
        acted_on, choices, policy_error = [], [], None
        for noise in self._selector.noise_ahead(pending, self._turns(max_steps)):
            try:
                choices.append(choose([obs], noise, deterministic))
            except Error as error:
                policy_error = error
                break
            acted_on.append(pending.copy())
            self._step_all(each_for_env(choices[-1].actions))
            obs = buffer.obs[0].take(pending, 0)
            if self._must_stop or not self._surely_usable(obs) or time.monotonic() > deadline:
                break
        self._pool.watchdog.leave()
        if choices:
            actions = [np.concatenate(leaf) for leaf in zip(*(choice.actions for choice in choices), strict=True)]
            buffer.set_actions(np.concatenate(acted_on), actions, np.concatenate([one.params for one in choices]))
            self._update_writers()
        return policy_error

    def _turns(self, max_steps: int) -> int:
        max_steps = min(max_steps, MAX_NOISE_VALUES // self._buffer.layouts.action.params_width)
        steps_left = min(instance.quota.stop_step - instance.writer.step for instance in self._instances)
        return max(min(MAX_TURNS, max_steps // len(self._instances), steps_left), 1)

    def _step_all(self, actions: list[Any]) -> None:
        buffer, count, first = self._buffer, len(actions), 0
        self._pool.watchdog.enter(STEP, self._instances[0].slot)
        while first < count:
            buffer.reserve(count - first)
            index, result, raised = step_envs(
                self._ordinary,
                self._envs,
                buffer.integers,
                buffer.meta["reward"],
                buffer.obs[0],
                buffer.size,
                actions,
                first,
            )
            buffer.size += index - first
            if index < count:
                self._add_irregular_step(index, result, raised)
            first = index + 1
        self._turns_done += 1

    def _add_irregular_step(self, index: int, result: Any, raised: bool) -> None:
        buffer, instance = self._buffer, self._instances[index]
        instance.writer.step = self._first_steps[index] + self._turns_done
        if failure := failure_of(result, "step") if raised else self._write_and_reset(instance, result):
            self.failures[instance] = failure
        if failure or buffer.mask.size:
            self._must_stop = True
        self._pending[index] = buffer.size - 1

    def _write_and_reset(self, instance: Instance, result: Any) -> EnvFailure | None:
        writer, watchdog = instance.writer, self._pool.watchdog
        try:
            writer.add_step(result)
        except (Exception, SystemExit) as error:
            return failure_of(error, "step")
        if writer.needs_reset and not self._surely_usable(self._buffer.obs[0][self._buffer.size - 1, ...]):
            self._must_stop = True  # an episode's last observation is not among those of the turn
        elif writer.needs_reset and instance.recycling_due:
            self._must_stop = True  # the general loop builds it anew
        elif writer.needs_reset and writer.step < instance.quota.stop_step:
            watchdog.enter(RESET, instance.slot)
            try:
                env_reset = self._pool.envs[instance.slot].calls[RESET]
                writer.add_reset(env_reset(instance.start_reset(instance.next_reset())))
            except (Exception, SystemExit) as error:
                return instance.failed_reset(failure_of(error, "reset"))
            finally:
                watchdog.enter(STEP, instance.slot)
        return None

    def _update_writers(self) -> None:
        """Those whose last step was an ordinary one have not heard of it."""
        for instance, first_step, timestep in zip(
            self._instances, self._first_steps, self._pending.tolist(), strict=True
        ):
            if instance.writer.step < first_step + self._turns_done and instance not in self.failures:
                assert isinstance(instance.writer, SingleAgentWriter)
                instance.writer.skip_to(first_step + self._turns_done, timestep)
