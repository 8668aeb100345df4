"""The chapter on the classifiers: the first paper's Table 2 and Figures 2 and 3."""

from collections.abc import Iterator

import numpy as np

from weather.report.blocks import (
    MISSING,
    Block,
    Chapter,
    Plot,
    Table,
    interval,
    listed,
    percent,
    select,
    spread,
)
from weather.report.drawing import MAX_CLASSES, confusion_figure, grid, legend_above, plot, short
from weather.runs.files import Row

Sections = dict[str, Row]  # "internal" and "holdout", where they were run

METRICS = {
    "accuracy": "Accuracy",
    "macro_precision": "Macro precision",
    "macro_recall": "Macro recall",
    "macro_f1": "Macro F1",
    "weather_accuracy": "Weather accuracy",
    "time_accuracy": "Time accuracy",
}
INTERVALS = "Brackets hold 95% bootstrap intervals over similarity groups; fewer than 20 groups get none."


def macro_note(record: Row, classes: list[str]) -> str:
    covered = record["macro_classes"]
    if absent := [name for name in classes if name not in covered]:
        return f"Macro scores cover {listed(covered, 60)}; no image of {listed(absent, 60)} was scored."
    return f"Macro scores cover all {len(classes)} classes."


def classification_chapter(sections: Sections) -> Chapter:
    models = [model | {"section": name} for name, record in sections.items() for model in record["models"]]
    fits = [fit | {"section": name} for name, record in sections.items() for fit in record["fits"]]
    metrics = [key for key in METRICS if any(key in model for model in models)]
    coverage = " ".join(dict.fromkeys(macro_note(record, record["classes"]) for record in sections.values()))
    summary = Table(
        "table-2",
        "Table 2. Test scores, in percent",
        f"Mean ± sample SD over seeds, which shows how training varies on a fixed test set. {coverage} The baselines "
        "see only 92 global colour statistics.",
        ["Section", "Model", "Fits", *map(METRICS.get, metrics)],  # type: ignore[list-item]
        [[m["section"], m["model"], len(m["seeds"]), *(spread(m.get(key), 2, 100) for key in metrics)] for m in models],
        labels=2,
    )
    every_fit = Table(
        "fits",
        "Every fitted model",
        "The epoch or setting was selected on validation macro-F1 alone.",
        ["Section", "Model", "Start", "Selected", "Seed", "Errors", *(METRICS[key] for key in metrics)],
        [
            [fit["section"], fit["model"], fit.get("start", MISSING), _selected(fit), fit["seed"], fit["errors"]]
            + [percent(fit.get(key)) for key in metrics]
            for fit in fits
        ],
        labels=4,
        folded=True,
    )
    differences = Table(
        "differences",
        "Accuracy and paired differences, in percent",
        f"{INTERVALS} They describe these fitted models, averaged over seeds, on new scenes from the same source as "
        "the test set, and say nothing of other sources.",
        ["Section", "Model", "Estimate", "Groups"],
        [
            [name, title, interval(found, 1, 100), found["groups"]]
            for name, record in sections.items()
            for title, found in [(model["model"], model["accuracy_interval"]) for model in record["models"]]
            + [(f"{row['model']} minus {row['minus']}", row) for row in record["differences"]]
        ],
        labels=2,
    )
    headline = Table("", summary.title, "", summary.header[:7], [row[:7] for row in summary.rows], labels=2)
    blocks: list[Block] = [summary, every_fit, differences, _trajectories(fits)]
    for name, record in sections.items():
        blocks += _by_class(name, record)
    return Chapter("classification", "Classification", [], blocks, [headline])


def _selected(fit: Row) -> str:
    if fit["baseline"]:
        return ", ".join(f"{name} {value}" for name, value in fit["setting"].items())
    return f"epoch {fit['selected_epoch']}"


def _trajectories(fits: list[Row]) -> Plot:
    rows = list(dict.fromkeys((fit["section"], fit["model"]) for fit in select(fits, baseline=False)))
    figure, axes = grid(len(rows), 2, 9, 2.3 * len(rows))
    for (section, model), pair in zip(rows, axes, strict=True):
        for axis, (key, title) in zip(
            pair, {"loss": "training loss", "val_macro_f1": "validation macro-F1"}.items(), strict=True
        ):
            for fit in select(fits, section=section, model=model):
                values = [epoch[key] for epoch in fit["history"]]
                marked = [fit["selected_epoch"] - 1]
                axis.plot(range(1, len(values) + 1), values, "o-", markevery=marked, label=f"seed {fit['seed']}")
            axis.set(title=f"{section}, {model}: {title}", xlabel="epoch")
            axis.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        pair[0].legend()
    note = "The dot marks the selected epoch: the earliest with the highest validation macro-F1, whatever its loss."
    return plot(figure, "figure-2", "Figure 2. Training trajectories", note)


def _by_class(section: str, record: Row) -> Iterator[Block]:
    classes, models = record["classes"], record["models"]
    names = [model["model"] for model in models]
    if len(classes) <= MAX_CLASSES:
        figure, [[left, right]] = grid(1, 2, 9, max(2.6, 1.2 + 0.21 * len(classes)), width_ratios=[3, 2])
        for i, model in enumerate(models):
            offset = 0.5 * (i / len(models) - 0.4)
            left.plot(np.array(model["class_f1"], dtype=float), np.arange(len(classes)) + offset, "o", markersize=4)
            accuracies = [100 * fit["accuracy"] for fit in select(record["fits"], model=model["model"])]
            right.plot([i] * len(accuracies), accuracies, "o", alpha=0.75, label=model["model"])
        left.set_yticks(range(len(classes)), short(classes))
        left.set(xlabel="F1, mean over seeds", ylim=(len(classes) - 0.5, -0.5))
        left.grid(axis="y", color="#eeeeee")
        right.set_xticks(range(len(names)), names, rotation=20)
        right.set(ylabel="accuracy of each fit, %", xlim=(-0.5, len(names) - 0.5))
        legend_above(figure, right)
        note = "Left: classes far to the left are the hard ones. Right: one dot a seed."
        yield plot(figure, f"figure-3-{section}", f"Figure 3. F1 by class and accuracy by seed ({section})", note)
        matrices = {
            name: np.sum([fit["confusion"] for fit in select(record["fits"], model=name)], axis=0) for name in names
        }
        note = "Counts are summed over seeds and shaded by their share of the row; off the diagonal are the errors."
        yield plot(
            confusion_figure(matrices, classes), f"confusion-{section}", f"Confusion matrices ({section})", note, True
        )
    rows = [[name, *(percent(model["class_f1"][i]) for model in models)] for i, name in enumerate(classes)]
    yield Table(
        f"f1-{section}", f"F1 by class ({section})", "Percent, mean over seeds.", ["Class", *names], rows, folded=True
    )


def scored_blocks(id: str, title: str, record: Row, classes: list[str]) -> list[Block]:
    """One model's scores on one set of images."""
    keys = list(METRICS)[1:4]
    table = Table(
        id,
        f"{title}, in percent",
        f"{macro_note(record, classes)} {INTERVALS} The interval describes new scenes from the same source.",
        ["Images", "Errors", "Accuracy", *(METRICS[key] for key in keys)],
        [
            [
                record["images"],
                record["errors"],
                interval(record["accuracy_interval"], 1, 100),
                *(percent(record[key]) for key in keys),
            ]
        ],
        labels=0,
    )
    if len(classes) > MAX_CLASSES:
        return [table]
    note = "Counts are shaded by their share of the row; off the diagonal are the errors."
    return [
        table,
        plot(
            confusion_figure({"": record["confusion"]}, classes), f"{id}-confusion", "Its confusion matrix", note, True
        ),
    ]
