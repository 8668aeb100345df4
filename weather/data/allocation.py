"""Deal whole groups into splits, so that each split holds its share of every class in every folder.

Every search here is bounded by a count of steps, never by the clock, so the result is the same on any machine.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from weather.data.coverage import exact_cover, lacks_a_class, move_to_cover

PASSES = 10
TIE_BREAKS = (1 / 64, 1 / 1024)  # the scale of a class's count, and of the whole count, beside a cell's
GOLDEN = (5**0.5 - 1) / 2

# A step is one group weighed against one count: about a microsecond.
STEPS_A_GROUP = 7  # what a group costs besides its counts
STEPS_A_PASS = 1_200_000  # groups that do not fit in here are dealt in turn, not weighed
STEPS_A_BALANCE = 3_600_000
STEPS_A_COVER = 1_000_000
STEPS_IN_ALL = 8_000_000  # beyond which no further try begins

Cells = list[tuple[int, float]]  # the counts that a group adds to, and how much


class Entries(NamedTuple):
    """What the groups add to the counts (of each cell, of each class, and of all images), sorted by group."""

    group: np.ndarray
    column: np.ndarray
    amount: np.ndarray

    def counts(self, split_of: np.ndarray, splits: int) -> np.ndarray:
        """[splits, counts], without the groups whose split is -1."""
        split, width = split_of[self.group], self.column.max() + 1
        dealt = split >= 0
        flat = np.bincount(split[dealt] * width + self.column[dealt], self.amount[dealt], splits * width)
        return flat.reshape(splits, width).astype(float)


def allocate(
    groups: np.ndarray, labels: np.ndarray, folders: np.ndarray, shares: Sequence[float], seed: int, tries: int = 1
) -> np.ndarray:
    """For each image the index of its split, the same throughout a group.

    Of `tries` seeded allocations, the one kept has the least sum, over splits and class-by-folder cells, of
    (count - share * the cell's total)^2. Every split gets every class where the groups allow it; where they do not,
    the first split comes first, then the last. Very large inputs get fewer tries, and very tangled ones a cover of
    the classes that is good but not the best.
    """
    group_of = np.unique(groups, return_inverse=True)[1]
    label_of = np.unique(labels, return_inverse=True)[1]
    folder_of = np.unique(folders, return_inverse=True)[1]
    cell_of = np.unique(label_of * (folder_of.max() + 1) + folder_of, return_inverse=True)[1]
    entries = _entries(group_of, cell_of, label_of)
    targets = np.outer(shares, np.bincount(entries.column, entries.amount))  # [splits, counts]
    sizes = np.bincount(group_of)
    costs = np.bincount(entries.group) + STEPS_A_GROUP

    outcomes = []
    steps = 0
    for attempt in range(tries):
        order = np.random.default_rng([seed, attempt]).permutation(len(sizes))
        order = order[np.argsort(-sizes[order], kind="stable")]  # the largest groups first
        fits = np.cumsum(costs[order]) <= STEPS_A_PASS
        weighed = order[fits]
        start = _deal_in_turn(entries, order[~fits], shares)
        split_of, spent = _balance(entries, weighed, start, targets, shares)
        steps += spent + len(group_of) + len(entries.group)

        if lacks_a_class(split_of[group_of], label_of, len(shares)):
            steps += STEPS_A_COVER
            pinned = exact_cover(group_of, label_of, order, len(shares)) if fits.all() else None
            if pinned is None:
                split_of = move_to_cover(group_of, label_of, split_of, len(shares))
            else:
                split_of, spent = _balance(entries, order[pinned[order] < 0], pinned, targets, shares)
                steps += spent
        deviation = float(((entries.counts(split_of, len(shares)) - targets) ** 2).sum())
        outcomes.append((deviation, attempt, split_of))
        if steps > STEPS_IN_ALL:
            break
    return min(outcomes)[2][group_of]


def _entries(group_of: np.ndarray, cell_of: np.ndarray, label_of: np.ndarray) -> Entries:
    parts = []
    offset = 0
    # Small cells often fit two splits equally well. Without the tie-breaks, one split would get them all.
    for kind_of, scale in zip((cell_of, label_of, np.zeros_like(label_of)), (1.0, *TIE_BREAKS), strict=True):
        kinds = kind_of.max() + 1
        _, first, count = np.unique(group_of * kinds + kind_of, return_index=True, return_counts=True)
        as_met = np.argsort(first)
        images = first[as_met]
        parts.append((group_of[images], offset + kind_of[images], scale * count[as_met]))
        offset += kinds
    group, column, amount = (np.concatenate(part) for part in zip(*parts, strict=True))
    by_group = np.argsort(group, kind="stable")
    return Entries(group[by_group], column[by_group], amount[by_group])


def _deal_in_turn(entries: Entries, groups: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """Each of these groups' split, and -1 for the others. Lined up by cell, every stretch is shared in proportion."""
    first_cell = entries.column[np.flatnonzero(np.diff(entries.group, prepend=-1))]
    line = groups[np.argsort(first_cell[groups], kind="stable")]
    # Multiples of the golden ratio fill the unit interval evenly, however few of them are taken in a row.
    position = np.arange(len(line)) * GOLDEN % 1
    split_of = np.full(len(first_cell), -1)
    split_of[line] = np.searchsorted(np.cumsum(shares)[:-1], position)
    return split_of


def _balance(
    entries: Entries, free: np.ndarray, start: np.ndarray, targets: np.ndarray, shares: Sequence[float]
) -> tuple[np.ndarray, int]:
    """Fill the splits in proportion, then move single groups for as long as that lowers the squared deviation.

    The groups that are not `free` keep their split in `start`. Also returns the steps taken.
    """
    contents, columns = _contents(entries, free)
    wanted = targets[:, columns].tolist()
    counts: list[list[float]] = entries.counts(start, len(shares))[:, columns].tolist()
    splits = range(len(shares))
    chosen = [0] * len(free)

    def add(group: int, split: int, sign: int) -> None:
        chosen[group] = split
        for cell, n in contents[group]:
            counts[split][cell] += sign * n

    for group, cells in enumerate(contents):
        # Filling by shortfall instead would put all the large groups into the largest split.
        fullness = [sum(n * (counts[s][cell] + n / 2) for cell, n in cells) / shares[s] for s in splits]
        add(group, fullness.index(min(fullness)), 1)

    steps_a_pass = sum(len(cells) + STEPS_A_GROUP for cells in contents)
    steps = steps_a_pass
    for _ in range(PASSES):
        before = chosen.copy()
        for group in reversed(range(len(free))):
            add(group, before[group], -1)
            cost = [sum(n * (counts[s][cell] - wanted[s][cell]) for cell, n in contents[group]) for s in splits]
            improves = min(cost) < cost[before[group]] - 1e-9
            add(group, cost.index(min(cost)) if improves else before[group], 1)
        steps += steps_a_pass
        if chosen == before or steps > STEPS_A_BALANCE:
            break
    split_of = start.copy()
    split_of[free] = chosen
    return split_of, steps


def _contents(entries: Entries, groups: np.ndarray) -> tuple[list[Cells], np.ndarray]:
    """These groups' entries as lists, which Python reads faster than arrays, and the columns that they refer to."""
    taken = np.isin(entries.group, groups)
    columns, renumbered = np.unique(entries.column[taken], return_inverse=True)
    contents: dict[int, Cells] = {group: [] for group in groups.tolist()}
    rows = zip(entries.group[taken].tolist(), renumbered.tolist(), entries.amount[taken].tolist(), strict=True)
    for group, column, amount in rows:
        contents[group].append((column, amount))
    return list(contents.values()), columns
