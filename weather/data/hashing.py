"""Perceptual hashes, and the groups of near duplicates that they reveal. The work is done in csrc/."""

import os
from collections.abc import Sequence
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from weather.errors import InputError


def phash(thumbnails: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Hash grey thumbnails: uint8 [N, 32, 32] -> uint64 [N].

    The bits are the lowest 8 x 8 frequencies of the orthonormal DCT-II, row by row with DC in the top bit. A bit is set
    when its coefficient exceeds the median of all 64 by more than 1e-7, so that rounding noise sets none.
    """
    thumbnails = np.asarray(thumbnails)
    if thumbnails.dtype != np.uint8:
        raise TypeError(f"thumbnails must be uint8, not {thumbnails.dtype}")
    if thumbnails.shape[1:] != (32, 32):
        raise ValueError(f"thumbnails must have shape [N, 32, 32], not {list(thumbnails.shape)}")
    return _extension().phash(np.ascontiguousarray(thumbnails), _usable_cores())


def components(hashes: NDArray[np.uint64] | Sequence[int], radius: int = 4) -> NDArray[np.int64]:
    """For each hash, the smallest index in its group: uint64 [N] or a list of ints -> int64 [N].

    Two hashes share a group when a chain of hashes joins them in which each step changes at most `radius` bits.
    The result is exact and does not depend on the number of threads.
    """
    if not _is_integer(radius):
        raise TypeError(f"radius must be an integer, not {radius!r}")
    if not 0 <= radius <= 64:
        raise ValueError(f"radius must be from 0 to 64, not {radius}")
    return _extension().components(_hash_array(hashes), int(radius), _usable_cores())


def _hash_array(hashes: NDArray[np.uint64] | Sequence[int]) -> NDArray[np.uint64]:
    # Left to guess, NumPy makes floats of a list with ints on both sides of 2**63.
    if isinstance(hashes, list | tuple | range):
        for value in hashes:
            if not _is_integer(value):
                raise TypeError(f"hashes must be integers, not {type(value).__name__}")
            if not 0 <= value < 2**64:
                raise ValueError(f"hashes must be from 0 to 2**64 - 1, not {value}")
        return np.array(hashes, dtype=np.uint64)
    array = np.asarray(hashes)
    if array.dtype != np.uint64:
        raise TypeError(f"hashes must be a uint64 array or a list of integers, not {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"hashes must have shape [N], not {list(array.shape)}")
    return np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _extension() -> ModuleType:
    try:
        import _weather_native
    except ImportError as error:
        raise InputError(
            f"The C++ extension _weather_native is not built for this Python ({error}). In the repository, run "
            "`pip install .` or `python setup.py build_ext --inplace`; either needs a C++17 compiler."
        ) from error
    return _weather_native
