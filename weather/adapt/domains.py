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
from weather.data.unseen import was_seen
from weather.errors import InputError
from weather.models.model import Model
from weather.records.adapt import DomainCounts
from weather.records.checkpoint import CheckpointInfo

MAX_TARGET = 200_000  # every epoch's prediction for each is kept

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listings:
    source: Listing | None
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
    classes: list[str]  # in the order of the model's outputs
    split: Split | None  # of the pooled sources, which a given model can do without
    target: Collection
    target_labels: np.ndarray  # -1 for an image without one of the classes, or one that a given model was trained on
    test: TargetTest | None
    counts: list[DomainCounts]

    @property
    def source(self) -> Split:
        if self.split is None:
            raise InputError("This needs labelled images, as --source.")
        return self.split


def list_domains(
    sources: Sequence[Path], targets: Sequence[Path], tests: Sequence[Path], classes: Sequence[str]
) -> Listings:
    """Match class names through the alias table. The classes are the sources' alone, or those of them asked for."""
    source_listings = [read_listing(path).labelled() for path in sources]
    names = _class_names(source_listings, classes)
    return _list(names, source_listings, targets, tests)


def list_for_model(
    classes: Sequence[str], sources: Sequence[Path], targets: Sequence[Path], tests: Sequence[Path]
) -> Listings:
    """The classes are the model's. A label that is one of them needs no alias: a model may know fog and haze."""
    names = {canonical(name): name for name in classes} | {name.lower(): name for name in classes}
    listings = _list(names, [read_listing(path).labelled() for path in sources], targets, tests)
    if listings.source:
        lacking = set(classes) - {sample.label for sample in listings.source.samples}
        if lacking:
            raise InputError(
                f"--source has no image of the model's {', '.join(sorted(lacking))}. Name its folders or labels as "
                f"the model names its classes ({', '.join(classes)}), or leave out --source."
            )
    return listings


def prepare_domains(listings: Listings, out: Path, size: int, skip_bad: bool, grouping: str | None) -> Domains:
    """Split the sources 85/15 by group, without the images that duplicate a target image."""
    assert listings.source
    decode = partial(prepare, out=out, size=size, skip_bad=skip_bad, grouping=grouping)
    source, target = decode(listings.source), decode(listings.target)
    _check_target_size(len(target))
    split = source_split(source, _in_target(source, target), IN_TARGET)
    logger.info(split.describe())
    test = _target_test(decode(listings.test), source.classes, split, target) if listings.test else None
    if test and (test.labels < 0).all():
        raise InputError("--target-test has no image that is of one of the classes, and in neither target nor source.")
    return Domains(source.classes, split, target, target.labels_in(source.classes), test, listings.counts)


def prepare_for_model(model: Model, listings: Listings, out: Path, skip_bad: bool, grouping: str | None) -> Domains:
    """No source model is trained, so the sources need no validation split."""
    size, resize = model.cached_as
    decode = partial(prepare, out=out, size=size, resize=resize, skip_bad=skip_bad, grouping=grouping)
    target, split, test = decode(listings.target), None, None
    _check_target_size(len(target))
    if listings.source:
        source = decode(listings.source)
        names = np.where(source.left_out == "", "train", source.left_out)
        names[_in_target(source, target) & (names == "train")] = IN_TARGET
        split = Split(source, "all for training", names)
        logger.info(split.describe())
        if len(np.unique(source.labels[split["train"]])) < len(model.classes):
            raise InputError(f"A class has no image left in --source. {split.describe()}. Leave out --source.")
    if listings.test:
        test = _target_test(decode(listings.test), model.classes, split, target, model.info)
        if (test.data.labels_in(model.classes) < 0).all():
            raise InputError(f"No image of --target-test has one of the labels {', '.join(model.classes)}.")
    labels = np.where(_trained_on(target, model.info), -1, target.labels_in(model.classes))
    return Domains(model.classes, split, target, labels, test, listings.counts)


def _list(
    names: Mapping[str, str],
    sources: Sequence[Listing],
    targets: Sequence[Path],
    tests: Sequence[Path],
) -> Listings:
    source, source_counts = _pool("source", sources, names) if sources else (None, [])
    target, target_counts = _pool("target", [read_listing(path) for path in targets], names)
    test, test_counts = _pool("target-test", [read_listing(path) for path in tests], names) if tests else (None, [])
    _check_target_size(len(target.samples))
    return Listings(source, target, test, source_counts + target_counts + test_counts)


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
            name = names.get(sample.label.lower()) or names.get(canonical(sample.label))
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


def _in_target(source: Collection, target: Collection) -> np.ndarray:
    """The search for copies reads labels, and the target's must not decide what is trained on."""
    return copies_of(source, replace(target, samples=[replace(sample, label="") for sample in target.samples]))


def _target_test(
    data: Collection,
    classes: Sequence[str],
    split: Split | None,
    target: Collection,
    info: CheckpointInfo | None = None,
) -> TargetTest:
    """Leaks are taken out of the test set, never out of the training, so that it can be added to a finished run."""
    in_target, trained_on = copies_of(data, target), _trained_on(data, info)
    if split:
        trained_on |= copies_of(data, split.data, np.concatenate([split["train"], split["val"]]))
    labels = np.where(in_target | trained_on, -1, data.labels_in(classes))
    return TargetTest(data, in_target, trained_on & ~in_target, labels)


def _trained_on(data: Collection, info: CheckpointInfo | None) -> np.ndarray:
    if info is None or info.seen_images is None:
        return np.zeros(len(data), dtype=bool)
    return was_seen(data.facts, info.seen_images)
