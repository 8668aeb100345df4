"""The levels that a user requires. One is met only if its measure's whole interval is on the right side."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from weather.errors import InputError
from weather.records.check import Check, Requirement, Status
from weather.records.common import Estimate


class Measure(NamedTuple):
    check: str
    words: str
    is_floor: bool = True  # a level is the least that is allowed, or else the most
    least: float = 0  # of any level


MEASURES = {
    "accuracy": Measure("accuracy", "the accuracy"),
    "worst-class": Measure("slices", "the accuracy of the worst class"),
    "worst-slice": Measure("slices", "the accuracy of the worst slice"),
    "leaks": Measure("leaks", "the share of test images that leak", is_floor=False),
    "colour": Measure("colour", "the lead over colour alone", least=-1),
    "camera": Measure("camera", "the accuracy under the costliest change of camera"),
    "calibration-error": Measure("confidence", "the calibration error", is_floor=False),
    "coverage": Measure("confidence", "the share of images on which it reaches the wanted accuracy"),
    "suspect-labels": Measure("labels", "the share of suspect labels", is_floor=False),
    "against": Measure("against", "the lead over the other model", least=-1),
}


def validate(levels: Mapping[str, float], has_other_model: bool) -> None:
    for name, level in levels.items():
        if name not in MEASURES:
            raise InputError(f"--require {name}: choose among {', '.join(MEASURES)}.")
        least = MEASURES[name].least
        if not isinstance(level, int | float) or not least <= level <= 1:
            raise InputError(f"--require {name}={level}: give a share from {least} to 1, such as 0.9 for 90%.")
    if "against" in levels and not has_other_model:
        raise InputError("--require against needs --against MODEL.")


def apply_requirements(levels: Mapping[str, float], checks: Sequence[Check], is_enough: bool) -> list[Requirement]:
    """Judge each level. A check that has levels takes the worst of their outcomes, unless it has proven a defect."""
    requirements = []
    for check in checks:
        names = [name for name in levels if MEASURES[name].check == check.name]
        judged = [_judge(name, levels[name], check.measures.get(name), is_enough) for name in names]
        # Being worse than the other model is a defect only while no level says how much worse is allowed.
        if judged and (check.status != "fail" or check.name == "against"):
            check.status = max((requirement.status for requirement in judged), key=["pass", "undecided", "fail"].index)
            check.weak = False
        requirements += judged
    return requirements


def _judge(name: str, level: float, measured: Estimate | None, is_enough: bool) -> Requirement:
    measure = MEASURES[name]
    status: Status
    if measured is None or measured.mean is None:
        status, outcome = "undecided", "it could not be measured"
    else:
        status, outcome = _compare(
            measured.mean, measured.low if measure.is_floor else measured.high, level, measure.is_floor, is_enough
        )
    bound = "at least" if measure.is_floor else "at most"
    summary = f"You require {measure.words} to be {bound} {100 * level:g}%, and {outcome}."
    return Requirement(name=name, check=measure.check, level=level, status=status, summary=summary)


def _compare(mean: float, worst_end: float | None, level: float, is_floor: bool, is_enough: bool) -> tuple[Status, str]:
    def misses(value: float) -> bool:
        return not math.isclose(value, level) and (value < level if is_floor else value > level)

    if misses(mean):
        return "fail", f"it is {mean:.1%}"
    if worst_end is None or not is_enough:
        return "undecided", f"it is {mean:.1%} on too few images to be sure"
    if misses(worst_end):
        return "undecided", f"it is {mean:.1%} but may be {worst_end:.1%}: more images would tell"
    return "pass", f"it is {mean:.1%}"
