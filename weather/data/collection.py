"""A decoded data set with its similarity groups (sections 3.1 and 3.2 of the first paper)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from weather.config import GROUPINGS, HASH_RADIUS
from weather.data.cache import Pixels, decode
from weather.data.copies.links import Images
from weather.data.facts import Facts, concatenate
from weather.data.groups import PAPER, STRICT, Grouping, group_images
from weather.data.images import report_unreadable
from weather.data.labels import canonical
from weather.data.listing import CONFLICTING, DROPPED, REASONS, UNREADABLE, Listing, Sample
from weather.data.roots import note_roots
from weather.data.sources import demo_root
from weather.errors import InputError
from weather.records.common import DataSummary
from weather.runs import ranks
from weather.runs.files import digest

CHANNEL_MEANS = [0, 23, 46]  # their places among the colour statistics
UNSEEN_SIZE = 1  # of the cached pixels, for work in which no model sees them


@dataclass
class Collection:
    """Images are in the order of their pixel digests, so that no result depends on names, listing order or root."""

    listing: Listing
    samples: list[Sample]
    pixels: Pixels
    sketches: Pixels
    facts: Facts
    file_digests: np.ndarray
    unreadable: dict[Sample, str]
    out: Path  # the run folder that holds the cache
    rule: str  # of the grouping: "strict" or "paper"
    grouping: Grouping

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def ids(self) -> list[str]:
        """A short name for each image's pixels."""
        return [pixels[:16].decode() for pixels in self.facts.rgb_digest]

    @property
    def groups(self) -> np.ndarray:
        """For each image, the index of the first in its group."""
        return self.grouping.groups

    @property
    def described(self) -> Images:
        return _described(self.samples, self.facts, self.sketches)

    @cached_property
    def left_out(self) -> np.ndarray:
        """Why an image can be in no split, or ""."""
        reasons = np.array([sample.split if sample.split in REASONS else "" for sample in self.samples], dtype=object)
        labelled = {(self.ids[i], self.samples[i].label) for i in np.flatnonzero(reasons == "")}
        labels_of = Counter(pixels for pixels, _ in labelled)
        reasons[(reasons == "") & np.array([labels_of[pixels] > 1 for pixels in self.ids])] = CONFLICTING
        return reasons

    @cached_property
    def classes(self) -> list[str]:
        return sorted({sample.label for sample in self.samples if sample.split not in REASONS} - {""})

    @cached_property
    def labels(self) -> np.ndarray:
        return self.labels_in(self.classes)

    def labels_in(self, classes: Sequence[str]) -> np.ndarray:
        """Each image's index in `classes`, or -1."""
        index = {name: i for i, name in enumerate(classes)}
        return np.array([index.get(sample.label, -1) for sample in self.samples])

    @cached_property
    def digest(self) -> str:
        """Covers pixels, labels, folders, known groups and the given split, but not file names."""
        described = zip(self.ids, self.samples, strict=True)
        return digest(sorted((pixels, s.label, s.folder, s.group, s.split) for pixels, s in described))

    def conditions(self) -> dict[str, object]:
        """What saved work on this data depends on."""
        return {"data": self.digest, "images": len(self), "classes": self.classes, "grouping": self.rule}

    def channel_means(self, indices: np.ndarray) -> list[float]:
        """The mean R, G and B of these images, from 0 to 1."""
        return self.facts.colour[:, CHANNEL_MEANS][indices].mean(axis=0).tolist()

    def resized(self, size: int, resize: str) -> Pixels:
        """The same images, in the same order, under another resize."""
        return decode([sample.file for sample in self.samples], self.out, size, resize).pixels

    def summary(self) -> DataSummary:
        sizes, synthetic = np.bincount(self.groups), demo_root(self.listing.source) is not None
        return DataSummary(
            name="demo" if synthetic else self.listing.source.resolve().name,
            layout=self.listing.layout,
            synthetic=synthetic,
            images=len(self),
            groups=int(np.count_nonzero(sizes)),
            largest_group=int(sizes.max()),
            exact_duplicates=len(self) - len(set(self.ids)),
            conflicting=[self.samples[i].path for i in np.flatnonzero(self.left_out == CONFLICTING)],
            unreadable={sample.path: cause for sample, cause in self.unreadable.items()},
            passed_over=dict(self.listing.passed_over),
            grouping=self.rule,
        )


def prepare(
    listing: Listing,
    out: Path,
    size: int,
    resize: str = "square",
    skip_bad: bool = False,
    grouping: str | None = None,
    radius: int = HASH_RADIUS,
) -> Collection:
    """Decode and group the images. Unreadable files stop the run, all listed, unless `skip_bad`."""
    if grouping is not None and grouping not in GROUPINGS:
        raise InputError(f"The grouping must be {' or '.join(GROUPINGS)}, not {grouping!r}.")
    rule = grouping or default_rule(listing)
    samples = sorted((s for s in listing.samples if s.split != UNREADABLE), key=lambda sample: sample.path)
    decoded = decode([sample.file for sample in samples], out, size, resize)
    unreadable = {samples[i]: cause for i, cause in sorted(decoded.unreadable.items())}
    report_unreadable({sample.file: cause for sample, cause in unreadable.items()}, len(samples), skip_bad)
    unreadable |= {sample: "the CSV says so" for sample in listing.samples if sample.split == UNREADABLE}
    ranks.on_first(lambda: note_roots(out, {sample.root for sample in samples}))
    readable = [samples[i] for i in decoded.readable]
    return Collection(
        listing=listing,
        samples=readable,
        pixels=decoded.pixels,
        sketches=decoded.sketches,
        facts=decoded.facts,
        file_digests=decoded.file_digests,
        unreadable=unreadable,
        out=out,
        rule=rule,
        grouping=group_images(_described(readable, decoded.facts, decoded.sketches), rule, out, radius),
    )


def default_rule(listing: Listing) -> str:
    """The paper's rule for its own CARLA collection and for the demo, so that its tables can be reproduced."""
    is_collection = listing.layout == "CARLA presets" and any(s.folder.endswith("_cars") for s in listing.samples)
    return PAPER if is_collection or demo_root(listing.source) is not None else STRICT


def copies_of(data: Collection, other: Collection, among: np.ndarray | None = None) -> np.ndarray:
    """Which images of `data` are copies or neighbouring frames of one of `other`, or of one of those `among` it."""
    among = np.arange(len(other)) if among is None else among
    # The two may use the same names for their files and their groups.
    samples = [replace(sample, group="") for sample in data.samples]
    samples += [replace(other.samples[i], folder=f"other/{other.samples[i].folder}", group="") for i in among]
    facts = concatenate([data.facts, other.facts.take(among)])
    images = _described(samples, facts, data.sketches.followed_by(other.sketches, among))
    grouping = group_images(images, STRICT if STRICT in (data.rule, other.rule) else PAPER, data.out)
    return grouping.linked_to(np.arange(len(samples)) >= len(data))[: len(data)]


def _described(samples: Sequence[Sample], facts: Facts, sketches: Pixels) -> Images:
    canonical_of = {label: canonical(label) for label in {sample.label for sample in samples}}
    return Images(
        paths=[f"{sample.folder}/{sample.path}" for sample in samples],
        labels=[canonical_of[sample.label] for sample in samples],
        # A frame that a split of ours dropped lies between two groups, and must not join them when it is read back.
        known=["" if sample.split in DROPPED else sample.group for sample in samples],
        digests=facts.rgb_digest.tolist(),
        hashes=facts.phash,
        mirrored_hashes=facts.mirrored_phash,
        sketches=sketches,
    )
