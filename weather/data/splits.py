"""The evaluation protocols (section 3.2 of the first paper). No group crosses a split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from weather.config import SPLIT_SEED
from weather.data.allocation import allocate
from weather.data.collection import Collection
from weather.data.listing import LEAKS, PURGED, SPLITS, UNREADABLE, Listing
from weather.errors import InputError
from weather.runs.files import digest
from weather.runs.formats import CsvRow, encode_csv

THREE_WAY = {"train": 0.70, "val": 0.15, "test": 0.15}
TWO_WAY = {"train": 0.85, "val": 0.15}
HOLDOUT_TRIES = 8
# A split is far from what was asked if it gets less than this part of its share of all images, or of one class's.
LEAST_OF_ALL, LEAST_OF_A_CLASS = 1 / 2, 1 / 5
SLACK = 5  # images by which any count may fall short, since a small data set cannot be dealt finely


@dataclass
class Split:
    data: Collection
    protocol: str
    names: np.ndarray  # for each image "train", "val", "test", or the reason why it is left out

    def __getitem__(self, name: str) -> np.ndarray:
        return np.flatnonzero(self.names == name)

    @cached_property
    def digest(self) -> str:
        return digest(sorted(zip(self.data.ids, self.names.tolist(), strict=True)))

    def counts(self) -> dict[str, int]:
        counts = Counter(self.names.tolist())
        return {name: counts[name] for name in SPLITS} | dict(sorted(counts.items()))

    def describe(self) -> str:
        counts = ", ".join(f"{name} {count:,}" for name, count in self.counts().items())
        return f"Split ({self.protocol}) of {len(np.unique(self.data.groups)):,} similarity groups: {counts}"

    def conditions(self) -> dict[str, object]:
        """What saved work on this split depends on."""
        return self.data.conditions() | {"protocol": self.protocol, "split": self.digest}

    def as_csv(self) -> bytes:
        data = self.data
        rows: list[CsvRow] = [
            {
                "path": sample.path,
                "label": sample.label,
                "folder": sample.folder,
                "group": data.ids[data.groups[i]],
                "split": self.names[i],
                "phash": f"0x{data.facts.phash[i]:016x}",
                "rgb_digest": data.facts.rgb_digest[i].decode(),
                "file_digest": data.file_digests[i].decode(),
            }
            for i, sample in enumerate(data.samples)
        ]
        columns = list(rows[0])
        for sample in data.unreadable:
            rows.append({"path": sample.path, "label": sample.label, "folder": sample.folder, "split": UNREADABLE})
        return encode_csv(sorted(rows, key=lambda row: str(row["path"])), columns)


def internal_split(data: Collection) -> Split:
    """70/15/15 by group, balancing class and folder; or the user's own split, less what leaks across it."""
    names, given = data.left_out.copy(), given_split(data)
    held_out = [name for name in ("test", "val") if (given == name).any()]
    if not held_out:
        _deal(data, names, THREE_WAY)
        return _checked(Split(data, "grouped 70/15/15", names))
    for name in held_out:
        _protect(data, names, given == name, name, LEAKS[name])
    if len(held_out) == 1:
        _deal(data, names, TWO_WAY)
    names[names == ""] = "train"
    return _checked(Split(data, "the given split, less its leaks", names))


def given_split(data: Collection) -> np.ndarray:
    """The user's split. If it has no test set, its validation set is the one to keep unseen."""
    given = np.where(data.left_out == "", np.array([sample.split for sample in data.samples], dtype=object), "")
    return given if (given == "test").any() else np.where(given == "val", "test", given)


def check_holdout(listing: Listing, folder: str) -> None:
    folders = sorted({sample.folder for sample in listing.samples} - {""})
    if folder not in folders:
        known = f"Its folders are {', '.join(folders[:40])}." if folders else "It has no folders above its classes."
        raise InputError(f"--holdout {folder}: {listing.source} has no such folder. {known}")


def holdout_split(data: Collection, folder: str) -> Split:
    """Test on one folder, purge what shares a group with it, and keep the best of eight 85/15 splits of the rest."""
    names = data.left_out.copy()
    _protect(data, names, np.array([sample.folder == folder for sample in data.samples]), "test", PURGED)
    _deal(data, names, TWO_WAY, HOLDOUT_TRIES)
    return _checked(Split(data, f"holdout of {folder}", names))


def source_split(data: Collection, dropped: np.ndarray, reason: str) -> Split:
    """85/15 by group for adaptation's pooled sources, whose test set is the target."""
    names = data.left_out.copy()
    names[dropped & (names == "")] = reason
    _deal(data, names, TWO_WAY)
    return _checked(Split(data, "grouped 85/15", names), needs=tuple(TWO_WAY))


def _protect(data: Collection, names: np.ndarray, members: np.ndarray, name: str, reason: str) -> None:
    """Put the free `members` in a split, and leave out every other free image that shares a group with any."""
    names[members & (names == "")] = name
    names[np.isin(data.groups, data.groups[members]) & (names == "")] = reason


def _deal(data: Collection, names: np.ndarray, shares: Mapping[str, float], tries: int = 1) -> None:
    """Allocate the images that are still free."""
    free = np.flatnonzero(names == "")
    if not len(free):
        return
    by_class = {data.classes[label]: free[data.labels[free] == label] for label in np.unique(data.labels[free])}
    for name, members in by_class.items():
        if len(np.unique(data.groups[members])) == 1:
            raise _too_few_groups(data, members, f"the class {name} lies wholly in one similarity group")

    folders = np.array([data.samples[i].folder for i in free])
    chosen = allocate(data.groups[free], data.labels[free], folders, list(shares.values()), SPLIT_SEED, tries)
    names[free] = np.array(list(shares))[chosen].tolist()

    _check_shares(data, names, free, shares, LEAST_OF_ALL, "images")
    for name, members in by_class.items():
        _check_shares(data, names, members, shares, LEAST_OF_A_CLASS, f"images of {name}")


def _check_shares(
    data: Collection, names: np.ndarray, members: np.ndarray, shares: Mapping[str, float], least: float, what: str
) -> None:
    counts = Counter(names[members].tolist())
    for name, share in shares.items():
        wanted = share * len(members)
        if counts[name] < min(least * wanted, wanted - SLACK):
            dealt = "/".join(f"{counts[split]:,}" for split in shares)
            asked = "/".join(f"{100 * value:.0f}" for value in shares.values())
            raise _too_few_groups(data, members, f"the {what} would be dealt {dealt}, far from {asked}")


def _too_few_groups(data: Collection, members: np.ndarray, problem: str) -> InputError:
    sizes = np.bincount(data.groups[members])
    return InputError(
        f"Too few distinct images to split: {problem}. The largest group holds {sizes.max():,} of those "
        f"{len(members):,} images, with {data.samples[sizes.argmax()].path}.\n"
        "Add images of other scenes, merge or remove the class, or find what links the group (a fixed camera, flat "
        "frames, one long clip) with `weather leaks` and remove it."
    )


def _checked(split: Split, needs: Sequence[str] = SPLITS) -> Split:
    classes = split.data.classes
    if len(classes) < 2:
        raise InputError(f"A classifier needs two classes or more, and the data has {classes}.")
    untrained = [classes[label] for label in np.setdiff1d(range(len(classes)), split.data.labels[split["train"]])]
    if untrained:
        raise InputError(f"No training image is left for {', '.join(untrained)}. {split.describe()}.")
    for name in needs:
        if not len(split[name]):
            raise InputError(f"Too few distinct images: the {name} split is empty. {split.describe()}.")
    return split
