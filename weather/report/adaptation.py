"""The chapter on adaptation: the second paper's Tables I, III and IV and Figures 2 and 3."""

from collections.abc import Iterator

import numpy as np

from weather.config import ADAPTATION_METHODS
from weather.report.blocks import (
    MISSING,
    Block,
    Chapter,
    Finding,
    Plot,
    Table,
    distinct,
    listed,
    number,
    select,
    spread,
)
from weather.report.data import describe_data
from weather.report.drawing import COLOURS, grid, legend_above, plot, short
from weather.runs.files import Arrays, Row

SCORED = {
    "source": ("Table III. Source accuracy", "On the sources' validation split, which also chose the source epoch."),
    "target": ("Table IV. Target accuracy", "On the images that were adapted on."),
    "target-test": ("Accuracy on the target's test set", "On images that adaptation never saw."),
}
REGIMES = {
    "none": "no shift, so that the teacher repeats the source model",
    "moderate": "a moderate shift",
    "large": "a large shift, under which the teacher mostly follows the source model",
    "severe": "a severe shift, under which the teacher takes the target's classes to be roughly balanced",
}


def _name(row: Row) -> str:
    return row["method"] + " (oracle)" * (row["select"] == "oracle")


def adaptation_chapter(record: Row, pictures: Arrays) -> Chapter:
    populations = record["populations"]
    paragraphs = [
        "Oracle protocol: target labels weighted the target's classes and chose each epoch, as in the paper. These "
        "scores are not those of unsupervised adaptation."
        if record["settings"]["select"] == "oracle"
        else "No target label touched a weight or a choice. Labels, where given, only score the result.",
        f"The pooled sources give {populations['train']:,} training and {populations['val']:,} validation images. "
        f"Source images dropped as duplicates of target images: {populations.get('duplicates-target', 0):,}.",
        *(f"Sources. {line}" for line in describe_data(record["source_data"])[1:]),
        *(f"Target. {line}" for line in describe_data(record["data"] | {"conflicting": []})[1:]),
        f"Test images left out as duplicates of target images: {record['seen_in_target']:,}."
        * bool(record["seen_in_target"]),
    ]
    tables = [_accuracy(record, name) for name in SCORED if name in record["models"][0]]
    blocks: list[Block] = [_counts(record), *tables, *_selection(record), _runs(record), _embeddings(record, pictures)]
    return Chapter("adaptation", "Adaptation", paragraphs, blocks, tables[1:] or [_runs(record)])


def _counts(record: Row) -> Table:
    return Table(
        "table-i",
        "Table I. Images by domain and class",
        "Other folders are left out of a source. In a target they are adapted on, and not scored.",
        ["Domain", "Name", *record["classes"], "Other folders"],
        [
            [row["domain"], row["name"], *(f"{row['classes'].get(name, 0):,}" for name in record["classes"])]
            + [listed((f"{name} {count:,}" for name, count in sorted(row["other"].items())), 60) or MISSING]
            for row in record["domains"]
        ],
        labels=2,
    )


def _accuracy(record: Row, name: str) -> Table:
    title, where = SCORED[name]
    return Table(
        f"accuracy-{name}",
        f"{title}, in percent",
        f"{where} Mean ± sample SD over seeds. Macro accuracy is the mean over the classes that have a score. "
        "Epochs are those selected for each seed; at 0 the unadapted model was kept.",
        ["Backbone", "Method", "Epochs", "Macro", "Overall", *record["classes"]],
        [
            [row["backbone"], _name(row), ", ".join(map(str, row["epochs"]))]
            + [spread(row[name][key], 1, 100) for key in ("macro", "overall")]
            + [number(value, 1, 100) for value in row[name]["by_class"]]
            for row in record["models"]
        ],
        labels=2,
    )


def _selection(record: Row) -> Iterator[Block]:
    if "target" not in record["models"][0]:
        return
    if rows := [row for row in record["models"] if "flattery" in row]:
        yield Table(
            "flattery",
            "How much choosing the epoch by target labels flatters each method",
            "Target macro accuracy in percent, within the same runs. Epoch 0, the unadapted model, is a candidate for "
            "both rules.",
            ["Backbone", "Method", "Last epoch", "Label-free epoch", "Oracle epoch", "Oracle's gain"],
            [
                [
                    row["backbone"],
                    _name(row),
                    *(spread(row[key], 1, 100) for key in ("last", "label_free", "oracle", "flattery")),
                ]
                for row in rows
            ],
            labels=2,
        )
    backbones = distinct(record["models"], "backbone")
    figure, [axes] = grid(1, len(backbones), 2.5 + 2.2 * max(2, len(backbones)), 3.2, sharey=True)
    for axis, backbone in zip(axes, backbones, strict=True):
        models = select(record["models"], backbone=backbone)
        for i, model in enumerate(models):
            values = [
                100 * run["target"]["macro"]
                for run in select(record["runs"], backbone=backbone, method=model["method"])
            ]
            axis.plot([i] * len(values), values, "o", color=COLOURS[0], alpha=0.6)
            axis.plot([i - 0.25, i + 0.25], [np.mean(values)] * 2, "k-")
        axis.set_xticks(range(len(models)), map(_name, models), rotation=30, ha="right")
        axis.set_title(backbone)
    axes[0].set_ylabel("target macro accuracy, %")
    note = (
        "A dot is one seed and the bar their mean. A gap between methods that is smaller than the spread says little."
    )
    yield plot(figure, "seed-spread", "Target accuracy by seed", note)


def _runs(record: Row) -> Table:
    return Table(
        "adaptation-runs",
        "Every run",
        "Epoch 0 is the unadapted model. An epoch has collapsed if it gives 99% of the target one class or its output "
        "is not finite; it is never selected. The last columns are the percent of the target given to each class.",
        ["Backbone", "Method", "Seed", "Selected", "Collapsed epochs", *record["classes"]],
        [
            [run["backbone"], _name(run), run["seed"], f"{run.get('chosen', '')} epoch {run['epoch']}".strip()]
            + [len(_collapsed(run)), *(number(share, 0, 100) for share in run["predicted_shares"])]
            for run in record["runs"]
        ],
        labels=2,
        folded=True,
    )


def _collapsed(run: Row) -> list[Row]:
    return select(run.get("history", [])[1:], collapsed=True)


def _embeddings(record: Row, pictures: Arrays) -> Plot:
    backbones = distinct(record["models"], "backbone")
    methods = [name for name in ADAPTATION_METHODS if any(f"{arch}/{name}/points" in pictures for arch in backbones)]
    shape: Row = {"subplot_kw": {"xticks": [], "yticks": []}}
    figure, axes = grid(len(backbones), len(methods), max(6, 2.7 * len(methods)), 0.4 + 2.7 * len(backbones), **shape)
    count = len(pictures["source"])
    for model in record["models"]:
        if (points := pictures.get(f"{model['backbone']}/{model['method']}/points")) is None:
            continue
        axis = axes[backbones.index(model["backbone"]), methods.index(model["method"])]
        for label, name in [*enumerate(short(record["classes"])), (-1, "")]:
            colour = COLOURS[label % (len(COLOURS) - 1)] if name else COLOURS[-1]
            legend = f" {name}" if name and len(record["classes"]) < len(COLOURS) else None  # more would share colours
            axis.plot(*points[:count][pictures["source"] == label].T, "o", color=colour, markersize=4, alpha=0.3, mew=0)
            axis.plot(*points[count:][pictures["target"] == label].T, "x", color=colour, markersize=3.5, label=legend)
        axis.set_title(f"{model['backbone']}, {_name(model)}, epoch {model['epochs'][0]}")
        axis.spines[:].set(visible=True, color="#aaaaaa")
    legend_above(figure, axes[0, 0])
    note = (
        "Pale dots are source images and crosses target images (grey if unlabelled), for the first seed at the "
        "selected epoch. Adaptation works where crosses land on dots of their own colour; mixing alone proves nothing."
    )
    return plot(figure, "t-sne", "t-SNE of the features", note)


def adaptation_findings(record: Row) -> Iterator[Finding]:
    answers = []
    for auto in select(record["models"], method="auto"):
        runs = select(record["runs"], backbone=auto["backbone"], method="auto")
        answer = f"{auto['backbone']}: {_name(auto)} chose {listed(distinct(runs, 'chosen'))}. "
        [unadapted] = select(record["models"], backbone=auto["backbone"], method="source-only")
        if name := next((name for name in ("target-test", "target") if name in auto), None):
            after, before = (spread(row[name]["macro"], 1, 100) for row in (auto, unadapted))
            answer += f"Its macro accuracy on the {name} images is {after}%, against {before}% unadapted. "
        else:
            answer += "Without target labels, the data cannot say how much that helps. "
        answers.append(f"{answer}The target shows {listed(REGIMES[regime] for regime in distinct(runs, 'regime'))}.")
    if answers:
        table = "accuracy-target" if "target" in record["models"][0] else "adaptation-runs"
        yield Finding("Does adaptation help?", "\n".join(answers), table)
    if collapsed := [
        f"{run['backbone']} {_name(run)}, seed {run['seed']}" for run in record["runs"] if _collapsed(run)
    ]:
        answer = f"Yes: {'; '.join(collapsed)}. Those epochs were not selected."
        yield Finding("Did any adaptation collapse onto one class?", answer, "adaptation-runs")
