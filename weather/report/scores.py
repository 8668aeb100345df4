"""One model's scores on one set of images, as the audit and `weather transfer` show them."""

from collections.abc import Sequence

import numpy as np

from weather.records.common import PoolScores
from weather.report.blocks import Plot, Table
from weather.report.drawing import MAX_CLASSES, confusion_figure, plot
from weather.report.wording import counted, interval, listed, percent

INTERVALS = "Brackets hold 95% intervals that count a group of similar images as one."


def macro_note(covered: Sequence[str], classes: Sequence[str]) -> str:
    absent = [name for name in classes if name not in covered]
    if absent:
        return f"Macro scores cover {listed(covered, 60)}; no image of {listed(absent, 60)} was scored."
    return f"Macro scores cover all {len(classes)} classes."


def describe_scores(scores: PoolScores) -> str:
    sentences = [f"It is right on {interval(scores.accuracy_interval, 1, 100)}% of {scores.images:,} images."]
    sentences.append(f"They come from {scores.description}.")
    if scores.excluded:
        sentences.append(f"Left out: {counted(scores.excluded)}.")
    if scores.better_order:
        sentences.append(
            f"The class order seems to be wrong: with the class names {' '.join(scores.better_order.class_names)}, "
            f"it would be right on {percent(scores.better_order.accuracy)}%."
        )
    return " ".join(sentences)


def score_table(id: str, title: str, scores: PoolScores, classes: Sequence[str]) -> Table:
    macro = [percent(value, 2) for value in (scores.macro_precision, scores.macro_recall, scores.macro_f1)]
    return Table(
        id,
        f"{title}, in percent",
        f"{macro_note(scores.macro_classes, classes)} {INTERVALS} They describe new scenes from the same source.",
        ["Images", "Errors", "Accuracy", "Macro precision", "Macro recall", "Macro F1"],
        [[scores.images, scores.errors, interval(scores.accuracy_interval, 1, 100), *macro]],
        labels=0,
    )


def confusion_plots(id: str, scores: PoolScores, classes: Sequence[str]) -> list[Plot]:
    """None for more classes than an axis holds."""
    if len(classes) > MAX_CLASSES:
        return []
    note = "Counts are shaded by their share of the row; off the diagonal are the errors."
    figure = confusion_figure({"": np.array(scores.confusion)}, classes)
    return [plot(figure, f"{id}-confusion", "Its confusion matrix", note, folded=True)]
