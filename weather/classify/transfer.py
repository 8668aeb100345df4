"""Direct transfer (section 5.4 of the first paper): a model as it is, on another data set, through a label map."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import asdict

from weather.data.collection import Collection
from weather.data.manifest import read_table
from weather.data.unseen import unseen_images
from weather.errors import InputError
from weather.models.behaviour import pin_behaviour
from weather.models.inference import to_probabilities
from weather.models.model import Model
from weather.models.runtime import EXACT_PRECISION
from weather.models.scoring import pool_scores
from weather.records.classify import TransferResults
from weather.runs.files import digest
from weather.runs.folder import versions
from weather.runs.formats import encode_csv
from weather.runs.store import Store
from weather.stats import merge_classes

REVISION = 2
UNMAPPED = "(unmapped)"

logger = logging.getLogger(__name__)


def read_label_map(file: Path, classes: Sequence[str], labels: Sequence[str]) -> dict[str, str]:
    """A CSV with the columns `model` and `data`: the data's label that each of the model's classes stands for."""
    label_of: dict[str, str] = {}
    for line, row in read_table(file, ["model", "data"]):
        for side, known in {"model": classes, "data": labels}.items():
            if row[side] not in known:
                raise InputError(
                    f"{file}, line {line}: the {side} has no class {row[side]!r}, only {', '.join(known)}."
                )
        if label_of.setdefault(row["model"], row["data"]) != row["data"]:
            raise InputError(f"{file}, line {line}: {row['model']} is already mapped to {label_of[row['model']]}.")
    return label_of


def map_predictions(probabilities: np.ndarray, classes: Sequence[str], label_of: Mapping[str, str]) -> list[str]:
    """Probabilities are summed through the map before the argmax. An unmapped class competes alone."""
    names, summed = merge_classes(probabilities, [label_of.get(name, f"{UNMAPPED} {name}") for name in classes])
    return [names[best] if names[best] in label_of.values() else UNMAPPED for best in summed.argmax(axis=1)]


def transfer(folder: Path, model: Model, data: Collection, label_of: Mapping[str, str]) -> None:
    names = sorted(set(label_of.values()))
    labels = data.labels_in(names)
    pool = unseen_images(data, model.info).without(labels < 0, "of a label that no class maps to")
    logger.info(pool.describe())
    if len(label_of) < len(model.classes):
        names.append(UNMAPPED)

    settings = model.conditions() | {"label map": label_of}
    scored = digest([data.ids[i] for i in pool.indices])
    store = Store(folder, REVISION, data.conditions() | settings | {"scored images": scored}, ["predictions.csv"])
    logits = pin_behaviour(store, model, data, pool.indices, with_gradient=False).load().logits
    predicted = map_predictions(to_probabilities(logits), model.classes, label_of)

    samples = [data.samples[i] for i in pool.indices]
    rows = [{"path": s.path, "label": s.label, "predicted": name} for s, name in zip(samples, predicted, strict=True)]
    store.publish("predictions.csv", encode_csv(sorted(rows, key=lambda row: row["path"])))
    scores = pool_scores(data, pool, labels[pool.indices], np.array([names.index(name) for name in predicted]), names)
    scores.better_order = None  # the map names the outputs
    results = TransferResults(
        **asdict(scores),
        versions=versions(),
        settings=settings,
        digests={"data": data.digest, "weights": model.weights_digest},
        data=data.summary(),
        device=model.runtime.device.type,
        precision=EXACT_PRECISION,
        model=model.name,
        classes=names,
        left_out=dict(Counter(data.samples[i].label for i in np.flatnonzero(labels < 0))),
    )
    store.publish_results(results)
