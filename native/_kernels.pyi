"""Arrays are contiguous, and float32 unless a comment says otherwise. kernels.h has the layout of the weights."""

from numpy import ndarray

INSTRUCTIONS: str  # "avx2", "neon" or "portable"
PAD: int
GAUSSIAN: int
BERNOULLI: int
MAX_LAYERS: int
MAX_WIDTH: int

def forward(widths: ndarray, relu: bool, weights: ndarray, inputs: ndarray, outputs: ndarray, /) -> None: ...
def gradient(
    model: tuple[ndarray, bool, ndarray, ndarray],  # the actor's int32 widths, relu, the int32 heads, the units
    batch: tuple[ndarray | None, ...],  # features, actions, a bool mask or None, logp, advantage, weight, target
    loss: tuple[float, float, float, bool],  # clip, vf_coef, ent_coef, whether to standardise the advantages
    weights: ndarray,
    rows: ndarray,  # int64
    gradient: ndarray,
    /,
) -> tuple[float, float, float, float, float]: ...  # policy_loss, value_loss, entropy, approx_kl, clip_fraction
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
def exp(x: float, /) -> float: ...
def log(x: float, /) -> float: ...
