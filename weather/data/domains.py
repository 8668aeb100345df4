"""The second paper's data: several pooled sources, and a target whose labels, if it has any, only score."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from weather.config import HASH_RADIUS
from weather.data.collection import Collection, prepare
from weather.data.groups import mirror_groups
from weather.data.labels import PAPER_CLASSES, canonical
from weather.data.layouts import read_listing
from weather.data.listing import REASONS, Listing, Sample
from weather.data.splits import Split, source_split
from weather.errors import InputError
from weather.runs import ranks
from weather.runs.files import Row, digest

IN_TARGET = "duplicates-target"
MAX_TARGET = 200_000  # the teacher compares every pair of target images


@dataclass(frozen=True)
class Listings:
    source: Listing
    targets: dict[str, Listing]  # "target", and perhaps "target-test"
    counts: list[Row]  # the paper's Table I


@dataclass(frozen=True)
class Domains:
    split: Split  # of the pooled sources
    targets: dict[str, Collection]
    scored: dict[str, np.ndarray]  # which of each target's images have one of the classes, and may be scored
    counts: list[Row]
    seen_in_target: int  # images of the target's test set that are near duplicates of images adapted on

    @property
    def source(self) -> Collection:
        return self.split.data

    @property
    def target(self) -> Collection:
        return self.targets["target"]

    def facts(self) -> Row:
        facts = self.split.facts() | _image_digests(self.targets)
        labelled = {name: data for name, data in self.targets.items() if data.classes}
        return facts | {f"{name} labels": data.digest for name, data in labelled.items()}


def list_domains(
    sources: Sequence[Path], target: Sequence[Path], test: Sequence[Path], classes: Sequence[str]
) -> Listings:
    """Match class names through the alias table. The classes are the sources' alone, or those of them asked for."""
    listings = {
        "source": [read_listing(path).labelled() for path in sources],
        "target": [read_listing(path) for path in target],
        "target-test": [read_listing(path) for path in test],
    }
    found = sorted({s.label for listing in listings["source"] for s in listing.samples if s.split not in REASONS})
    names = {key: key if key in PAPER_CLASSES else label for label in reversed(found) if (key := canonical(label))}
    if unknown := [name for name in classes if canonical(name) not in names]:
        raise InputError(
            f"--classes: no source has {', '.join(unknown)}. They have {', '.join(sorted(names.values()))}."
        )
    names = {key: name for key, name in names.items() if not classes or key in map(canonical, classes)}

    counts, pooled = [], {}
    for role, parts in listings.items():
        samples: list[Sample] = []
        for number, listing in enumerate(parts, 1):
            ranks.say(listing.describe())
            folder = f"{role} {number}"
            matched = [(s, names.get(canonical(s.label), "")) for s in listing.samples]
            left_out = Counter(s.label or "(no label)" for s, name in matched if not name)
            counts.append({"domain": folder, "name": listing.source.resolve().name, "other": left_out})
            counts[-1]["classes"] = Counter(name for _, name in matched if name)
            if left_out:
                fate = "left out" if role == "source" else "not scored"
                ranks.say(f"  {fate}: {', '.join(f'{name} {count:,}' for name, count in sorted(left_out.items()))}")
            if role == "source":
                samples += [
                    replace(s, label=name, folder=folder, group=s.group and f"{folder}/{s.group}", split="")
                    for s, name in matched
                    if name and s.split not in REASONS
                ]
            else:  # every image stays, whatever its label
                samples += [Sample(s.path, s.root, name or s.label, folder) for s, name in matched]
        if parts:
            pooled[role] = Listing(
                parts[0].source, f"the pooled {role}", samples, sum((p.passed_over for p in parts), Counter())
            )
    if not 2 <= len(pooled["target"].samples) <= MAX_TARGET:
        raise InputError(
            f"The target must have from 2 to {MAX_TARGET:,} images, not {len(pooled['target'].samples):,}."
        )
    return Listings(pooled.pop("source"), pooled, counts)


def prepare_domains(listings: Listings, out: Path, size: int, skip_bad: bool) -> Domains:
    """Split the sources 85/15 by group, without the images that duplicate a target image."""
    source = prepare(listings.source, out, size, skip_bad=skip_bad)
    targets = {name: prepare(found, out, size, skip_bad=skip_bad) for name, found in listings.targets.items()}
    split = source_split(source, _duplicates(source, list(targets.values())), IN_TARGET)
    split = split.frozen_in(out / "adda", **_image_digests(targets))
    scored = {name: data.labels_in(source.classes) >= 0 for name, data in targets.items()}
    seen = np.zeros(0, dtype=bool)
    if "target-test" in targets:
        seen = _duplicates(targets["target-test"], [targets["target"]])
        scored["target-test"] &= ~seen
        if not scored["target-test"].any():
            raise InputError("--target-test has no image that is of one of the classes and is not in the target.")
    ranks.say(split.describe())
    return Domains(split, targets, scored, listings.counts, int(seen.sum()))


def _image_digests(targets: dict[str, Collection]) -> dict[str, str]:
    return {name: digest(data.ids) for name, data in targets.items()}


def _duplicates(data: Collection, others: Sequence[Collection]) -> np.ndarray:
    hashes, mirrored = (
        np.concatenate([part.facts[name] for part in (data, *others)]) for name in ("phash", "mirrored_phash")
    )
    groups = mirror_groups(hashes, mirrored, HASH_RADIUS)
    return np.isin(groups[: len(data)], groups[len(data) :])
