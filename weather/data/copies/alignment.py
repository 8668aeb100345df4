"""Whether two images show the same picture: lay one over the other by their keypoints, and compare the pixels."""

from typing import NamedTuple

import cv2
import numpy as np

from weather.data.copies.sketch import SIDE

MATCHES = 24  # the closest pairs of keypoints, to which a transform is fitted
MIN_MATCHES = 5
MAX_STRETCH = 2.5
MIN_OVERLAP = 0.3  # of each picture
PATCH = (7, 7)
FLAT = 0.15  # grey levels; a patch with less detail than this shows nothing
PATCH_CORRELATION = 0.7
MIN_AGREEMENT = 0.5
MIN_AGREEMENT_UNMOVED = 0.6  # a bonnet or a watermark lies in the same place on unrelated scenes
UNMOVED = np.eye(2, 3)

MIRRORED, TURNED, CROPPED, RETOUCHED = "mirrored", "turned", "cropped", "retouched"


class Copy(NamedTuple):
    edit: str  # the most evident one, where there are several
    agreement: float


def as_copy(first: np.ndarray, second: np.ndarray) -> Copy | None:
    """How one sketch was made from the other, or None if they show different pictures."""
    transform = _fit_keypoints(first, second)
    if transform is None:
        return None
    share = agreement(first["picture"], second["picture"], transform)
    if share < MIN_AGREEMENT:
        return None
    # Keypoints slide along straight lines, and may suggest a move that the pixels do not need.
    unmoved = agreement(first["picture"], second["picture"], UNMOVED)
    edit = RETOUCHED if unmoved >= MIN_AGREEMENT else _name_of(transform)
    share = max(share, unmoved)
    return None if edit == RETOUCHED and share < MIN_AGREEMENT_UNMOVED else Copy(edit, share)


def agreement(first: np.ndarray, second: np.ndarray, transform: np.ndarray) -> float:
    """Of the patches in which either picture has detail, the share in which that detail is the same.

    `transform` [2, 3] takes x and y in the first picture to the second. Every patch counts alike, so that bold text
    cannot outweigh a faint scene. Detail is the difference of two blurs, which neither tone nor colour changes much.
    """
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    laid_over = cv2.warpAffine(
        second.astype(np.float32), transform, (SIDE, SIDE), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    overlap = cv2.warpAffine(np.ones_like(second), transform, (SIDE, SIDE), flags=flags) > 0
    if overlap.mean() * min(1, abs(np.linalg.det(transform[:, :2]))) < MIN_OVERLAP:
        return 0.0
    x, y = _detail(first.astype(np.float32)), _detail(laid_over)
    xx, yy, xy = (cv2.blur(product, PATCH) for product in (x * x, y * y, x * y))
    detailed = overlap & (np.maximum(xx, yy) > FLAT**2)
    same = detailed & (xy > 0) & (xy**2 > PATCH_CORRELATION**2 * xx * yy)
    # Two blank frames with one timestamp agree wherever they have detail, so at least half the overlap is counted.
    return float(same.sum() / max(detailed.sum(), overlap.sum() / 2))


def _detail(picture: np.ndarray) -> np.ndarray:
    smooth = cv2.GaussianBlur(picture, (0, 0), 0.7)
    return smooth - cv2.GaussianBlur(smooth, (0, 0), 1.5)


def _fit_keypoints(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """The affine transform that most matching keypoints follow, if an edit could have made it."""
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
