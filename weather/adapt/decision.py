"""Whether to deploy an adapted model, keep the old one, or first label a few frames.

Where two models give a frame the same class, no label can set them apart. So their accuracies differ by

    the share of frames that changed  x  (wins - losses among those frames),

of which the first factor is known, and the second is estimated from a random sample of the changed frames.
"""

import numpy as np
from msgspec.structs import replace

from weather.records.common import Estimate
from weather.stats import paired_difference

TO_LABEL = 40  # frames


def frames_to_label(before: np.ndarray, after: np.ndarray, ids: list[str]) -> np.ndarray:
    """The first changed frames, each picture once. Images are in the order of their digests, which is a random one."""
    first_with_pixels: dict[str, int] = {}
    for frame in np.flatnonzero(before != after).tolist():
        first_with_pixels.setdefault(ids[frame], frame)
    return np.array(list(first_with_pixels.values())[:TO_LABEL], dtype=int)


def gain_from_sample(before: np.ndarray, after: np.ndarray, frames: np.ndarray, labels: np.ndarray) -> Estimate:
    """The gain in accuracy on all the frames, from the `labels` of some that were drawn from the changed ones.

    They were drawn one by one, so each is one observation, however alike the frames of the target are.
    """
    among_changed = paired_difference(after[frames] == labels, before[frames] == labels, groups=frames)
    changed = float(np.mean(before != after))
    mean, low, high = (changed * (value or 0) for value in (among_changed.mean, among_changed.low, among_changed.high))
    return replace(among_changed, mean=mean, sd=None, low=low, high=high)


def action(gain: Estimate | None, unlabelled: int) -> str:
    """Only labels can say "deploy". If they show no gain and no frame is left to label, the old model stays."""
    if gain and gain.low is not None and gain.low > 0:
        return "deploy"
    if gain and gain.high is not None and gain.high < 0:
        return "keep"
    return "label" if unlabelled else "keep"
