"""Counter-based randomness: a function of seed, slot and step, whichever process asks and however often."""

import hashlib

import numpy as np

_GOLDEN, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def stream_key(seed: int, slot: int, agent: str = "") -> int:
    return _hash("noise", seed, slot, agent)


def episode_seed(seed: int, slot: int, episode: int) -> int:
    """31 bits, because many simulators take a C int."""
    return _hash("reset", seed, slot, episode) >> 33


def uniforms(keys: np.ndarray, steps: np.ndarray, width: int) -> np.ndarray:
    """For each key, `width` numbers strictly between 0 and 1, from that step's place in a SplitMix64 sequence."""
    # Transposed, because NumPy is slow on short rows.
    x = np.arange(width, dtype=np.uint64)[:, None] + (keys + steps * np.uint64(width))
    x *= _GOLDEN
    x ^= x >> 30
    x *= _FIRST
    x ^= x >> 27
    x *= _SECOND
    x ^= x >> 31
    return (((x >> 12).view(np.int64) + 0.5) * 2.0**-52).T
