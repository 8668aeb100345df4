"""95% bootstrap intervals that resample similarity groups, since the images of a group are not independent."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from weather.classify.metrics import mean_and_sd
from weather.runs.files import Row

MIN_GROUPS = 20
RESAMPLES = 2000

Values = Sequence | np.ndarray


def estimate(values: Values, groups: Values, strata: Values | None = None, seed: int = 0) -> Row:
    """The mean over images, with `low` and `high` ends that are None below `MIN_GROUPS`. NaN values are left out.

    Whole groups are drawn with replacement, within each stratum. A percentile interval from few groups is too narrow,
    so its level is raised to match Student's t (the expanded percentile interval).
    """
    numbers = np.array(values, dtype=float)
    defined = np.isfinite(numbers)
    numbers, group_of = numbers[defined], np.unique(np.asarray(groups)[defined], return_inverse=True)[1]
    stratum_of = np.zeros(len(numbers)) if strata is None else np.asarray(strata)[defined]
    count = len(np.unique(group_of))
    row = mean_and_sd(numbers) | {"groups": count, "low": None, "high": None}
    if count < MIN_GROUPS:
        return row
    rng = np.random.default_rng(seed)
    totals, sizes = np.zeros(RESAMPLES), np.zeros(RESAMPLES)
    for stratum in np.unique(stratum_of):
        members = np.unique(group_of[stratum_of == stratum], return_inverse=True)[1]
        group_totals, group_sizes = np.bincount(members, numbers[stratum_of == stratum]), np.bincount(members)
        for block in np.split(np.arange(RESAMPLES), 20):  # a block at a time bounds the memory
            drawn = rng.integers(len(group_sizes), size=(len(block), len(group_sizes)))
            totals[block] += group_totals[drawn].sum(axis=1)
            sizes[block] += group_sizes[drawn].sum(axis=1)
    tail = special.ndtr(np.sqrt(count / (count - 1)) * special.stdtrit(count - 1, 0.025))
    low, high = np.quantile(totals / sizes, [tail, 1 - tail]).tolist()
    return row | {"low": low, "high": high}


def accuracy_estimate(hits: np.ndarray, groups: Values) -> Row:
    """`estimate` for a share. With no misses, or no hits, every resample agrees; the exact binomial bound serves."""
    row = estimate(hits, groups)
    if row["low"] is not None and row["mean"] in (0, 1):
        bound = 0.025 ** (1 / row["groups"])
        row |= {"low": bound} if row["mean"] else {"high": 1 - bound}
    return row
