"""Every link between the images of a data set, each with its reason."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from weather.config import HASH_RADIUS
from weather.data.copies.alignment import MIRRORED, RETOUCHED, as_copy
from weather.data.copies.candidates import candidate_pairs
from weather.data.copies.drives import Drive
from weather.data.copies.names import source_photo, stem
from weather.data.copies.sketch import BATCH, GRAIN, Sketches, batches
from weather.data.hashing import components
from weather.runs.progress import progress

# `strength` is the share of the detail, or of the hash's bits, that agrees.
LINK = np.dtype([("first", np.int32), ("second", np.int32), ("reason", "U9"), ("strength", np.float32)])
IDENTICAL, NAMED, NEAR, NEIGHBOUR = "identical", "named", "near", "neighbour"  # and the edits of alignment.py
CLAIMED = 0.5  # the strength of a link that rests on names: below that of any copy that the pixels show

Link = tuple[int, int, str, float]


@dataclass(frozen=True)
class Images:
    """What the finder reads, one row an image. Give the rows in an order that names do not affect."""

    paths: Sequence[str]
    labels: Sequence[str]
    known: Sequence[str]  # a clip or route that the user knows of, or ""
    digests: Sequence[bytes]  # of the pixels
    hashes: np.ndarray
    mirrored_hashes: np.ndarray
    sketches: Sketches


def find_links(images: Images, drives: Sequence[Drive], radius: int = HASH_RADIUS) -> np.ndarray:
    """An array of `LINK`, with at most one for a pair. Of identical images, the first stands for all."""
    identical, distinct = _identical_and_distinct(images)
    photos = [(source_photo(path), label) for path, label in zip(images.paths, images.labels, strict=True)]
    named = as_links(equal_pairs(photo if photo[0] else None for photo in photos), NAMED, CLAIMED)
    neighbours = as_links((pair for drive in drives for pair in drive.neighbours()), NEIGHBOUR, CLAIMED)
    alike = np.fromiter(chain(_aligned(images.sketches, distinct), _near_hashes(images, distinct, radius)), LINK)
    alike = alike[~_one_camera(alike, drives, images.paths)]

    links = np.concatenate([identical, alike, named, neighbours])
    links["first"], links["second"] = np.sort([links["first"], links["second"]], axis=0)
    return links[np.unique(links["first"].astype(np.int64) * len(images.paths) + links["second"], return_index=True)[1]]


def hash_links(images: Images, radius: int) -> np.ndarray:
    """Those of the links that the paper's hash finds alone."""
    identical, distinct = _identical_and_distinct(images)
    return np.concatenate([identical, np.fromiter(_near_hashes(images, distinct, radius), LINK)])


def _identical_and_distinct(images: Images) -> tuple[np.ndarray, np.ndarray]:
    """The links between identical images, and the images left to compare: no flat frames, which all hash alike."""
    identical = as_links(equal_pairs(images.digests), IDENTICAL)
    return identical, np.setdiff1d(np.flatnonzero(~flat_frames(images.sketches)), identical["second"])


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


def as_links(pairs: Iterable[tuple[int, int]], reason: str = "", strength: float = 1.0) -> np.ndarray:
    return np.fromiter(((first, second, reason, strength) for first, second in pairs), LINK)


def _aligned(sketches: Sketches, images: np.ndarray) -> Iterator[Link]:
    pairs = candidate_pairs(sketches, images)
    with progress("Aligning", len(pairs), "pair") as bar:
        for start in range(0, len(pairs), BATCH):
            firsts, seconds = pairs[start : start + BATCH].T
            copies = map(as_copy, sketches[firsts], sketches[seconds])
            for first, second, copy in zip(firsts, seconds, copies, strict=True):
                if copy is not None:
                    yield first, second, copy.edit, copy.agreement
            bar.update(len(firsts))


def _near_hashes(images: Images, among: np.ndarray, radius: int) -> Iterator[Link]:
    """The paper's rule, mirror images included. Each of its components gives a tree of pairs within the radius."""
    hashes = np.stack([images.hashes, images.mirrored_hashes])
    groups = components(hashes[:, among].ravel(), radius)
    # A component that holds only mirror images shows no copy.
    nodes = np.flatnonzero((np.bincount(groups)[groups] > 1) & (groups < len(among)))
    nodes = nodes[np.argsort(groups[nodes], kind="stable")]
    image_of = np.tile(among, 2)
    for members in np.split(nodes, np.flatnonzero(np.diff(groups[nodes])) + 1):
        yield from _tree(np.unique(image_of[members]), hashes, radius)


def _tree(members: np.ndarray, hashes: np.ndarray, radius: int) -> Iterator[Link]:
    reached, waiting = members[:1].tolist(), members[1:]
    theirs = hashes[:, waiting]
    while reached and len(waiting):
        image = reached.pop()
        plain = np.bitwise_count(theirs ^ hashes[:, [image]]).min(axis=0)
        flipped = np.bitwise_count(theirs ^ hashes[::-1, [image]]).min(axis=0)
        near = np.minimum(plain, flipped) <= radius
        for k in np.flatnonzero(near):
            reason, bits = (NEAR, plain[k]) if plain[k] <= radius else (MIRRORED, flipped[k])
            yield image, waiting[k], reason, 1 - bits / 64
        if near.any():
            reached += waiting[near].tolist()
            waiting, theirs = waiting[~near], theirs[:, ~near]


def _one_camera(links: np.ndarray, drives: Sequence[Drive], paths: Sequence[str]) -> np.ndarray:
    """Which links only say that a fixed camera shows the same view at two times. Those are no copies."""
    fixed = np.zeros(len(paths), bool)
    fixed[[image for drive in drives if drive.fixed for frame in drive.frames for image in frame]] = True
    names = np.unique([stem(path) for path in paths], return_inverse=True)[1]
    first, second = links["first"], links["second"]
    unmoved = np.isin(links["reason"], [NEAR, RETOUCHED])
    return fixed[first] & fixed[second] & unmoved & (names[first] != names[second])
