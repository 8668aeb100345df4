"""The evaluation protocols (section 3.2 of the first paper). No group or mirrored copy crosses a split."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from weather.config import SPLIT_SEED
from weather.data.allocation import allocate
from weather.data.collection import Collection
from weather.data.listing import LEAKS, PURGED, SPLITS, UNREADABLE, Listing
from weather.data.manifest import read_table
from weather.errors import InputError
from weather.runs import ranks
from weather.runs.files import Row, digest, read_json, write_csv
from weather.runs.folder import has_work

THREE_WAY = {"train": 0.70, "val": 0.15, "test": 0.15}
TWO_WAY = {"train": 0.85, "val": 0.15}
HOLDOUT_TRIES = 8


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

    def counts(self) -> Row:
        found = Counter(self.names.tolist())
        return {name: found[name] for name in SPLITS} | dict(sorted(found.items()))

    def describe(self) -> str:
        counts = ", ".join(f"{name} {count:,}" for name, count in self.counts().items())
        return f"Split ({self.protocol}) of {len(np.unique(self.data.groups)):,} similarity groups: {counts}"

    def facts(self) -> Row:
        """What work on this split depends on."""
        return self.data.identity() | {"protocol": self.protocol, "split": self.digest}

    def frozen_in(self, folder: Path, **inputs: str) -> "Split":
        """The split that the folder's work was done on, if it had this data, protocol and inputs; else this one."""
        conditions, file = folder / "conditions.json", folder / "split.csv"
        stored = ranks.on_first(lambda: read_json(conditions) if has_work(conditions) and file.exists() else {})
        task = {"data": self.data.digest, "protocol": self.protocol, **inputs}
        if not task.items() <= stored.items() or stored["split"] == self.digest:
            return self
        rows = [row for _, row in read_table(file, ["path", "split", "rgb_digest"]) if row["rgb_digest"]]
        names = [row["split"] for row in sorted(rows, key=lambda row: row["rgb_digest"])]  # the collection's order
        frozen = replace(self, names=np.array(names, dtype=object))
        if len(names) != len(self.names) or frozen.digest != stored["split"]:
            return self
        ranks.say(f"{folder} keeps the split that it began with, in which mirrored copies may leak. Use a new --out.")
        return frozen

    def write(self, path: Path) -> None:
        data = self.data
        rows = [
            {"path": s.path, "label": s.label, "folder": s.folder, "group": data.ids[data.groups[i]]}
            | {"split": self.names[i], "phash": f"0x{data.facts['phash'][i]:016x}"}
            | {name: data.facts[name][i].decode() for name in ("rgb_digest", "file_digest")}
            for i, s in enumerate(data.samples)
        ]
        lost = [{"path": s.path, "label": s.label, "folder": s.folder, "split": UNREADABLE} for s in data.unreadable]
        write_csv(path, sorted(rows + lost, key=lambda row: row["path"]), list(rows[0]))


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
        found = f"Its folders are {', '.join(folders[:40])}." if folders else "It has no folders above its classes."
        raise InputError(f"--holdout {folder}: {listing.source} has no such folder. {found}")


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
    """Put the free `members` in a split, and leave out every other free image that shares a family with any."""
    names[members & (names == "")] = name
    names[np.isin(data.families, data.families[members]) & (names == "")] = reason


def _deal(data: Collection, names: np.ndarray, shares: dict[str, float], tries: int = 1) -> None:
    """Allocate the images that are still free."""
    free = np.flatnonzero(names == "")
    groups, labels = data.families[free], data.labels[free]
    sizes = np.bincount(data.families)
    stuck = [
        f"\n  {name}: one group of size {sizes[found[0]]:,}, with {data.samples[found[0]].path}"
        for label, name in enumerate(data.classes)
        if len(found := np.unique(groups[labels == label])) == 1
    ]
    if stuck:
        raise InputError(
            f"Too few distinct images to split: each of these classes lies wholly in one similarity group."
            f"{''.join(stuck)}\nAdd images of other scenes, merge or remove the class, or find what links the group "
            "(flat frames, one long clip) with `weather leaks` and remove it."
        )
    if len(free):
        folders = np.array([data.samples[i].folder for i in free])
        chosen = allocate(groups, labels, folders, list(shares.values()), SPLIT_SEED, tries)
        names[free] = np.array(list(shares))[chosen].tolist()


def _checked(split: Split, needs: tuple[str, ...] = SPLITS) -> Split:
    classes = split.data.classes
    if len(classes) < 2:
        raise InputError(f"A classifier needs two classes or more, and the data has {classes}.")
    if untrained := [classes[label] for label in np.setdiff1d(range(len(classes)), split.data.labels[split["train"]])]:
        raise InputError(f"No training image is left for {', '.join(untrained)}. {split.describe()}.")
    if empty := [name for name in needs if not len(split[name])]:
        raise InputError(f"Too few distinct images: the {empty[0]} split is empty. {split.describe()}.")
    return split
