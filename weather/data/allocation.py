"""Deal whole groups into splits, so that each split holds its share of every class in every folder."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

PASSES = 10
TIE_BREAKS = (1 / 64, 1 / 1024)  # the scale of a class's count, and of the whole count, beside a cell's

Cells = list[tuple[int, float]]  # the counts that a group adds to, and how much


def allocate(
    groups: np.ndarray, labels: np.ndarray, folders: np.ndarray, shares: Sequence[float], seed: int, tries: int = 1
) -> np.ndarray:
    """For each image the index of its split, the same throughout a group.

    Of `tries` seeded allocations, the one kept has the least sum, over splits and class-by-folder cells, of
    (count - share * the cell's total)^2. Every split gets every class where the groups allow it; where they do not,
    the first split comes first, then the last.
    """
    group_of = np.unique(groups, return_inverse=True)[1]
    label_of = np.unique(labels, return_inverse=True)[1]
    folder_of = np.unique(folders, return_inverse=True)[1]
    cell_of = np.unique(label_of * (folder_of.max() + 1) + folder_of, return_inverse=True)[1]
    contents: list[Cells] = [[] for _ in range(group_of.max() + 1)]
    totals: list[float] = []
    # Small cells often fit two splits equally well. Without the tie-breaks, one split would get them all.
    for kind_of, scale in zip((cell_of, label_of, 0 * label_of), (1, *TIE_BREAKS), strict=True):
        for (group, kind), count in Counter(zip(group_of.tolist(), kind_of.tolist(), strict=True)).items():
            contents[group].append((len(totals) + kind, scale * count))
        totals += (scale * np.bincount(kind_of)).tolist()
    targets = np.outer(shares, totals)  # [splits, counts]

    outcomes = []
    for attempt in range(tries):
        order = np.random.default_rng([seed, attempt]).permutation(len(contents))
        order = order[np.argsort(-np.bincount(group_of)[order], kind="stable")].tolist()  # the largest groups first
        split_of, deviation = _balance(contents, order, targets, shares, {})
        if len(np.unique(label_of * len(shares) + split_of[group_of])) < (label_of.max() + 1) * len(shares):
            pinned = _cover(group_of, label_of, order, len(shares))
            split_of, deviation = _balance(contents, order, targets, shares, pinned)
        outcomes.append((deviation, attempt, split_of[group_of]))
    return min(outcomes)[2]


def _balance(
    contents: list[Cells], order: list[int], targets: np.ndarray, shares: Sequence[float], pinned: dict[int, int]
) -> tuple[np.ndarray, float]:
    """Fill the splits in proportion, then move single groups for as long as that lowers the squared deviation."""
    splits, wanted = range(len(shares)), targets.tolist()
    counts: list[list[float]] = np.zeros_like(targets).tolist()
    split_of = [0] * len(contents)

    def add(group: int, split: int, sign: int) -> None:
        split_of[group] = split
        for cell, n in contents[group]:
            counts[split][cell] += sign * n

    free = [group for group in order if group not in pinned]
    for group, split in pinned.items():
        add(group, split, 1)
    for group in free:
        # Filling by shortfall instead would put all the large groups into the largest split.
        fullness = [sum(n * (counts[s][cell] + n / 2) for cell, n in contents[group]) / shares[s] for s in splits]
        add(group, fullness.index(min(fullness)), 1)
    for _ in range(PASSES):
        before = split_of.copy()
        for group in reversed(free):
            add(group, before[group], -1)
            cost = [sum(n * (counts[s][cell] - wanted[s][cell]) for cell, n in contents[group]) for s in splits]
            add(group, cost.index(min(cost)) if min(cost) < cost[before[group]] - 1e-9 else before[group], 1)
        if split_of == before:
            break
    return np.array(split_of), float(((np.array(counts) - targets) ** 2).sum())


def _cover(group_of: np.ndarray, label_of: np.ndarray, order: list[int], splits: int) -> dict[int, int]:
    """A few groups, each with its split, that give the splits as many classes as can be: an exact set cover."""
    classes_of: defaultdict[int, set[int]] = defaultdict(set)
    for group, label in zip(group_of.tolist(), label_of.tolist(), strict=True):
        classes_of[group].add(label)
    alike: defaultdict[frozenset[int], list[int]] = defaultdict(list)
    for group in reversed(order):
        alike[frozenset(classes_of[group])].append(group)
    candidates = [group for same in alike.values() for group in same[:splits]]  # the smallest of each kind suffice

    # Variables: put[candidate, split], then covered[class, split].
    classes, sizes = label_of.max() + 1, np.bincount(group_of)[candidates]
    holds = np.array([[label in classes_of[group] for group in candidates] for label in range(classes)], dtype=float)
    one_split_each = sparse.kron(sparse.eye(len(candidates)), np.ones((1, splits)))
    needs_a_group = [-sparse.kron(holds, sparse.eye(splits)), sparse.eye(classes * splits)]
    limits = np.r_[np.ones(len(candidates)), np.zeros(classes * splits)]
    worth = np.r_[4.0 * classes, np.ones(splits - 2), 2.0]
    # All sizes together weigh less than one class: they only keep large groups out of the small splits.
    burden = np.outer(sizes / (4 * sizes.sum()), np.r_[1.0, np.full(splits - 1, 2.0)])
    solution = milp(
        np.r_[burden.ravel(), -np.tile(worth, classes)],
        constraints=LinearConstraint(sparse.bmat([[one_split_each, None], needs_a_group]), ub=limits),
        integrality=1,
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": 0.01 / (classes * worth.sum())},
    )
    put = solution.x[: burden.size].reshape(burden.shape) > 0.5
    return {candidates[i]: int(split) for i, split in zip(*np.nonzero(put), strict=True)}
