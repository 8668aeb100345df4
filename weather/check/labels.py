"""Which labels are probably wrong?"""

import numpy as np

from weather.check.evidence import Evidence, Outcome, level_status
from weather.check.words import share_of
from weather.data.listing import CONFLICTING
from weather.records.check import Check, Figure, Suspect
from weather.stats import share

ODDS = 2  # by which the model must prefer another class to the label
FEW = 0.02


def find_suspects(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rows whose label the model clearly rejects, the least probable label first.

    It does so if it finds another class twice as likely, or is as sure of another as it is of that class's own images.
    """
    own, best, predicted = probabilities[np.arange(len(labels)), labels], probabilities.max(1), probabilities.argmax(1)
    classes = probabilities.shape[1]
    usual = np.bincount(labels, own, classes) / np.bincount(labels, minlength=classes).clip(min=1)
    rejected = np.flatnonzero((predicted != labels) & ((best >= ODDS * own) | (best >= usual[predicted])))
    return rejected[np.argsort(own[rejected], kind="stable")]


def check_labels(evidence: Evidence, beats_chance: bool) -> Outcome:
    if not beats_chance:
        summary = "A model that is not shown to be better than chance cannot point at wrong labels."
        return Outcome(Check(name="labels", status="undecided", summary=summary))
    rows = find_suspects(evidence.probabilities, evidence.labels)
    is_suspect = np.isin(np.arange(len(evidence.labels)), rows)
    suspected = share(is_suspect, evidence.groups)
    summary = "The model clearly rejects no label"
    if len(rows):
        summary = (
            f"The model clearly rejects {len(rows):,} labels, {share_of(suspected)}, of which the first are the "
            "likeliest to be wrong and the others may be its own errors"
        )
    conflicting = evidence.pool.excluded().get(CONFLICTING, 0)
    if conflicting:
        summary += f"; {conflicting:,} more images have identical pixels under different labels"
    check = Check(
        name="labels",
        status=level_status(is_suspect.mean() < FEW and not conflicting),
        summary=f"{summary}.",
        weak=conflicting > 0,
        axis="share of each class's labels that is rejected",
        measures={"suspect-labels": suspected},
    )
    for label in np.unique(evidence.labels):
        inside = evidence.labels == label
        check.figures.append(
            Figure(name=evidence.classes[label], estimate=share(is_suspect[inside], evidence.groups[inside]))
        )
    for row in rows:
        suspect = Suspect(
            path=evidence.data.samples[evidence.indices[row]].path,
            label=evidence.classes[evidence.labels[row]],
            predicted=evidence.classes[evidence.predicted[row]],
            label_probability=evidence.probabilities[row, evidence.labels[row]],
        )
        check.suspects.append(suspect)
    return Outcome(check, evidence.examples("The likeliest wrong labels", rows))
