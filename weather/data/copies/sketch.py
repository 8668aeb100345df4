"""What the copy finder keeps of an image: a small grey picture, and its most prominent keypoints."""

# OpenCV changes the environment when it is imported, so it is imported only once it is needed.

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from PIL import Image

SIDE = 96
KEYPOINTS = 64
BATCH = 256  # sketches read at a time
GRAIN = 2.0  # grey levels; what varies less than this is noise, or flat

SKETCH = np.dtype(
    [
        ("picture", np.uint8, (SIDE, SIDE)),
        ("count", np.uint8),  # how many of the keypoints are in use, the most prominent first
        ("points", np.float16, (KEYPOINTS, 2)),  # x and y in the picture
        ("descriptors", np.uint8, (KEYPOINTS, 128)),
    ]
)

# A SIFT descriptor is 4 x 4 cells of 8 directions. Mirroring the image reverses the rows of cells and the directions.
_BINS = np.arange(128).reshape(4, 4, 8)
_MIRRORED = _BINS[::-1, :, -np.arange(8)].ravel()


class Sketches(Protocol):
    """An array of `SKETCH`, or the cache's files read like one."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


def batches(sketches: Sketches, images: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(images), BATCH):
        yield sketches[images[start : start + BATCH]]


def sketch(image: Image.Image) -> np.ndarray:
    """One `SKETCH`. Every image is stretched to the same square, so a stretched copy looks like its original."""
    import cv2

    picture = cv2.resize(_without_bars(np.asarray(image.convert("L"))), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    points, descriptors = _keypoints(picture)
    record = np.zeros((), SKETCH)
    record["picture"], record["count"] = picture, len(points)
    record["points"][: len(points)] = points
    record["descriptors"][: len(points)] = descriptors
    return record


def local_contrast(picture: np.ndarray, radius: float) -> np.ndarray:
    """Each pixel's difference from its surroundings, in units of their own variation.

    Brightness and contrast drop out, and a faint hill in fog counts as much as a bold caption.
    """
    import cv2

    grey = picture.astype(np.float32)
    difference = grey - cv2.GaussianBlur(grey, (0, 0), radius)
    return difference / np.sqrt(cv2.GaussianBlur(difference**2, (0, 0), radius) + GRAIN**2)


def _without_bars(grey: np.ndarray) -> np.ndarray:
    rows, columns = _between_bars(grey), _between_bars(grey.T)
    return grey[rows, columns]


def _between_bars(grey: np.ndarray) -> slice:
    """The rows that are left once those of one flat shade are cut from the top and from the bottom."""
    lines = grey[:, :: max(1, grey.shape[1] // SIDE)].astype(np.float32)
    start, end = (int(np.argmax(np.abs(side - side[0].mean()).mean(axis=1) > GRAIN)) for side in (lines, lines[::-1]))
    if start + end > 0.6 * len(grey):  # not bars, but an empty sky or a dark night
        return slice(None)
    return slice(start, len(grey) - end)


def _keypoints(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions [n, 2] and SIFT descriptors [n, 128] that a turn or a flip leaves as they are."""
    import cv2

    evened = (128 + 48 * local_contrast(picture, SIDE / 16)).clip(0, 255).astype(np.uint8)
    sift = cv2.SIFT.create(2 * KEYPOINTS, contrastThreshold=0.01, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(evened, None)
    if not keypoints:
        return np.empty((0, 2)), np.empty((0, 128))
    # Large keypoints outlast a change of scale. Position and angle settle ties, whatever order threads found them in.
    order = sorted(range(len(keypoints)), key=lambda i: _rank(keypoints[i]))[:KEYPOINTS]
    descriptors = descriptors[order]
    descriptors = np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True).clip(1))  # RootSIFT
    # Of a descriptor and its mirror image, keep the one whose gradients lean to the left.
    by_direction = descriptors.reshape(-1, 16, 8).sum(axis=1)
    leans_right = by_direction[:, 1:4].sum(axis=1) < by_direction[:, 5:8].sum(axis=1)
    descriptors[leans_right] = descriptors[leans_right][:, _MIRRORED]
    return np.array([keypoints[i].pt for i in order]), (512 * descriptors).round().clip(0, 255)


def _rank(keypoint: Any) -> tuple[float, ...]:
    return -keypoint.response * keypoint.size, *keypoint.pt, keypoint.angle
