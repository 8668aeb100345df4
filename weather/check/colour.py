"""Does colour alone do as well? The first paper's two baselines, on this model's data."""

import numpy as np

from weather.check.evidence import Evidence, Outcome, level_status
from weather.check.words import points, share_of
from weather.classify.baselines import extra_trees, logistic_regression
from weather.data.labels import label_parts
from weather.records.check import Check, Figure
from weather.records.classify import Probabilities
from weather.runs.files import digest
from weather.runs.formats import array_format
from weather.runs.store import complete
from weather.stats import merge_classes, paired_difference, share

FOLDS = 4
MAX_IMAGES = 3000  # that are fitted on, and that are compared on


def check_colour(evidence: Evidence, train_features: np.ndarray, train_labels: np.ndarray) -> Outcome:
    """It is given the colour statistics and labels of the model's training images, as far as they are known."""
    if not evidence.is_enough or len(np.unique(evidence.labels)) < 2:
        summary = "There are too few scenes or classes to compare it with colour alone."
        return Outcome(Check(name="colour", status="undecided", summary=summary))
    rows = np.arange(len(evidence.labels))[:MAX_IMAGES]  # in digest order, so a fair sample
    key = digest(
        [evidence.indices[rows].tolist(), evidence.groups[rows].tolist(), train_features.sum(), train_labels.tolist()]
    )
    unit = evidence.trial.store.unit(f"scores/colour-{key[:16]}.npz", array_format(Probabilities))
    complete(
        {unit: lambda: _colour_probabilities(evidence, rows, train_features, train_labels)}, "Colour baselines", "fit"
    )
    by_colour, labels, groups = unit.load().probabilities, evidence.labels[rows], evidence.groups[rows]

    figures, leads, by_colour_alone = [], {}, {}
    for part, values in {"class": evidence.classes, **label_parts(evidence.classes)}.items():
        if len(set(values)) < 2:
            continue
        names, own = merge_classes(evidence.probabilities[rows], values)
        truth = np.searchsorted(names, values)[labels]
        hits, colour_hits = own.argmax(axis=1) == truth, merge_classes(by_colour, values)[1].argmax(axis=1) == truth
        leads[part], by_colour_alone[part] = paired_difference(hits, colour_hits, groups), share(colour_hits, groups)
        figures.append(Figure(name=f"{part}: the model", estimate=share(hits, groups)))
        figures.append(Figure(name=f"{part}: colour alone", estimate=by_colour_alone[part]))

    matched = [part for part, lead in leads.items() if not lead.is_above(0)]
    part = (matched or ["class"])[0]
    opening = "Colour alone may do as well" if matched else "It beats colour alone"
    check = Check(
        name="colour",
        status=level_status(not matched),
        summary=(
            f"{opening}: colour gets the {part} right on {share_of(by_colour_alone[part])}, and the model leads by "
            f"{points(leads[part])}."
        ),
        weak=(leads[part].mean or 0) <= 0,
        axis="accuracy",
        figures=figures,
        measures={"colour": leads["class"]},
    )
    return Outcome(check)


def _colour_probabilities(
    evidence: Evidence, rows: np.ndarray, train_features: np.ndarray, train_labels: np.ndarray
) -> Probabilities:
    """Fitted on the training images if they hold every class; else across folds of whole groups."""
    features, labels = evidence.data.facts.colour[evidence.indices[rows]], evidence.labels[rows]
    classes = len(evidence.classes)
    train_features, train_labels = train_features[:MAX_IMAGES], train_labels[:MAX_IMAGES]
    if len(train_labels) >= len(labels) / 2 and np.isin(labels, train_labels).all():
        return Probabilities(probabilities=_fit(train_features, train_labels, features, classes))
    probabilities = np.zeros((len(rows), classes))
    fold_of = np.unique(evidence.groups[rows], return_inverse=True)[1] % FOLDS
    for fold in np.unique(fold_of):
        held_out = fold_of == fold
        probabilities[held_out] = _fit(features[~held_out], labels[~held_out], features[held_out], classes)
    return Probabilities(probabilities=probabilities)


def _fit(features: np.ndarray, labels: np.ndarray, held_out: np.ndarray, classes: int) -> np.ndarray:
    """The mean opinion of both baselines, which spares a validation split to choose between them."""
    probabilities, present = np.zeros((len(held_out), classes)), np.unique(labels)
    if len(present) < 2:
        probabilities[:, present] = 1
        return probabilities
    linear = logistic_regression(features, labels, held_out, {"C": 1})
    probabilities[:, present] = (linear + extra_trees(features, labels, held_out, {"max_features": "sqrt"})) / 2
    return probabilities
