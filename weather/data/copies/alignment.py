"""Whether two images show the same picture: lay one over the other by their keypoints, and compare the pixels."""

from typing import NamedTuple

import numpy as np

from weather.data.copies.sketch import SIDE

MATCHES = 24  # the closest pairs of keypoints, to which a transform is fitted
MIN_MATCHES = 5
MAX_STRETCH = 2.5
MIN_OVERLAP = 0.3  # of each picture
PATCH = (7, 7)
FLAT = 0.15  # grey levels; a patch with less detail than this shows nothing
PATCH_CORRELATION = 0.7
MIN_AGREEMENT = 0.6  # a caption leaves more of a copy than this, and a shared bonnet or watermark covers less
MIN_TONE = 0.9  # edges may coincide by chance, but in a copy what is darker stays darker
UNMOVED = np.eye(2, 3)

MIRRORED, TURNED, CROPPED, RETOUCHED = "mirrored", "turned", "cropped", "retouched"


class Copy(NamedTuple):
    edit: str  # the most evident one, where there are several
    agreement: float


class Comparison(NamedTuple):
    agreement: float  # of the patches in which either picture has detail, the share in which that detail is the same
    tone: float  # the correlation of the grey levels in those that agree


def as_copy(first: np.ndarray, second: np.ndarray) -> Copy | None:
    """How one sketch was made from the other, or None if they show different pictures."""
    transform = _fit_keypoints(first, second)
    if transform is None:
        return None
    agreement, tone = compare(first["picture"], second["picture"], transform)
    if agreement < MIN_AGREEMENT or tone < MIN_TONE:
        return None
    # Keypoints slide along straight lines, and may suggest a move that the pixels do not need.
    unmoved = compare(first["picture"], second["picture"], UNMOVED).agreement
    return Copy(RETOUCHED if unmoved >= MIN_AGREEMENT else _name_of(transform), max(agreement, unmoved))


def compare(first: np.ndarray, second: np.ndarray, transform: np.ndarray) -> Comparison:
    """Two pictures, where `transform` [2, 3] takes x and y in the first to the second.

    Every patch counts alike, so that bold text cannot outweigh a faint scene. Detail is the difference of two blurs,
    which neither brightness nor colour changes much.
    """
    import cv2

    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    laid_over = cv2.warpAffine(
        second.astype(np.float32), transform, (SIDE, SIDE), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    overlap = cv2.warpAffine(np.ones_like(second), transform, (SIDE, SIDE), flags=flags) > 0
    x, y = _detail(first.astype(np.float32)), _detail(laid_over)
    xx, yy, xy = (cv2.blur(product, PATCH) for product in (x * x, y * y, x * y))
    detailed = overlap & (np.maximum(xx, yy) > FLAT**2)
    same = detailed & (xy > PATCH_CORRELATION * np.sqrt(np.abs(xx * yy)))
    if not same.any() or overlap.mean() * min(1, abs(np.linalg.det(transform[:, :2]))) < MIN_OVERLAP:
        return Comparison(0.0, 0.0)
    # Two blank frames with one timestamp agree wherever they have detail, so at least half the overlap is counted.
    agreement = same.sum() / max(detailed.sum(), overlap.sum() / 2)
    ours, theirs = (picture[same] - picture[same].mean() for picture in (first, laid_over))
    tone = (ours * theirs).sum() / max(1, np.sqrt((ours**2).sum() * (theirs**2).sum()))
    return Comparison(float(agreement), float(tone))


def _detail(picture: np.ndarray) -> np.ndarray:
    import cv2

    smooth = cv2.GaussianBlur(picture, (0, 0), 0.7)
    return smooth - cv2.GaussianBlur(smooth, (0, 0), 1.5)


def _fit_keypoints(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """The affine transform that most matching keypoints follow, if an edit could have made it."""
    import cv2

    ours, theirs = (one["descriptors"][: one["count"]].astype(np.float32) for one in (first, second))
    if min(len(ours), len(theirs)) < MIN_MATCHES:
        return None
    distances = (ours**2).sum(axis=1)[:, None] + (theirs**2).sum(axis=1) - 2 * ours @ theirs.T
    nearest = distances.argmin(axis=1)
    mutual = np.flatnonzero(distances.argmin(axis=0)[nearest] == np.arange(len(ours)))
    best = mutual[np.argsort(distances[mutual, nearest[mutual]], kind="stable")[:MATCHES]]
    if len(best) < MIN_MATCHES:
        return None
    source, target = first["points"][best].astype(np.float32), second["points"][nearest[best]].astype(np.float32)
    # OpenCV's RANSAC seeds itself, the same at every call.
    transform, follows = cv2.estimateAffine2D(source, target, ransacReprojThreshold=1.5, maxIters=300)
    if transform is None or follows.sum() < MIN_MATCHES or not np.isfinite(transform).all():
        return None
    most, least = np.linalg.svd(transform[:, :2], compute_uv=False)
    return transform if most < MAX_STRETCH and least > 1 / MAX_STRETCH else None


def _name_of(transform: np.ndarray) -> str:
    (a, b), (c, d) = transform[:, :2]
    if a * d - b * c < 0:
        return MIRRORED
    if abs(np.degrees(np.arctan2(c - b, a + d))) > 2:
        return TURNED
    corners = np.array([[0, 0, 1], [SIDE, SIDE, 1]])
    if np.abs(corners @ transform.T - corners[:, :2]).max() > 0.03 * SIDE:
        return CROPPED
    return RETOUCHED
