"""Which images belong together. Splits, intervals, the panel and the search for leaks all use one `Grouping`."""

from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from weather.config import HASH_RADIUS
from weather.data.copies.drives import Drive, cuts, find_drives, gap
from weather.data.copies.links import IDENTICAL, NAMED, Images, as_links, equal_pairs, find_links
from weather.data.hashing import components
from weather.runs import ranks
from weather.runs.files import DamagedFile, atomic, digest
from weather.runs.formats import encode_arrays, read_arrays

STRICT, PAPER = "strict", "paper"
REVISION = 1  # rises whenever the same images would get another strict grouping
LOOSE = -1  # the block of an image that is in no drive


class Grouping(NamedTuple):
    """The first three give each image the index of the first of its own. They differ only where there are drives.

    A drive would chain into one family. So there a frame is a family, a block of frames is a group, and links may
    cross from one group to another.
    """

    families: np.ndarray  # copies of one picture, directly or not
    clips: np.ndarray  # families, joined by the groups that the user knows of
    groups: np.ndarray  # what a split deals, and an interval resamples
    links: np.ndarray  # of `LINK`
    gaps: np.ndarray  # of `LINK`: no leaks, but too close for a split of our own making

    def linked_to(self, members: np.ndarray, with_gaps: bool = False) -> np.ndarray:
        """Which images would leak into the `members` (a mask). They are among them."""
        return self.highest_linked(members.astype(int), with_gaps) > 0

    def highest_linked(self, values: np.ndarray, with_gaps: bool = False) -> np.ndarray:
        """For each image, the highest value in its clip, and in any family that its own has a link to."""
        links = np.concatenate([self.links, self.gaps]) if with_gaps else self.links
        first, second = self.families[links["first"]], self.families[links["second"]]
        of_clip, of_family = values.copy(), values.copy()
        np.maximum.at(of_clip, self.clips, values)
        np.maximum.at(of_family, self.families, values)
        of_linked = of_family.copy()
        np.maximum.at(of_linked, first, of_family[second])
        np.maximum.at(of_linked, second, of_family[first])
        return np.maximum(of_clip[self.clips], of_linked[self.families])


def group_images(images: Images, rule: str, out: Path, radius: int = HASH_RADIUS) -> Grouping:
    """Every rank must call this. A strict grouping is found once, and kept in the cache under `out`."""
    if rule == PAPER:
        return paper_grouping(images, radius)
    pixels = [value.decode() for value in images.digests]
    key = digest([REVISION, radius, pixels, images.paths, images.labels, images.known])
    file = out / "cache" / f"links-{key[:16]}.npz"

    def load_or_find() -> Grouping:
        with suppress(FileNotFoundError, DamagedFile):
            return Grouping(**read_arrays(file))
        grouping = strict_grouping(images, radius)
        with atomic(file) as partial:
            partial.write_bytes(encode_arrays(grouping._asdict()))
        return grouping

    return ranks.on_first(load_or_find)


def paper_grouping(images: Images, radius: int = HASH_RADIUS) -> Grouping:
    """Section 3.1 of the first paper. No link leaves a group, so none is listed.

    Two images are linked if their hashes are within `radius`, as identical pixels are; if one is that near to the
    other's mirror image, since training flips images; or if they share a known group.
    """
    count = len(images.paths)
    first_alike = components(np.concatenate([images.hashes, images.mirrored_hashes]), radius)
    # A component that holds only mirror images shows no copy.
    alike = as_links((node % count, first) for node, first in enumerate(first_alike.tolist()) if first < count)
    groups = connected(count, alike, known_links(images))
    return Grouping(groups, groups, groups, as_links([]), as_links([]))


def strict_grouping(images: Images, radius: int = HASH_RADIUS) -> Grouping:
    """The paper's links, edited copies, and neighbouring frames. Drives are cut into blocks; known groups never are."""
    count = len(images.paths)
    drives = find_drives(images.sketches, images.paths, images.labels)
    links, known = find_links(images, drives, radius), known_links(images)
    blocks, gaps = _blocks_and_gaps(drives, images)

    def outside_drives(links: np.ndarray) -> np.ndarray:
        return links[(blocks[links["first"]] == LOOSE) & (blocks[links["second"]] == LOOSE)]

    certain = links[np.isin(links["reason"], [IDENTICAL, NAMED])]
    families = connected(count, certain, outside_drives(links), outside_drives(known))
    clips = connected(count, as_links(enumerate(families.tolist())), known)

    in_block = (blocks != LOOSE) & np.array([not name for name in images.known])
    same_part = as_links(equal_pairs(zip(in_block.tolist(), np.where(in_block, blocks, clips).tolist(), strict=True)))
    followers = _followers(connected(count, same_part), links, in_block)
    return Grouping(families, clips, connected(count, same_part, followers), links, gaps)


def known_links(images: Images) -> np.ndarray:
    return as_links(equal_pairs(name or None for name in images.known))


def connected(count: int, *links: np.ndarray) -> np.ndarray:
    """For each of `count` images, the smallest index that the links join it to."""
    ends = [np.concatenate([some[end] for some in links]) for end in ("first", "second")]
    graph = sparse.coo_array((np.ones(len(ends[0]), dtype=bool), tuple(ends)), shape=(count, count))
    component = connected_components(graph, directed=False)[1]
    return np.unique(component, return_index=True)[1][component]


def _blocks_and_gaps(drives: list[Drive], images: Images) -> tuple[np.ndarray, np.ndarray]:
    count = len(images.paths)
    blocks = np.full(count, LOOSE)
    gaps: list[tuple[int, int]] = []
    for drive in drives:
        starts = cuts(drive, count)
        for start, end in zip([0, *starts], [*starts, len(drive.frames)], strict=True):
            block = [image for frame in drive.frames[start:end] for image in frame]
            blocks[block] = min(block)
        gaps += [pair for start in starts for pair in gap(drive, start, images.sketches)]
    return blocks, as_links(gaps)


def _followers(parts: np.ndarray, links: np.ndarray, in_block: np.ndarray) -> np.ndarray:
    """Links from each part that is mostly copies of a block's frames to that block. Dealt apart, it would be dropped.

    A part follows one block at most, so that copies cannot chain the blocks together again.
    """
    copies: defaultdict[int, defaultdict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    links = links[parts[links["first"]] != parts[links["second"]]]
    links = links[np.argsort(-links["strength"], kind="stable")]  # so that the strongest link settles a tie
    for first, second in links[["first", "second"]].tolist():
        for image, frame in ((first, second), (second, first)):
            if in_block[frame]:
                copies[int(parts[image])][int(parts[frame])].add(image)
    sizes = Counter(parts.tolist())
    followers = []
    for part, by_block in copies.items():
        block = max(by_block, key=lambda block: len(by_block[block]))
        if 2 * len(by_block[block]) >= sizes[part]:
            followers.append((part, block))
    return as_links(followers)
