"""Arrays are contiguous, and float32 unless a comment says otherwise. Results go into the last arguments.

kernels.h has the layouts. An array that does not fit raises a ValueError.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy import ndarray

INSTRUCTIONS: str  # "avx512", "avx2", "neon" or "portable"
VERSION: int
PAD: int
GAUSSIAN: int
BERNOULLI: int
MAX_LAYERS: int
MAX_WIDTH: int

_Distribution: TypeAlias = tuple[ndarray, ndarray, int]  # the int32 entries, their ranges, the width of the parameters
_Transitions: TypeAlias = Sequence[ndarray]  # features, actions, reward, discount, next features
_Sums: TypeAlias = tuple[float, float, float, float, float]  # of the metrics, over the rows from `first` to `stop`

def exp(values: ndarray, /) -> None: ...
def log(values: ndarray, /) -> None: ...
def all_finite(values: ndarray, /) -> bool: ...  # float32 or float64

# The table is float64, and so are the values if they are `wide`.
def normalise(table: ndarray, values: ndarray, wide: bool, features: ndarray, /) -> None: ...
def forward(
    widths: ndarray, relu: bool, weights: ndarray, inputs: ndarray, outputs: ndarray, units: ndarray | None = None, /
) -> None: ...
def noise(of: _Distribution, keys: ndarray, steps: ndarray, noise: ndarray, /) -> None: ...  # from two uint64 arrays
def sample(of: _Distribution, squash: ndarray | None, params: ndarray, noise: ndarray, actions: ndarray, /) -> bool: ...
def logp(of: _Distribution, squash: ndarray | None, params: ndarray, actions: ndarray, logp: ndarray, /) -> None: ...

# Steps the envs from `first` on, and adds a timestep for each. It stops at a result that is not ordinary, and returns
# that env's index, the result, and whether it was raised. After the last env, the index is the number of envs.
def step_envs(
    ordinary: tuple[
        type, Any, tuple[type, ...], str
    ],  # an observation's type and dtype, a reward's types, a mask's key
    envs: tuple[list[Callable[[Any], Any]], ndarray, Any, ndarray],  # `step`s, slots, the watchdog's cell, timesteps
    meta: ndarray,  # the buffer's columns of integers
    rewards: ndarray,
    obs: ndarray,
    size: int,
    actions: list[Any],
    first: int,
    /,
) -> tuple[int, Any, bool]: ...
def orthonormalise(vectors: ndarray, width: int, /) -> None: ...
def moments(values: ndarray, mean: ndarray, variance: ndarray, /) -> None: ...  # all float64
def vtrace(
    batch: tuple[ndarray, ...],  # reward, value, next value, weight, and as bools terminated and last
    gamma: float,
    lam: float,
    target: ndarray,
    advantage: ndarray,
    /,
) -> None: ...
def actor_critic(
    model: tuple[ndarray, bool, ndarray, ndarray],  # the actor's int32 widths, relu, the int32 heads, the units
    batch: tuple[ndarray | None, ...],  # features, actions, a bool mask or None, logp, advantage, weight, target
    loss: tuple[float, float, float, bool],  # clip, vf_coef, ent_coef, whether to standardise the advantages
    weights: ndarray,
    rows: ndarray,  # int64
    first: int,
    stop: int,
    gradient: ndarray,
    /,
) -> _Sums: ...  # policy loss, value loss, entropy, approximate KL, clipped rows
def q_learning(
    model: tuple[ndarray, bool],
    batch: _Transitions,
    next_mask: ndarray,
    weights: ndarray,
    targets: ndarray,
    first: int,
    stop: int,
    gradient: ndarray,
    /,
) -> _Sums: ...  # the chosen actions' values, value loss
def soft_actor_critic(
    model: tuple[ndarray, bool, ndarray, tuple[float, float]],  # with the int32 columns, and the range of a log std
    batch: _Transitions,
    noise: ndarray,
    weights: ndarray,
    targets: ndarray,
    first: int,
    stop: int,
    gradient: ndarray,
    /,
) -> _Sums: ...  # policy loss, value loss, entropy, temperature
def norm(values: ndarray, /) -> float: ...
def adam(
    weights: ndarray,
    gradient: ndarray,
    mean: ndarray,
    square: ndarray,
    factor: float,
    rate: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    /,
) -> None: ...
def rmsprop(
    weights: ndarray, gradient: ndarray, square: ndarray, factor: float, rate: float, alpha: float, epsilon: float, /
) -> None: ...
def polyak(targets: ndarray, weights: ndarray, share: float, /) -> None: ...
