"""The chapter on adaptation: the second paper's Tables I, III and IV and Figures 2 and 3."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from weather.config import ADAPTATION_METHODS
from weather.records.adapt import AdaptResults, MeanAccuracy, MethodScores, Run, TeacherSummary
from weather.report.blocks import Block, Chapter, Finding, Plot, Table
from weather.report.data import describe_omissions
from weather.report.decision import decision_finding
from weather.report.drawing import COLOURS, grid, legend_above, plot, short
from weather.report.wording import MISSING, listed, mean_and_sd, percent

SCORED = {
    "source": ("Table III. Source accuracy", "On the sources' validation split, which also chose the source epoch."),
    "target": ("Table IV. Target accuracy", "On the images that were adapted on."),
    "target-test": ("Accuracy on the target's test set", "On images that neither training nor adaptation saw."),
}
REGIMES = {  # of the teacher of release 0.2.0
    "none": "no shift, so that the teacher repeats the source model",
    "moderate": "a moderate shift",
    "large": "a large shift, under which the teacher mostly follows the source model",
    "severe": "a severe shift, under which the teacher takes the target's classes to be roughly balanced",
}


def adaptation_chapter(results: AdaptResults, pictures: Mapping[str, np.ndarray]) -> Chapter:
    on_source = _accuracy(results, "source", lambda model: model.source)
    on_target = _accuracy(results, "target", lambda model: model.target)
    on_test = _accuracy(results, "target-test", lambda model: model.target_test)
    scored = [table for table in (on_target, on_test) if table.rows]
    blocks: list[Block] = [_counts(results), *(table for table in (on_source, on_target, on_test) if table.rows)]
    if any(model.flattery for model in results.models):
        blocks.append(_flattery(results))
    if on_target.rows and not results.decision:
        blocks.append(_seed_spread(results))
    blocks.append(_runs(results))
    if not results.decision:
        blocks.append(_embeddings(results, pictures))
    return Chapter("adaptation", "Adaptation", _paragraphs(results), blocks, scored or [_runs(results)])


def _paragraphs(results: AdaptResults) -> list[str]:
    if results.settings["select"] == "oracle":
        protocol = (
            "Oracle protocol: target labels weighted the target's classes and chose each epoch, as in the paper. These "
            "scores are not those of unsupervised adaptation."
        )
    elif results.decision:
        protocol = "No target label touched a weight. Those of --target only score, and those of --target-test decide."
    else:
        protocol = "No target label touched a weight or a choice. Labels, where given, only score the result."
    paragraphs, populations = [protocol], results.populations
    if results.source_data:
        validation = f" and {populations['val']:,} validation" if populations["val"] else ""
        paragraphs.append(
            f"The pooled sources give {populations['train']:,} training{validation} images. "
            f"Source images dropped as duplicates of target images: {populations.get('duplicates-target', 0):,}."
        )
        paragraphs += [f"Sources. {line}" for line in describe_omissions(results.source_data)]
    paragraphs += [f"Target. {line}" for line in describe_omissions(replace(results.data, conflicting=[]))]
    if results.target_trained_on:
        paragraphs.append(f"Target images not scored, as the model was trained on them: {results.target_trained_on:,}.")
    teachers = {f"{run.backbone}, seed {run.seed}": _teacher(run.teacher) for run in results.runs if run.teacher}
    paragraphs += [f"{model}. {text}" if len(teachers) > 1 else text for model, text in teachers.items()]
    are_answers = results.decision and results.decision.evidence == "sample"
    if (results.seen_in_target or results.seen_in_source) and not are_answers:
        paragraphs.append(
            f"Test images left out: {results.seen_in_target:,} duplicates of target images, and "
            f"{results.seen_in_source:,} of source images."
        )
    return paragraphs


def _teacher(teacher: TeacherSummary) -> str:
    if teacher.keeps:
        return f"The teacher repeats the unadapted model, since {teacher.keeps}."
    scored = "" if teacher.macro is None else f" Their macro accuracy is {percent(teacher.macro)}%."
    return (
        f"The teacher, which is not the paper's, gave {teacher.images:,} target images their pseudo-labels.{scored} "
        f"It trusted the class names at {teacher.names:.2f}, and centred the target by {teacher.centring:.2f}, each on "
        "a scale from 0 to 1."
    )


def _name(row: Run | MethodScores) -> str:
    return f"{row.method} (oracle)" if row.select == "oracle" else row.method


def _runs_of(results: AdaptResults, model: MethodScores) -> list[Run]:
    return [run for run in results.runs if (run.backbone, run.method) == (model.backbone, model.method)]


def _backbones(results: AdaptResults) -> list[str]:
    return list(dict.fromkeys(model.backbone for model in results.models))


def _collapsed_epochs(run: Run) -> int:
    return sum(epoch.collapsed for epoch in run.history[1:])


def _counts(results: AdaptResults) -> Table:
    rows = []
    for row in results.domains:
        others = listed((f"{name} {count:,}" for name, count in sorted(row.other.items())), 60)
        counts = [f"{row.classes.get(name, 0):,}" for name in results.classes]
        rows.append([row.domain, row.name, *counts, others or MISSING])
    return Table(
        "table-i",
        "Table I. Images by domain and class",
        "Other folders are left out of a source. In a target they are adapted on, and not scored.",
        ["Domain", "Name", *results.classes, "Other folders"],
        rows,
        labels=2,
    )


def _accuracy(results: AdaptResults, domain: str, on_domain: Callable[[MethodScores], MeanAccuracy | None]) -> Table:
    rows = []
    for model in results.models:
        accuracy = on_domain(model)
        if accuracy:
            means = [mean_and_sd(accuracy.macro, 1, 100), mean_and_sd(accuracy.overall, 1, 100)]
            epochs = ", ".join(map(str, model.epochs))
            rows.append([model.backbone, _name(model), epochs, *means, *map(percent, accuracy.by_class)])
    title, where = SCORED[domain]
    return Table(
        f"accuracy-{domain}",
        f"{title}, in percent",
        f"{where} Mean ± sample SD over seeds. Macro accuracy is the mean over the classes that have a score. "
        "Epochs are those selected for each seed; at 0 the unadapted model was kept.",
        ["Backbone", "Method", "Epochs", "Macro", "Overall", *results.classes],
        rows,
        labels=2,
    )


def _flattery(results: AdaptResults) -> Table:
    return Table(
        "flattery",
        "How much choosing the epoch by target labels flatters each method",
        "Target macro accuracy in percent, within the same runs. Epoch 0, the unadapted model, is a candidate for "
        "both rules.",
        ["Backbone", "Method", "Last epoch", "Label-free epoch", "Oracle epoch", "Oracle's gain"],
        [
            [m.backbone, _name(m), *(mean_and_sd(one, 1, 100) for one in (m.last, m.label_free, m.oracle, m.flattery))]
            for m in results.models
            if m.flattery
        ],
        labels=2,
    )


def _seed_spread(results: AdaptResults) -> Plot:
    backbones = _backbones(results)
    figure, [axes] = grid(1, len(backbones), 2.5 + 2.2 * max(2, len(backbones)), 3.2, sharey=True)
    for axis, backbone in zip(axes, backbones, strict=True):
        models = [model for model in results.models if model.backbone == backbone]
        for i, model in enumerate(models):
            values = [100 * run.target.macro for run in _runs_of(results, model) if run.target]
            axis.plot([i] * len(values), values, "o", color=COLOURS[0], alpha=0.6)
            axis.plot([i - 0.25, i + 0.25], [np.mean(values)] * 2, "k-")
        axis.set_xticks(range(len(models)), map(_name, models), rotation=30, ha="right")
        axis.set_title(backbone)
    axes[0].set_ylabel("target macro accuracy, %")
    note = "A dot is one seed and the bar their mean. A gap between methods smaller than the spread says little."
    return plot(figure, "seed-spread", "Target accuracy by seed", note)


def _runs(results: AdaptResults) -> Table:
    rows = []
    for run in results.runs:
        selected = f"{run.chosen or ''} epoch {run.epoch}".strip()
        shares = [percent(share, 0) for share in run.predicted_shares]
        rows.append([run.backbone, _name(run), run.seed, selected, _collapsed_epochs(run), *shares])
    return Table(
        "adaptation-runs",
        "Every run",
        "Epoch 0 is the unadapted model. An epoch has collapsed if it gives 99% of the target one class or its output "
        "is not finite; it is never selected. The last columns are the percent of the target given to each class.",
        ["Backbone", "Method", "Seed", "Selected", "Collapsed epochs", *results.classes],
        rows,
        labels=2,
        folded=True,
    )


def _embeddings(results: AdaptResults, pictures: Mapping[str, np.ndarray]) -> Plot:
    embedded = [model for model in results.models if f"{model.backbone}/{model.method}/points" in pictures]
    backbones = _backbones(results)
    methods = [name for name in ADAPTATION_METHODS if any(model.method == name for model in embedded)]
    size = max(6, 2.7 * len(methods)), 0.4 + 2.7 * len(backbones)
    figure, axes = grid(len(backbones), len(methods), *size, subplot_kw={"xticks": [], "yticks": []})
    source_labels, target_labels = pictures["source"], pictures["target"]
    for model in embedded:
        source, target = np.split(pictures[f"{model.backbone}/{model.method}/points"], [len(source_labels)])
        axis = axes[backbones.index(model.backbone), methods.index(model.method)]
        for label, name in [*enumerate(short(results.classes)), (-1, "")]:
            colour = COLOURS[label % (len(COLOURS) - 1)] if name else COLOURS[-1]
            legend = f" {name}" if name and len(results.classes) < len(COLOURS) else None  # more would share colours
            axis.plot(*source[source_labels == label].T, "o", color=colour, markersize=4, alpha=0.3, mew=0)
            axis.plot(*target[target_labels == label].T, "x", color=colour, markersize=3.5, label=legend)
        axis.set_title(f"{model.backbone}, {_name(model)}, epoch {model.epochs[0]}")
        axis.spines[:].set(visible=True, color="#aaaaaa")
    legend_above(figure, axes[0, 0])
    note = (
        "Pale dots are source images and crosses target images (grey if unlabelled), for the first seed at the "
        "selected epoch. Adaptation works where crosses land on dots of their own colour; mixing alone proves nothing."
    )
    return plot(figure, "t-sne", "t-SNE of the features", note)


def adaptation_findings(results: AdaptResults) -> Iterator[Finding]:
    answers = [_gain(results, model) for model in results.models if model.method == "auto"]
    if results.decision:
        yield decision_finding(results, results.decision)
    elif answers:
        table = "accuracy-target" if results.models[0].target else "adaptation-runs"
        yield Finding("Does adaptation help?", "\n".join(answers), table)
    collapsed = [f"{run.backbone} {_name(run)}, seed {run.seed}" for run in results.runs if _collapsed_epochs(run)]
    if collapsed:
        answer = f"Yes: {'; '.join(collapsed)}. Those epochs were not selected."
        yield Finding("Did any adaptation collapse onto one class?", answer, "adaptation-runs")


def _gain(results: AdaptResults, auto: MethodScores) -> str:
    runs = _runs_of(results, auto)
    [unadapted] = [m for m in results.models if (m.backbone, m.method) == (auto.backbone, "source-only")]
    after, before = auto.target_test or auto.target, unadapted.target_test or unadapted.target
    if after and before:
        gain = (
            f"Its macro accuracy on the {'target-test' if auto.target_test else 'target'} images is "
            f"{mean_and_sd(after.macro, 1, 100)}%, against {mean_and_sd(before.macro, 1, 100)}% unadapted."
        )
    else:
        gain = "Without target labels, the data cannot say how much that helps."
    chosen = listed(dict.fromkeys(run.chosen or "" for run in runs))
    regimes = listed(dict.fromkeys(REGIMES[run.regime] for run in runs if run.regime))
    shift = f" The target shows {regimes}." if regimes else ""
    return f"{auto.backbone}: {_name(auto)} chose {chosen}. {gain}{shift}"
