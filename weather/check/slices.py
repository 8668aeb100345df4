"""Which class, folder or camera, weather or time of day is worst?"""

import numpy as np

from weather.check.evidence import Evidence, Outcome, level_status, lowest
from weather.check.words import share_of
from weather.data.labels import label_parts
from weather.records.check import Check, Figure
from weather.records.common import Estimate
from weather.stats import share, unpaired_difference

WEAK_GAP = 0.15  # by which a slice must trail the other images to be pointed out
MAX_FOLDERS = 200  # with more, a folder is no place or camera that a person would act on


def check_slices(evidence: Evidence, beats_chance: bool) -> Outcome:
    by_class = {f"class {name}": evidence.labels == label for label, name in enumerate(evidence.classes)}
    slices = dict(by_class)
    folders = np.array([evidence.data.samples[i].folder for i in evidence.indices])
    if len(np.unique(folders)) <= MAX_FOLDERS:
        slices |= _by_value("folder", folders)
    for part, values in label_parts(evidence.classes).items():
        slices |= _by_value(part, np.array(values)[evidence.labels])

    accuracy = {name: share(evidence.hits[inside], evidence.groups[inside]) for name, inside in slices.items()}
    overall = float(evidence.hits.mean())
    figures = [Figure(name=name, estimate=value, reference=overall) for name, value in accuracy.items() if value.n]
    figures.sort(key=lambda figure: figure.mean)
    gaps = {figure.name: _gap(evidence, figure, slices[figure.name]) for figure in figures}
    trailing = [figure for figure in figures if (gaps[figure.name].mean or 0) >= WEAK_GAP]
    weak = [figure for figure in trailing if gaps[figure.name].is_above(0)]
    absent = [name.removeprefix("class ") for name in by_class if not accuracy[name].n]

    worst = (weak or figures)[0]
    summary = f"The weakest slice is {worst.name}, right on {share_of(worst.estimate)} of {worst.estimate.n:,} images"
    summary += ", well below the rest" if weak else ""
    summary += f"; no image of {', '.join(absent)} was scored." if absent else "."
    check = Check(
        name="slices",
        status=level_status(beats_chance and not trailing and not absent),
        summary=summary,
        weak=bool(weak),
        axis="accuracy, against that of all images",
        figures=figures,
        measures={
            "worst-class": lowest([accuracy[name] for name in by_class]),
            "worst-slice": lowest(list(accuracy.values())),
        },
    )
    errors = np.flatnonzero(~evidence.hits)
    return Outcome(
        check, evidence.examples("The most confident errors", errors[np.argsort(-evidence.confidence[errors])])
    )


def _by_value(kind: str, values: np.ndarray) -> dict[str, np.ndarray]:
    names = np.unique(values)
    return {f"{kind} {name or '(none)'}": values == name for name in names} if len(names) > 1 else {}


def _gap(evidence: Evidence, figure: Figure, inside: np.ndarray) -> Estimate:
    return unpaired_difference(share(evidence.hits[~inside], evidence.groups[~inside]), figure.estimate)
