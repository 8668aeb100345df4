"""From links to the groups that a split deals, and to the images that it must then drop."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from weather.config import HASH_RADIUS
from weather.data.copies.drives import cuts, find_drives, gap
from weather.data.copies.links import IDENTICAL, NAMED, Images, as_links, equal_pairs, find_links

LOOSE = -1  # the block of an image that is in no drive


@dataclass(frozen=True)
class Grouping:
    """`groups` and `families` give each image the first image of its own.

    Without drives the two are the same, and no link leaves them. A drive would chain into one family, so there each
    frame is a family, a block of frames is a group, and links may cross from one group to another.
    """

    groups: np.ndarray  # what a split deals, and an interval resamples
    families: np.ndarray  # copies of one picture, directly or not
    links: np.ndarray  # of `LINK`
    gaps: np.ndarray  # of `LINK`: no leaks, but too close for a split of our own making

    def linked_to(self, members: np.ndarray, with_gaps: bool = False) -> np.ndarray:
        """Which images share a family with one of the `members` (a mask), or have a link to such a family."""
        links = np.concatenate([self.links, self.gaps]) if with_gaps else self.links
        first, second = self.families[links["first"]], self.families[links["second"]]
        held = np.zeros(len(members), bool)
        held[self.families[members]] = True
        reached = held.copy()
        reached[first[held[second]]] = True
        reached[second[held[first]]] = True
        return reached[self.families]


def strict_grouping(images: Images, known: Sequence[str], radius: int = HASH_RADIUS) -> Grouping:
    """`known` names each image's clip or route, or is "". A known group is never cut."""
    count = len(known)
    drives = find_drives(images.sketches, images.paths, images.labels)
    links = find_links(images, drives, radius)

    blocks, gaps = np.full(count, LOOSE), []
    for drive in drives:
        starts = cuts(drive, count)
        for start, end in zip([0, *starts], [*starts, len(drive.frames)], strict=True):
            block = [image for frame in drive.frames[start:end] for image in frame]
            blocks[block] = min(block)
        gaps += [pair for start in starts for pair in gap(drive, start, images.sketches)]

    in_drive = blocks != LOOSE
    certain = np.isin(links["reason"], [IDENTICAL, NAMED])
    binding = links[certain | ~(in_drive[links["first"]] | in_drive[links["second"]])]
    told = as_links(equal_pairs(name or None for name in known), "known")
    families = connected(count, np.concatenate([binding, told]))

    # The user's own groups take the place of blocks.
    blocks[[name != "" for name in known]] = LOOSE
    in_block = as_links(equal_pairs(None if block == LOOSE else block for block in blocks.tolist()), "block")
    loose = np.where(blocks == LOOSE, families, -1)
    outside = as_links(equal_pairs(None if family < 0 else family for family in loose.tolist()), "family")
    parts = connected(count, np.concatenate([in_block, outside]))
    joined = as_links(_followers(parts, links, blocks != LOOSE), "follows")
    groups = connected(count, np.concatenate([in_block, outside, joined]))
    return Grouping(groups, families, links, as_links(gaps, "gap"))


def connected(count: int, links: np.ndarray) -> np.ndarray:
    """For each of `count` images, the first of those that the links join it to."""
    graph = coo_array((np.ones(len(links), bool), (links["first"], links["second"])), shape=(count, count))
    component = connected_components(graph, directed=False)[1]
    return np.unique(component, return_index=True)[1][component]


def _followers(parts: np.ndarray, links: np.ndarray, in_block: np.ndarray) -> list[tuple[int, int]]:
    """Each part that is mostly copies of a block's frames, with that block. Dealt apart, it would only be dropped.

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
    return followers
