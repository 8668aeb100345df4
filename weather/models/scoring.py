"""One model on the images that it may be scored on."""

import logging
from collections.abc import Sequence
from itertools import repeat

import numpy as np
from msgspec.structs import asdict

from weather.data.collection import Collection, copies_of
from weather.data.labels import PRESETS, canonical
from weather.data.listing import REASONS, UNREADABLE, Listing
from weather.data.unseen import LEAKED, Pool, unseen_images
from weather.errors import InputError
from weather.models.model import Model
from weather.records.common import PoolScores
from weather.runs.formats import encode_csv
from weather.stats import better_order, scores, share

UNKNOWN_CLASS = "of a class that the model lacks"

logger = logging.getLogger(__name__)


def _same_or_alias(labels: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    aliases = {canonical(PRESETS.get(name, name)): name for name in classes}
    matched = {}
    for label in labels:
        if label in classes:
            matched[label] = label
        elif canonical(label) in aliases:
            matched[label] = aliases[canonical(label)]
    return matched


def match_classes(labels: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """The model's class for each of the data's labels: the same name, or failing that an alias of it."""
    matched = _same_or_alias(labels, classes)
    unknown, unused = sorted(set(labels) - set(matched)), sorted(set(classes) - set(matched.values()))
    if unknown and unused:
        raise InputError(
            f"The data has classes that the model lacks ({', '.join(unknown)}), and the model has classes that the "
            f"data lacks ({', '.join(unused)}). Rename them to match, or map them with `weather transfer`."
        )
    return matched


def check_classes(listing: Listing, classes: Sequence[str]) -> None:
    """Stop before any decoding if the names cannot be matched."""
    match_classes(sorted({sample.label for sample in listing.samples if sample.split not in REASONS} - {""}), classes)


def labels_for(model: Model, data: Collection) -> np.ndarray:
    """Each image's label as an index of the model's classes, or -1."""
    index = {label: model.classes.index(name) for label, name in _same_or_alias(data.classes, model.classes).items()}
    return np.array([index.get(sample.label, -1) for sample in data.samples])


def choose_pool(model: Model, data: Collection, train: Collection | None = None) -> Pool:
    """The images of the model's classes that it has not seen, and that are no copies of those in `train`."""
    pool = unseen_images(data, model.info).without(labels_for(model, data) < 0, UNKNOWN_CLASS)
    if train:
        pool = pool.without(copies_of(data, train), LEAKED)
    logger.info(pool.describe())
    return pool


def pool_scores(
    data: Collection, pool: Pool, labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> PoolScores:
    """`labels` and `predicted` are indices of `classes`, for the pool's images."""
    groups = data.groups[pool.indices]
    return PoolScores(
        **asdict(scores(labels, predicted, len(classes))),
        images=len(labels),
        macro_classes=[classes[label] for label in np.unique(labels)],
        accuracy_interval=share(labels == predicted, groups),
        description=pool.description,
        excluded=pool.excluded(),
        better_order=better_order(labels, predicted, groups, classes),
    )


def predictions_csv(data: Collection, pool: Pool, probabilities: np.ndarray, classes: Sequence[str]) -> bytes:
    """Every image: its prediction and each class's probability, or why it was left out."""
    first, last = ["path", "label", "predicted", "probability"], "left_out"
    by_class = [f"class {name}" if name in (*first, last) else name for name in classes]
    rows: list[dict[str, object]] = [
        {"path": sample.path, "label": sample.label, last: reason}
        for sample, reason in [*zip(data.samples, pool.reasons, strict=True), *zip(data.unreadable, repeat(UNREADABLE))]
    ]
    for i, row in zip(pool.indices, probabilities, strict=True):
        rows[i] |= {"predicted": classes[row.argmax()], "probability": round(row.max(), 6)}
        rows[i] |= zip(by_class, row.round(6).tolist(), strict=True)
    return encode_csv(sorted(rows, key=lambda row: str(row["path"])), [*first, *by_class, last])
