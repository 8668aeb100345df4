"""Near duplicates within and across sets of images, mirrored copies included. Labels are optional."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from weather.data.decoding import decode_blocks
from weather.data.facts import Facts, concatenate, measure
from weather.data.groups import similarity_groups
from weather.data.images import HASH_SIZE, report_unreadable, resized, thumbnail
from weather.data.labels import canonical
from weather.data.layouts import read_listing
from weather.data.listing import REASONS, Sample
from weather.errors import InputError

Row = dict
logger = logging.getLogger(__name__)

FLAT = 2.0  # a thumbnail whose SD is below this many grey levels shows nothing to compare
COLUMNS = ("group", "size", "crosses", "set", "path", "label", "match", "distance", "conflicting_labels", "flat")


@dataclass(frozen=True)
class Fingerprint:
    sample: Sample
    side: str  # the set that it belongs to
    facts: Facts
    flat: bool

    @property
    def pixels(self) -> bytes:
        return self.facts.rgb_digest[0]


def fingerprints(sources: Sequence[Path], skip_bad: bool) -> list[Fingerprint]:
    """Each source is a set, and so is each of its splits. One source without splits has its folders as sets."""
    listed: list[tuple[Sample, str]] = []
    for source in sources:
        if any(other is not source and source.resolve().is_relative_to(other.resolve()) for other in sources):
            raise InputError(f"{source} is given twice, or lies inside another of the paths.")
        listing = read_listing(source)
        logger.info(listing.describe())
        samples = [sample for sample in listing.samples if sample.split not in REASONS]
        by_folder = len(sources) == 1 and not any(sample.split for sample in samples)
        listed += [(s, f"{source} {s.folder if by_folder else s.split}".strip()) for s in samples]

    def convert(image: Image.Image) -> tuple[Facts, bool]:
        square = resized(image, HASH_SIZE)
        return measure(image, square), bool(thumbnail(square).std() < FLAT)

    found: list[Fingerprint] = []
    unreadable: dict[Path, str] = {}
    for block in decode_blocks([sample.file for sample, _ in listed], convert, "Hashing"):
        found += [Fingerprint(*listed[i], facts, flat) for i, (facts, flat) in block.decoded.items()]
        unreadable |= {listed[i][0].file: cause for i, cause in block.unreadable.items()}
    report_unreadable(unreadable, len(listed), skip_bad)
    return found


def find_leaks(images: Sequence[Fingerprint], radius: int) -> list[Row]:
    """A row for each image that is flat or has a near duplicate. Crossing groups come first, then the largest."""
    linked = similarity_groups(concatenate([image.facts for image in images]), radius=radius).tolist()
    groups: defaultdict[object, list[Fingerprint]] = defaultdict(list)
    for image, group in zip(images, linked, strict=True):
        groups[image.pixels if image.flat else group].append(image)  # flat frames all hash alike, related or not

    def crosses(members: list[Fingerprint]) -> bool:
        return len({image.side for image in members}) > 1

    rows = []
    reported = [members for members in groups.values() if len(members) > 1 or members[0].flat]
    for number, members in enumerate(sorted(reported, key=lambda group: (not crosses(group), -len(group))), 1):
        labels = {canonical(image.sample.label) for image in members if image.sample.label}
        shared = {
            "group": number,
            "size": len(members),
            "crosses": crosses(members),
            "conflicting_labels": len(labels) > 1,
        }
        rows += [
            shared
            | {"set": image.side, "path": str(image.sample.file), "label": image.sample.label, "flat": image.flat}
            | _match(image, members[0])
            for image in members
        ]
    return rows


def _match(image: Fingerprint, first: Fingerprint) -> Row:
    """How an image relates to the first of its group."""
    plain, mirrored = (
        int(h[0] ^ first.facts.phash[0]).bit_count() for h in (image.facts.phash, image.facts.mirrored_phash)
    )
    kind = "first" if image is first else "identical" if image.pixels == first.pixels else "near"
    return {"match": "mirrored" if mirrored < plain else kind, "distance": min(plain, mirrored)}


def summarise(rows: Sequence[Row], images: int) -> str:
    firsts = [row for row in rows if row["match"] == "first" and row["size"] > 1]
    crossing = Counter(row["set"] for row in rows if row["crosses"])
    return (
        f"Of {images:,} images, {sum(row['size'] for row in firsts):,} are in {len(firsts):,} groups of near "
        f"duplicates, the largest of {max((row['size'] for row in firsts), default=0):,}. "
        f"Groups that cross sets: {sum(row['crosses'] for row in firsts):,}"
        + f" ({', '.join(f'{count:,} in {side}' for side, count in crossing.items())})"
        * bool(crossing)
        + f". Groups with conflicting labels: {sum(row['conflicting_labels'] for row in firsts):,}. "
        f"Mirrored copies: {sum(row['match'] == 'mirrored' for row in rows):,}. "
        f"Flat frames: {sum(row['flat'] for row in rows):,}."
    )
