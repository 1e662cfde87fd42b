"""What a worker tells the learner about the envs that it holds on lease."""

import gc
import time
from typing import Any

from rollmq.schemas.errors import Error, SpaceError
from rollmq.schemas.fingerprint import Fingerprint, differing, listed
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.wire.messages import Failure, Restore, furthest_to_go
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import EnvSpec
from rollmq.workers.envs.pools import Pool


class LeasedEnvs:
    def __init__(self, spec: RunSpec, pool: Pool) -> None:
        self._spec, self._pool = spec, pool
        self.env_spec: EnvSpec | None = None  # of the first env that was built
        self.fingerprint: Fingerprint | None = None
        self.build_seconds: dict[int, float] = {}  # by token
        self.failures: dict[int, Failure] = {}  # by slot
        self.replayed_steps = 0
        self._has_garbage = False
        self._building_since = self._collect_after = 0.0

    @property
    def spaces(self) -> EnvSpaces | None:
        return self.env_spec.spaces if self.env_spec else None

    @property
    def replayable(self) -> bool:
        return not self.env_spec or self.env_spec.replayable

    def _note_rebuilt(self) -> None:
        """The observer holds on to an env until the next one is built, so only now can it be freed."""
        self._has_garbage = self._spec.concurrency != "processes"
        self.free_replaced_envs()

    def free_replaced_envs(self) -> None:
        """An env in a cycle of references keeps its memory until a full collection, which may be long in coming."""
        if self._has_garbage and (started := time.monotonic()) >= self._collect_after:
            self._has_garbage = False
            gc.collect()
            self._collect_after = started + 10 * (time.monotonic() - started)  # thousands may be due at once

    def restore_progress(self) -> dict[str, Any]:
        """The fields of a report that tell of replays."""
        restores = self._restores()
        furthest = furthest_to_go(restores)
        return {"restoring": len(restores), "restores": tuple(furthest), "replayed_steps": self.replayed_steps}

    def _restores(self) -> list[Restore]:
        raise NotImplementedError

    def _check_built(self, env_spec: EnvSpec) -> None:
        self.env_spec = self.env_spec or env_spec
        if (env_spec.kind, env_spec.spaces) != (self.env_spec.kind, self.env_spec.spaces):
            raise SpaceError("its spaces differ from those of the other slots")
        if env_spec.fingerprint != self.fingerprint:
            self._add_fingerprint(env_spec.fingerprint)

    def _add_fingerprint(self, new: Fingerprint) -> None:
        """An env in a process of its own loads the code as it is when that process starts."""
        known = self.fingerprint or new
        if (edited := differing(known.files, new.files)) and not self._spec.allow_other_code:
            raise Error(f"its code was edited during the run ({listed(edited)}). Continue with --resume")
        self.fingerprint = known.merged(new)

    def _note_ready(self, token: int) -> None:
        now = time.monotonic()
        self.build_seconds[token], self._building_since = now - self._building_since, now
