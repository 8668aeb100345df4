"""The verdict of `weather check`, and the chapter with each check's evidence."""

from collections.abc import Mapping

import numpy as np

from weather.records.check import Check, CheckResults, Figure
from weather.report.blocks import Bar, Block, Chapter, Gallery, Point, Verdict, picture
from weather.report.data import describe_data, describe_omissions
from weather.report.scores import INTERVALS, confusion_plots
from weather.report.wording import counted, interval, percent

QUESTIONS = {
    "accuracy": "How good is it on images that it has not seen?",
    "slices": "Where is it worst?",
    "leaks": "Did training images leak into the test?",
    "shortcut": "Does a small, fixed part of the picture decide a class?",
    "colour": "Does colour alone do as well?",
    "camera": "What does another camera cost?",
    "confidence": "Can its confidence be believed?",
    "labels": "Which labels are probably wrong?",
    "against": "Is it better than the other model?",
}
WRONG, TO_WEIGH, OTHERS = "What is wrong", "What to weigh", "The other checks"
MAX_BARS = 40


def verdict_of(results: CheckResults) -> Verdict:
    points: dict[str, list[Point]] = {WRONG: [], TO_WEIGH: [], OTHERS: []}
    for check in results.checks:
        required = [requirement for requirement in results.requirements if requirement.check == check.name]
        text = " ".join([*(requirement.summary for requirement in required), check.summary])
        if check.status == "fail" or any(requirement.status != "pass" for requirement in required):
            heading = WRONG
        else:
            heading = TO_WEIGH if check.weak else OTHERS
        points[heading].append(Point(check.status, check.name, text))
    pool = results.pool
    model = f"The {results.model} is right on {percent(pool.accuracy)}% of {pool.images:,} images."
    if pool.excluded:
        model += f" They come from {pool.description}. Left out: {counted(pool.excluded)}."
    return Verdict(
        results.verdict, results.summary, model, {heading: lines for heading, lines in points.items() if lines}
    )


def check_chapter(results: CheckResults, pictures: Mapping[str, np.ndarray]) -> Chapter:
    blocks: list[Block] = []
    for check in results.checks:
        blocks.append(_evidence(check, pictures))
        if check.name == "accuracy":
            blocks += confusion_plots("check", results.pool, results.classes)
    paragraphs = [
        describe_data(results.data),
        *describe_omissions(results.data),
        f"Figures are in percent. {INTERVALS} Bars show the same, and a dotted line what a figure is set against.",
    ]
    return Chapter("check", "Checks", paragraphs, blocks, [verdict_of(results).as_text()])


def _evidence(check: Check, pictures: Mapping[str, np.ndarray]) -> Gallery:
    strips: dict[str, list[tuple[str, str]]] = {}
    for number, example in enumerate(check.examples):
        strips.setdefault(example.heading, []).append((picture(pictures[f"{check.name}/{number}"]), example.caption))
    note = f"{check.summary} Below: {check.axis}." if check.figures else check.summary
    if len(check.figures) > MAX_BARS:
        note += f" These are the first {MAX_BARS} of {len(check.figures):,}; check/results.json has all."
    least = -1 if check.name == "against" else 0
    bars = [_bar(figure, least) for figure in check.figures[:MAX_BARS]]
    return Gallery(f"check-{check.name}", QUESTIONS[check.name], note, list(strips.items()), width=150, bars=bars)


def _bar(figure: Figure, least: float) -> Bar:
    def place(value: float | None) -> float:
        return round(100 * ((figure.mean if value is None else value) - least) / (1 - least), 1)

    estimate = figure.estimate
    reference = None if figure.reference is None else place(figure.reference)
    return Bar(
        figure.name,
        interval(estimate, 0, 100),
        place(estimate.low),
        place(estimate.mean),
        place(estimate.high),
        reference,
    )
