"""The classification tables (section 4.1 of the first paper), from test probabilities."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import combinations

import numpy as np
from msgspec import structs

from weather.classify.protocol import Tested
from weather.config import ClassifyConfig
from weather.data.groups import PAPER, STRICT, group_images
from weather.data.labels import label_parts
from weather.data.pictures import data_pictures
from weather.data.splits import Split
from weather.models.runtime import EXACT_PRECISION, Runtime
from weather.records.classify import ClassifyResults, Difference, FitScores, ModelScores
from weather.records.common import DataPictures, Estimate, Scores
from weather.runs.folder import versions
from weather.runs.formats import CsvRow, array_format, encode_csv
from weather.runs.store import Store
from weather.stats import merge_classes, paired_difference, scores, share, spread


def write_classification(
    store: Store, split: Split, tested: Sequence[Tested], config: ClassifyConfig, runtime: Runtime
) -> None:
    store.publish("predictions.csv", encode_csv(prediction_rows(split, tested)))
    store.publish("pictures.npz", array_format(DataPictures).encode(data_pictures(split.data, split["train"])))
    store.publish_results(classification_results(split, tested, config, runtime))


def prediction_rows(split: Split, tested: Sequence[Tested]) -> list[CsvRow]:
    data, rows = split.data, []
    for fit in sorted(tested, key=lambda fit: (fit.model, fit.seed)):
        images = zip((data.samples[i] for i in split["test"]), fit.probabilities, strict=True)
        for sample, probabilities in sorted(images, key=lambda image: image[0].path):
            row: CsvRow = {
                "model": fit.model,
                "seed": fit.seed,
                "path": sample.path,
                "label": sample.label,
                "predicted": data.classes[probabilities.argmax()],
                "probability": round(probabilities.max(), 6),
            }
            rows.append(row)
    return rows


def classification_results(
    split: Split, tested: Sequence[Tested], config: ClassifyConfig, runtime: Runtime
) -> ClassifyResults:
    data = split.data
    labels, groups = data.labels[split["test"]], data.groups[split["test"]]
    fits = [fit_scores(fit, labels, data.classes) for fit in tested]
    hits = {}  # for each kind of model, the share of its seeds that get each image right
    for name in dict.fromkeys(fit.model for fit in tested):
        hits[name] = np.mean(
            [fit.probabilities.argmax(axis=1) == labels for fit in tested if fit.model == name], axis=0
        )
    weights = {f"{fit.model}-seed{fit.seed}": fit.weights_digest for fit in tested if fit.weights_digest}
    results = ClassifyResults(
        versions=versions(),
        settings={"size": config.size, **asdict(config.recipe)},
        digests={"data": data.digest, "split": split.digest, "weights": weights},
        data=data.summary(),
        device=runtime.device.type,
        precision=EXACT_PRECISION,
        protocol=split.protocol,
        populations=split.counts(),
        classes=data.classes,
        macro_classes=[data.classes[label] for label in np.unique(labels)],
        fits=fits,
        models=[over_seeds([fit for fit in fits if fit.model == name], share(hits[name], groups)) for name in hits],
        differences=[
            Difference(model=a, minus=b, **structs.asdict(paired_difference(hits[a], hits[b], groups)))
            for a, b in combinations(hits, 2)
        ],
    )
    if data.rule == PAPER:
        strict = group_images(data.described, STRICT, data.out)
        kept = ~strict.linked_to(np.isin(split.names, ["train", "val"]))[split["test"]]
        results.strict_test_images = int(kept.sum())
        if kept.any():
            for model in results.models:
                model.strict_accuracy = share(hits[model.model][kept], strict.groups[split["test"]][kept])
    return results


def fit_scores(fit: Tested, labels: np.ndarray, classes: Sequence[str]) -> FitScores:
    joint = scores(labels, fit.probabilities.argmax(axis=1), len(classes))
    row = FitScores(
        **structs.asdict(joint),
        model=fit.model,
        seed=fit.seed,
        baseline=fit.training is None,
        setting=fit.setting,
        weights_digest=fit.weights_digest,
    )
    if fit.training:
        row.start, row.recipe = fit.training.start, fit.training.recipe
        row.history, row.selected_epoch = fit.training.history, fit.training.selected_epoch
    parts = marginal_scores(labels, fit.probabilities, classes)
    if parts:
        row.weather_accuracy, row.weather_macro_f1 = parts["weather"].accuracy, parts["weather"].macro_f1
        row.time_accuracy, row.time_macro_f1 = parts["time"].accuracy, parts["time"].macro_f1
    return row


def marginal_scores(labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]) -> dict[str, Scores]:
    """Those of "weather" and "time", from joint probabilities that are summed before the argmax."""
    parts = {}
    for part, values in label_parts(classes).items():
        names, marginal = merge_classes(probabilities, values)
        parts[part] = scores(np.searchsorted(names, values)[labels], marginal.argmax(axis=1), len(names))
    return parts


def over_seeds(fits: Sequence[FitScores], accuracy_interval: Estimate) -> ModelScores:
    row = ModelScores(
        model=fits[0].model,
        baseline=fits[0].baseline,
        seeds=[fit.seed for fit in fits],
        accuracy=spread([fit.accuracy for fit in fits]),
        macro_precision=spread([fit.macro_precision for fit in fits]),
        macro_recall=spread([fit.macro_recall for fit in fits]),
        macro_f1=spread([fit.macro_f1 for fit in fits]),
        class_f1=[spread(values).mean for values in zip(*(fit.class_f1 for fit in fits), strict=True)],
        accuracy_interval=accuracy_interval,
    )
    if fits[0].weather_accuracy is not None:
        row.weather_accuracy = spread([fit.weather_accuracy for fit in fits])
        row.time_accuracy = spread([fit.time_accuracy for fit in fits])
    return row
