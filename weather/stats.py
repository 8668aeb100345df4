"""Classification scores, and 95% intervals that count a group of similar images as one observation."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import asdict
from scipy import special

from weather.records.common import ClassOrder, Estimate, Scores, Spread

MIN_GROUPS = 20  # for a bootstrap
RESAMPLES = 2000
TAIL = 0.025
DOMINANT = 1 / 4  # a group with more than this share of the squared sizes decides a mean nearly alone

Values = Sequence | np.ndarray


def confusion(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts [true, predicted]."""
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, classes)


def scores(labels: np.ndarray, predicted: np.ndarray, classes: int = 0) -> Scores:
    """A class with no true example has no score. One that is never predicted has precision 0."""
    counts = confusion(labels, predicted, classes or int(max(labels.max(), predicted.max())) + 1)
    hits, support, claimed = counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)
    present = support > 0
    precision = hits / claimed.clip(min=1)
    recall = hits / support.clip(min=1)
    f1 = 2 * hits / (support + claimed).clip(min=1)

    def by_class(values: np.ndarray) -> list[float | None]:
        return [float(value) if is_present else None for value, is_present in zip(values, present, strict=True)]

    return Scores(
        accuracy=float(hits.sum() / len(labels)),
        errors=int(len(labels) - hits.sum()),
        macro_precision=float(precision[present].mean()),
        macro_recall=float(recall[present].mean()),
        macro_f1=float(f1[present].mean()),
        class_precision=by_class(precision),
        class_recall=by_class(recall),
        class_f1=by_class(f1),
        confusion=counts.tolist(),
    )


def merge_classes(probabilities: np.ndarray, into: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Sum the probabilities of the classes that `into` gives one name: those names, and [N, names]."""
    names = sorted(set(into))
    return names, probabilities @ (np.array(into)[:, None] == np.array(names))


def class_weights(labels: np.ndarray) -> np.ndarray:
    """Each class's weight, under which all that occur add the same to a sum. Over the images they average 1."""
    counts = np.bincount(labels)
    return (len(labels) / (np.count_nonzero(counts) * counts.clip(min=1))).astype(np.float32)


def better_order(
    labels: np.ndarray, predicted: np.ndarray, groups: Values, classes: Sequence[str]
) -> ClassOrder | None:
    """Another naming of the outputs, if it is mostly right and removes at least half of the errors beyond doubt."""
    from scipy.optimize import linear_sum_assignment

    counts = confusion(labels, predicted, len(classes))
    keep_ties = np.eye(len(classes)) / (len(classes) + 1)
    label_of_output = linear_sum_assignment(counts.T + keep_ties, maximize=True)[1]
    hits, renamed_hits = predicted == labels, label_of_output[predicted] == labels
    gain = paired_difference(renamed_hits, hits, groups)
    if renamed_hits.mean() < (1 + hits.mean()) / 2 or gain.low is None or gain.low <= 0:
        return None
    return ClassOrder(class_names=[classes[label] for label in label_of_output], accuracy=float(renamed_hits.mean()))


def spread(values: Values) -> Spread:
    """Of the values that are defined."""
    defined = np.array(values, dtype=float)
    defined = defined[np.isfinite(defined)]
    return Spread(
        mean=float(defined.mean()) if len(defined) else None,
        sd=float(defined.std(ddof=1)) if len(defined) > 1 else None,
        n=len(defined),
    )


def share(hits: np.ndarray, groups: Values, tail: float = TAIL) -> Estimate:
    """The mean of values from 0 to 1, such as an accuracy, with Clopper and Pearson's exact interval.

    Its sample size is Kish's effective number of groups, (sum of sizes)^2 / (sum of squared sizes). That takes the
    images of a group to be right or wrong together: near 100% there are too few errors to show that they are not.
    """
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if not len(sizes):
        return Estimate(mean=None, sd=None, n=0, groups=0, low=None, high=None)
    low, high = _grouped_interval(np.bincount(group_of, hits), sizes, tail)
    return Estimate(**asdict(spread(hits)), groups=len(sizes), low=low, high=high)


def paired_difference(hits: np.ndarray, other_hits: np.ndarray, groups: Values, tail: float = TAIL) -> Estimate:
    """One accuracy less another on the same images: the share of wins less the share of losses.

    The exact intervals of those two shares are joined by Zou and Donner's MOVER.
    """
    difference = np.asarray(hits, dtype=float) - other_hits
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if not len(sizes):
        return Estimate(mean=None, sd=None, n=0, groups=0, low=None, high=None)
    won, lost = np.bincount(group_of, difference.clip(min=0)), np.bincount(group_of, (-difference).clip(min=0))
    wins, losses = float(won.sum() / len(difference)), float(lost.sum() / len(difference))
    fewest_wins, most_wins = _grouped_interval(won, sizes, tail)
    fewest_losses, most_losses = _grouped_interval(lost, sizes, tail)
    # An image is never both, so the two shares vary against each other.
    correlation = -np.sqrt(wins * losses / ((1 - wins) * (1 - losses))) if wins and losses else 0.0

    def joined(of_wins: float, of_losses: float) -> float:
        return float(np.sqrt(of_wins**2 + of_losses**2 - 2 * correlation * of_wins * of_losses))

    low = wins - losses - joined(wins - fewest_wins, most_losses - losses)
    high = wins - losses + joined(most_wins - wins, losses - fewest_losses)
    return Estimate(**asdict(spread(difference)), groups=len(sizes), low=max(low, -1.0), high=min(high, 1.0))


def balanced_share(hits: np.ndarray, groups: Values, labels: np.ndarray) -> Estimate:
    """The mean of each class's `share`, their intervals joined by MOVER: for hits, the macro recall."""
    group_of = np.asarray(groups)
    by_class = [share(hits[labels == label], group_of[labels == label]) for label in np.unique(labels)]
    means, lows, highs = np.array([(one.mean, one.low, one.high) for one in by_class], dtype=float).T
    mean = float(means.mean())
    low = mean - float(np.linalg.norm(means - lows)) / len(means)
    high = mean + float(np.linalg.norm(highs - means)) / len(means)
    return Estimate(mean=mean, sd=None, n=len(hits), groups=len(np.unique(group_of)), low=low, high=high)


def unpaired_difference(first: Estimate, second: Estimate) -> Estimate:
    """One share less another from other images, by the same MOVER."""
    a, a_low, a_high, b, b_low, b_high = np.array([(e.mean, e.low, e.high) for e in (first, second)], float).flat
    low, high = a - b - np.hypot(a - a_low, b_high - b), a - b + np.hypot(a_high - a, b - b_low)
    return Estimate(mean=a - b, sd=None, n=first.n + second.n, groups=first.groups + second.groups, low=low, high=high)


def _grouped_interval(sums: np.ndarray, sizes: np.ndarray, tail: float) -> tuple[float, float]:
    """From each group's sum and size.

    When a dominant group is wrong, the mean falls further than a binomial of any size would. So the interval also
    holds that of the other groups alone.
    """
    low, high = _exact_interval(sums, sizes, tail)
    is_dominant = (sizes**2 > DOMINANT * (sizes**2).sum()) & (sizes > sizes.min())
    if not is_dominant.any():
        return low, high
    others_low, others_high = _exact_interval(sums[~is_dominant], sizes[~is_dominant], tail)
    return min(low, others_low), max(high, others_high)


def _exact_interval(sums: np.ndarray, sizes: np.ndarray, tail: float) -> tuple[float, float]:
    mean, trials = sums.sum() / sizes.sum(), sizes.sum() ** 2 / (sizes**2).sum()
    successes, failures = trials * mean, trials * (1 - mean)
    low = special.betaincinv(successes, failures + 1, tail) if mean > 0 else 0.0
    high = special.betaincinv(successes + 1, failures, 1 - tail) if mean < 1 else 1.0
    return float(low), float(high)


def bootstrap(values: Values, groups: Values, strata: Values | None = None, per: Values | None = None) -> Estimate:
    """The mean of unbounded values; or, given `per`, their sum over its sum. Undefined values are left out.

    Whole groups are drawn with replacement, within each stratum. A percentile interval from few groups is too narrow,
    so its level is raised to match Student's t, and fewer than `MIN_GROUPS` get none.
    """
    numerators = np.array(values, dtype=float)
    defined = np.isfinite(numerators)
    denominators = np.ones(len(defined)) if per is None else np.array(per, dtype=float)
    stratum_of = np.zeros(len(defined)) if strata is None else np.asarray(strata)
    numerators, denominators, stratum_of = numerators[defined], denominators[defined], stratum_of[defined]
    group_of = np.asarray(groups)[defined]
    count, plain = len(np.unique(group_of)), spread(numerators)
    mean = float(numerators.sum() / denominators.sum()) if denominators.sum() else None
    sd = plain.sd if per is None else None
    if count < MIN_GROUPS or mean is None:
        return Estimate(mean=mean, sd=sd, n=plain.n, groups=count, low=None, high=None)

    rng = np.random.default_rng(0)
    above, below = np.zeros(RESAMPLES), np.zeros(RESAMPLES)
    for stratum in np.unique(stratum_of):
        inside = stratum_of == stratum
        members = np.unique(group_of[inside], return_inverse=True)[1]
        group_above, group_below = np.bincount(members, numerators[inside]), np.bincount(members, denominators[inside])
        for block in np.split(np.arange(RESAMPLES), 20):  # a block at a time bounds the memory
            drawn = rng.integers(len(group_above), size=(len(block), len(group_above)))
            above[block] += group_above[drawn].sum(axis=1)
            below[block] += group_below[drawn].sum(axis=1)
    tail = special.ndtr(np.sqrt(count / (count - 1)) * special.stdtrit(count - 1, TAIL))
    low, high = np.quantile(above[below > 0] / below[below > 0], [tail, 1 - tail]).tolist()
    return Estimate(mean=mean, sd=sd, n=plain.n, groups=count, low=low, high=high)
