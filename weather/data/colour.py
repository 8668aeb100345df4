"""The 92 global colour statistics that the appearance baselines are fitted on."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

QUANTILES = np.array([0.10, 0.25, 0.50, 0.75, 0.90])
BINS = 16
LUMA_WEIGHTS = np.array([2126, 7152, 722], dtype=np.float32)  # in ten-thousandths

_LEVELS = np.arange(256) / 255
_LUMA_WHITE = 255 * 10_000  # below 2**24, so float32 holds every weighted sum exactly
_LUMA_BIN_STARTS = np.arange(BINS, dtype=np.int32) * (_LUMA_WHITE // BINS)


def colour_statistics(pixels: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Describe an RGB image, scaled to [0, 1]: uint8 [H, W, 3] -> float64 [92].

    R, G, B and luma (0.2126 R + 0.7152 G + 0.0722 B) give 23 values each: the mean, the population standard deviation,
    the 10, 25, 50, 75 and 90% quantiles (interpolated linearly) and the share of pixels in each of 16 equal bins.
    A value on the edge between two bins belongs to the upper one.
    """
    pixels = np.asarray(pixels)
    if pixels.dtype != np.uint8:
        raise TypeError(f"pixels must be uint8, not {pixels.dtype}")
    if pixels.shape[2:] != (3,) or pixels.size == 0:
        raise ValueError(f"pixels must have shape [H, W, 3] with at least one pixel, not {list(pixels.shape)}")
    counts = np.array(Image.fromarray(pixels).histogram()).reshape(3, 256)
    return np.concatenate([*map(_channel_statistics, counts), _luma_statistics(pixels.reshape(-1, 3))])


def _channel_statistics(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """One channel's statistics from how many pixels have each of the 256 levels."""
    cumulative = counts.cumsum()
    total = cumulative[-1]
    mean = counts @ _LEVELS / total
    deviation = np.sqrt(counts @ (_LEVELS - mean) ** 2 / total)
    ranks, fractions = _quantile_ranks(total)
    below, above = _LEVELS[cumulative.searchsorted(ranks, side="right")]
    histogram = counts.reshape(BINS, -1).sum(axis=1) / total
    return np.concatenate([[mean, deviation], below + fractions * (above - below), histogram])


def _luma_statistics(pixels: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Luma's statistics from one sort of its exact integer values."""
    luma = (pixels.astype(np.float32) @ LUMA_WEIGHTS).astype(np.int32)
    luma.sort()
    ranks, fractions = _quantile_ranks(luma.size)
    below, above = luma[ranks] / _LUMA_WHITE
    histogram = np.diff(luma.searchsorted(_LUMA_BIN_STARTS), append=luma.size) / luma.size
    moments = [luma.mean() / _LUMA_WHITE, luma.std() / _LUMA_WHITE]
    return np.concatenate([moments, below + fractions * (above - below), histogram])


def _quantile_ranks(total: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The sorted positions on either side of each quantile [2, 5], and how far it lies between them [5]."""
    positions = QUANTILES * (total - 1)
    return np.array([np.floor(positions), np.ceil(positions)], dtype=np.intp), positions % 1
