"""A run in Weights & Biases."""

import os
from collections.abc import Callable, Sequence

from rollmq._monitor.trackers.messages import Point, Reply, Start, Status
from rollmq._monitor.trackers.names import Names

_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}  # the last is what W&B itself reports after Ctrl-C
# They belong to a run of the user's own program, or to the agent that started it.
_OF_ANOTHER_RUN = ("SERVICE", "RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "SWEEP_PARAM_PATH", "LAUNCH")


class WandbRun:
    def __init__(self, start: Start, reply: Callable[[Reply], None]) -> None:
        for name in _OF_ANOTHER_RUN:
            os.environ.pop(f"WANDB_{name}", None)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_DIR", start.folder)
        import wandb

        # What W&B gathers by itself would describe this process, and not the learner.
        settings = wandb.Settings(
            console="off",
            show_info=False,
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        wandb.setup(settings)
        self._run = wandb.init(
            project=start.destination,
            id=start.id,
            name=os.environ.get("WANDB_NAME", start.name),
            resume="allow" if start.resumed else None,
            config=start.settings,
        )
        self._names = Names(lambda name: name.lstrip("_") or "unnamed", reply)  # `_step` and the like are W&B's
        self._first_step = self._run.step
        place = f"offline, in {os.path.dirname(self._run.dir)}" if self._run.offline else f"at {self._run.url}"
        reply(Reply(notice=f"W&B tracks the run {place}"))

    def log(self, points: Sequence[Point]) -> None:
        """W&B keeps a step's row open until a later step comes, so values that are added to an iteration join it."""
        for point in points:
            if point.steps >= self._first_step:  # or it is repeated after a crash, and W&B has it
                values = {self._names[name]: value for name, value in point.values.items()}
                self._run.log(values | {"_timestamp": point.seconds}, step=point.steps)

    def end(self, status: Status) -> None:
        self._run.summary["rollmq_status"] = status
        self._run.finish(_EXIT_CODES[status])
