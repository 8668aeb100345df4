"""The one label-free rule that selects epochs and methods: agreement with the teacher's pseudo-labels."""

from collections.abc import Sequence

import numpy as np

from weather.runs.files import Row

MARGIN = 0.02  # by which an adapted model must beat the unadapted one
COLLAPSE = 0.99  # the share of the target in one class at which a model has collapsed


def agreement(predicted: np.ndarray, pseudo_labels: np.ndarray) -> float:
    """Macro recall of the pseudo-labels, in which a class of n images weighs n / (n + 5).

    It rewards no particular class balance, and a class that the teacher names only a few times cannot decide it.
    """
    sizes = np.bincount(pseudo_labels)
    hits = np.bincount(pseudo_labels[predicted == pseudo_labels], minlength=len(sizes))
    return float((hits / (sizes + 5)).sum() / (sizes / (sizes + 5)).sum())


def has_collapsed(predicted: np.ndarray) -> bool:
    return bool(np.bincount(predicted).max() >= COLLAPSE * len(predicted))


def best(candidates: Sequence[Row], by: str = "score") -> int:
    """The index of the earliest best candidate. The first is the unadapted model; no collapsed one replaces it."""
    eligible = [i for i, candidate in enumerate(candidates) if i == 0 or not candidate["collapsed"]]
    return max(eligible, key=lambda i: candidates[i][by])
