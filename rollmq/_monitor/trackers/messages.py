"""The lines of JSON between the learner and a tracker's process."""

from typing import Any, Literal

from msgspec import Struct

TRACKING = "tracking.json"  # in the run's folder
END_SECONDS = 60.0  # that a tracker has to finish, once the training has ended

Status = Literal["finished", "failed", "stopped"]


class Start(Struct, frozen=True, tag=True):
    tracker: str  # wandb or mlflow
    destination: str  # the project or the URI. It may hold a password, so it is on no command line
    id: str
    resumed: bool  # whether an earlier start may have used this id
    folder: str
    name: str
    settings: dict[str, Any]
    learner_pid: int


class Point(Struct, frozen=True, tag=True):
    steps: int
    seconds: float  # since the epoch
    values: dict[str, float]


class End(Struct, frozen=True, tag=True):
    status: Status


class Reply(Struct, frozen=True, forbid_unknown_fields=True):
    taken: int = 0  # how many further points the library has accepted
    refused: int = 0
    notice: str = ""
    warning: str = ""
    ended: bool = False
