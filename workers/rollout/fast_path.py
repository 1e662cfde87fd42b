"""Many turns of the rollout loop at once, for plain single-agent envs in the worker's own thread.

There every env is ready at every turn, so ordinary steps can be kept in lists and written to the buffer in bulk. On an
env as cheap as CartPole that saves a third of the time. Any other result, such as an episode's end, goes through the
instance's own writer and resets, as it does in the loop. A test holds the two paths to the same bytes.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollmq.schemas.errors import Error
from rollmq.schemas.rows import MASK
from rollmq.workers.envs.handle import EnvFailure, failure_of
from rollmq.workers.envs.pools import InlinePool
from rollmq.workers.inference.policy_runner import Choice
from rollmq.workers.rollout.action_selection import ActionSelector
from rollmq.workers.rollout.instance import Instance
from rollmq.workers.rollout.timestep_writers import SingleAgentWriter
from rollmq.workers.supervision.watchdog import RESET, SLOT, STEP

MAX_TURNS = 128
MAX_NOISE_VALUES = 1 << 17


def can_take_fast_path(selector: ActionSelector, instances: Sequence[Instance]) -> bool:
    buffer, runner = selector.buffer, selector.runner
    return (
        buffer.plain_obs[0] is not None
        and not (buffer.mask.size or buffer.layouts.info_keys or selector.order.episodes or runner.state_width)
        and len(runner.networks) == 1
        and all(type(instance.writer) is SingleAgentWriter and not instance.replay for instance in instances)
    )


class FastPath:
    """In each turn every instance makes one step. A step's number is `turn * len(instances) + its instance's index`."""

    def __init__(self, selector: ActionSelector, instances: Sequence[Instance], pool: InlinePool) -> None:
        self._selector, self._buffer, self._instances, self._pool = selector, selector.buffer, instances, pool
        self._first_timesteps = SingleAgentWriter.gather([instance.writer for instance in instances], 0)
        self._first_steps = [instance.writer.step for instance in instances]
        self._leaf = self._buffer.layouts.obs.leaves[0]
        self._first_index = self._buffer.size
        self._rewards: list[float] = []  # by step number
        self._steps_with_room = 0  # the first so many have their place in the buffer
        # For each step that went through its instance's writer, the last timestep that it added.
        self._irregular: dict[int, int] = {}
        self._must_stop = False  # at the end of this turn, because an env has failed or needs a closer look
        self.failures: dict[Instance, EnvFailure] = {}

    @property
    def steps(self) -> int:
        return len(self._rewards)

    def run(self, deadline: float, max_steps: int) -> Error | None:
        """Returns the error that kept the policy from acting, if there was one."""
        # The inner loop is the hottest code of a worker, so all that it needs is in local variables.
        buffer, watchdog, rewards, ndarray = self._buffer, self._pool.watchdog, self._rewards, np.ndarray
        (dtype, shape), cells = buffer.plain_obs, watchdog.cells
        choose, deterministic = self._selector.runner.choose, self._selector.order.deterministic
        each_for_env, may_be_unusable = buffer.layouts.env_action.each_for_env, self._leaf.may_be_unusable
        slots = [instance.slot for instance in self._instances]
        env_steps = [self._pool.envs[slot].calls[STEP] for slot in slots]

        obs = buffer.obs[0][self._first_timesteps]
        observations, choices, policy_error = [], [], None
        for noise in self._selector.noise_ahead(self._first_timesteps, self._turns(max_steps)):
            try:
                choice = choose([obs], noise, deterministic)
            except Error as error:
                policy_error = error
                break
            raw_obs: list[bytes] = []
            watchdog.enter(STEP, slots[0])
            # Assigning to the cell tells the watchdog whose call is under way.
            for cells[SLOT], env_step, action in zip(slots, env_steps, each_for_env(choice.actions)):  # noqa: B905
                result = None
                try:
                    result = env_step(action)
                    value, reward, terminated, truncated, info = result
                    if (
                        not (terminated or truncated or (info and MASK in info))
                        and (type(value) is ndarray and value.dtype is dtype and value.shape == shape)
                        and (isinstance(reward, float) and -3e38 < reward < 3e38)
                    ):
                        raw_obs.append(value.tobytes())
                        rewards.append(reward)
                        continue
                except (Exception, SystemExit) as error:
                    if result is None:  # otherwise the writer says what is wrong with it
                        result = failure_of(error, "step")
                raw_obs.append(self._add_irregular_step(result))
            obs = ndarray(obs.shape, dtype, b"".join(raw_obs))
            observations.append(obs)
            choices.append(choice)
            if self._must_stop or may_be_unusable(obs) or time.monotonic() > deadline:
                break
        watchdog.leave()
        if choices:
            self._write(np.concatenate(observations), choices)
        return policy_error

    def _turns(self, max_steps: int) -> int:
        max_steps = min(max_steps, MAX_NOISE_VALUES // self._buffer.layouts.action.params_width)
        steps_left = min(instance.quota.stop_step - instance.writer.step for instance in self._instances)
        return max(min(MAX_TURNS, max_steps // len(self._instances), steps_left), 1)

    def _add_irregular_step(self, result: Any) -> bytes:
        """Hands a result to its instance's writer, and returns the observation to act on next."""
        buffer, number = self._buffer, len(self._rewards)
        turn, index = divmod(number, len(self._instances))
        instance = self._instances[index]
        buffer.skip(number - self._steps_with_room)  # so that timesteps stay in the order of their arrival
        instance.writer.step = self._first_steps[index] + turn
        failure = result if type(result) is EnvFailure else self._write_and_reset(instance, result)
        if failure:
            self.failures[instance] = failure
        if failure or buffer.mask.size:
            self._must_stop = True
        self._steps_with_room, self._irregular[number] = number + 1, buffer.size - 1
        self._rewards.append(0.0)
        return buffer.obs[0][buffer.size - 1].tobytes()

    def _write_and_reset(self, instance: Instance, result: Any) -> EnvFailure | None:
        writer, watchdog = instance.writer, self._pool.watchdog
        try:
            writer.add_step(result)
        except (Exception, SystemExit) as error:
            return failure_of(error, "step")
        if writer.needs_reset and self._leaf.may_be_unusable(self._buffer.obs[0][self._buffer.size - 1]):
            self._must_stop = True  # an episode's last observation is not among those of the turn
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

    def _write(self, obs: np.ndarray, choices: list[Choice]) -> None:
        """Writes the ordinary steps' timesteps, and the actions of all steps."""
        buffer, count, numbers = self._buffer, len(self._instances), np.arange(self.steps)
        buffer.skip(self.steps - self._steps_with_room)
        written = np.full(self.steps, -1)
        written[list(self._irregular)] = list(self._irregular.values())
        ordinary = written < 0

        # An ordinary step's timestep comes right after that of the step before it.
        last_written = np.maximum.accumulate(np.where(ordinary, -1, numbers))
        timesteps = np.where(last_written < 0, self._first_index - 1, written[last_written]) + numbers - last_written
        # Its episode is that of its instance's last timestep that the writer added.
        by_turn = np.vstack([self._first_timesteps, written.reshape(-1, count)])
        earlier = np.maximum.accumulate(by_turn)[1:].ravel()[ordinary]
        steps = (self._first_steps + np.arange(1, len(choices) + 1)[:, None]).ravel()
        steps_later = steps[ordinary] - buffer.meta["step"][earlier]
        buffer.fill_after(timesteps[ordinary], earlier, steps_later, np.array(self._rewards)[ordinary])
        buffer.obs[0][timesteps[ordinary]] = obs[ordinary]

        # The failure of an instance ends the run after that turn, so its timestep is never acted on.
        acted_on = np.concatenate([self._first_timesteps, timesteps[:-count]])
        actions = [np.concatenate(leaf) for leaf in zip(*(choice.actions for choice in choices), strict=True)]
        buffer.set_actions(acted_on, actions, np.concatenate([choice.params for choice in choices]))
        last = zip(ordinary[-count:].tolist(), steps[-count:].tolist(), timesteps[-count:].tolist(), strict=True)
        for instance, (was_ordinary, step, timestep) in zip(self._instances, last, strict=True):
            if was_ordinary:
                assert isinstance(instance.writer, SingleAgentWriter)
                instance.writer.skip_to(step, timestep)
