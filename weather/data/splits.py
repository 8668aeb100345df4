"""The evaluation protocols (section 3.2 of the first paper). No group crosses a split, and no link."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from weather.config import SPLIT_SEED
from weather.data.allocation import allocate
from weather.data.collection import Collection
from weather.data.labels import is_condition
from weather.data.listing import GAP, LEAKS, PURGED, SPLITS, UNREADABLE, Listing, Sample
from weather.errors import InputError
from weather.runs.files import digest
from weather.runs.formats import CsvRow, encode_csv

THREE_WAY = {"train": 0.70, "val": 0.15, "test": 0.15}
TWO_WAY = {"train": 0.85, "val": 0.15}
HOLDOUT_TRIES = 8
NO_CLASS = -1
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

    def as_csv(self, relative_to: Path | None = None) -> bytes:
        """Paths start from that folder, or else from the data's."""
        data, resolved = self.data, cache(Path.resolve)

        def path(sample: Sample) -> str:
            if relative_to is None:
                return sample.path
            return Path(os.path.relpath(resolved(sample.root) / sample.path, resolved(relative_to))).as_posix()

        rows: list[CsvRow] = [
            {
                "path": path(sample),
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
            rows.append({"path": path(sample), "label": sample.label, "folder": sample.folder, "split": UNREADABLE})
        return encode_csv(sorted(rows, key=lambda row: str(row["path"])), columns)


def internal_split(data: Collection) -> Split:
    """70/15/15 by group, balancing class and folder; or the user's own split, less what leaks across it."""
    return _checked(_three_way(data, data.labels))


def standalone_split(data: Collection) -> Split:
    """The same, for data that need not have classes. Folders that hold drives, and name no condition, are none."""
    mostly_drives = np.mean(data.groups != data.grouping.clips) > 0.5
    if len(data.classes) < 2 or (mostly_drives and not any(map(is_condition, data.classes))):
        return _filled(_three_way(data, np.full(len(data), NO_CLASS)), SPLITS)
    return internal_split(data)


def _three_way(data: Collection, labels: np.ndarray) -> Split:
    names, given = data.left_out.copy(), given_split(data)
    held_out = [name for name in ("test", "val") if (given == name).any()]
    if not held_out:
        _deal(data, labels, names, THREE_WAY)
        return Split(data, "grouped 70/15/15", names)
    for name in held_out:
        _protect(data, names, given == name, name, LEAKS[name])
    if len(held_out) == 1:
        _deal(data, labels, names, TWO_WAY)
    names[names == ""] = "train"
    return Split(data, "the given split, less its leaks", names)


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
    """Test on one folder, purge what leaks into it, and keep the best of eight 85/15 splits of the rest."""
    names = data.left_out.copy()
    _protect(data, names, np.array([sample.folder == folder for sample in data.samples]), "test", PURGED)
    _deal(data, data.labels, names, TWO_WAY, HOLDOUT_TRIES)
    return _checked(Split(data, f"holdout of {folder}", names))


def source_split(data: Collection, dropped: np.ndarray, reason: str) -> Split:
    """85/15 by group for adaptation's pooled sources, whose test set is the target."""
    names = data.left_out.copy()
    names[dropped & (names == "")] = reason
    _deal(data, data.labels, names, TWO_WAY)
    return _checked(Split(data, "grouped 85/15", names), needs=tuple(TWO_WAY))


def _protect(data: Collection, names: np.ndarray, members: np.ndarray, name: str, reason: str) -> None:
    """Put the free `members` in a split, and leave out every other free image that would leak into any."""
    names[members & (names == "")] = name
    names[data.grouping.linked_to(members) & (names == "")] = reason


def _deal(data: Collection, labels: np.ndarray, names: np.ndarray, shares: Mapping[str, float], tries: int = 1) -> None:
    """Allocate the images that are still free."""
    free = np.flatnonzero(names == "")
    if not len(free):
        return
    by_class = {data.classes[label]: free[labels[free] == label] for label in np.setdiff1d(labels[free], NO_CLASS)}
    for name, members in by_class.items():
        if len(np.unique(data.groups[members])) == 1:
            raise _too_few_groups(data, members, f"the class {name} lies wholly in one similarity group")

    folders = np.array([data.samples[i].folder for i in free])
    chosen = allocate(data.groups[free], labels[free], folders, list(shares.values()), SPLIT_SEED, tries)
    names[free] = np.array(list(shares))[chosen].tolist()
    # Blocks of one drive touch. The later split keeps its frames, and the earlier one gives way.
    earlier = list(shares)
    while earlier:
        later = earlier.pop()
        names[data.grouping.linked_to(names == later, with_gaps=True) & np.isin(names, earlier)] = GAP

    _check_shares(data, names, free, shares, LEAST_OF_ALL, "images")
    for name, members in by_class.items():
        _check_shares(data, names, members, shares, LEAST_OF_A_CLASS, f"images of {name}")


def _check_shares(
    data: Collection, names: np.ndarray, members: np.ndarray, shares: Mapping[str, float], least: float, what: str
) -> None:
    if np.bincount(data.groups[members]).max() <= SLACK:
        return  # no group is to blame: a rare class gave way so that every split could have every class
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
        "`weather leaks` shows what links the group. Add images of other scenes, or merge or remove the class. Frames "
        "of one camera are dealt in blocks if their names hold a date and time, or count them in order. To choose "
        "the sets yourself, give a CSV with a split column, or use --holdout; what leaks is still taken out. "
        "--grouping paper links fewer images, and misses most copies."
    )


def _checked(split: Split, needs: Sequence[str] = SPLITS) -> Split:
    classes = split.data.classes
    if len(classes) < 2:
        raise InputError(f"A classifier needs two classes or more, and the data has {classes}.")
    untrained = [classes[label] for label in np.setdiff1d(range(len(classes)), split.data.labels[split["train"]])]
    if untrained:
        listing = split.data.listing
        raise InputError(
            f"No training image is left for {', '.join(untrained)} in {listing.source}, read as {listing.layout}. "
            f"{split.describe()}. `weather leaks` shows which images are copies of which."
        )
    return _filled(split, needs)


def _filled(split: Split, needs: Sequence[str]) -> Split:
    for name in needs:
        if not len(split[name]):
            raise InputError(f"Too few distinct images: the {name} split is empty. {split.describe()}.")
    return split
