"""Give every split every class, as far as whole groups allow. The first split comes first, then the last."""

from collections import defaultdict

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

# The exact solver cannot be interrupted, and groups of several classes are what make it slow.
MAX_CANDIDATES = 1_000
MAX_MIXED = 100  # the classes of all such groups, added up
MAX_NODES = 100
MAX_STEPS = 2_000_000  # of the search that takes its place: one class of one group looked at


def lacks_a_class(split: np.ndarray, label_of: np.ndarray, splits: int) -> bool:
    """Whether some split has no image of some class."""
    return not np.bincount(label_of * splits + split, minlength=(label_of.max() + 1) * splits).all()


def exact_cover(group_of: np.ndarray, label_of: np.ndarray, order: np.ndarray, splits: int) -> np.ndarray | None:
    """A split for a few groups, and -1 for the rest, that give the splits as many classes as can be: a set cover.

    None if the problem is too large to be sure of a quick answer. `order` has the largest groups first.
    """
    holds = _holds(group_of, label_of)
    alike: defaultdict[bytes, list[int]] = defaultdict(list)
    for group in order[::-1].tolist():
        alike[holds.indices[holds.indptr[group] : holds.indptr[group + 1]].tobytes()].append(group)
    candidates = np.array([group for same in alike.values() for group in same[:splits]])  # the smallest suffice
    holds = holds[candidates]
    classes = holds.shape[1]
    class_counts = np.diff(holds.indptr)
    mixed = class_counts[class_counts > 1].sum()
    if max(len(candidates), classes) > MAX_CANDIDATES or mixed > MAX_MIXED:
        return None

    # Variables: put[candidate, split], then covered[class, split].
    sizes = np.bincount(group_of)[candidates]
    one_split_each = sparse.kron(sparse.eye(len(candidates)), np.ones((1, splits)))
    needs_a_group = [-sparse.kron(holds.T.toarray().astype(float), sparse.eye(splits)), sparse.eye(classes * splits)]
    limits = np.r_[np.ones(len(candidates)), np.zeros(classes * splits)]
    worth = np.r_[4.0 * classes, np.ones(splits - 2), 2.0]
    # All sizes together weigh less than one class: they only keep large groups out of the small splits.
    burden = np.outer(sizes / (4 * sizes.sum()), np.r_[1.0, np.full(splits - 1, 2.0)])
    solution = milp(
        np.r_[burden.ravel(), -np.tile(worth, classes)],
        constraints=LinearConstraint(sparse.bmat([[one_split_each, None], needs_a_group]), ub=limits),
        integrality=1,
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": 0.01 / (classes * worth.sum()), "node_limit": MAX_NODES},
    )
    if solution.x is None:
        return None
    chosen, split = np.nonzero(solution.x[: burden.size].reshape(burden.shape) > 0.5)
    pinned = np.full(len(order), -1)
    pinned[candidates[chosen]] = split
    return pinned


def move_to_cover(group_of: np.ndarray, label_of: np.ndarray, split_of: np.ndarray, splits: int) -> np.ndarray:
    """`split_of`, with small groups moved to the splits that lack their classes. The first split gets every class."""
    split_of = split_of.copy()
    by_size = np.argsort(np.bincount(group_of), kind="stable")
    classes_of = _holds(group_of, label_of)[by_size]  # from here on, groups are numbered from the smallest
    groups_of = classes_of.T.tocsr().sorted_indices()
    chosen = split_of[by_size]

    def groups_in(split: int) -> np.ndarray:
        return np.bincount(classes_of[chosen == split].indices, minlength=classes_of.shape[1])

    untrained = groups_in(0) == 0
    chosen[groups_of.indices[groups_of.indptr[:-1][untrained]]] = 0

    held = np.stack([groups_in(split) for split in range(splits)])  # [splits, classes]
    rarity = np.diff(groups_of.indptr)
    rarest_first = np.argsort(rarity, kind="stable")
    rarest_first = rarest_first[rarity[rarest_first] > 1]
    steps = 0
    for split in reversed(range(1, splits)):
        for label in rarest_first[held[split, rarest_first] == 0].tolist():
            for group in groups_of.indices[groups_of.indptr[label] : groups_of.indptr[label + 1]]:
                if held[split, label] or steps > MAX_STEPS:
                    break
                classes = classes_of.indices[classes_of.indptr[group] : classes_of.indptr[group + 1]]
                source = chosen[group]
                steps += len(classes) + 10
                # A split that has had its turn gives up a group only if it loses no class by that.
                if 0 < source < split or held[source, classes].min() > 1:
                    held[source, classes] -= 1
                    held[split, classes] += 1
                    chosen[group] = split
    split_of[by_size] = chosen
    return split_of


def _holds(group_of: np.ndarray, label_of: np.ndarray) -> sparse.csr_array:
    """[groups, classes]: whether a group has an image of a class."""
    return sparse.csr_array((np.ones(len(group_of), dtype=bool), (group_of, label_of)))
