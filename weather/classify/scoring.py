"""The classification tables (section 4.1 of the first paper), from saved test probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from weather.classify.intervals import accuracy_estimate, estimate
from weather.classify.metrics import marginal_scores, mean_and_sd, scores
from weather.data.collection import Collection
from weather.runs.files import Row

SUMMARISED = ("accuracy", "macro_precision", "macro_recall", "macro_f1", "weather_accuracy", "time_accuracy")


@dataclass(frozen=True)
class Fit:
    about: Row  # model, seed, baseline, and how it was trained
    probabilities: np.ndarray  # [test images, classes]

    @property
    def name(self) -> str:
        return self.about["model"]

    @property
    def seed(self) -> int:
        return self.about["seed"]

    @property
    def predicted(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1)


def prediction_rows(data: Collection, test: np.ndarray, fits: Sequence[Fit]) -> list[Row]:
    rows = [
        {"model": fit.name, "seed": fit.seed, "path": data.samples[i].path, "label": data.samples[i].label}
        | {"predicted": data.classes[p.argmax()], "probability": round(p.max(), 6)}
        for fit in fits
        for i, p in zip(test, fit.probabilities, strict=True)
    ]
    return sorted(rows, key=lambda row: (row["model"], row["seed"], row["path"]))


def classification_tables(data: Collection, test: np.ndarray, fits: Sequence[Fit]) -> Row:
    labels, groups, classes = data.labels[test], data.groups[test], data.classes
    rows = [
        fit.about | scores(labels, fit.predicted, len(classes)) | marginal_scores(labels, fit.probabilities, classes)
        for fit in fits
    ]
    names = list(dict.fromkeys(fit.name for fit in fits))
    hits = {name: np.mean([fit.predicted == labels for fit in fits if fit.name == name], axis=0) for name in names}
    models = []
    for name in names:
        own = [row for row in rows if row["model"] == name]
        models.append(
            {"model": name, "baseline": own[0]["baseline"], "seeds": [row["seed"] for row in own]}
            | {key: mean_and_sd([row[key] for row in own]) for key in SUMMARISED if key in own[0]}
            | {"class_f1": np.mean([row["class_f1"] for row in own], axis=0)}
            | {"accuracy_interval": accuracy_estimate(hits[name], groups)}
        )
    return {
        "classes": classes,
        "macro_classes": [classes[label] for label in np.unique(labels)],
        "fits": rows,
        "models": models,
        "differences": [
            {"model": a, "minus": b} | estimate(hits[a] - hits[b], groups) for a, b in combinations(names, 2)
        ],
    }
