"""What the worker's protocol drives: the rollout loop, or in a gateway the episodes of external simulators."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.policy_file import Network
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.wire.messages import Failure
from rollmq.schemas.wire.orders import Lease, Order
from rollmq.workers.rollout.fragments import FragmentGroup


class Leases(Protocol):
    """What a source holds on lease, and what the learner is told about it."""

    build_seconds: dict[int, float]  # by token, for each lease that is ready for work
    failures: dict[int, Failure]  # by slot
    fingerprint: Fingerprint | None  # of the envs' code

    @property
    def spaces(self) -> EnvSpaces | None: ...

    @property
    def replayable(self) -> bool: ...

    @property
    def building(self) -> bool: ...

    def open(self, leases: Sequence[Lease]) -> None: ...

    def drop(self, slots: list[int]) -> None: ...

    def restore_progress(self) -> dict[str, Any]: ...


class FragmentSource(Protocol):
    order: Order | None  # the last that it began
    steps: int  # in the fragments that it has cut
    inexact_causes: tuple[str, ...]  # why its envs would not give the same rows again

    @property
    def leases(self) -> Leases: ...

    @property
    def working(self) -> bool: ...

    @property
    def uncut_steps(self) -> int: ...

    @property
    def cut_due(self) -> bool: ...

    def owes(self, order: Order) -> bool: ...

    def begin(self, order: Order, networks: Mapping[str, Network], earlier: Sequence[Order] = ()) -> None: ...

    def release_networks(self) -> None: ...

    def abandon(self) -> None: ...

    def run(self, seconds: float, credit: int) -> None: ...

    def settle(self) -> bool: ...

    def cut(self) -> list[FragmentGroup]: ...

    def close(self) -> None: ...
