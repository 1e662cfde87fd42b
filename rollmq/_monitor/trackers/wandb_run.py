"""A run in Weights & Biases."""

import json
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from rollmq._monitor.trackers.messages import Point, Reply, Start, Status
from rollmq._monitor.trackers.names import Names

_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}  # the last is what W&B itself reports after Ctrl-C
# They belong to a run of the user's own program, or to the agent that started it.
_OF_ANOTHER_RUN = ("SERVICE", "RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "SWEEP_PARAM_PATH", "LAUNCH")


class SentSteps:
    """The highest step that a project has been given. It is written in place, as it changes with each iteration."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        path.touch()
        self._path, self.steps = path, json.loads(path.read_bytes() or "{}").get("steps", -1)

    def note(self, steps: int) -> None:
        self.steps = max(self.steps, steps)
        with self._path.open("r+") as file:
            file.write(json.dumps({"format": 1, "steps": self.steps}) + "\n")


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
        # Offline, nothing says how far the run has come, and `wandb sync` would move repeated rows to later steps.
        self._sent = SentSteps(
            Path(start.folder, "wandb", f"{start.id}-{zlib.crc32(start.destination.encode()):08x}.json")
        )
        self._last_step = self._sent.steps if self._run.offline else self._run.summary.get("steps", -1)
        place = f"offline, in {os.path.dirname(self._run.dir)}" if self._run.offline else f"at {self._run.url}"
        reply(Reply(notice=f"W&B tracks the run {place}"))

    def log(self, points: Sequence[Point]) -> None:
        """W&B keeps a step's row open until a later step comes, so values that are added to an iteration join it."""
        for point in points:
            if point.steps > self._last_step:  # or it is repeated after a crash, and W&B has it
                values = {self._names[name]: value for name, value in point.values.items()}
                self._run.log(values | {"_timestamp": point.seconds}, step=point.steps)
        self._sent.note(points[-1].steps)

    def end(self, status: Status) -> None:
        self._run.summary["rollmq_status"] = status
        self._run.finish(_EXIT_CODES[status])
