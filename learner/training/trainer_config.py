"""What a run trains with: its settings and its algorithm, checked against each other."""

import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from rollmq.learner.algorithms.common.hyperparameters import ReplaySettings
from rollmq.learner.algorithms.common.interface import Algorithm
from rollmq.learner.native.support import obstacle_in_network, refusal
from rollmq.learner.training.ranks.process_group import ProcessGroup, launched_ranks, local_device
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import MASK, PolicyLayouts
from rollmq.schemas.settings import TrainSettings
from rollmq.schemas.spaces.critic_only import check_keys

log = logging.getLogger("rollmq")


@dataclass(frozen=True)
class TrainerConfig:
    settings: TrainSettings  # its `engine` is never "auto"
    algorithm: Algorithm
    hyperparameters: Any  # an instance of the algorithm's settings
    make_policy: Callable[..., Any] | None = None  # the user's own, in place of the algorithm's network
    asked: frozenset[str] = frozenset()  # the hyperparameters that the user gave at this start
    engine_notice: str = ""
    # For --engine auto, whose choice may yet fail on the env's spaces. It takes the reason.
    with_torch: Callable[[str], "TrainerConfig"] | None = None

    def for_layouts(self, layouts: Collection[PolicyLayouts]) -> "TrainerConfig":
        check_keys([own.spaces.observation for own in layouts], self.settings.critic_only)
        for own in layouts if self.settings.engine == "native" else ():
            if obstacle := obstacle_in_network(own, self.hyperparameters.hidden):
                if not self.with_torch:
                    raise refusal(obstacle)
                return self.with_torch(obstacle)
        return self

    @property
    def process_group(self) -> ProcessGroup:
        return ProcessGroup(self.settings.rank, self.settings.ranks)

    @property
    def device(self) -> str:
        return local_device(self.settings.device) if self.settings.ranks > 1 else self.settings.device

    @property
    def whole_episodes(self) -> bool:
        """Whether a batch is a number of episodes, and not of steps."""
        return bool(self.settings.episodes_per_iteration or self.algorithm.sampling.episodes_per_task)

    @property
    def algorithm_flag(self) -> str:
        """To begin a message with."""
        return f"--algo {self.settings.algo}" if isinstance(self.settings.algo, str) else "The algorithm"

    def check(self) -> None:
        _check_sampling(self)
        if self.settings.critic_only and self.settings.algo in ("dqn", "maml"):
            raise has_no_critic(self)
        if MASK in self.settings.critic_only:
            raise UsageError(f"The actor must obey {MASK}, so that key cannot be the critic's alone. Leave it out.")
        if self.algorithm.sampling.replay_buffer:
            _warn_of_waste(self.hyperparameters, self.settings)
        if self.settings.ranks > 1:
            _check_ranks(self)
        if self.settings.engine == "torch":
            from rollmq.learner.devices import usable_device

            usable_device(self.device, "--device")


def has_no_critic(config: TrainerConfig) -> UsageError:
    return UsageError(
        f"{config.algorithm_flag} trains no critic beside its policy, so nothing would see the keys of --critic-only. "
        "Use PPO, A2C, IMPALA or SAC, or leave the keys out with --drop-obs."
    )


def _check_sampling(config: TrainerConfig) -> None:
    settings, needs, algo = config.settings, config.algorithm.sampling, config.algorithm_flag
    if needs.episodes_per_task and settings.tasks is None:
        raise UsageError(f"{algo} needs --tasks, because it learns from whole episodes of each task.")
    if needs.samples_in_update and (settings.agent_policies or settings.self_play):
        raise UsageError(f"{algo} gives each task its own policy. Leave out --agent-policy and --self-play.")
    ends_episodes = config.whole_episodes or settings.self_play or settings.flush_every_iteration
    if settings.external and (ends_episodes or needs.samples_in_update):
        raise UsageError(
            "External simulators begin and end their own episodes, so --external takes none of --algo maml, "
            "--episodes-per-iteration, --flush-every-iteration and --self-play."
        )
    if needs.samples_in_update and settings.samples_ahead:
        raise UsageError(f"{algo} samples with weights that it has just changed. Leave out --lag and --stream.")
    if settings.stream and config.whole_episodes:
        raise UsageError(
            "Whole episodes wait for the slowest slot. Give --stream or --episodes-per-iteration, not both."
        )
    if settings.self_play and settings.agent_policies:
        raise UsageError("--self-play is for agents that share one policy. Leave out --agent-policy.")


def _warn_of_waste(chosen: ReplaySettings, settings: TrainSettings) -> None:
    """None is refused: a run may be resumed for longer, and many agents make more rows than steps."""
    batch = settings.steps_per_batch
    steps = settings.iterations * batch if settings.iterations else settings.steps
    if chosen.warmup >= steps and not (settings.iterations and settings.episodes_per_iteration):
        log.warning(
            "The warm-up of %d rows outlasts the run's %d steps, so nothing will be learned", chosen.warmup, steps
        )
    if not settings.episodes_per_iteration and chosen.buffer < batch:
        log.warning("The buffer of %d is smaller than a batch of %d, so most rows will go unused", chosen.buffer, batch)
    if not (settings.episodes_per_iteration or settings.streams) and chosen.n_step > settings.horizon:
        log.warning("n_step is %d, but no transition spans more than --horizon, %d", chosen.n_step, settings.horizon)


def _check_ranks(config: TrainerConfig) -> None:
    settings = config.settings
    ranks = settings.ranks
    if launched_ranks() != ranks:
        raise UsageError(
            f"This run has {ranks} ranks. Start it with: torchrun --nproc-per-node {ranks} -m -- rollmq train ..."
        )
    check_equal_shares(settings, config.whole_episodes or config.algorithm.sampling.samples_in_update)
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if settings.device.startswith("cuda") and ranks_here > 1:
        _check_one_gpu_each(settings.device, ranks_here)
    if ranks_here != ranks and not settings.insecure:
        raise UsageError("torch's traffic between machines has no key. On a network that you trust, add --insecure.")


def check_equal_shares(settings: TrainSettings, batches_vary: bool) -> None:
    ranks, instances = settings.ranks, settings.envs // settings.envs_per_instance
    if settings.streams or batches_vary:
        raise UsageError(
            "Ranks take equal shares of steps, so they go with none of --stream, --external, "
            "--episodes-per-iteration and --algo maml. For an overlap, use --lag."
        )
    if instances % ranks:
        raise UsageError(f"{instances} envs cannot be shared evenly among {ranks} ranks. Change --envs.")


def _check_one_gpu_each(device: str, ranks_here: int) -> None:
    """Every rank refuses, so that none waits for another. NCCL would fail on a GPU that two share."""
    import torch

    if device != "cuda":
        raise UsageError(
            f"--device {device} would put all {ranks_here} ranks of this machine on one GPU. Give --device cuda, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if (gpus := torch.cuda.device_count()) < ranks_here:
        raise UsageError(
            f"Each rank needs a GPU of its own, but this machine has {ranks_here} ranks and torch sees {gpus}. "
            "Lower torchrun's --nproc-per-node, or give --device cpu."
        )
