"""One class for each kind of space whose values are single arrays. To add a kind, add a class to `LEAF_KINDS`."""

import dataclasses
import math
import string
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces as gym

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.spaces.description import Space
from rollmq.schemas.spaces.dtypes import named_dtype
from rollmq.schemas.spaces.heads import BernoulliHead, CategoricalHead, GaussianHead, Head

MAX_VALUE_BYTES = 16 << 20  # so that a row with its next observation fits into one data message
DEFAULT_TEXT_BYTES = 512  # for a space of strings that states no length


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array within an observation or an action."""

    GYM_TYPE: ClassVar[type]
    HEAD: ClassVar[type[Head]]  # the distribution that such an action is drawn from
    REQUIRED_KEYS: ClassVar[tuple[str, ...]] = ()  # in a spaces file
    OPTIONAL_KEYS: ClassVar[tuple[str, ...]] = ()
    continuous: ClassVar[bool] = False  # its values are magnitudes, which may be normalised and may leave their bounds
    categorical: ClassVar[bool] = False  # its values are labels, which a network reads one-hot

    path: tuple[str | int, ...]  # the keys that lead to it
    name: str  # for messages
    dtype: np.dtype
    shape: tuple[int, ...]
    low: np.ndarray
    high: np.ndarray  # inclusive
    in_sequence: bool = False  # its first axis is that of a sequence's items

    @classmethod
    def of(cls, space: Space, *fields: Any) -> "Leaf":
        return cls(*fields)

    @staticmethod
    def gym_bounds(space: Any) -> tuple[Any, Any]:
        """The lowest and the highest values of a Gymnasium space of this kind."""
        raise NotImplementedError

    @staticmethod
    def gym_from_json(fields: dict[str, Any]) -> gym.Space:
        raise NotImplementedError

    def to_gym(self) -> gym.Space:
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        raise NotImplementedError

    def as_sampled(self) -> "Leaf":
        """This leaf of an action, as rows keep it."""
        return self

    def contradiction(self) -> str:
        """Why no space of this kind is like this, if none is."""
        if not (self.low <= self.high).all():
            return "a bound is NaN, or the lower is above the upper"
        if self.continuous:
            return ""
        if self.dtype.kind == "f" or int(self.high.max()) - int(self.low.min()) >= (1 << 63) - 1:
            return "its values are not whole numbers, or are too many"
        return ""

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        """A copy of sampled actions that is within the space."""
        return actions.astype(self.dtype)

    def each_for_env(self, actions: np.ndarray) -> list[Any]:
        """The same, row by row, each of the type that Gymnasium's own `sample` gives."""
        return list(self.for_env(actions))

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def counts(self) -> list[int]:
        """How many values each entry can take, in a leaf that is not continuous."""
        return (self.high.astype(np.int64) - self.low.astype(np.int64) + 1).ravel().tolist()

    @cached_property
    def feature_width(self) -> int:
        """How many of an MLP's inputs it becomes."""
        return sum(self.counts) if self.categorical else self.size

    @cached_property
    def one_hot_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """For each of those inputs of a categorical leaf: its entry, and the label at which it is 1."""
        ranges = zip(self.low.ravel().tolist(), self.counts, strict=True)
        labels = np.concatenate([np.arange(low, low + count) for low, count in ranges])
        return np.repeat(np.arange(self.size), self.counts), labels

    @property
    def is_image(self) -> bool:
        return False

    @property
    def varies(self) -> bool:
        """Whether it holds padding, as a text or as a part of a sequence."""
        return self.in_sequence

    def readable(self, values: np.ndarray) -> np.ndarray:
        """These values as a batch shows them."""
        return values

    def each_value(self, values: np.ndarray) -> list[Any]:
        """Observations row by row, as an env gives them."""
        return list(values)

    def empty(self, *batch_shape: int) -> np.ndarray:
        return np.zeros((*batch_shape, *self.shape), self.dtype)

    def forbids(self, values: np.ndarray) -> bool:
        """Whether any of these values is not one that the space allows."""
        return bool(((values < self.low) | (values > self.high)).any())

    def may_be_unusable(self, observations: np.ndarray) -> bool:
        """A quick test of many at once. Very large numbers fail it too, so `fault` has the last word."""
        if self.dtype.kind == "f":
            return not math.isfinite(np.vdot(observations, observations))
        return self.forbids(observations)

    def fault(self, observation: np.ndarray) -> str:
        """What is wrong with it, if anything is."""
        if self.dtype.kind == "f" and not np.isfinite(observation).all():
            return f"NaN or infinity in {self.name}"
        if not self.forbids(observation):
            return ""
        index = tuple(np.argwhere(((observation < self.low) | (observation > self.high))[None])[0, 1:].tolist())
        allowed = f"{self.low[index]} to {self.high[index]}"
        return f"{observation[index]} in {self.name}{list(index) or ''}, whose space allows only {allowed}"

    def cast(self, value: Any, *batch_shape: int) -> np.ndarray:
        if type(value) is np.ndarray and value.dtype is self.dtype and value.shape == batch_shape + self.shape:
            return value
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise SpaceError(f"{self.name} is not an array of shape {self.shape}: {error}") from None
        if array.dtype.kind not in "biuf":
            raise SpaceError(f"{self.name} must hold numbers, but it is {value!r:.80}")
        if array.shape != (wanted := (*batch_shape, *self.shape)):
            rows = f", and {batch_shape[0]} rows of that make {wanted}" if batch_shape else ""
            raise SpaceError(f"{self.name} has shape {array.shape}, but its space has shape {self.shape}{rows}")
        if array.dtype == self.dtype:
            return array
        with np.errstate(all="ignore"):
            result = array.astype(self.dtype)
        if self.dtype.kind != "f" and not np.array_equal(result, array):
            raise SpaceError(f"{self.name} holds {array[result != array].flat[0]}, which {self.dtype} cannot hold")
        return result


class BoxLeaf(Leaf):
    GYM_TYPE = gym.Box
    HEAD = GaussianHead
    OPTIONAL_KEYS = ("shape", "low", "high", "dtype")
    continuous = True

    @staticmethod
    def gym_bounds(space: gym.Box) -> tuple[Any, Any]:
        return space.low, space.high

    @staticmethod
    def gym_from_json(fields: dict[str, Any]) -> gym.Space:
        dtype = named_dtype(fields.get("dtype", "float32"))
        lowest, highest = _widest_bounds(dtype)
        low, high = _read_bound(fields.get("low"), lowest, dtype), _read_bound(fields.get("high"), highest, dtype)
        if "shape" in fields:
            shape = tuple(np.atleast_1d(_read_counts(fields["shape"], "shape")).tolist())
        elif not (shape := low.shape or high.shape):
            raise ValueError("it needs a shape, or a list as a bound")
        for bound in (low, high):
            if bound.ndim and bound.shape != shape:
                raise ValueError(f"a bound has shape {bound.shape}, and the space {shape}")
        return gym.Box(np.full(shape, low), np.full(shape, high), shape, dtype.type)

    def to_gym(self) -> gym.Space:
        return gym.Box(self.low.copy(), self.high.copy(), self.shape, self.dtype.type)

    def to_json(self) -> dict[str, Any]:
        low, high = _write_bound(self.low), _write_bound(self.high)
        return {"shape": list(self.shape), "low": low, "high": high, "dtype": self.dtype.name}

    def as_sampled(self) -> Leaf:
        """A Gaussian's sample is a float, whatever the env takes."""
        dtype = self.dtype if self.dtype.kind == "f" else np.float32
        return dataclasses.replace(self, dtype=np.result_type(dtype, np.float32))

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        values = actions if self.dtype.kind == "f" else actions.round()
        return np.minimum(np.maximum(values, self.low), self.high).astype(self.dtype)

    def each_for_env(self, actions: np.ndarray) -> list[Any]:
        values = self.for_env(actions)
        return list(values) if self.shape else [np.asarray(value) for value in values]

    @property
    def is_image(self) -> bool:
        return self.dtype == "uint8" and len(self.shape) - self.in_sequence >= 2 and bool((self.high == 255).all())

    def forbids(self, values: np.ndarray) -> bool:
        return False


class DiscreteLeaf(Leaf):
    GYM_TYPE = gym.Discrete
    HEAD = CategoricalHead
    REQUIRED_KEYS = ("n",)
    OPTIONAL_KEYS = ("start", "dtype")
    categorical = True

    @staticmethod
    def gym_bounds(space: gym.Discrete) -> tuple[Any, Any]:
        return space.start, space.start + (space.n - 1)

    @staticmethod
    def gym_from_json(fields: dict[str, Any]) -> gym.Space:
        dtype = _read_dtype(fields)
        return gym.Discrete(_read_counts(fields["n"], "n").tolist(), start=fields.get("start", 0), **dtype)

    def contradiction(self) -> str:
        return "a Discrete has no shape" if self.shape[self.in_sequence :] else super().contradiction()

    def to_gym(self) -> gym.Space:
        dtype: Any = {} if self.dtype == np.int64 else {"dtype": self.dtype.type}  # Gymnasium 1.1 has no such keyword
        return gym.Discrete(self.counts[0], start=int(self.low), **dtype)

    def to_json(self) -> dict[str, Any]:
        return {"n": self.counts[0], "start": self.low.tolist(), **_write_dtype(self.dtype)}

    def each_for_env(self, actions: np.ndarray) -> list[Any]:
        return list(actions.flat)  # scalars need no copy


class MultiDiscreteLeaf(Leaf):
    GYM_TYPE = gym.MultiDiscrete
    HEAD = CategoricalHead
    REQUIRED_KEYS = ("nvec",)
    OPTIONAL_KEYS = ("start", "dtype")
    categorical = True

    @staticmethod
    def gym_bounds(space: gym.MultiDiscrete) -> tuple[Any, Any]:
        return space.start, space.start + (space.nvec - 1)

    @staticmethod
    def gym_from_json(fields: dict[str, Any]) -> gym.Space:
        dtype = _read_dtype(fields)
        return gym.MultiDiscrete(_read_counts(fields["nvec"], "nvec"), start=fields.get("start"), **dtype)

    def to_gym(self) -> gym.Space:
        return gym.MultiDiscrete(np.reshape(self.counts, self.shape), self.dtype.type, start=self.low.copy())

    def to_json(self) -> dict[str, Any]:
        nvec = np.reshape(self.counts, self.shape).tolist()
        return {"nvec": nvec, "start": self.low.tolist(), **_write_dtype(self.dtype)}


class MultiBinaryLeaf(Leaf):
    GYM_TYPE = gym.MultiBinary
    HEAD = BernoulliHead
    REQUIRED_KEYS = ("n",)

    @staticmethod
    def gym_bounds(space: gym.MultiBinary) -> tuple[Any, Any]:
        return 0, 1

    @staticmethod
    def gym_from_json(fields: dict[str, Any]) -> gym.Space:
        return gym.MultiBinary(_read_counts(fields["n"], "shape").tolist())

    def contradiction(self) -> str:
        return "its bounds are not 0 and 1" if self.low.any() or (self.high != 1).any() else super().contradiction()

    def to_gym(self) -> gym.Space:
        return gym.MultiBinary(self.shape[0] if len(self.shape) == 1 else self.shape)

    def to_json(self) -> dict[str, Any]:
        return {"n": list(self.shape)}


class AnyText(gym.Text):
    """A Text that allows every character, and whose `max_length` counts bytes of UTF-8. Its samples are ASCII."""

    def __init__(self, max_length: int, min_length: int = 0) -> None:
        super().__init__(max_length, min_length=min_length, charset=string.ascii_letters + string.digits + " ")

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) and len(x) >= self.min_length and len(x.encode()) <= self.max_length

    def __repr__(self) -> str:
        return f"Text({self.min_length}, {self.max_length})"


@dataclass(frozen=True, eq=False)
class TextLeaf(Leaf):
    """A string, as its UTF-8 bytes with zeros after them. The built-in policies do not read it."""

    GYM_TYPE = gym.Text
    REQUIRED_KEYS = ("max_length",)
    OPTIONAL_KEYS = ("min_length", "charset")

    space: Space = field(kw_only=True)

    @classmethod
    def of(cls, space: Space, *fields: Any) -> Leaf:
        if space != cls.describe(space.limit, space.min_length, space.charset) or space.min_length > space.limit:
            raise ValueError("a text's lengths do not fit its bytes")
        return cls(*fields, space=space)

    @staticmethod
    def describe(max_length: int, min_length: int, charset: str) -> Space:
        width = max_length * max((len(character.encode()) for character in charset), default=1)
        return Space(
            "text", "uint8", (width,), b"\0", b"\xff", limit=max_length, min_length=min_length, charset=charset
        )

    @staticmethod
    def gym_from_json(fields: dict[str, Any]) -> gym.Space:
        max_length, min_length = _read_counts(fields["max_length"], "max_length").tolist(), fields.get("min_length", 0)
        if not (type(min_length) is int and type(max_length) is int and 0 <= min_length <= max_length):
            raise ValueError("min_length and max_length must be whole numbers, from 0 up and in that order")
        if "charset" not in fields:
            return AnyText(max_length, min_length)
        if not (isinstance(charset := fields["charset"], str) and charset):
            raise ValueError("charset must be a string of the allowed characters. Leave it out to allow any")
        return gym.Text(max_length, min_length=min_length, charset=charset)

    def to_gym(self) -> gym.Space:
        return self.gym_from_json(self.to_json())

    def to_json(self) -> dict[str, Any]:
        charset = {"charset": self.space.charset} if self.space.charset else {}
        return {"max_length": self.space.limit, "min_length": self.space.min_length, **charset}

    @cached_property
    def feature_width(self) -> int:
        return 0

    @property
    def varies(self) -> bool:
        return True

    def forbids(self, values: np.ndarray) -> bool:
        return False

    def readable(self, values: np.ndarray) -> np.ndarray:
        return np.array(self.each_value(values), np.str_).reshape(values.shape[:-1])

    def each_value(self, values: np.ndarray) -> list[Any]:
        return [raw.decode() for raw in np.ascontiguousarray(values).view(f"S{values.shape[-1]}").ravel().tolist()]

    def cast(self, value: Any, *batch_shape: int) -> np.ndarray:
        """From strings, or from an array that is already of this form."""
        width = self.shape[-1]
        try:
            if isinstance(value, str) and not batch_shape:
                texts = [value]
            elif (given := np.asarray(value, None if hasattr(value, "dtype") else object)).shape == batch_shape:
                texts = given.ravel().tolist()
            elif given.shape == (*batch_shape, width) and given.dtype == np.uint8:
                texts = self.each_value(given)
            else:
                raise TypeError
            encoded = [self._encoded(text) for text in texts]
        except (UnicodeEncodeError, UnicodeDecodeError) as error:
            raise SpaceError(f"{self.name} is not valid Unicode: {error.reason}") from None
        except (TypeError, ValueError):
            wanted = f"{math.prod(batch_shape)} strings" if batch_shape else "a string"
            raise SpaceError(f"{self.name} must be {wanted}, but it is {value!r:.80}") from None
        return np.array(encoded, f"S{width}").view(np.uint8).reshape(*batch_shape, width)

    def _encoded(self, text: Any) -> bytes:
        raw, limit, width = str.encode(text), self.space.limit, self.shape[-1]
        if b"\0" in raw:
            raise SpaceError(f"{self.name} holds the character NUL, which marks the end of a text. Leave it out")
        if len(text) > limit or len(raw) > width:
            size, most = (f"{len(text)} characters", limit) if len(text) > limit else (f"{len(raw)} bytes", width)
            raise SpaceError(
                f"{self.name} is {text!r:.40}, which has {size}, and the limit is {most}. "
                "Give its space a greater `max_length`"
            )
        return raw

    def outside(self, text: str) -> str:
        """How a text that fits breaks the other rules of its space, if it does."""
        if len(text) < self.space.min_length:
            return f"shorter than its min_length of {self.space.min_length}"
        foreign = sorted(set(text) - set(self.space.charset)) if self.space.charset else []
        return f"and its charset lacks {foreign[0]!r}" if foreign else ""


LEAF_KINDS: dict[Any, type[Leaf]] = {
    "box": BoxLeaf,
    "discrete": DiscreteLeaf,
    "multi_discrete": MultiDiscreteLeaf,
    "multi_binary": MultiBinaryLeaf,
    "text": TextLeaf,
}


def _read_counts(value: Any, key: str) -> np.ndarray:
    counts = np.asarray(value)
    if counts.size and (counts.dtype.kind != "i" or counts.min() < 1):
        raise ValueError(f"{key} must hold whole numbers above 0, not {value!r}")
    if (np.prod if key == "shape" else np.sum)(counts, dtype=np.float64) > MAX_VALUE_BYTES:
        raise ValueError(f"{key} is over the limit of {MAX_VALUE_BYTES:,} entries")
    return counts


def _read_dtype(fields: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": named_dtype(fields["dtype"]).type} if "dtype" in fields else {}


def _write_dtype(dtype: np.dtype) -> dict[str, str]:
    return {} if dtype == np.int64 else {"dtype": dtype.name}


def _widest_bounds(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)


def _read_bound(value: Any, widest: float, dtype: np.dtype) -> np.ndarray:
    given = np.array(value, object)
    if not all(entry is None or isinstance(entry, int | float) for entry in given.flat):
        raise ValueError(f"a bound is a number, null for none, or a list of these, not {value!r}")
    with np.errstate(over="ignore"):  # a bound beyond the dtype's range is none
        return np.array([widest if entry is None else entry for entry in given.flat], dtype).reshape(given.shape)


def _write_bound(bound: np.ndarray) -> Any:
    """One number if all entries share it. JSON has no infinity, so that is null."""
    values = bound.flat[0] if (bound == bound.flat[0]).all() else bound
    return np.where(np.isfinite(values), np.asarray(values).astype(object), np.array(None)).tolist()
