"""Is the model calibrated? From what confidence is it as accurate as wanted, and on how many images?"""

import numpy as np
from msgspec.structs import replace

from weather.check.evidence import Evidence, Outcome, level_status
from weather.check.words import points, share_of
from weather.records.check import Check, Figure
from weather.records.common import Estimate
from weather.stats import MIN_GROUPS, bootstrap, share

BINS = 10
WEAK_ERROR = 0.1


def check_confidence(evidence: Evidence, wanted: float) -> Outcome:
    confidence, hits, groups = evidence.confidence, evidence.hits, evidence.groups
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    error = calibration_error(confidence, hits, groups, bins)
    figures = []
    for number in np.unique(bins):
        inside, name = bins == number, f"{number / BINS:.0%} to {(number + 1) / BINS:.0%} sure"
        figures.append(
            Figure(name=name, estimate=share(hits[inside], groups[inside]), reference=confidence[inside].mean())
        )

    threshold = lowest_threshold(confidence, hits, groups, wanted)
    accepted = confidence >= (np.inf if threshold is None else threshold)
    direction = "too high" if confidence.mean() > hits.mean() else "too low"
    summary = f"Its confidence is off by {points(error)} on average, mostly {direction}; "
    if threshold is None:
        summary += f"at no threshold is it right on {wanted:.0%}."
    else:
        summary += (
            f"from a confidence of {threshold:.3f} it is right on {share_of(share(hits[accepted], groups[accepted]))}, "
            f"which covers {accepted.mean():.0%} of the images."
        )
    check = Check(
        name="confidence",
        status=level_status(evidence.is_enough and (error.mean or 0) < WEAK_ERROR),
        summary=summary,
        weak=error.is_above(WEAK_ERROR / 2) and (error.mean or 0) >= WEAK_ERROR,
        axis="accuracy, against the mean confidence",
        figures=figures,
        measures={"calibration-error": error, "coverage": share(accepted, groups)},
        threshold=threshold,
    )
    return Outcome(check)


def calibration_error(confidence: np.ndarray, hits: np.ndarray, groups: np.ndarray, bins: np.ndarray) -> Estimate:
    """The expected calibration error: each bin's |mean confidence - accuracy|, weighted by its images."""
    gaps = confidence - hits
    error = bootstrap(np.sign(np.bincount(bins, gaps))[bins] * gaps, groups)
    if error.low is None or error.high is None:
        return error
    # With few errors every resample agrees, though the accuracy itself is not that certain.
    accuracy = share(hits, groups)
    furthest = max(abs(confidence.mean() - (end or 0)) for end in (accuracy.low, accuracy.high))
    return replace(error, low=max(error.low, 0), high=max(error.high, float(furthest)))


def lowest_threshold(confidence: np.ndarray, hits: np.ndarray, groups: np.ndarray, wanted: float) -> float | None:
    """The lowest, in thousandths, from which the accuracy is as wanted on enough scenes to tell."""
    for threshold in np.unique(np.floor(confidence * 1000) / 1000):
        accepted = confidence >= threshold
        if hits[accepted].mean() >= wanted:
            return float(threshold) if len(np.unique(groups[accepted])) >= MIN_GROUPS else None
    return None
