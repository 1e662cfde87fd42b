"""The messages of Godot RL Agents' protocol, and their meaning in Gymnasium's spaces. It does no I/O."""

import math
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from gymnasium import spaces

from rollmq.schemas.errors import ProtocolError, SpaceError

HANDSHAKE = {"type": "handshake", "major_version": "0", "minor_version": "7"}
IMAGE_MARK = "2d"  # in the key of an observation that travels as hexadecimal bytes

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
Observation = dict[str, Any]


class Sensor(msgspec.Struct):
    space: Literal["box", "discrete"]
    size: Size | tuple[Size, ...]
    low: float | list[float] = -math.inf  # games often leave the bounds of -1 and 1 that the plugin's docs advise
    high: float | list[float] = math.inf


class Control(msgspec.Struct):
    action_type: Literal["discrete", "continuous"]
    size: Size


class EnvInfo(msgspec.Struct, tag="env_info"):
    """Before protocol 0.7, a game gave its spaces once, and not for each agent."""

    n_agents: Size
    observation_space: dict[str, Sensor] | list[dict[str, Sensor]]
    action_space: dict[str, Control] | list[dict[str, Control]]
    agent_policy_names: list[str] = []


class ResetReply(msgspec.Struct, tag="reset"):
    obs: list[Observation]
    info: list[dict[str, Any]] = []


class StepReply(msgspec.Struct, tag="step"):
    obs: list[Observation]
    reward: list[float]
    done: list[bool]
    info: list[dict[str, Any]] = []


Reply = TypeVar("Reply", EnvInfo, ResetReply, StepReply)


def decode(data: bytes, kind: type[Reply], agents: int = 0) -> Reply:
    """`agents` is the length that a reply's lists must have."""
    what = f"the game's `{kind.__struct_config__.tag}` message"
    try:
        reply = msgspec.json.decode(data, type=kind, strict=False)  # Godot may write an integer as 3.0
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if found := re.search(rb"[\[,:] ?(-?(nan|inf|1e99999))[],}]", data):
            around = data[max(found.start() - 40, 0) : found.end()].decode(errors="replace")
            raise SpaceError(f"{what} has {found[1].decode()} in it, at `{around}`. Keep its numbers finite") from None
        raise ProtocolError(f"{what} does not follow Godot RL Agents' protocol: {error}") from None
    for name in ("obs", "reward", "done", "info"):
        values = getattr(reply, name, None)
        if values is not None and len(values) != agents and (values or name != "info"):
            raise ProtocolError(f"{what} has {len(values)} entries in `{name}`, and the game has {agents} agents")
    return reply


class GameSpaces:
    """The plainest spaces that fit a game, because SAC needs a Box and DQN a Discrete."""

    def __init__(self, info: EnvInfo) -> None:
        sensors = _of_all_agents(info.observation_space, "observation")
        self._controls: dict[str, Control] = _of_all_agents(info.action_space, "action")
        self._observed = {key: _sensor_space(key, sensor) for key, sensor in sensors.items()}
        self.has_images = any(space.dtype == np.uint8 for space in self._observed.values())
        self.observation = _one_or_dict(self._observed)
        if all(control.action_type == "continuous" for control in self._controls.values()):
            self.action: spaces.Space = spaces.Box(-1, 1, (sum(one.size for one in self._controls.values()),))
        else:
            self.action = _one_or_dict({key: _control_space(control) for key, control in self._controls.items()})

    def observations(self, of_agents: list[Observation]) -> Any:
        """As one batch. Keys that the game has not declared are left out."""
        columns = {key: _column(key, space, of_agents) for key, space in self._observed.items()}
        return columns if len(columns) > 1 else next(iter(columns.values()))

    def actions(self, batch: Any) -> list[dict[str, Any]]:
        """For each row, what an agent's `set_action` takes."""
        if isinstance(batch, dict):
            columns = [batch[key] for key in self._controls]
        else:
            columns = np.split(batch, np.cumsum([one.size for one in self._controls.values()])[:-1], axis=-1)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return [dict(zip(self._controls, row, strict=True)) for row in rows]


def _of_all_agents(given: Any, name: str) -> dict[str, Any]:
    each = given if isinstance(given, list) else [given]
    if not (each and each[0]):
        raise SpaceError(f"the game's agents have an empty {name} space")
    for agent, other in enumerate(each):
        if other != each[0]:
            raise SpaceError(
                f"the game's agents 0 and {agent} have different {name} spaces, and one policy acts for all its "
                "agents. Give them the same, or put only one kind of agent in training mode"
            )
    return dict(each[0])


def _one_or_dict(parts: dict[str, spaces.Space]) -> spaces.Space:
    return spaces.Dict(parts) if len(parts) > 1 else next(iter(parts.values()))


def _sensor_space(key: str, sensor: Sensor) -> spaces.Space:
    shape = sensor.size if isinstance(sensor.size, tuple) else (sensor.size,)
    if sensor.space == "discrete" and len(shape) == 1:
        return spaces.Discrete(shape[0])
    if sensor.space == "discrete" or math.prod(shape) > 1 << 26:
        raise SpaceError(f"the game's observation {key!r} cannot be a {sensor.space} of size {list(shape)}")
    if IMAGE_MARK in key:
        return spaces.Box(0, 255, shape, np.uint8)
    try:
        return spaces.Box(np.full(shape, sensor.low, np.float32), np.full(shape, sensor.high, np.float32))
    except ValueError as error:
        raise SpaceError(f"the bounds of the game's observation {key!r} do not fit it: {error}") from None


def _control_space(control: Control) -> spaces.Space:
    return spaces.Discrete(control.size) if control.action_type == "discrete" else spaces.Box(-1, 1, (control.size,))


def _column(key: str, space: Any, of_agents: list[Observation]) -> np.ndarray:
    """Labels are left as the game gave them, for the rollout buffer to check."""
    is_image, rows = space.dtype == np.uint8, []
    for agent, observation in enumerate(of_agents):
        value = observation.get(key)
        try:
            row = np.frombuffer(bytes.fromhex(value), np.uint8) if is_image else np.asarray(value)  # type: ignore[arg-type]
            if row.dtype.kind not in "biuf":
                raise TypeError
            rows.append(row.reshape(space.shape))
        except (TypeError, ValueError):
            what = f"bytes as hexadecimal text, since its key has {IMAGE_MARK!r} in it" if is_image else "numbers"
            raise SpaceError(
                f"the observation {key!r} of agent {agent} is {value!r:.80}, and the game has declared "
                f"{math.prod(space.shape)} {what}"
            ) from None
    return np.stack(rows)
