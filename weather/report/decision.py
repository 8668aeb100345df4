"""The end of the chapter on adaptation for a model that was given: what changed, and what to do."""

import numpy as np

from weather.records.adapt import AdaptResults, Decision
from weather.report.blocks import Block, Chapter, Finding, Gallery, Table, picture
from weather.report.wording import interval, percent

TO_LABEL = "adda/to_label.csv"


def decision_chapter(results: AdaptResults, decision: Decision, thumbnails: np.ndarray) -> Chapter:
    blocks: list[Block] = []
    if decision.changes:
        blocks += [_changes(results, decision), _frames(decision, thumbnails)]
    words = describe_decision(results, decision)
    return Chapter("decision", "Decision", [words], blocks, [words])


def decision_finding(results: AdaptResults, decision: Decision) -> Finding:
    evidence = "changes" if decision.changes else ""
    return Finding("Should the adapted model be deployed?", describe_decision(results, decision), evidence)


def describe_decision(results: AdaptResults, decision: Decision) -> str:
    weights = f"adda/{decision.weights}"
    if not decision.changes:
        return f"Keep your model. {_why_unchanged(results)} {weights} holds its weights, unchanged."
    changed, frames = sum(change.frames for change in decision.changes), results.data.images
    facts = (
        f"Adapting by {decision.method} changes the class of {changed:,} of {frames:,} frames. {_evidence(decision)}"
    )
    if decision.action == "deploy":
        return f"Deploy {weights}. {facts}"
    if decision.action == "keep":
        return f"Keep your model. {facts} That shows no gain, so {weights} holds your model's weights, unchanged."
    return (
        f"Label {decision.unlabelled} frames first. {facts} Fill in {TO_LABEL} with the labels "
        f"{', '.join(results.classes)}, and run the same command again with that file as --target-test. "
        f"Until then, {weights} is unproven."
    )


def _why_unchanged(results: AdaptResults) -> str:
    teacher = results.runs[0].teacher
    if teacher and teacher.keeps:
        return f"The teacher left it as it is, since {teacher.keeps}."
    return "No adapted model was clearly better."


def _evidence(decision: Decision) -> str:
    if decision.gain is None:
        return "Only labels given as --target-test can say whether that is for the better."
    gain = f"Accuracy changes by {interval(decision.gain, 1, 100)} points (95% interval)"
    if decision.evidence == "unseen":
        return f"{gain} on {decision.gain.n:,} test images that neither model has seen."
    return (
        f"{gain} on the target, judging by {decision.gain.n} labelled frames drawn at random from those that changed. "
        "On frames that it was not adapted on, expect a smaller gain."
    )


def _changes(results: AdaptResults, decision: Decision) -> Table:
    changes = sorted(decision.changes, key=lambda change: -change.frames)
    return Table(
        "changes",
        "Predictions that changed",
        "adda/predictions.csv has every frame's class under each model.",
        ["Your model", "Adapted", "Frames", "Percent of the target"],
        [[one.before, one.after, f"{one.frames:,}", percent(one.frames / results.data.images)] for one in changes],
        labels=2,
    )


def _frames(decision: Decision, thumbnails: np.ndarray) -> Gallery:
    strips: dict[str, list[tuple[str, str]]] = {}
    for frame, pixels in zip(decision.to_label, thumbnails, strict=True):
        strips.setdefault(f"{frame.before} → {frame.after}", []).append((picture(pixels), frame.path))
    return Gallery(
        "changed-frames",
        "Frames whose prediction changed",
        f"A random sample of them: those in {TO_LABEL}. Label them before you look here, so as not to be swayed.",
        sorted(strips.items(), key=lambda strip: -len(strip[1])),
    )
