"""The few pairs of images that are worth aligning, found without comparing every pair.

Every keypoint votes for the images that hold its nearest keypoints. Those are sought in random projection trees, so
the time grows as n log n however alike the images are. All sums are of small whole numbers, which float32 holds
exactly: the result is the same on any number of threads.
"""

from collections.abc import Iterator

import numpy as np

from weather.data.copies.sketch import KEYPOINTS, Sketches, batches
from weather.runs.progress import progress

DIMENSIONS = 32
TREES = 8
LEAF = 512
NEAREST = 3  # votes of one keypoint
MIN_VOTES = 3
CANDIDATES = 8  # of one image


def candidate_pairs(sketches: Sketches, images: np.ndarray) -> np.ndarray:
    """Pairs [n, 2] among `images`, each once, the smaller index first."""
    vectors, counts = _vectors(sketches, images)
    owners = np.repeat(np.arange(len(images), dtype=np.int32), counts)
    votes = np.split(_nearest_owners(vectors, owners), np.cumsum(counts)[:-1])
    pairs = [(image, other) for image, its_votes in enumerate(votes) for other in _most_voted(its_votes)]
    return np.unique(np.sort(images[np.array(pairs, dtype=int).reshape(-1, 2)], axis=1), axis=0)


def _vectors(sketches: Sketches, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All descriptors end to end, shortened to int8 [n, DIMENSIONS], and how many each image has."""
    projection = _projection()
    vectors = np.empty((len(images) * KEYPOINTS, DIMENSIONS), np.int8)
    counts: list[int] = []
    filled = 0
    for batch in batches(sketches, images):
        descriptors = batch["descriptors"][np.arange(KEYPOINTS) < batch["count"][:, None]]
        vectors[filled : filled + len(descriptors)] = (descriptors @ projection / 256).round().clip(-127, 127)
        counts += batch["count"].tolist()
        filled += len(descriptors)
    return vectors[:filled], np.array(counts, dtype=int)


def _projection() -> np.ndarray:
    """[128, DIMENSIONS]: the smoothest waves over a descriptor's 4 x 4 cells and 8 directions, which vary most."""
    cells = np.cos(np.pi * np.outer(np.arange(4), np.arange(4) + 0.5) / 4)
    angles = np.arange(8) * np.pi / 4
    directions = [np.ones(8), np.cos(angles), np.sin(angles), np.cos(2 * angles), np.sin(2 * angles)]
    waves = [
        (row + column, np.einsum("i,j,k->ijk", cells[row], cells[column], direction).ravel())
        for row in range(4)
        for column in range(4)
        for direction in directions
    ]
    waves.sort(key=lambda wave: wave[0])
    smoothest = np.array([wave for _, wave in waves[1 : DIMENSIONS + 1]])  # the first is constant
    return (100 * smoothest / np.linalg.norm(smoothest, axis=1, keepdims=True)).round().astype(np.float32).T


def _nearest_owners(vectors: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For each vector, the `NEAREST` other images with a vector closest to it, or -1 where there are fewer."""
    nearest = np.full((len(vectors), NEAREST), -1, np.int32)
    distances = np.full((len(vectors), NEAREST), np.inf, np.float32)
    with progress("Seeking copies", TREES * len(vectors), "keypoint") as bar:
        for tree in range(TREES):
            for leaf in _leaves(vectors, np.arange(len(vectors), dtype=np.int32), np.random.default_rng(tree)):
                in_leaf, leaf_distances = _search_leaf(vectors[leaf], owners[leaf])
                nearest[leaf], distances[leaf] = _closest(
                    np.hstack([nearest[leaf], in_leaf]), np.hstack([distances[leaf], leaf_distances])
                )
                bar.update(len(leaf))
    nearest[np.isinf(distances)] = -1
    return nearest


def _leaves(vectors: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve the members along the line between two of them, until the parts are small."""
    if len(members) <= LEAF:
        if len(members):
            yield members
        return
    one, other = vectors[rng.choice(members, 2)].astype(np.float32)
    parts = np.array_split(members, 1 + len(members) // 65_536)  # all at once would take four times the vectors' memory
    along = np.concatenate([vectors.take(part, axis=0) @ (one - other) for part in parts])
    lower = along < np.partition(along, len(along) // 2)[len(along) // 2]
    # Equal vectors must be parted too, or a crowd of them would never fit a leaf.
    lower[np.flatnonzero(along == along[~lower].min())[: len(along) // 2 - np.count_nonzero(lower)]] = True
    yield from _leaves(vectors, members[lower], rng)
    yield from _leaves(vectors, members[~lower], rng)


def _search_leaf(vectors: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The owners of each vector's nearest vectors in other images, and their squared distances."""
    points, rows = vectors.astype(np.float32), np.arange(len(vectors))
    lengths = (points**2).sum(axis=1)
    distances = points @ (-2 * points.T)
    distances += lengths
    distances[owners[:, None] == owners] = np.inf
    chosen, chosen_distances = [], []
    for _ in range(NEAREST):
        nearest = distances.argmin(axis=1)
        chosen.append(owners[nearest])
        chosen_distances.append(distances[rows, nearest] + lengths)
        distances[rows, nearest] = np.inf
    return np.column_stack(chosen), np.column_stack(chosen_distances)


def _closest(owners: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In each row the `NEAREST` closest owners, none of them twice."""
    rows = np.arange(len(owners))
    kept, kept_distances = [], []
    for _ in range(NEAREST):
        best = distances.argmin(axis=1)
        kept.append(owners[rows, best])
        kept_distances.append(distances[rows, best])
        distances = np.where(owners == kept[-1][:, None], np.inf, distances)
    return np.column_stack(kept), np.column_stack(kept_distances)


def _most_voted(votes: np.ndarray) -> list[int]:
    images, counts = np.unique(votes[votes >= 0], return_counts=True)
    best = np.argsort(-counts, kind="stable")[:CANDIDATES]
    return images[best[counts[best] >= MIN_VOTES]].tolist()
