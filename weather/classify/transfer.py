"""Direct transfer (section 5.4 of the first paper): a model as it is, on another data set, through a label map."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from weather.classify.intervals import accuracy_estimate
from weather.classify.metrics import merge_classes, scores
from weather.data.collection import prepare
from weather.data.manifest import read_table
from weather.data.sources import list_labelled
from weather.errors import InputError
from weather.models.checkpoint import Card
from weather.models.fits import predict
from weather.models.states import state_digest
from weather.runs.files import Row, write_csv
from weather.runs.folder import claim, write_results

UNMAPPED = "(unmapped)"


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


def transfer(
    model: torch.nn.Module, card: Card, source: Path, label_map: Path, out: Path, device: torch.device, skip_bad: bool
) -> None:
    """Probabilities are summed through the map before the argmax. Choosing an unmapped class is an error."""
    listing = list_labelled(source)
    label_of = read_label_map(label_map, card.classes, sorted({sample.label for sample in listing.samples}))
    data = prepare(listing, out, card.preprocessing.size, card.preprocessing.resize, skip_bad)
    digests = {"data": data.digest, "weights": state_digest(model.state_dict())}
    conditions = {"label map": label_of, "class_names": card.classes, **vars(card.preprocessing)}
    claim(out / "transfer" / "conditions.json", digests | conditions)

    mapped = np.isin([sample.label for sample in data.samples], list(label_of.values()))
    scored = np.flatnonzero(mapped & (data.left_out == ""))
    if not len(scored):
        raise InputError(f"No image of {source} is left to score under {label_map}.")
    probabilities = predict(model, card.preprocessing, data.pixels, scored, device)
    merged, summed = merge_classes(probabilities, [label_of.get(name, f"{UNMAPPED} {name}") for name in card.classes])
    names = sorted(set(label_of.values())) + [UNMAPPED] * (len(label_of) < len(card.classes))
    predicted = np.array([names.index(name) if name in names else len(names) - 1 for name in merged])[summed.argmax(1)]
    labels = data.labels_in(names)[scored]

    rows = [
        {"path": data.samples[i].path, "label": data.samples[i].label, "predicted": names[choice]}
        for i, choice in zip(scored, predicted, strict=True)
    ]
    write_csv(out / "transfer" / "predictions.csv", sorted(rows, key=lambda row: row["path"]))
    record: Row = {
        "settings": conditions,
        "digests": digests,
        "data": data.summary(),
        "model": card.arch,
        "classes": names,
    }
    record |= {"images": len(scored), "left_out": Counter(data.samples[i].label for i in np.flatnonzero(~mapped))}
    record |= {"macro_classes": [names[label] for label in np.unique(labels)]}
    record |= {"accuracy_interval": accuracy_estimate(labels == predicted, data.groups[scored])}
    write_results(out / "transfer", record | scores(labels, predicted, len(names)))
