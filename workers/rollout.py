"""The one rollout loop: send actions, take whichever envs are ready, and meet only at an order's end."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np

from rollmq.schemas.errors import Error, SpaceError
from rollmq.schemas.graphs import Network
from rollmq.schemas.messages import EnvSpaces, Failure, Lease, Order, Reset, RunSpec
from rollmq.schemas.rows import Layouts, policy_layouts
from rollmq.schemas.spaces import Arrays
from rollmq.workers import burst, cutting
from rollmq.workers.actor import Actor
from rollmq.workers.adapters import Facts
from rollmq.workers.cutting import Cut
from rollmq.workers.host import Fault, fault
from rollmq.workers.instance import Instance
from rollmq.workers.kinds import KINDS
from rollmq.workers.pools import InlinePool, Pool
from rollmq.workers.pulse import BUILD, CALLS, RESET, STEP
from rollmq.workers.script import Script
from rollmq.workers.table import Table

CUT_BYTES = 12 << 20  # stepping stops when the tables hold this much, and from half of it a cut is due
PART_BYTES = 16 << 20  # where one turn has filled them beyond this, the cut is made in parts
_SLOT = attrgetter("slot")


@dataclass(eq=False)
class Building:
    slot: int
    lease: Lease
    since: float = field(default_factory=time.monotonic)


class Rollout:
    def __init__(self, spec: RunSpec, pool: Pool) -> None:
        self.spec, self._pool = spec, pool
        self.facts: Facts | None = None
        self.tables: list[Table] = []
        self.built: dict[int, float] = {}  # token: seconds
        self.failures: dict[int, Failure] = {}  # by slot
        self.order: Order | None = None
        self.steps = 0  # delivered
        self._building: dict[int, Building] = {}
        self._instances: dict[int, Instance] = {}
        self._unproven: dict[int, Lease] = {}  # leases whose history is still to be replayed
        self._active: set[Instance] = set()  # those at work on the order
        self._ready: list[Instance] = []  # of those, the ones that wait for actions
        self._ending: list[Instance] = []  # in a stream, those whose rows are to be sent before a slow reset
        self._in_reset: set[Instance] = set()
        self._resetting = False
        self._failed: list[tuple[Any, Fault]] = []
        self._actors: list[Actor] = []
        self._kind: type[Instance] = Instance
        self._checked: list[int] = []  # for each table, the entries known to be finite
        self._last_build = 0.0

    @property
    def spaces(self) -> EnvSpaces | None:
        return self.facts.spaces if self.facts else None

    @property
    def layouts(self) -> list[Layouts]:
        return [table.layouts for table in self.tables]

    @property
    def replayable(self) -> bool:
        return not self.facts or self.facts.replayable

    def open(self, leases: Sequence[Lease]) -> None:
        """An env that sits idle in one of these slots is used again."""
        slots = [lease.slot for lease in leases]
        resting = {i.slot for i in self._instances.values() if i not in self._active and i.facts.seedable}
        self._forget(slots)
        self._pool.close([slot for slot in slots if slot not in resting])
        for lease in leases:
            self._building[lease.slot] = job = Building(lease.slot, lease)
            self._pool.submit(BUILD, [(job, None)])

    def drop(self, slots: list[int]) -> None:
        self._forget(slots)
        self._pool.close(slots)

    def close(self) -> None:
        self._pool.close(self.spec.instances)

    @property
    def working(self) -> bool:
        return bool(self._active)

    @property
    def building(self) -> bool:
        return bool(self._building)

    def owes(self, order: Order) -> bool:
        return any(order.owed(i.slot, self.spec.slots, i.position) for i in self._instances.values())

    @property
    def uncut_steps(self) -> int:
        return sum(max(i.step - i.position.step, 0) for i in self._instances.values()) * self.spec.instance_size

    def begin(self, order: Order, networks: Mapping[str, Network], earlier: Sequence[Order] = ()) -> None:
        """Sets to work all instances that owe this order, and none of the `earlier` ones, and have not begun it."""
        if self.order is None or self.order.number != order.number:
            assert order.stream or not self._active
            for actor in self._actors:  # a stream has rows of the last order that are not cut yet
                actor.stamp()
            self.order, names = order, self.spec.policy_names
            self._actors = [Actor(table, name, order, networks) for table, name in zip(self.tables, names, strict=True)]
        if order.stream:
            self._carry_over(order)
        joining = [
            instance
            for instance in self._instances.values()
            if not (instance.order and instance.order.number == order.number)
            and order.owed(instance.slot, self.spec.slots, instance.position)
            and not any(other.owed(instance.slot, self.spec.slots, instance.position) for other in earlier)
            and instance not in self._active
            and instance.step == instance.position.step
        ]
        self._flush([instance for instance in joining if instance.position.era != order.era])
        for instance in joining:
            self._active.add(instance)
            instance.begin(order)
            if lease := self._unproven.pop(instance.slot, None):
                self._start_replay(instance, lease)
            self._advance(instance)

    def _carry_over(self, order: Order) -> None:
        """A stream's instances take up new weights in mid-flight. For a new era they stop, and join after a cut."""
        for instance in self._active:
            if instance.order and instance.order.era == order.era:
                instance.order = order
            elif not instance.script:
                instance.until = instance.step
        self._active.difference_update([i for i in self._ready if i.step >= i.until and not i.script])
        self._ready[:] = [instance for instance in self._ready if instance in self._active]

    def abandon(self) -> None:
        """The order was withdrawn or finished elsewhere, so these instances' leases are void."""
        self.drop([instance.slot for instance in self._active])

    def run(self, seconds: float, credit: int = sys.maxsize) -> None:
        """Works until the order is done here, a cut is due, an env has been built, or time or credit is spent."""
        until, size = time.monotonic() + seconds, self.spec.instance_size
        room = CUT_BYTES // max((table.entry_bytes for table in self.tables), default=1)
        while self._active or self._building:
            building = len(self._building)
            if credit > 0 and self._can_burst():
                turns = math.ceil(credit / size / len(self._ready))
                credit -= self._burst(until, min(room - self.tables[0].size, turns * len(self._ready)))
            elif credit > 0 and self._ready:
                credit -= len(self._ready) * size
                self._act()
            self._take(wait := max(until - time.monotonic(), 0.0) if credit > 0 or building else 0.0)
            if self._resetting:  # a reset that is done at once lets its instance keep in step with the others
                self._take(0.0)
            if not wait or building or self._ending or sum([table.size for table in self.tables]) >= room:
                break
        self._check_numbers()

    def settle(self) -> bool:
        """Takes the results of the calls that are under way. True when no step is among those that are left."""
        self._take(0.0)
        self._check_numbers()
        return self._active <= {*self._ready, *self._ending, *self._in_reset}

    @property
    def cut_due(self) -> bool:
        if self.order and self.order.stream and (self._ending or len(self._active) < len(self._instances)):
            return True
        return not self._active or sum(table.size * table.entry_bytes for table in self.tables) >= CUT_BYTES // 2

    def cut(self) -> list[Cut]:
        """Fragments of all the instances that have stepped and are not inside a call."""
        ready, everyone = set(self._ready), list(self._instances.values())
        if self.order and self.order.stream:
            # Slow envs are nearly always inside a step. Its row follows later, and only recurrent state runs ahead.
            ready.update(i for i in self._active if not i.script and i not in self._in_reset)
        settled = sorted((i for i in everyone if i in ready or i not in self._active), key=_SLOT)
        if replaying := [instance for instance in settled if instance.script]:
            cutting.prune(self.tables, replaying, everyone)
        due = [instance for instance in settled if instance.step > instance.position.step and not instance.script]
        count = min(len(due), sum(table.size * table.entry_bytes for table in self.tables) // PART_BYTES + 1)
        cuts = []
        for part in (due[index * len(due) // count : (index + 1) * len(due) // count] for index in range(count)):
            self.steps += sum(instance.step - instance.position.step for instance in part)
            try:
                cuts.append(cutting.cut(self._actors, part, everyone))
            except Error as error:
                self._failed += [(instance, fault(error, "step")) for instance in part]
        self._checked = [0] * len(self.tables)
        self._settle_failures()
        while self._ending:
            self._advance(self._ending.pop())
        return cuts

    def _act(self) -> None:
        ready, self._ready = self._ready, []
        if replaying := [instance for instance in ready if instance.script]:
            ready = [instance for instance in ready if not instance.script]
            self._repeat(replaying)
        if not ready:
            return
        try:
            chosen = [actor.act(self._kind.gather(ready, policy)) for policy, actor in enumerate(self._actors)]
        except Error as error:
            self._cannot_act(ready, error)
        else:
            self._send(ready, chosen)

    def _can_burst(self) -> bool:
        together = isinstance(self._pool, InlinePool) and 0 < len(self._ready) == len(self._active)
        return together and not self._building and burst.suits(self._actors[0], self._ready)

    def _burst(self, until: float, room: int) -> int:
        """Returns the steps that it made."""
        assert isinstance(self._pool, InlinePool)
        ready, self._ready = self._ready, []
        turns = burst.Burst(self._actors[0], ready, self._pool, room)
        if error := turns.run(until):
            self._cannot_act(ready, error)
            return turns.steps
        self._failed += turns.failed
        self._check_numbers()
        for instance in ready:
            if instance in self._active:
                self._advance(instance)
        return turns.steps

    def _cannot_act(self, ready: list[Instance], error: Error) -> None:
        self._ready += ready
        if not self._check_numbers():  # an observation may be the cause
            self._failed += [(instance, Fault("invalid", f"got no action: {error}")) for instance in ready]
            self._settle_failures()

    def _send(self, instances: list[Instance], actions: list[Arrays]) -> None:
        copies = [table.actions.for_env(chosen) for table, chosen in zip(self.tables, actions, strict=True)]
        self._pool.submit(STEP, zip(instances, self._kind.deal(instances, copies), strict=True))

    def _take(self, wait: float) -> None:
        self._resetting, ready = False, self._ready
        later: list[Instance] = []
        for call, results in self._pool.results(wait):
            for caller, result in results:
                try:
                    if type(result) is Fault:
                        where = {"task": caller.reset_task, "step": caller.step} if call == RESET else {}
                        self._failed.append((caller, result._replace(**where)))
                    elif call == BUILD:
                        self._adopt(caller, result)
                    else:
                        if call == STEP:
                            caller.stepped(result)
                        else:
                            self._in_reset.discard(caller)
                            caller.was_reset(result)
                        (ready if caller.step < caller.until and not caller.idle else later).append(caller)
                except Exception as error:  # whatever an env returns, it must not end the worker
                    self._failed.append((caller, fault(error, CALLS[call])))
        if self._failed or any([table.mask.size for table in self.tables]):  # a blocked mask must not be acted on
            self._check_numbers()
        for instance in later:
            if instance in self._active:
                self._advance(instance)

    def _advance(self, instance: Instance) -> None:
        """Decides what an instance does next, where that may be something other than a step."""
        if script := instance.script:
            if script.resets and script.resets[0].step == instance.step:
                reset = script.resets.popleft()
                instance.until = script.resets[0].step if script.resets else instance.position.step
                self._reset(instance, reset)
            elif instance.step == instance.position.step:
                everyone = list(self._instances.values())
                self._end_replay(instance, cutting.finish_replay(self.tables, instance, script.last, everyone))
            elif instance.idle:
                self._end_replay(instance, f"an episode ended early, at step {instance.step}")
            else:
                self._ready.append(instance)
        elif instance.step >= instance.until:
            self._active.remove(instance)
        elif instance.idle and self._resets_aside and instance.step > instance.position.step:
            self._ending.append(instance)
        elif instance.idle:
            self._reset(instance, instance.next_reset())
        else:
            self._ready.append(instance)

    @property
    def _resets_aside(self) -> bool:
        """Whether versions may pass during a reset while the others go on."""
        return bool(self.order and self.order.stream) and not isinstance(self._pool, InlinePool)

    def _reset(self, instance: Instance, reset: Reset) -> None:
        self._in_reset.add(instance)
        self._pool.submit(RESET, [(instance, instance.apply(reset))])
        self._resetting = True

    def _adopt(self, job: Building, facts: Facts) -> None:
        if self.facts is None:
            self.facts, self.tables = facts, [Table(layouts) for layouts in policy_layouts(facts.spaces, self.spec)]
            self._kind, self._checked = KINDS[facts.kind], [0] * len(self.tables)
        if (facts.kind, facts.spaces) != (self.facts.kind, self.facts.spaces):
            raise SpaceError("its spaces differ from those of the other slots")
        instance = self._kind(job.lease, self.spec, facts, self.tables)
        if job.lease.position.step and not facts.seedable:
            instance.broken = "its env cannot be seeded again"
        self._instances[job.slot], self._unproven[job.slot] = instance, job.lease
        del self._building[job.slot]
        now = time.monotonic()
        self.built[job.lease.token], self._last_build = now - max(job.since, self._last_build), now

    def _start_replay(self, instance: Instance, lease: Lease) -> None:
        if not lease.position.needs_replay(self.spec.reseed_steps) and not lease.no_log:
            return
        if lease.no_log or not instance.facts.replayable:
            instance.broken = lease.no_log or instance.broken or "its env is not replayable"
            instance.break_off()
        else:
            instance.script, instance.step = Script(lease, self.tables), lease.position.seeded

    def _repeat(self, instances: list[Instance]) -> None:
        going, parts = [], []
        for instance in instances:
            assert instance.script
            if (actions := instance.script.take([len(asks) for asks in instance.asks])) is None:
                self._end_replay(instance, "it asked for more actions than the first time")
            else:
                going.append(instance)
                parts.append(actions)
        if going:
            chosen = [
                [np.concatenate(leaf) for leaf in zip(*policy, strict=True)] for policy in zip(*parts, strict=True)
            ]
            for policy, table in enumerate(self.tables):
                table.note_actions(self._kind.gather(going, policy), chosen[policy])
            self._send(going, chosen)

    def _end_replay(self, instance: Instance, difference: str) -> None:
        assert instance.order
        if difference:
            self._remove_entries([instance])
            instance.break_off()
            instance.broken = f"its env is not deterministic (on replay, {difference})"
        self._checked = [0] * len(self.tables)
        instance.script = None
        instance.begin(instance.order)
        self._advance(instance)

    def _flush(self, instances: list[Instance]) -> None:
        if not instances:
            return
        self._remove_entries(instances)
        for instance in instances:
            self._unproven.pop(instance.slot, None)
            instance.break_off()

    def _check_numbers(self) -> bool:
        """Whether it found a fault. It is named before any other, which may only be its consequence."""
        found = []
        for policy, table in enumerate(self.tables):
            for index, reason in table.unusable(self._checked[policy]):
                entry = table.meta[index]
                where = f" for slot {entry['slot']}" if self.spec.instance_size > 1 else ""
                problem = Fault("invalid", f"returned {reason}{where}", step=int(entry["step"]))
                found.append((self._instances[entry["owner"]], problem))
            self._checked[policy] = table.size
        self._failed[:0] = found
        self._settle_failures()
        return bool(found)

    def _settle_failures(self) -> None:
        while self._failed:
            caller, problem = self._failed.pop(0)
            if caller.slot not in self.failures:
                lease = caller.lease if isinstance(caller, Building) else None
                token, step = (lease.token, lease.position.step) if lease else (caller.token, caller.step + 1)
                step = step if problem.step is None else problem.step
                order = None if lease else caller.order
                self.drop([caller.slot])
                self.failures[caller.slot] = Failure(
                    caller.slot, token, step, *problem[:-1], order.number if order else -1
                )

    def _remove_entries(self, instances: Sequence[Instance]) -> None:
        slots, everyone = [instance.slot for instance in instances], list(self._instances.values())
        for policy, table in enumerate(self.tables):
            cutting.compact(table, policy, ~np.isin(table.meta["owner"][: table.size], slots), everyone)
        self._checked = [0] * len(self.tables)

    def _forget(self, slots: list[int]) -> None:
        gone = [self._instances.pop(slot) for slot in slots if slot in self._instances]
        for slot in slots:
            for register in (self._building, self._unproven, self.failures):
                register.pop(slot, None)
        for instance in gone:
            instance.forget()
            self._active.discard(instance)
            self._in_reset.discard(instance)
            del self.built[instance.token]
        if gone:
            for waiting in (self._ready, self._ending):
                waiting[:] = [instance for instance in waiting if instance in self._active]
            self._remove_entries(gone)
