"""Copies and neighbouring frames within and across sets of images. Labels are optional."""

import logging
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from weather.data.collection import UNSEEN_SIZE, Collection, default_rule, prepare
from weather.data.copies.links import flat_frames, hash_links
from weather.data.folders import SplitFolders
from weather.data.groups import PAPER, STRICT, Grouping, connected, known_links
from weather.data.labels import canonical, is_condition
from weather.data.layouts import OUTSIDE_LAYOUT, read_listing
from weather.data.listing import REASONS, VIDEOS, Listing, Sample
from weather.errors import InputError
from weather.records.leaks import LeakRow, Leaks

INDIRECT = "indirect"  # through other images, or a known group
NO_SET = -1

logger = logging.getLogger(__name__)


def find_leaks(sources: Sequence[Path], out: Path, skip_bad: bool, rule: str | None, radius: int) -> Leaks:
    listings = _read(sources)
    set_of: dict[Sample, str] = {}
    for number, listing in enumerate(listings):
        for sample, name in zip(listing.samples, _sets(listing, alone=len(listings) == 1), strict=True):
            # Two sources may use the same names for their files and their groups.
            group = f"{number}/{sample.group}" if sample.group else ""
            set_of[replace(sample, folder=f"source {number}", group=group)] = name
    rule = rule or (PAPER if all(default_rule(listing) == PAPER for listing in listings) else STRICT)
    pooled = Listing(sources[0], "the pooled sets", list(set_of))
    data = prepare(pooled, out, UNSEEN_SIZE, skip_bad=skip_bad, grouping=rule, radius=radius)
    sets = [set_of[sample] for sample in data.samples]

    passed_over = sum((listing.passed_over for listing in listings), Counter[str]())
    unchecked = Counter({kind: passed_over[kind] for kind in (VIDEOS, OUTSIDE_LAYOUT)})
    unchecked["unreadable images"] = sum(bool(set_of[sample]) for sample in data.unreadable)
    return Leaks(
        grouping=rule,
        sets=dict(sorted(Counter(filter(None, sets)).items())),
        unchecked=dict(+unchecked),
        rows=_rows(data, data.grouping if rule == STRICT else _hash_grouping(data, radius), sets),
    )


def _read(sources: Sequence[Path]) -> list[Listing]:
    listings = []
    for source in sources:
        if sum(source.resolve().is_relative_to(other.resolve()) for other in sources) > 1:
            raise InputError(f"{source} is given twice, or lies inside another of the paths.")
        listings.append(read_listing(source))
        logger.info(listings[-1].describe())
    return listings


def _sets(listing: Listing, alone: bool) -> list[str]:
    """Each sample's set, or "" if a CSV leaves it out. One source without splits has its folders as sets."""
    samples, source = listing.samples, listing.source
    splits = [sample.split for sample in samples]
    if source.is_dir():  # a supplementary image is in no split of ours, but it lies in one of the user's
        places = SplitFolders(source, [sample.path for sample in samples])
        splits = [places[sample.path].split if sample.split in REASONS else sample.split for sample in samples]
    has_splits, has_folders = any(splits), any(sample.folder for sample in samples)
    # Other names, such as town1, only look like classes.
    are_classes = all(map(is_condition, {sample.label for sample in samples}))

    def part(sample: Sample, split: str) -> str:
        if has_splits:
            return split or posixpath.dirname(sample.path)
        if not alone or (are_classes and not has_folders):
            return ""
        return sample.folder if has_folders else posixpath.dirname(sample.path)

    named = zip(samples, splits, strict=True)
    return ["" if split in REASONS else f"{source} {part(sample, split)}".strip() for sample, split in named]


def _hash_grouping(data: Collection, radius: int) -> Grouping:
    """The paper's groups, with the pairs that make them, and without those of unrelated flat frames."""
    links = hash_links(data.described, radius)
    groups = connected(len(data), links, known_links(data.described))
    return Grouping(groups, groups, groups, links, data.grouping.gaps)


def _rows(data: Collection, grouping: Grouping, sets: Sequence[str]) -> list[LeakRow]:
    """A row for each image that is flat, crosses or has a link. Crossing groups come first, then the largest."""
    set_ids = np.where([bool(name) for name in sets], np.unique(sets, return_inverse=True)[1], NO_SET)
    outsiders = _linked_of_another_kind(grouping, set_ids)
    crosses = outsiders >= 0
    labels = [canonical(sample.label) for sample in data.samples]
    label_ids = np.where([bool(label) for label in labels], np.unique(labels, return_inverse=True)[1], NO_SET)
    # The weather may change from one frame to the next, so only copies can conflict.
    copies = grouping._replace(clips=grouping.families, links=grouping.gaps[:0])
    conflicts = _linked_of_another_kind(copies, label_ids) >= 0

    in_sets = set_ids != NO_SET
    links = grouping.links[in_sets[grouping.links["first"]] & in_sets[grouping.links["second"]]]
    matches = {image: (int(outsiders[image]), INDIRECT, 0.0) for image in np.flatnonzero(crosses).tolist()}
    for first, second, reason, strength in links[np.argsort(links["strength"], kind="stable")].tolist():
        for image, other in ((first, second), (second, first)):
            if not crosses[image] or set_ids[image] != set_ids[other]:
                matches[image] = other, reason, strength

    indirect = np.array([(image, other, "", 0) for image, (other, _, _) in matches.items()], dtype=links.dtype)
    groups = connected(len(data), links, indirect)
    sizes, crossing = np.bincount(groups), np.bincount(groups, crosses) > 0
    flat = flat_frames(data.sketches)
    listed = [image for image in np.flatnonzero(in_sets).tolist() if image in matches or flat[image]]
    listed.sort(key=lambda i: (not crossing[groups[i]], -sizes[groups[i]], groups[i], sets[i], data.samples[i].path))

    numbers: dict[int, int] = {}
    rows = []
    for image in listed:
        row = LeakRow(
            group=numbers.setdefault(groups[image], len(numbers) + 1),
            size=int(sizes[groups[image]]),
            crosses=bool(crosses[image]),
            set=sets[image],
            path=str(data.samples[image].file),
            label=data.samples[image].label,
            conflicting_labels=bool(conflicts[image]),
            flat=bool(flat[image]),
        )
        if image in matches:
            other, row.match, strength = matches[image]
            row.matched_path, row.matched_set = str(data.samples[other].file), sets[other]
            row.strength = round(strength, 3)
            own_hashes = np.array([data.facts.phash[image], data.facts.mirrored_phash[image]])
            row.distance = int(np.bitwise_count(own_hashes ^ data.facts.phash[other]).min())
        rows.append(row)
    return rows


def _linked_of_another_kind(grouping: Grouping, kinds: np.ndarray) -> np.ndarray:
    """For each image, one that is linked to it and is of another kind, or -1. Images of kind -1 are passed over."""
    count = len(kinds)
    others = np.full(count, -1)
    # If any linked image is of another kind, then so is the one of the highest kind, or the one of the lowest.
    for ranks in (kinds, kinds.max() - kinds):
        values = np.where(kinds < 0, -1, ranks * count + np.arange(count))
        highest = grouping.highest_linked(values) % count
        others = np.where((kinds >= 0) & (kinds[highest] != kinds), highest, others)
    return others
