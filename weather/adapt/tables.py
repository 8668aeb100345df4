"""The second paper's tables, for every model that the folder holds."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from weather.adapt.domains import Domains
from weather.adapt.protocol import shared_settings
from weather.adapt.scoring import EMBEDDED_IMAGES, Fitted, embed, fitted_models, predict
from weather.adapt.selection import macro_accuracy, select_label_free, select_oracle
from weather.config import AdaptConfig
from weather.data.collection import Collection
from weather.models.runtime import EXACT_PRECISION, Runtime
from weather.records.adapt import Accuracy, AdaptResults, MeanAccuracy, MethodScores, Run
from weather.runs.folder import versions
from weather.runs.formats import CsvRow, encode_arrays, encode_csv
from weather.runs.store import Store
from weather.stats import scores, spread


def write_adaptation(store: Store, domains: Domains, config: AdaptConfig, runtime: Runtime) -> None:
    source, val, test = domains.source, domains.split["val"], domains.test
    models = fitted_models(store, config.select)
    on_source = predict(store, models, source, val, runtime)
    runs = [run_scores(model, domains, predicted) for model, predicted in zip(models, on_source, strict=True)]
    store.publish("predictions.csv", predictions_csv(models, [model.on_target for model in models], domains.target))
    digests = {"data": source.digest, "split": domains.split.digest, "target": domains.target.digest}
    if test:
        on_test = predict(store, models, test.data, np.arange(len(test.data)), runtime)
        for run, predicted in zip(runs, on_test, strict=True):
            run.target_test = accuracy(test.labels, predicted, len(source.classes))
        store.publish("test_predictions.csv", predictions_csv(models, on_test, test.data))
        digests["target-test"] = test.data.digest

    pictures = {f"{name}/points": points for name, points in embed(store, models, domains, runtime).items()}
    pictures["source"] = source.labels[domains.split["train"]][:EMBEDDED_IMAGES]
    pictures["target"] = domains.target_labels[:EMBEDDED_IMAGES]
    store.publish("pictures.npz", encode_arrays(pictures))

    kinds = dict.fromkeys((run.backbone, run.method) for run in runs)
    fits = {"backbones": sorted({run.backbone for run in runs}), "seeds": sorted({run.seed for run in runs})}
    results = AdaptResults(
        versions=versions(),
        settings=shared_settings(domains, config) | fits,
        digests={**digests, "weights": {model.checkpoint.path.stem: model.checkpoint.digest() for model in models}},
        data=domains.target.summary(),
        device=runtime.device.type,
        precision=EXACT_PRECISION,
        source_data=source.summary(),
        classes=source.classes,
        domains=domains.counts,
        populations=domains.split.counts(),
        seen_in_target=int(test.in_target.sum()) if test else 0,
        seen_in_source=int(test.in_source.sum()) if test else 0,
        runs=runs,
        models=[over_seeds([run for run in runs if (run.backbone, run.method) == kind]) for kind in kinds],
    )
    store.publish_results(results)


def predictions_csv(models: Sequence[Fitted], predictions: Sequence[np.ndarray], data: Collection) -> bytes:
    order = sorted(range(len(data)), key=lambda i: (data.samples[i].folder, data.samples[i].path))
    rows: list[CsvRow] = [
        {
            "backbone": model.info.arch,
            "method": model.adaptation.method,
            "seed": model.info.training.seed,
            "path": data.samples[i].path,
            "label": data.samples[i].label,
            "predicted": model.info.classes[predicted[i]],
            "select": model.adaptation.select,
            "folder": data.samples[i].folder,
        }
        for model, predicted in zip(models, predictions, strict=True)
        for i in order
    ]
    return encode_csv(rows)


def accuracy(labels: np.ndarray, predicted: np.ndarray, classes: int) -> Accuracy:
    """Over the images that have a label, which is -1 otherwise."""
    scored = scores(labels[labels >= 0], predicted[labels >= 0], classes)
    return Accuracy(macro=scored.macro_recall, overall=scored.accuracy, by_class=scored.class_recall)


def run_scores(model: Fitted, domains: Domains, on_source: np.ndarray) -> Run:
    adaptation, teaching, classes = model.adaptation, model.teacher.load(), len(model.info.classes)
    run = Run(
        backbone=model.info.arch,
        method=adaptation.method,
        seed=model.info.training.seed,
        start=model.info.training.start,
        select=adaptation.select,
        epoch=adaptation.epoch,
        chosen=adaptation.chosen,
        history=adaptation.history,
        shift=teaching.shift,
        regime=teaching.regime,
        predicted_shares=(np.bincount(model.on_target, minlength=classes) / len(model.on_target)).tolist(),
        source=accuracy(domains.source.labels[domains.split["val"]], on_source, classes),
    )
    labels = domains.target_labels
    if (labels < 0).all():
        return run
    run.target = accuracy(labels, model.on_target, classes)
    if run.history:
        by_epoch = [macro_accuracy(labels, predicted) for predicted in model.epochs]
        run.history = [replace(epoch, macro=macro) for epoch, macro in zip(run.history, by_epoch, strict=True)]
        run.last = by_epoch[-1]
        run.label_free = by_epoch[select_label_free(run.history)]
        run.oracle = by_epoch[select_oracle(run.history, by_epoch)]
        run.flattery = run.oracle - run.label_free
    return run


def over_seeds(runs: Sequence[Run]) -> MethodScores:
    def mean_accuracy(accuracies: Sequence[Accuracy]) -> MeanAccuracy:
        return MeanAccuracy(
            macro=spread([one.macro for one in accuracies]),
            overall=spread([one.overall for one in accuracies]),
            by_class=[spread(values).mean for values in zip(*(one.by_class for one in accuracies), strict=True)],
        )

    first = runs[0]
    row = MethodScores(
        backbone=first.backbone,
        method=first.method,
        select=first.select,
        seeds=[run.seed for run in runs],
        epochs=[run.epoch for run in runs],
        source=mean_accuracy([run.source for run in runs]),
    )
    if first.target:
        row.target = mean_accuracy([run.target for run in runs if run.target])
    if first.target_test:
        row.target_test = mean_accuracy([run.target_test for run in runs if run.target_test])
    if first.flattery is not None:
        row.last, row.label_free = spread([run.last for run in runs]), spread([run.label_free for run in runs])
        row.oracle, row.flattery = spread([run.oracle for run in runs]), spread([run.flattery for run in runs])
    return row
