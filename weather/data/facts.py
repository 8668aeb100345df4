"""What is measured of every image as it is decoded. None of it depends on the size that a model sees."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from weather.data.colour import colour_statistics
from weather.data.hashing import phash
from weather.data.images import thumbnail

PATCHES = 3  # along each side


class Facts(NamedTuple):
    """Columns, with a row for each image."""

    rgb_digest: np.ndarray  # SHA-256 of the square, as 64 bytes of text
    phash: np.ndarray
    mirrored_phash: np.ndarray
    colour: np.ndarray  # [N, 92], the statistics of the colour baselines
    patches: np.ndarray  # uint8 [N, 3, 3, 3], the mean colour of each ninth of the image
    shape: np.ndarray  # [N, 2], the file's width and height

    def take(self, rows: np.ndarray | Sequence[int]) -> "Facts":
        return Facts(*(column[rows] for column in self))


def measure(image: Image.Image, square: Image.Image) -> Facts:
    """One row, from an image and its `HASH_SIZE` square."""
    rgb, grey = np.asarray(square), thumbnail(square)[None]
    return Facts(
        rgb_digest=np.array([hashlib.sha256(rgb.data).hexdigest().encode()]),
        phash=phash(grey),
        mirrored_phash=phash(grey[:, :, ::-1]),
        colour=colour_statistics(rgb)[None],
        patches=np.asarray(square.resize((PATCHES, PATCHES), Image.Resampling.BOX))[None],
        shape=np.array([image.size]),
    )


def concatenate(parts: Sequence[Facts]) -> Facts:
    return Facts(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))
