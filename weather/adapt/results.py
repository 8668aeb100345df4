"""The second paper's tables, for every model that the folder holds."""

from collections.abc import Sequence

import numpy as np

from weather.adapt.fitted import EMBEDDED_IMAGES, Fitted, fitted_models
from weather.adapt.loop import macro_accuracy
from weather.adapt.section import AdaptationSection
from weather.adapt.selection import best
from weather.classify.metrics import mean_and_sd, scores
from weather.runs import ranks
from weather.runs.files import Arrays, Row, read_arrays, write_arrays, write_csv
from weather.runs.folder import complete, write_results

EMBEDDED = ("source-only", "adda", "wa-adda", "adabn")  # self-training leaves the features as they are
PREDICTION_FILES = {"target": "predictions.csv", "target-test": "test_predictions.csv"}
EPOCH_CHOICES = ("last", "label_free", "oracle", "flattery")


def write_adaptation(section: AdaptationSection) -> None:
    models = fitted_models(section)
    first_seeds = {f"{m.card.arch}/{m.method}": m for m in reversed(models) if m.method in EMBEDDED}
    units = {model.saved("scores"): model.predict for model in models}
    complete(units | {model.saved("embeddings"): model.embed for model in first_seeds.values()}, "Scoring", "model")
    ranks.on_first(lambda: _write(section, models, first_seeds))


def _write(section: AdaptationSection, models: Sequence[Fitted], embedded: dict[str, Fitted]) -> None:
    domains, source = section.domains, section.domains.source
    truth = {"source": source.labels[domains.split["val"]]}  # -1 marks the images that are not scored
    for name, data in domains.targets.items():
        truth[name] = np.where(domains.scored[name], data.labels_in(source.classes), -1)
        rows = [row for model in models for row in _prediction_rows(model, name)]
        write_csv(section.folder / PREDICTION_FILES[name], rows)

    pictures = {f"{name}/points": read_arrays(model.saved("embeddings"))["points"] for name, model in embedded.items()}
    pictures["source"] = source.labels[domains.split["train"]][:EMBEDDED_IMAGES]
    write_arrays(section.folder / "pictures.npz", pictures | {"target": truth["target"][:EMBEDDED_IMAGES]})

    runs = [_run_row(model, truth) for model in models]
    kinds = dict.fromkeys((run["backbone"], run["method"]) for run in runs)
    fits = {"backbones": sorted({model.card.arch for model in models}), "seeds": sorted({m.seed for m in models})}
    digests: Row = {"data": source.digest, "split": domains.split.digest}
    digests |= {name: data.digest for name, data in domains.targets.items()}
    record = {
        "settings": section.conditions | fits,
        "digests": digests | {"weights": {model.path.stem: model.card.checksum for model in models}},
        "data": domains.target.summary(),
        "source_data": source.summary(),
        "classes": source.classes,
        "domains": domains.counts,
        "populations": domains.split.counts(),
        "seen_in_target": domains.seen_in_target,
        "runs": runs,
        "models": [_over_seeds([run for run in runs if (run["backbone"], run["method"]) == kind]) for kind in kinds],
    }
    write_results(section.folder, record)


def _prediction_rows(model: Fitted, domain: str) -> list[Row]:
    samples, predicted = model.section.domains.targets[domain].samples, read_arrays(model.saved("scores"))[domain]
    rows = [
        {"backbone": model.card.arch, "method": model.method, "seed": model.seed}
        | {"path": sample.path, "label": sample.label, "predicted": model.card.classes[choice]}
        | {"select": model.about["select"], "folder": sample.folder}
        for sample, choice in zip(samples, predicted, strict=True)
    ]
    return sorted(rows, key=lambda row: (row["folder"], row["path"]))


def _run_row(model: Fitted, truth: Arrays) -> Row:
    card, teacher, predicted = model.card, model.teacher(), read_arrays(model.saved("scores"))
    row = {"backbone": card.arch, "seed": model.seed, "start": card.training["start"], **model.about}
    row |= {"shift": teacher["shift"], "regime": teacher["regime"]}
    row["predicted_shares"] = np.bincount(predicted["target"], minlength=len(card.classes)) / len(predicted["target"])
    for name, labels in truth.items():
        if (known := labels >= 0).any():
            found = scores(labels[known], predicted[name][known], len(card.classes))
            row[name] = {"macro": found["macro_recall"], "overall": found["accuracy"]}
            row[name]["by_class"] = found["class_recall"]
    if "history" in row and "target" in row:
        history = row["history"] = [
            epoch | {"macro": macro_accuracy(truth["target"], choices)}
            for epoch, choices in zip(row["history"], model.epochs(), strict=True)
        ]
        label_free, oracle = (history[best(history, by)]["macro"] for by in ("label_free_score", "macro"))
        row |= zip(EPOCH_CHOICES, (history[-1]["macro"], label_free, oracle, oracle - label_free), strict=True)
    return row


def _over_seeds(runs: Sequence[Row]) -> Row:
    first = runs[0]
    row: Row = {key: first[key] for key in ("backbone", "method", "select")} | {"seeds": [run["seed"] for run in runs]}
    row["epochs"] = [run["epoch"] for run in runs]
    for name in ("source", *PREDICTION_FILES):
        if name in first:
            row[name] = {key: mean_and_sd([run[name][key] for run in runs]) for key in ("macro", "overall")}
            row[name]["by_class"] = np.mean([run[name]["by_class"] for run in runs], axis=0)
    return row | {key: mean_and_sd([run[key] for run in runs]) for key in EPOCH_CHOICES if key in first}
