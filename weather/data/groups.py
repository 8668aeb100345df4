"""Which images belong together. Splits, intervals, the panel and the search for leaks all use these groups."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from weather.config import HASH_RADIUS
from weather.data.facts import Facts
from weather.data.hashing import components


def similarity_groups(facts: Facts, known: Sequence[str] = (), radius: int = HASH_RADIUS) -> np.ndarray:
    """For each image, the first of those that it is linked to, directly or not.

    Two images are linked if their hashes are within `radius`, as identical pixels are; if one is that near to the
    other's mirror image, since training flips images; or if they share a value of `known` other than "".
    """
    count = len(facts.phash)
    first_alike = components(np.concatenate([facts.phash, facts.mirrored_phash]), radius)
    # A component that holds only mirror images shows no copy.
    links = [(node % count, first) for node, first in enumerate(first_alike.tolist()) if first < count]
    first_known: dict[str, int] = {}
    links += [(i, first_known.setdefault(name, i)) for i, name in enumerate(known) if name]
    return connected(count, np.array(links))


def connected(count: int, links: np.ndarray) -> np.ndarray:
    """For each of `count` images, the smallest index in its component under the links [n, 2]."""
    graph = sparse.coo_array((np.ones(len(links), dtype=bool), tuple(links.T)), shape=(count, count))
    component = connected_components(graph, directed=False)[1]
    return np.unique(component, return_index=True)[1][component]
