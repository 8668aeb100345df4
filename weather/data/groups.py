"""Similarity groups that also honour mirrored copies, and what else is known to belong together."""

from collections.abc import Hashable, Sequence

import numpy as np

from weather.data.hashing import components


def mirror_groups(hashes: np.ndarray, mirrored: np.ndarray, radius: int) -> np.ndarray:
    """`components`, in which an image also joins those that are near its mirror image."""
    count = len(hashes)
    groups = components(np.concatenate([hashes, mirrored]), radius)
    # A group that holds only mirror images shows no copy, and joins nothing.
    images = [i % count if group < count else "" for i, group in enumerate(groups.tolist())]
    return join_groups(groups, images)[:count]


def join_groups(groups: np.ndarray, known: Sequence[Hashable]) -> np.ndarray:
    """Merge the groups, each named by its first index, whose members share a value of `known` other than ""."""
    parent = groups.tolist()

    def root(i: int) -> int:
        while parent[i] != i:
            parent[i] = parent[parent[i]]
            i = parent[i]
        return i

    first: dict[Hashable, int] = {}
    for i, value in enumerate(known):
        if value != "":
            low, high = sorted((root(i), root(first.setdefault(value, i))))
            parent[high] = low
    return np.array([root(i) for i in range(len(parent))])
