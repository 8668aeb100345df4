"""Every link between the images of a data set, each with its reason."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from weather.config import HASH_RADIUS
from weather.data.copies.alignment import MIRRORED, RETOUCHED, as_copy
from weather.data.copies.candidates import candidate_pairs
from weather.data.copies.drives import Drive
from weather.data.copies.names import source_photo, stem
from weather.data.copies.sketch import BATCH, GRAIN, Sketches, batches
from weather.data.hashing import components

# `strength` is 1 where there is no doubt, and else the share of the detail or of the hash's bits that agrees.
LINK = np.dtype([("first", np.int32), ("second", np.int32), ("reason", "U9"), ("strength", np.float32)])
IDENTICAL, NAMED, NEAR, NEIGHBOUR = "identical", "named", "near", "neighbour"  # and the edits of alignment.py
NEIGHBOUR_STRENGTH = 0.5  # below that of any copy

Link = tuple[int, int, str, float]


@dataclass(frozen=True)
class Images:
    """What the finder reads, one row an image. Give the rows in an order that names do not affect."""

    paths: Sequence[str]
    labels: Sequence[str]
    digests: Sequence[bytes]  # of the pixels
    hashes: np.ndarray
    mirrored_hashes: np.ndarray
    sketches: Sketches


def find_links(images: Images, drives: Sequence[Drive], radius: int = HASH_RADIUS) -> np.ndarray:
    """An array of `LINK`, with at most one for a pair. Of identical images, the first stands for all."""
    identical = as_links(equal_pairs(images.digests), IDENTICAL)
    photos = [(source_photo(path), label) for path, label in zip(images.paths, images.labels, strict=True)]
    named = as_links(equal_pairs(photo if photo[0] else None for photo in photos), NAMED)
    neighbours = as_links((pair for drive in drives for pair in drive.neighbours()), NEIGHBOUR, NEIGHBOUR_STRENGTH)

    # Flat frames all hash alike, related or not.
    distinct = np.setdiff1d(np.flatnonzero(~flat_frames(images.sketches)), identical["second"])
    aligned = np.fromiter(_aligned(images.sketches, distinct), LINK)
    hashed = np.fromiter(_near_hashes(images.hashes, images.mirrored_hashes, distinct, radius), LINK)
    alike = np.concatenate([aligned, hashed])
    alike = alike[~_one_camera(alike, drives, images.paths)]

    links = np.concatenate([identical, named, alike, neighbours])
    links["first"], links["second"] = np.sort([links["first"], links["second"]], axis=0)
    return links[np.unique(links["first"].astype(np.int64) * len(images.paths) + links["second"], return_index=True)[1]]


def flat_frames(sketches: Sketches) -> np.ndarray:
    """For each image, whether it shows nothing to compare."""
    every = np.arange(len(sketches))
    return np.concatenate([batch["picture"].std(axis=(1, 2)) < GRAIN for batch in batches(sketches, every)])


def equal_pairs(values: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """Each index with the first that has the same value. None equals nothing."""
    firsts: dict[Hashable, int] = {}
    for index, value in enumerate(values):
        if value is not None and firsts.setdefault(value, index) != index:
            yield firsts[value], index


def as_links(pairs: Iterable[tuple[int, int]], reason: str, strength: float = 1.0) -> np.ndarray:
    return np.fromiter(((first, second, reason, strength) for first, second in pairs), LINK)


def _aligned(sketches: Sketches, images: np.ndarray) -> Iterator[Link]:
    pairs = candidate_pairs(sketches, images)
    for start in range(0, len(pairs), BATCH):
        firsts, seconds = pairs[start : start + BATCH].T
        copies = map(as_copy, sketches[firsts], sketches[seconds])
        for first, second, copy in zip(firsts, seconds, copies, strict=True):
            if copy is not None:
                yield first, second, copy.edit, copy.agreement


def _near_hashes(hashes: np.ndarray, mirrored: np.ndarray, images: np.ndarray, radius: int) -> Iterator[Link]:
    """The paper's rule, mirror images included, as a tree of pairs that each lie within the radius."""
    groups = components(np.concatenate([hashes[images], mirrored[images]]), radius)
    order = np.argsort(groups, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        if len(members) < 2 or members[0] >= len(images):  # mirror images alone show no copy
            continue
        waiting = np.unique(images[members % len(images)])
        reached: list[int] = []
        while len(waiting):
            if not reached:
                reached, waiting = [waiting[0]], waiting[1:]
            image = reached.pop()
            plain = np.bitwise_count(hashes[waiting] ^ hashes[image])
            flipped = np.minimum(
                np.bitwise_count(mirrored[waiting] ^ hashes[image]), np.bitwise_count(hashes[waiting] ^ mirrored[image])
            )
            near = np.minimum(plain, flipped) <= radius
            for other, bits, flipped_bits in zip(waiting[near], plain[near], flipped[near], strict=True):
                reason, distance = (NEAR, bits) if bits <= radius else (MIRRORED, flipped_bits)
                yield image, other, reason, 1 - distance / 64
            reached += waiting[near].tolist()
            waiting = waiting[~near]


def _one_camera(links: np.ndarray, drives: Sequence[Drive], paths: Sequence[str]) -> np.ndarray:
    """Which links only say that a fixed camera shows the same view at two times. Those are no copies."""
    fixed = np.zeros(len(paths), bool)
    fixed[[image for drive in drives if drive.fixed for frame in drive.frames for image in frame]] = True
    names = np.unique([stem(path) for path in paths], return_inverse=True)[1]
    first, second = links["first"], links["second"]
    unmoved = np.isin(links["reason"], [NEAR, RETOUCHED])
    return fixed[first] & fixed[second] & unmoved & (names[first] != names[second])
