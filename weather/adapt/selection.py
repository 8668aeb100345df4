"""The rules that select an epoch or a method. The first candidate is always the unadapted model."""

from collections.abc import Sequence

import numpy as np

from weather.records.checkpoint import Adaptation, AdaptedEpoch
from weather.stats import scores

MARGIN = 0.02  # by which an adapted model must beat the unadapted one, without labels
COLLAPSE = 0.99  # the share of the target in one class at which a model has collapsed


def agreement(predicted: np.ndarray, pseudo_labels: np.ndarray) -> float:
    """Macro recall of the pseudo-labels, in which a class of n images weighs n / (n + 5).

    It rewards no particular class balance, and a class that the teacher names only a few times cannot decide it.
    """
    sizes = np.bincount(pseudo_labels)
    hits = np.bincount(pseudo_labels[predicted == pseudo_labels], minlength=len(sizes))
    return float((hits / (sizes + 5)).sum() / (sizes / (sizes + 5)).sum())


def macro_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Over the images that have a label, which is -1 otherwise."""
    return scores(labels[labels >= 0], predicted[labels >= 0]).macro_recall


def has_collapsed(predicted: np.ndarray) -> bool:
    return bool(np.bincount(predicted).max() >= COLLAPSE * len(predicted))


def select_label_free(candidates: Sequence[AdaptedEpoch]) -> int:
    """The index of the one that agrees best with the teacher, if it clearly beats the unadapted model."""
    agreements = [candidate.label_free_score or 0 for candidate in candidates]
    best = _earliest_best(candidates, agreements)
    return best if agreements[best] > agreements[0] + MARGIN else 0


def select_oracle(candidates: Sequence[AdaptedEpoch], accuracies: Sequence[float]) -> int:
    """The paper's rule: the index of the highest macro accuracy on the target's labels."""
    return _earliest_best(candidates, accuracies)


def select(candidates: Sequence[AdaptedEpoch], rule: str) -> int:
    if rule == "oracle":
        return select_oracle(candidates, [candidate.score for candidate in candidates])
    return select_label_free(candidates)


def select_run(runs: Sequence[Adaptation], rule: str) -> int | None:
    """Which of these runs on one model ended best, by the same rule. None if the unadapted model is to be kept."""
    if not runs:
        return None
    best = select([runs[0].history[0], *(run.history[run.epoch] for run in runs)], rule)
    return best - 1 if best else None


def _earliest_best(candidates: Sequence[AdaptedEpoch], values: Sequence[float]) -> int:
    eligible = [i for i, candidate in enumerate(candidates) if i == 0 or not candidate.collapsed]
    return max(eligible, key=values.__getitem__)
