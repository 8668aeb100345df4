"""A decoded data set with its similarity groups (sections 3.1 and 3.2 of the first paper)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from weather.data.cache import Pixels, decode
from weather.data.facts import Facts, concatenate
from weather.data.groups import similarity_groups
from weather.data.images import report_unreadable
from weather.data.listing import CONFLICTING, REASONS, Listing, Sample
from weather.data.sources import demo_root
from weather.records.common import DataSummary
from weather.runs.files import digest

CHANNEL_MEANS = [0, 23, 46]  # their places among the colour statistics


@dataclass
class Collection:
    """Images are in the order of their pixel digests, so that no result depends on names, listing order or root."""

    listing: Listing
    samples: list[Sample]
    pixels: Pixels
    facts: Facts
    file_digests: np.ndarray
    unreadable: dict[Sample, str]
    out: Path  # the run folder that holds the cache

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def ids(self) -> list[str]:
        """A short name for each image's pixels."""
        return [pixels[:16].decode() for pixels in self.facts.rgb_digest]

    @cached_property
    def groups(self) -> np.ndarray:
        """For each image, the index of the first in its group."""
        return similarity_groups(self.facts, [sample.group for sample in self.samples])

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
        return {"data": self.digest, "images": len(self), "classes": self.classes}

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
        )


def prepare(
    listing: Listing, out: Path, size: int, resize: str = "square", skip_bad: bool = False, grouping: str | None = None
) -> Collection:
    """Decode the images. Unreadable files stop the run, all listed, unless `skip_bad`."""
    samples = sorted(listing.samples, key=lambda sample: sample.path)
    decoded = decode([sample.file for sample in samples], out, size, resize)
    unreadable = {samples[i]: cause for i, cause in sorted(decoded.unreadable.items())}
    report_unreadable({sample.file: cause for sample, cause in unreadable.items()}, len(samples), skip_bad)
    readable = [samples[i] for i in decoded.readable]
    return Collection(listing, readable, decoded.pixels, decoded.facts, decoded.file_digests, unreadable, out)


def copies_of(data: Collection, other: Collection, among: np.ndarray | None = None) -> np.ndarray:
    """Which images of `data` would share a group with one of `other`, or with one of those `among` it."""
    others = other.facts if among is None else other.facts.take(among)
    groups = similarity_groups(concatenate([data.facts, others]))
    return np.isin(groups[: len(data)], groups[len(data) :])
