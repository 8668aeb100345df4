"""The second paper's data: several pooled sources, and a target whose labels, if it has any, only score."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from weather.data.collection import Collection, copies_of, prepare
from weather.data.labels import PAPER_CLASSES, canonical
from weather.data.layouts import read_listing
from weather.data.listing import IN_TARGET, REASONS, Listing, Sample
from weather.data.splits import Split, source_split
from weather.errors import InputError
from weather.records.adapt import DomainCounts

MAX_TARGET = 200_000  # the teacher compares every pair of target images

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listings:
    source: Listing
    target: Listing
    test: Listing | None
    counts: list[DomainCounts]  # the paper's Table I


@dataclass(frozen=True)
class TargetTest:
    """Labelled target images that are only scored."""

    data: Collection
    in_target: np.ndarray  # which are copies of images that are adapted on
    in_source: np.ndarray  # or trained on
    labels: np.ndarray  # -1 for those, and for other classes


@dataclass(frozen=True)
class Domains:
    split: Split  # of the pooled sources
    target: Collection
    test: TargetTest | None
    counts: list[DomainCounts]

    @property
    def source(self) -> Collection:
        return self.split.data

    @property
    def target_labels(self) -> np.ndarray:
        """-1 for an image without one of the classes."""
        return self.target.labels_in(self.source.classes)


def list_domains(
    sources: Sequence[Path], targets: Sequence[Path], tests: Sequence[Path], classes: Sequence[str]
) -> Listings:
    """Match class names through the alias table. The classes are the sources' alone, or those of them asked for."""
    source_listings = [read_listing(path).labelled() for path in sources]
    names = _class_names(source_listings, classes)
    source, source_counts = _pool("source", source_listings, names)
    target, target_counts = _pool("target", [read_listing(path) for path in targets], names)
    test, test_counts = _pool("target-test", [read_listing(path) for path in tests], names) if tests else (None, [])
    _check_target_size(len(target.samples))
    return Listings(source, target, test, source_counts + target_counts + test_counts)


def prepare_domains(listings: Listings, out: Path, size: int, skip_bad: bool, grouping: str | None) -> Domains:
    """Split the sources 85/15 by group, without the images that duplicate a target image."""
    decode = partial(prepare, out=out, size=size, skip_bad=skip_bad, grouping=grouping)
    source, target = decode(listings.source), decode(listings.target)
    _check_target_size(len(target))
    split = source_split(source, copies_of(source, target), IN_TARGET)
    logger.info(split.describe())
    test = _target_test(decode(listings.test), split, target) if listings.test else None
    return Domains(split, target, test, listings.counts)


def _class_names(sources: Sequence[Listing], wanted: Sequence[str]) -> dict[str, str]:
    """For each class's canonical name, the one to show: the paper's, or else the sources' own."""
    names: dict[str, str] = {}
    for label in sorted({s.label for listing in sources for s in listing.samples if s.split not in REASONS} - {""}):
        key = canonical(label)
        names.setdefault(key, key if key in PAPER_CLASSES else label)
    unknown = [name for name in wanted if canonical(name) not in names]
    if unknown:
        known = ", ".join(sorted(names.values()))
        raise InputError(f"--classes: no source has {', '.join(unknown)}. They have {known}.")
    return {key: name for key, name in names.items() if not wanted or key in map(canonical, wanted)}


def _pool(role: str, parts: Sequence[Listing], names: Mapping[str, str]) -> tuple[Listing, list[DomainCounts]]:
    """A source keeps only the images of the classes. A target keeps every image, whatever its label."""
    samples, counts = [], []
    for number, listing in enumerate(parts, 1):
        logger.info(listing.describe())
        folder, matched, other = f"{role} {number}", Counter[str](), Counter[str]()
        for sample in listing.samples:
            if sample.blocked:  # decoding names it
                samples.append(sample)
                continue
            name = names.get(canonical(sample.label))
            if name:
                matched[name] += 1
            else:
                other[sample.label or "(no label)"] += 1
            if role != "source":
                samples.append(Sample(sample.path, sample.root, name or sample.label, folder))
            elif name and sample.split not in REASONS:
                group = f"{folder}/{sample.group}" if sample.group else ""
                samples.append(replace(sample, label=name, folder=folder, group=group, split=""))
        if other:
            fate = "left out" if role == "source" else "not scored"
            logger.info("  %s: %s", fate, ", ".join(f"{name} {count:,}" for name, count in sorted(other.items())))
        name = listing.source.resolve().name
        counts.append(DomainCounts(domain=folder, name=name, classes=dict(matched), other=dict(other)))
    passed_over = sum((listing.passed_over for listing in parts), Counter[str]())
    return Listing(parts[0].source, f"the pooled {role}", samples, passed_over), counts


def _check_target_size(images: int) -> None:
    if not 2 <= images <= MAX_TARGET:
        raise InputError(f"The target must have from 2 to {MAX_TARGET:,} readable images, not {images:,}.")


def _target_test(data: Collection, split: Split, target: Collection) -> TargetTest:
    """Leaks are taken out of the test set, never out of the training, so that it can be added to a finished run."""
    in_target = copies_of(data, target)
    in_source = copies_of(data, split.data, np.concatenate([split["train"], split["val"]])) & ~in_target
    labels = np.where(in_target | in_source, -1, data.labels_in(split.data.classes))
    if (labels < 0).all():
        raise InputError("--target-test has no image that is of one of the classes, and in neither target nor source.")
    return TargetTest(data, in_target, in_source, labels)
