"""Warns of settings that were asked for, and that the other settings leave without effect.

None is refused, because programs pass them. Those of `--set` are in learner/training/unused_hyperparameters.py.
"""

import dataclasses
import logging
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from rollmq._config.per_command_settings import (
    BrokerSettings,
    DashboardSettings,
    DeploySettings,
    EvalSettings,
    SamplerSettings,
    SampleSettings,
    VectorSettings,
)
from rollmq.schemas.settings import (
    ConnectionSettings,
    EnvSettings,
    FleetSettings,
    SamplingSettings,
    TrainSettings,
    flag,
)

log = logging.getLogger("rollmq")

_ONLY_WATCH = (ConnectionSettings, FleetSettings, DashboardSettings)  # those of `status`, `tasks` and `dashboard`
_OF_SAMPLING = (
    *("horizon", "lag", "stream", "max_lag", "batch_steps", "reseed_steps", "compress", "listen", "rllink"),
    *("info_keys", "episode_keys", "critic_only", "policy", "engine", "worker_device"),
)


class Facts(NamedTuple):
    """What the rules need to know besides the settings."""

    has_env: bool = True
    whole_episodes: bool = False
    containers: bool = True  # of the platform that `deploy` writes for


class Rule(NamedTuple):
    applies: object
    names: tuple[str, ...]
    reason: str
    verb: str = "Ignoring"


def warn_of_unused(settings: Any, asked: Collection[str], facts: Facts | None = None) -> None:
    """`asked` names the settings that the user gave, and not those from a default, a preset or a run's folder."""
    fields = {field.name: field for field in dataclasses.fields(settings)}
    left = {name for name in asked if not _switched_off(getattr(settings, name))}
    for rule in _rules(settings, facts or Facts()):
        if rule.applies and (names := [name for name in rule.names if name in left]):
            left -= set(names)
            log.warning("%s %s: %s", rule.verb, ", ".join(flag(fields[name]) for name in names), rule.reason)


def unused_names(settings: Any, facts: Facts) -> set[str]:
    return {name for rule in _rules(settings, facts) if rule.applies for name in rule.names}


def _switched_off(value: Any) -> bool:
    return value is False or (isinstance(value, dict | tuple) and not value)


def _rules(s: Any, facts: Facts) -> Iterator[Rule]:
    if isinstance(s, VectorSettings):
        yield Rule(
            True, _OF_SAMPLING, "a vector env makes no batches, and its caller chooses the actions and the seeds"
        )
    if isinstance(s, SamplingSettings):
        yield from _sampling_rules(s, facts)
    if isinstance(s, DeploySettings):
        yield from _deploy_rules(s, facts)
    elif isinstance(s, EnvSettings):
        yield from _fleet_rules(s)
    if isinstance(s, TrainSettings):
        of_evaluation = ("eval_episodes", "eval_envs", "eval_tasks", "eval_opponent")
        yield Rule(not s.eval_every, of_evaluation, "without --eval-every, the run makes no evaluation")
    if isinstance(s, SamplerSettings):
        no_workers = s.workers == 0 or not facts.has_env
        yield Rule(no_workers, ("policy",), "this Sampler starts no worker. Give it to `rollmq worker`")
    if isinstance(s, SampleSettings):
        yield Rule(not s.policy, ("worker_device",), "without --policy, actions are random, and no network runs")
    if isinstance(s, EvalSettings):
        yield Rule(s.video and s.recycle_steps, ("recycle_steps",), "a new env would start the video again")
        idle = s.envs - s.envs_per_instance >= s.episodes and not s.adapt_steps
        yield Rule(idle, ("envs",), f"there are only {s.episodes} episodes to play", verb="Not using all of")
    if isinstance(s, BrokerSettings):
        yield Rule(s.keys, ("insecure",), "with --keys, the broker admits only those who have a key")
    if isinstance(s, DashboardSettings):
        yield Rule(True, ("connect_timeout",), "the dashboard tries Redis again for as long as it runs")
    if type(s) in _ONLY_WATCH:
        plain = s.redis and not s.redis.startswith("rediss:")
        yield Rule(plain, ("keys",), "this command needs keys only to log in to a rediss:// URL")


def _fleet_rules(s: EnvSettings) -> Iterator[Rule]:
    instances = max(s.envs // s.envs_per_instance // getattr(s, "ranks", 1), 1)
    yield Rule(not s.redis, ("keys",), "without --redis, the run has its own Redis and broker, which take no keys")
    yield Rule(
        (s.workers or 0) > instances,
        ("workers",),
        f"each needs an env object of its own, so the number of workers is {instances}. Raise --envs for more",
        verb="Lowering",
    )


def _sampling_rules(s: SamplingSettings, facts: Facts) -> Iterator[Rule]:
    only_clients, spaces = s.spaces_from is not None, s.spaces_from
    spaces_file = isinstance(spaces, dict) or str(spaces).lower().endswith(".json")
    other_ports = isinstance(s, TrainSettings) and (s.prometheus or s.ranks > 1)
    yield Rule(facts.whole_episodes, ("horizon",), "a batch is made of whole episodes (--episodes-per-iteration)")
    yield Rule(
        s.batch_steps, ("horizon", "envs") if only_clients else ("horizon",), "--batch-steps sets a batch's size"
    )
    yield Rule(s.stream, ("lag",), "a stream follows no schedule. Bound its staleness with --max-lag")
    yield Rule(s.pauses_clients and s.max_lag, ("max_lag",), "clients pause for each update, so no row is stale")
    yield Rule(
        0 < s.recycle_steps < s.reseed_steps and not (only_clients or isinstance(s, VectorSettings)),
        ("recycle_steps",),
        f"an env is recycled only at a seeded reset, and --reseed-steps is {s.reseed_steps:,}. Lower that too",
        verb="Not keeping to",
    )
    yield Rule(not s.external, ("episode_timeout",), "only the episodes of --external simulators expire")
    yield Rule(not s.external, ("client_wait",), "a batch waits only for --external simulators")
    yield Rule(not (s.external or other_ports), ("insecure",), "this run opens no port that it would apply to")
    yield Rule(
        only_clients,
        (
            "workers",
            "max_episode_steps",
            "env_concurrency",
            "no_replay",
            "reseed_steps",
            "recycle_steps",
            "allow_other_code",
        ),
        "with --spaces-from, only the clients step envs. To run workers beside them, name ENV instead",
    )
    yield Rule(
        spaces_file, ("env_args", "envs_per_instance", "step_timeout"), "no env is built to read the spaces from"
    )


def _deploy_rules(s: DeploySettings, facts: Facts) -> Iterator[Rule]:
    yield Rule(s.spaces_from is not None, ("procs", "worker_memory"), "with --spaces-from, the run has no workers")
    yield Rule(True, ("heartbeat", "connect_timeout"), "`deploy` sets its own. Edit the file that it writes")
    yield Rule(
        not facts.containers, ("worker_memory", "worker_image", "learner_image"), "this platform has no containers"
    )
