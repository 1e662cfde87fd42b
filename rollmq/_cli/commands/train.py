"""`rollmq train`: a training run with a progress bar and a summary."""

import contextlib
import dataclasses
import gc
import shlex
import sys
from pathlib import Path
from typing import Any

from rollmq._api.training import training_run
from rollmq._cli import display
from rollmq._cli.interrupts import ignore_interrupts
from rollmq._config.saved import NOT_STORED
from rollmq._monitor.trackers.destinations import stored_uri
from rollmq.brokers.control.redis_url import redact
from rollmq.schemas.settings import TrainSettings, flag


def train(env: str | None, keywords: dict[str, Any], as_json: bool) -> None:
    run = training_run(env, keywords)
    run.on_stop = ignore_interrupts
    shows_output = run.settings.rank == 0
    gc.freeze()  # what has been imported stays, so collections need not walk it
    try:
        with display.progress() as show, contextlib.closing(run.iterations()) as iterations:
            for iteration in iterations:
                if shows_output:
                    show(run.share_done, iteration.metrics, run.throughput)
    except KeyboardInterrupt:
        if run.saved and shows_output:
            print(
                f"Saved a checkpoint. Continue with: {resume_command(run.settings, run.folder.path)}", file=sys.stderr
            )
        raise
    if shows_output:
        summary = dataclasses.asdict(run.result())
        of_episodes = summary.pop("episode_metrics")
        display.summary(summary | of_episodes, as_json)


def resume_command(settings: TrainSettings, folder: Path) -> str:
    """With the settings that the folder does not keep."""
    words = ["torchrun", f"--nproc-per-node={settings.ranks}", "-m", "--"] if settings.ranks > 1 else []
    words += ["rollmq", "train", "--resume", "--out", str(folder)]
    for field in dataclasses.fields(TrainSettings):
        value = getattr(settings, field.name)
        if field.name in NOT_STORED and field.name not in ("resume", "out") and value != field.default:
            words.append(flag(field))
            if value is not True:
                words.append(redact(value) if field.name == "redis" else str(value))
    if "***" in (uri := stored_uri(settings.mlflow) or ""):
        words += ["--mlflow", uri]
    return shlex.join(words)
