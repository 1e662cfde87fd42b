"""Many turns of the rollout loop at once, for plain envs in the worker's own thread.

There all envs are ready at every turn, so the loop's bookkeeping can wait and be done in bulk. On an env as cheap as
CartPole that is a third of the time. The table ends up as the loop would have left it, and a test holds them to that.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollmq.schemas.errors import Error
from rollmq.schemas.rows import MASK
from rollmq.workers.actor import Actor
from rollmq.workers.adapters import as_reward, end_code, reset_parts, step_parts
from rollmq.workers.host import Fault, fault
from rollmq.workers.instance import Instance
from rollmq.workers.kinds import Single
from rollmq.workers.pools import InlinePool
from rollmq.workers.pulse import RESET, SLOT, STEP
from rollmq.workers.table import VOID, flat_mask

MAX_TURNS = 128
MAX_NOISE = 1 << 17


def suits(actor: Actor, instances: Sequence[Instance]) -> bool:
    table = actor.table
    plain = table.plain[0] is not None and not table.mask.size and not table.layouts.info_keys
    return (
        plain
        and actor.simple
        and not actor.order.episodes
        and all(type(i) is Single and not i.script for i in instances)
    )


class Burst:
    def __init__(self, actor: Actor, instances: Sequence[Any], pool: InlinePool, room: int) -> None:
        self._actor, self._table, self._instances, self._pool = actor, actor.table, instances, pool
        self._picks = Single.gather(instances, 0)
        self._first_steps = [instance.step for instance in instances]
        most = min(room, MAX_NOISE // actor.table.actions.width) // len(instances)
        self._turns = max(min(MAX_TURNS, most, *(instance.until - instance.step for instance in instances)), 1)
        self._rewards: list[float] = []  # by turn, then instance; a place in this list is a cell
        self._ends: list[tuple[int, bytes, float, int]] = []  # episodes that ended: cell, obs, reward and how
        self._masks: list[tuple[int, Any]] = []  # by cell
        self._end_masks: list[tuple[int, Any]] = []
        self.failed: list[tuple[Any, Fault]] = []

    @property
    def steps(self) -> int:
        return len(self._rewards)

    def run(self, deadline: float) -> Error | None:
        """Returns the error that kept the policy from acting, if one did."""
        table, actor, pulse, ndarray = self._table, self._actor, self._pool.pulse, np.ndarray
        (dtype, shape), actions, rewards, cells = table.plain, table.actions, self._rewards, pulse.cells
        slots = [instance.slot for instance in self._instances]
        steps = [self._pool.hosts[slot].calls[STEP] for slot in slots]
        obs, seen, chosen, problem = table.obs[0][self._picks], [], [], None
        forward = actor.forward
        for noise in actor.noise_ahead(self._picks, self._turns):
            try:
                params = forward([obs])[0]
                action = actions.sample(params, noise, actor.squash)
            except Error as error:
                problem = error
                break
            raw: list[bytes] = []
            pulse.enter(STEP, slots[0])
            for cells[SLOT], step, one in zip(slots, steps, actions.each_for_env(action), strict=True):
                result = None
                try:
                    result = step(one)
                    value, reward, terminated, truncated, info = result
                    if (
                        not (terminated or truncated or (info and MASK in info))
                        and (type(value) is ndarray and value.dtype is dtype and value.shape == shape)
                        and (isinstance(reward, float) and -3e38 < reward < 3e38)
                    ):
                        raw.append(value.tobytes())
                        rewards.append(reward)
                        continue
                except (Exception, SystemExit) as error:
                    result = fault(error, "step") if result is None else result  # `_unusual` says what is wrong with it
                raw.append(self._unusual(result))
            obs = np.frombuffer(b"".join(raw), dtype).reshape(-1, *shape)
            seen.append(obs)
            chosen.append((params, *action))
            if self.failed or self._masks or self._end_masks or time.monotonic() > deadline:
                break
        pulse.leave()
        try:
            if seen:
                self._write(np.concatenate(seen), *map(np.concatenate, zip(*chosen, strict=True)))
        except Error as error:
            return error
        return problem

    def _unusual(self, result: Any) -> bytes:
        """Fills the next cell: with what a step returned, or with the first observation of the next episode."""
        cell, call = len(self._rewards), "step"
        turn, index = divmod(cell, len(self._instances))
        instance, (leaf,) = self._instances[index], self._table.layouts.obs.leaves
        instance.step = self._first_steps[index] + turn
        try:
            if type(result) is not Fault:
                obs, reward, terminated, truncated, info = step_parts(result)
                raw, reward, end = leaf.cast(obs).tobytes(), as_reward(reward), end_code(terminated, truncated)
                if end:
                    self._ends.append((cell, raw, reward, end))
                    if info:
                        self._keep_mask(self._end_masks, cell, info)
                    instance.step, instance.idle = instance.step + 1, [0]
                if end and instance.step < instance.until:
                    call = "reset"
                    self._pool.pulse.enter(RESET, instance.slot)
                    obs, info = reset_parts(
                        self._pool.hosts[instance.slot].calls[RESET](instance.apply(instance.next_reset()))
                    )
                    self._pool.pulse.enter(STEP, instance.slot)
                    raw, reward = leaf.cast(obs).tobytes(), 0.0
                if info:
                    self._keep_mask(self._masks, cell, info)
                self._rewards.append(reward)
                return raw
        except (Exception, SystemExit) as error:
            result = fault(error, call)
        in_reset = (
            {"task": instance.reset_task, "step": instance.step} if call == "reset" else {"step": instance.step + 1}
        )
        self.failed.append((instance, result._replace(**in_reset)))
        self._rewards.append(0.0)
        return leaf.empty().tobytes()

    def _keep_mask(self, masks: list[tuple[int, Any]], cell: int, info: Any) -> None:
        if self._table.mask_width and info.get(MASK) is not None:
            masks.append((cell, flat_mask(info[MASK], self._table.mask_width).copy()))

    def _write(self, obs: np.ndarray, params: np.ndarray, *actions: np.ndarray) -> None:
        table, count, cells = self._table, len(self._instances), len(obs)
        ended = np.array([end[0] for end in self._ends], np.intp)
        began = np.zeros((cells // count, count), np.bool_)
        began.flat[ended] = True
        first = table.meta[self._picks]
        step = first["step"] + np.arange(1, len(began) + 1)[:, None]
        origin = np.maximum.accumulate(np.where(began, step, first["step"] - first["t"]))
        origin_before = np.concatenate([(first["step"] - first["t"])[None], origin[:-1]]).ravel()

        # An ended episode's last entry goes just before its cell.
        places = np.arange(cells) + np.cumsum(began.ravel())
        source = np.repeat(np.arange(cells), 1 + began.ravel())
        table.reserve(len(source))
        span = slice(table.size, table.size + len(source))
        meta, places = table.meta[span], places + table.size
        table.words[span] = table.words[self._picks][source % count]
        meta["step"], meta["t"] = step.ravel()[source], (step - origin).ravel()[source]
        meta["episode"] += np.cumsum(began, axis=0).ravel()[source]
        meta["reward"], meta["summed"] = np.array(self._rewards)[source], 0
        table.obs[0][span] = obs[source]
        if len(ended):
            last, (_, raw, rewards, ends) = places[ended] - 1, zip(*self._ends, strict=True)
            table.meta["t"][last] = step.ravel()[ended] - origin_before[ended]
            table.meta["episode"][last] -= 1
            table.meta["reward"][last], table.meta["end"][last] = rewards, ends
            table.obs[0][last] = np.frombuffer(b"".join(raw), obs.dtype).reshape(-1, *obs.shape[1:])
        for cell, mask in self._masks:
            table.set_mask(places[cell], mask)
        for cell, mask in self._end_masks:
            table.set_mask(places[cell] - 1, mask)
        table.size = span.stop
        # After an order's last step no episode begins. Its cell stays as an entry that ends nothing and asks nothing.
        table.meta["end"][places[-count:][[bool(instance.idle) for instance in self._instances]]] = VOID
        for instance, *where in zip(
            self._instances, places[-count:].tolist(), step[-1].tolist(), origin[-1].tolist(), strict=True
        ):
            instance.stand_at(*where)
        self._actor.note(np.concatenate([self._picks, places[:-count]]), params, list(actions))
