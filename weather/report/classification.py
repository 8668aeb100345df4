"""The chapter on the classifiers: the first paper's Table 2 and Figures 2 and 3."""

from collections.abc import Iterator, Mapping

import numpy as np

from weather.records.classify import ClassifyResults, FitScores, ModelScores
from weather.report.blocks import Block, Chapter, Plot, Table
from weather.report.drawing import MAX_CLASSES, confusion_figure, grid, legend_above, plot, short
from weather.report.scores import INTERVALS, macro_note
from weather.report.wording import MISSING, interval, mean_and_sd, percent

Sections = Mapping[str, ClassifyResults]  # "internal" and "holdout", where they were run

METRICS = ("Accuracy", "Macro precision", "Macro recall", "Macro F1", "Weather accuracy", "Time accuracy")
JOINT_METRICS = 4  # the others need classes that name a weather and a time


def classification_chapter(sections: Sections) -> Chapter:
    has_parts = any(model.weather_accuracy for results in sections.values() for model in results.models)
    metrics = len(METRICS) if has_parts else JOINT_METRICS
    coverage = " ".join(dict.fromkeys(macro_note(r.macro_classes, r.classes) for r in sections.values()))
    blocks: list[Block] = [
        _summary(sections, metrics, coverage),
        _every_fit(sections, metrics),
        _differences(sections),
        _trajectories(sections),
    ]
    headline: list[Table | str] = [_summary(sections, JOINT_METRICS, ""), coverage]
    by_paper = {name: results for name, results in sections.items() if results.strict_test_images is not None}
    if by_paper:
        blocks.insert(1, _without_copies(by_paper))
        headline.append(_without_copies(by_paper))
    for name, results in sections.items():
        blocks += _by_class(name, results)
    return Chapter("classification", "Classification", [], blocks, headline)


def _summary(sections: Sections, metrics: int, coverage: str) -> Table:
    def cells(m: ModelScores) -> list[str]:
        values = [m.accuracy, m.macro_precision, m.macro_recall, m.macro_f1, m.weather_accuracy, m.time_accuracy]
        return [mean_and_sd(value, 2, 100) for value in values[:metrics]]

    return Table(
        "table-2",
        "Table 2. Test scores, in percent",
        f"Mean ± sample SD over seeds, which shows how training varies on a fixed test set. {coverage} The baselines "
        "see only 92 global colour statistics.",
        ["Section", "Model", "Fits", *METRICS[:metrics]],
        [[name, m.model, len(m.seeds), *cells(m)] for name, results in sections.items() for m in results.models],
        labels=2,
    )


def _without_copies(sections: Sections) -> Table:
    rows = []
    for name, results in sections.items():
        kept = f"{results.strict_test_images:,} of {results.populations['test']:,}"
        for model in results.models:
            strict = interval(model.strict_accuracy, 1, 100) if model.strict_accuracy else MISSING
            rows.append([name, model.model, kept, interval(model.accuracy_interval, 1, 100), strict])
    return Table(
        "strict",
        "Accuracy on the test images that --grouping strict would keep, in percent",
        "This split follows the paper's hash. The images kept have no edited copy and no neighbouring frame among the "
        "training and validation images.",
        ["Section", "Model", "Images kept", "On all", "On those kept"],
        rows,
        labels=2,
    )


def _every_fit(sections: Sections, metrics: int) -> Table:
    def cells(f: FitScores) -> list[object]:
        setting = ", ".join(f"{name} {value}" for name, value in (f.setting or {}).items())
        selected = setting if f.baseline else f"epoch {f.selected_epoch}"
        values = [f.accuracy, f.macro_precision, f.macro_recall, f.macro_f1, f.weather_accuracy, f.time_accuracy]
        return [f.model, f.start or MISSING, selected, f.seed, f.errors, *(percent(v, 2) for v in values[:metrics])]

    return Table(
        "fits",
        "Every fitted model",
        "The epoch or setting was selected on validation macro-F1 alone.",
        ["Section", "Model", "Start", "Selected", "Seed", "Errors", *METRICS[:metrics]],
        [[name, *cells(fit)] for name, results in sections.items() for fit in results.fits],
        labels=4,
        folded=True,
    )


def _differences(sections: Sections) -> Table:
    rows = []
    for name, results in sections.items():
        estimates = {model.model: model.accuracy_interval for model in results.models}
        estimates |= {f"{row.model} minus {row.minus}": row for row in results.differences}
        rows += [[name, title, interval(estimate, 1, 100), estimate.groups] for title, estimate in estimates.items()]
    return Table(
        "differences",
        "Accuracy and paired differences, in percent",
        f"{INTERVALS} They describe these fitted models, averaged over seeds, on new scenes from the same source as "
        "the test set, and say nothing of other sources.",
        ["Section", "Model", "Estimate", "Groups"],
        rows,
        labels=2,
    )


def _trajectories(sections: Sections) -> Plot:
    fits_of: dict[str, list[FitScores]] = {}
    for name, results in sections.items():
        for fit in results.fits:
            if not fit.baseline:
                fits_of.setdefault(f"{name}, {fit.model}", []).append(fit)
    figure, axes = grid(len(fits_of), 2, 9, 2.3 * len(fits_of))
    for (title, fits), (left, right) in zip(fits_of.items(), axes, strict=True):
        for fit in fits:
            epochs = [row.epoch for row in fit.history]
            style = {"marker": "o", "markevery": [epoch == fit.selected_epoch for epoch in epochs]}
            left.plot(epochs, [row.loss for row in fit.history], label=f"seed {fit.seed}", **style)
            right.plot(epochs, [row.val_macro_f1 for row in fit.history], **style)
        for axis, shown in ((left, "training loss"), (right, "validation macro-F1")):
            axis.set(title=f"{title}: {shown}", xlabel="epoch")
            axis.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        left.legend()
    note = "The dot marks the selected epoch: the earliest with the highest validation macro-F1, whatever its loss."
    return plot(figure, "figure-2", "Figure 2. Training trajectories", note)


def _by_class(section: str, results: ClassifyResults) -> Iterator[Block]:
    classes, models = results.classes, results.models
    fits_of = {model.model: [fit for fit in results.fits if fit.model == model.model] for model in models}
    if len(classes) <= MAX_CLASSES:
        figure, [[left, right]] = grid(1, 2, 9, max(2.6, 1.2 + 0.21 * len(classes)), width_ratios=[3, 2])
        for i, model in enumerate(models):
            offset = 0.5 * (i / len(models) - 0.4)
            left.plot(np.array(model.class_f1, dtype=float), np.arange(len(classes)) + offset, "o", markersize=4)
            accuracies = [100 * fit.accuracy for fit in fits_of[model.model]]
            right.plot([i] * len(accuracies), accuracies, "o", alpha=0.75, label=model.model)
        left.set_yticks(range(len(classes)), short(classes))
        left.set(xlabel="F1, mean over seeds", ylim=(len(classes) - 0.5, -0.5))
        left.grid(axis="y", color="#eeeeee")
        right.set_xticks(range(len(models)), list(fits_of), rotation=20)
        right.set(ylabel="accuracy of each fit, %", xlim=(-0.5, len(models) - 0.5))
        legend_above(figure, right)
        note = "Left: classes far to the left are the hard ones. Right: one dot a seed."
        yield plot(figure, f"figure-3-{section}", f"Figure 3. F1 by class and accuracy by seed ({section})", note)

        matrices = {name: np.sum([fit.confusion for fit in fits], axis=0) for name, fits in fits_of.items()}
        note = "Counts are summed over seeds and shaded by their share of the row; off the diagonal are the errors."
        title = f"Confusion matrices ({section})"
        yield plot(confusion_figure(matrices, classes), f"confusion-{section}", title, note, folded=True)
    rows = [[name, *(percent(model.class_f1[i], 2) for model in models)] for i, name in enumerate(classes)]
    note = "Percent, mean over seeds."
    yield Table(f"f1-{section}", f"F1 by class ({section})", note, ["Class", *fits_of], rows, folded=True)
