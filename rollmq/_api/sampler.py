"""`rollmq.Sampler`: batches for a learner of the user's own."""

import itertools
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn, Self

from rollmq._api import startup
from rollmq._config.loading import gather_asked, with_mode
from rollmq._config.per_command_settings import SamplerSettings
from rollmq._config.unused_settings import Facts, warn_of_unused
from rollmq.learner.collection.batch_sampler import BatchRequest
from rollmq.schemas.errors import UsageError
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.workers.envs.godot.sizing import with_game_size

log = logging.getLogger("rollmq")

_ONE_PROCESS = (
    "A Sampler stays in the process that made it, and has workers of its own. Give a DataLoader num_workers=0."
)


class Sampler:
    """Batches for a learner of your own. It takes the sampling flags as keywords. Use it in a `with` block.

    Without `env` it starts no worker, and waits for the fleet at `redis`.
    """

    def __init__(self, env: Any = None, **settings: Any) -> None:
        given, asked = gather_asked(SamplerSettings, settings)
        if "policy" not in settings and not given.get("worker_device"):
            given.pop("policy", None)  # a training run's config has one for its learner
        checked = SamplerSettings(**with_mode(with_game_size(env, given)))
        warn_of_unused(checked, asked & given.keys(), Facts(has_env=env is not None))
        self._started = startup.StartedSampler(env, checked, make_policy=checked.policy)
        self._sampler, self._pid = self._started.sampler, os.getpid()
        try:
            if self._sampler.collector.coordinator.membership.learner.local_workers or not self._sampler.spec.slots:
                _ = self._sampler.spaces  # so that a bad env is reported here
        except BaseException:
            self.close()
            raise

    @property
    def observation_space(self) -> Any:
        """The space of one env, or of one agent. If agents are mapped to policies, a dict with one for each policy."""
        return self._per_policy([to_gym(layouts.spaces.observation) for layouts in self._sampler.layouts.values()])

    @property
    def action_space(self) -> Any:
        return self._per_policy([to_gym(layouts.spaces.action) for layouts in self._sampler.layouts.values()])

    @property
    def version(self) -> int:
        """The number that the last `publish` returned."""
        return self._sampler.progress.version

    @property
    def dropped_rows(self) -> int:
        """How many rows have been made and not delivered so far."""
        return self._sampler.drops.dropped_rows

    @property
    def address(self) -> str:
        """Where clients connect: `listen`, or without it `rllink`, with the port that was chosen for 0."""
        if not self._sampler.settings.external:
            raise UsageError("Only a Sampler with external=True has an address.")
        return self._started.gateway_addresses[0]

    def publish(self, policy: Any = None, tasks: Any = None, *, opponents: Any = None) -> int:
        """Sets what later batches are sampled with, and returns the new version. What is left out stays as it was.

        `policy` is a torch module, a loaded policy, an ONNX file or its bytes, or an MLP as a list of arrays or as
        `rollmq.Weights`. A list of policies gives one to each task, and a dict one to each policy name. Publishing
        tasks ends all running episodes. `opponents` is a list of frozen policies that act for all of an episode's
        agents but one, in which None stands for random play.
        """
        return self._sampler.publish(policy, tasks, opponents=opponents)

    def flush(self) -> None:
        """Ends all running episodes, so that each slot's next row has `t == 0`."""
        self._sampler.flush()

    def collect(
        self,
        steps: int | None = None,
        *,
        episodes: int | None = None,
        timeout: float | None = None,
        deterministic: bool = False,
    ) -> Any:
        """Returns a batch of `steps` steps, with the same number from each slot, or of `episodes` whole episodes.

        If agents are mapped to policies, it returns a dict with a batch for each policy. If a call times out or is
        interrupted, call it again with the same arguments: it continues the same batch, and no step is lost. With
        `lag=K`, what was published takes effect K batches later.
        """
        return self._collect(self._sampler.request(steps, episodes, deterministic), timeout)

    def stream(
        self, steps: int | None = None, *, max_lag: int | None = None, timeout: float | None = None
    ) -> Iterator[Any]:
        """Yields batches without end, each of at least `steps` steps from whichever slots are quickest.

        Envs run on between batches, and take up what is published when the next one is asked for. Rows that are more
        than `max_lag` versions old by then, or that belong to earlier tasks, are dropped and counted.
        """
        request = self._sampler.stream_request(steps, max_lag)
        if max_lag and not request.max_lag:
            log.warning("Ignoring max_lag: clients pause for each update, so no row is stale")
        return (self._collect(request, timeout) for _ in itertools.count())

    def close(self) -> None:
        """Closes every env and stops the processes that this sampler started."""
        self._started.close()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Batches of `envs * horizon` steps, as tensors, without end: `DataLoader(sampler, batch_size=None)`."""
        if os.getpid() != self._pid:
            raise UsageError(_ONE_PROCESS)
        while True:
            batches = self.collect(self._sampler.settings.steps_per_batch)
            if isinstance(batches, dict):
                yield {name: batch.to_torch() for name, batch in batches.items()}
            else:
                yield batches.to_torch()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this, so a Sampler is an IterableDataset however late torch is imported."""
        _register_as_dataset()
        return type(self)

    def __reduce__(self) -> NoReturn:
        raise UsageError(_ONE_PROCESS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _collect(self, request: BatchRequest, timeout: float | None) -> Any:
        return self._per_policy(list(self._sampler.collect(request, timeout).values()))

    def _per_policy(self, values: list[Any]) -> Any:
        return self._sampler.spec.policies.per_policy(values)


def _register_as_dataset() -> None:
    """Only if torch is in use, because a learner in another framework must not pay for importing it."""
    if dataset := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
        dataset.register(Sampler)


_register_as_dataset()
