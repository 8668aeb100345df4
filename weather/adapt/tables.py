"""The second paper's tables, for every model that the folder holds."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from weather.adapt.domains import Domains
from weather.adapt.handover import Decided, thumbnails
from weather.adapt.protocol import shared_settings
from weather.adapt.scoring import EMBEDDED_IMAGES, Fitted, embed, predict
from weather.adapt.selection import macro_accuracy, select_label_free, select_oracle
from weather.config import AdaptConfig
from weather.data.collection import Collection
from weather.models.runtime import EXACT_PRECISION, Runtime
from weather.records.adapt import Accuracy, AdaptResults, MeanAccuracy, MethodScores, Run, TeacherSummary, Teaching
from weather.runs.folder import versions
from weather.runs.formats import CsvRow, encode_arrays, encode_csv
from weather.runs.store import Store
from weather.stats import scores, spread


def write_adaptation(
    store: Store, domains: Domains, models: Sequence[Fitted], config: AdaptConfig, runtime: Runtime
) -> None:
    """For models that were trained here: with their accuracy on the source, and t-SNE."""
    split, results = domains.source, score_models(store, domains, models, config, runtime)
    for run, predicted in zip(results.runs, predict(store, models, split.data, split["val"]), strict=True):
        run.source = accuracy(split.data.labels[split["val"]], predicted, len(domains.classes))
    pictures = {f"{name}/points": points for name, points in embed(store, models, domains).items()}
    pictures["source"] = split.data.labels[split["train"]][:EMBEDDED_IMAGES]
    pictures["target"] = domains.target_labels[:EMBEDDED_IMAGES]
    _publish(store, results, pictures)


def write_decision(
    store: Store, domains: Domains, models: Sequence[Fitted], decided: Decided, config: AdaptConfig, runtime: Runtime
) -> None:
    """For a model that was given. It may have been trained on any source image, so it is scored on none."""
    results = score_models(store, domains, models, config, runtime)
    results.decision = decided.decision
    _publish(store, results, {"to_label": thumbnails(domains.target, decided.to_label)})


def _publish(store: Store, results: AdaptResults, pictures: Mapping[str, np.ndarray]) -> None:
    runs = results.runs
    kinds = dict.fromkeys((run.backbone, run.method) for run in runs)
    results.models = [over_seeds([run for run in runs if (run.backbone, run.method) == kind]) for kind in kinds]
    store.publish("pictures.npz", encode_arrays(pictures))
    store.publish_results(results)


def score_models(
    store: Store, domains: Domains, models: Sequence[Fitted], config: AdaptConfig, runtime: Runtime
) -> AdaptResults:
    """On the target and its test set, whose predictions are also published."""
    split, target, test, classes = domains.split, domains.target, domains.test, domains.classes
    runs = [run_scores(model, domains) for model in models]
    store.publish("predictions.csv", predictions_csv(models, [model.on_target for model in models], target, classes))
    digests = {"data": target.digest, "target": target.digest}
    if split:
        digests |= {"data": split.data.digest, "split": split.digest}
    if test:
        on_test = predict(store, models, test.data)
        store.publish("test_predictions.csv", predictions_csv(models, on_test, test.data, classes))
        digests["target-test"] = test.data.digest
        if (test.labels >= 0).any():
            for run, predicted in zip(runs, on_test, strict=True):
                run.target_test = accuracy(test.labels, predicted, len(classes))

    settings = shared_settings(domains, config)
    settings |= {"backbones": sorted({run.backbone for run in runs}), "seeds": sorted({run.seed for run in runs})}
    if config.needs_teacher:
        settings["teacher"] = config.teacher
    return AdaptResults(
        versions=versions(),
        settings=settings,
        digests={**digests, "weights": {model.unit.path.stem: model.unit.digest() for model in models}},
        data=target.summary(),
        device=runtime.device.type,
        precision=EXACT_PRECISION,
        source_data=split.data.summary() if split else None,
        classes=classes,
        domains=domains.counts,
        populations=split.counts() if split else {},
        seen_in_target=int(test.in_target.sum()) if test else 0,
        seen_in_source=int(test.in_source.sum()) if test else 0,
        target_trained_on=int((target.labels_in(classes) != domains.target_labels).sum()),
        runs=runs,
        models=[],
    )


def predictions_csv(
    models: Sequence[Fitted], predictions: Sequence[np.ndarray], data: Collection, classes: Sequence[str]
) -> bytes:
    order = sorted(range(len(data)), key=lambda i: (data.samples[i].folder, data.samples[i].path))
    rows: list[CsvRow] = [
        {
            "backbone": model.source.arch,
            "method": model.adaptation.method,
            "seed": model.source.seed,
            "path": data.samples[i].path,
            "label": data.samples[i].label,
            "predicted": classes[predicted[i]],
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


def run_scores(model: Fitted, domains: Domains) -> Run:
    adaptation, teaching, classes = model.adaptation, model.teaching, len(domains.classes)
    run = Run(
        backbone=model.source.arch,
        method=adaptation.method,
        seed=model.source.seed,
        start=model.source.start,
        select=adaptation.select,
        epoch=adaptation.epoch,
        chosen=adaptation.chosen,
        history=adaptation.history,
        teacher=describe_teacher(teaching, domains) if teaching else None,
        predicted_shares=(np.bincount(model.on_target, minlength=classes) / len(model.on_target)).tolist(),
    )
    labels = domains.target_labels
    if (labels < 0).all():
        return run
    run.target = accuracy(labels, model.on_target, classes)
    sampled = labels[: model.epochs.shape[1]]
    if run.history and (sampled >= 0).any():
        by_epoch = [macro_accuracy(sampled, predicted) for predicted in model.epochs]
        run.history = [replace(epoch, macro=macro) for epoch, macro in zip(run.history, by_epoch, strict=True)]
        run.last = by_epoch[-1]
        run.oracle = by_epoch[select_oracle(run.history, by_epoch)]
        if run.history[0].label_free_score is not None:
            run.label_free = by_epoch[select_label_free(run.history)]
            run.flattery = run.oracle - run.label_free
    return run


def describe_teacher(teaching: Teaching, domains: Domains) -> TeacherSummary:
    labels = domains.target_labels[: len(teaching.labels)]
    return TeacherSummary(
        images=len(teaching.labels),
        names=teaching.names,
        centring=teaching.centring,
        keeps=teaching.keeps or None,
        macro=macro_accuracy(labels, teaching.labels) if (labels >= 0).any() else None,
    )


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
    )
    if first.source:
        row.source = mean_accuracy([run.source for run in runs if run.source])
    if first.target:
        row.target = mean_accuracy([run.target for run in runs if run.target])
    if first.target_test:
        row.target_test = mean_accuracy([run.target_test for run in runs if run.target_test])
    if first.flattery is not None:
        row.last, row.label_free = spread([run.last for run in runs]), spread([run.label_free for run in runs])
        row.oracle, row.flattery = spread([run.oracle for run in runs]), spread([run.flattery for run in runs])
    return row
