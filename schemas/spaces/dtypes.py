"""NumPy's dtypes by names that came from a peer or a file."""

import re

import numpy as np

NUMBERS = "biuf"
_ONE_TYPE = re.compile(r"[<>|=]?[A-Za-z?_]+[0-9]{0,9}(\[[0-9]{0,9}[A-Za-z]+\])?")


def named_dtype(name: object, kinds: str = NUMBERS) -> np.dtype:
    """Raises ValueError or TypeError. NumPy alone would also read records, subarrays and Python literals in a name."""
    if not (isinstance(name, str) and _ONE_TYPE.fullmatch(name) and (dtype := np.dtype(name)).kind in kinds):
        raise ValueError(f"{name!r:.40} is not a dtype that can be used here, such as float32")
    return dtype


def array_from_bytes(raw: bytes, dtype_name: object, kinds: str) -> np.ndarray:
    """A flat view of them."""
    array = np.frombuffer(raw, named_dtype(dtype_name, kinds))
    if array.dtype.kind == "U" and array.view(f"{array.dtype.str[0]}u4").max(initial=0) > 0x10FFFF:
        raise ValueError("a text has a character beyond Unicode")
    return array
