"""Similarity groups that also honour what else is known to belong together."""

from collections.abc import Hashable, Sequence

import numpy as np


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
