"""How a summary writes its figures."""

from weather.records.common import Estimate


def share_of(estimate: Estimate) -> str:
    """82% (75% to 88%)"""
    digits = 1 if (estimate.low or 0) > 0.9 else 0
    if estimate.low is None:
        return f"{estimate.mean:.{digits}%}"
    return f"{estimate.mean:.{digits}%} ({estimate.low:.{digits}%} to {estimate.high:.{digits}%})"


def points(estimate: Estimate) -> str:
    """4.0 points (-1.2 to 9.3)"""
    mean, low, high = (None if value is None else 100 * value for value in (estimate.mean, estimate.low, estimate.high))
    return f"{mean:z.1f} points" if low is None else f"{mean:z.1f} points ({low:z.1f} to {high:z.1f})"
