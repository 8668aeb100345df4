"""How numbers and lists are written on a page."""

from collections.abc import Iterable, Mapping

from weather.records.common import Estimate, Spread

MISSING = "–"


def number(value: float | None, digits: int = 3, scale: float = 1) -> str:
    return MISSING if value is None else f"{value * scale:z.{digits}f}"


def percent(value: float | None, digits: int = 1) -> str:
    return number(value, digits, 100)


def mean_and_sd(values: Spread | None, digits: int = 3, scale: float = 1) -> str:
    if values is None:
        return MISSING
    mean = number(values.mean, digits, scale)
    return mean if values.sd is None else f"{mean} ± {number(values.sd, digits, scale)}"


def interval(estimate: Estimate, digits: int = 2, scale: float = 1) -> str:
    """mean [low, high]"""
    mean, low, high = (number(value, digits, scale) for value in (estimate.mean, estimate.low, estimate.high))
    return mean if estimate.low is None else f"{mean} [{low}, {high}]"


def side_of_zero(estimate: Estimate) -> str:
    """Where the whole interval lies: "above", "below" or "across"; or "unknown" if there is none."""
    if estimate.low is None or estimate.high is None:
        return "unknown"
    if estimate.low > 0:
        return "above"
    return "below" if estimate.high < 0 else "across"


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else "".join(names)


def counted(counts: Mapping[str, int]) -> str:
    return listed(f"{count:,} {what}" for what, count in counts.items())
