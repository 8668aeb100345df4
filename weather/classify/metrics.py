"""Classification scores. Macro means cover the classes that have true examples, and say which."""

from collections.abc import Sequence

import numpy as np

from weather.data.labels import label_parts
from weather.runs.files import Row


def confusion(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts [true, predicted]."""
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, classes)


def scores(labels: np.ndarray, predicted: np.ndarray, classes: int) -> Row:
    """Scores by class are NaN for a class with no true example. One that is never predicted has precision 0."""
    counts = confusion(labels, predicted, classes)
    hits, support, claimed = counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)
    by_class = {
        "precision": hits / claimed.clip(min=1),
        "recall": hits / support.clip(min=1),
        "f1": 2 * hits / (support + claimed).clip(min=1),
    }
    return {
        "accuracy": float(hits.sum() / len(labels)),
        "errors": int(len(labels) - hits.sum()),
        **{f"macro_{name}": float(values[support > 0].mean()) for name, values in by_class.items()},
        **{f"class_{name}": np.where(support > 0, values, np.nan) for name, values in by_class.items()},
        "confusion": counts,
    }


def macro_f1(labels: np.ndarray, predicted: np.ndarray) -> float:
    return scores(labels, predicted, int(max(labels.max(), predicted.max())) + 1)["macro_f1"]


def merge_classes(probabilities: np.ndarray, into: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Sum the probabilities of the classes that `into` gives one name: those names, and [N, names]."""
    names = sorted(set(into))
    return names, probabilities @ (np.array(into)[:, None] == np.array(names))


def marginal_scores(labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]) -> Row:
    """Weather and time scores, from joint probabilities that are summed before the argmax."""
    row: Row = {}
    for part, values in label_parts(classes).items():
        names, marginal = merge_classes(probabilities, values)
        found = scores(np.searchsorted(names, values)[labels], marginal.argmax(axis=1), len(names))
        row |= {f"{part}_{name}": found[name] for name in ("accuracy", "macro_f1")}
    return row


def mean_and_sd(values: Sequence[float] | np.ndarray) -> Row:
    """The mean and sample SD of the values that are defined, and how many those are."""
    defined = np.array(values, dtype=float)
    defined = defined[np.isfinite(defined)]
    return {
        "mean": float(defined.mean()) if len(defined) else None,
        "sd": float(defined.std(ddof=1)) if len(defined) > 1 else None,
        "n": len(defined),
    }
