"""Drives and fixed cameras: numbered files whose pixels bear out their order, cut into blocks that a split can deal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from weather.data.copies.alignment import UNMOVED, as_copy, compare
from weather.data.copies.names import MIN_FRAMES, READINGS, Numbered, numbered
from weather.data.copies.sketch import SIDE, Sketches, batches

MIN_ORDER = 0.75  # how often the next frame must be more alike than one further off; by chance, half the time
REACH = 2.5  # frames this many usual steps apart, or fewer, are neighbours
FIXED_AGREEMENT = 0.4  # of distant frames, unmoved; a bonnet gives less
WHOLE = 0.05  # a drive that holds less of the data than this is not cut


@dataclass(frozen=True)
class Drive:
    frames: list[list[int]]  # in order; a frame may have several files
    times: np.ndarray  # in usual steps
    changes: np.ndarray  # how much the picture changes from each frame to the next
    continues: np.ndarray  # whether each frame's next is a neighbour: near in time, and no cut to another scene
    fixed: bool  # the camera does not move

    def neighbours(self) -> Iterator[tuple[int, int]]:
        for k in np.flatnonzero(self.continues):
            yield from ((image, self.frames[k + 1][0]) for image in self.frames[k])
            yield from ((self.frames[k][0], image) for image in self.frames[k + 1][1:])


def find_drives(sketches: Sketches, paths: Sequence[str], labels: Sequence[str]) -> list[Drive]:
    drives: list[Drive] = []
    free = set(range(len(paths)))
    for reading in READINGS:
        for sequence in numbered(paths, sorted(free), reading):
            drives += _borne_out(sequence, sketches, labels)
        free -= {image for drive in drives for frame in drive.frames for image in frame}
    return drives


def _borne_out(sequence: Numbered, sketches: Sketches, labels: Sequence[str]) -> list[Drive]:
    """A drive for each track of the sequence, but none for numbered photos."""
    images = np.array([frame[0] for frame in sequence.frames])
    thumbnails = np.concatenate([_thumbnails(batch["picture"]) for batch in batches(sketches, images)])
    changes = np.abs(np.diff(thumbnails, axis=0)).mean(axis=1)
    wins, rivals = _compare_with_rivals(thumbnails, changes, np.array([labels[image] for image in images]))
    # A fixed camera may change too little, or too often, to show its order. Dates in its names are then believed.
    believed = sequence.dated and _is_fixed(sketches, images)
    all_ordered = _is_ordered(wins, rivals)
    times = np.array(sequence.times)
    continues = (np.diff(times) <= REACH) & (wins >= rivals / 2)
    drives = []
    for start, end in pairwise([0, *np.flatnonzero(np.diff(sequence.tracks)) + 1, len(images)]):
        steps = slice(start, end - 1)
        # A short track proves nothing alone, so it is judged with the others.
        ordered = all_ordered if end - start < MIN_FRAMES else _is_ordered(wins[steps], rivals[steps])
        if ordered or believed:
            fixed = believed or _is_fixed(sketches, images[start:end])
            drives.append(Drive(sequence.frames[start:end], times[start:end], changes[steps], continues[steps], fixed))
    return drives


def _is_ordered(wins: np.ndarray, rivals: np.ndarray) -> bool:
    # Four standard errors above chance, for a short sequence. A rank between 0 and 1 has a variance of 1 / 12.
    needed = max(MIN_ORDER, 0.5 + 4 / np.sqrt(12 * len(wins)))
    return bool(wins.sum() > needed * rivals.sum())


def _thumbnails(pictures: np.ndarray) -> np.ndarray:
    """[n, 64]: coarse enough that a car's next frame resembles its last."""
    return pictures.reshape(-1, 8, SIDE // 8, 8, SIDE // 8).mean(axis=(2, 4), dtype=np.float32).reshape(-1, 64)


def _compare_with_rivals(
    thumbnails: np.ndarray, changes: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each frame but the last: how many of its rivals differ from it more than the next frame, and of how many.

    Rivals lie a little way off and share the frame's class, or photos numbered class by class would pass for a drive.
    """
    count = len(thumbnails)
    frames = np.arange(count - 1)
    wins, rivals = np.zeros(count - 1, int), np.zeros(count - 1, int)
    offsets = np.unique(np.geomspace(4, max(10, count / 16), 8).round().astype(int))
    for offset in [*offsets, *-offsets]:
        rival = (frames + offset).clip(0, count - 1)
        fair = (rival == frames + offset) & (labels[rival] == labels[frames])
        rivals[fair] += 1
        wins[fair & (np.abs(thumbnails[rival] - thumbnails[frames]).mean(axis=1) > changes)] += 1
    return wins, rivals


def _is_fixed(sketches: Sketches, images: np.ndarray) -> bool:
    """Whether most frames have one in the other half of the drive with the same things in the same places."""
    if len(images) < 2:
        return False
    halves = (half[np.unique(np.linspace(0, len(half) - 1, 8).astype(int))] for half in np.array_split(images, 2))
    early, late = (sketches[half]["picture"] for half in halves)
    agreements = np.array([[compare(one, other, UNMOVED).agreement for other in late] for one in early])
    return bool(np.median([*agreements.max(axis=0), *agreements.max(axis=1)]) >= FIXED_AGREEMENT)


def cuts(drive: Drive, images: int) -> list[int]:
    """The frames at which a new block starts, in a data set of that many images.

    Blocks grow with the root of the data: more data gives more blocks to deal, and less of each is lost to gaps.
    """
    if len(drive.frames) <= WHOLE * images:
        return []
    longest = 2 * np.sqrt(images)
    # A pause makes the best cut, and after that the largest change: never the middle of a wait at the lights.
    pauses = np.diff(drive.times)
    merit = np.where(pauses > REACH, 256 + pauses, drive.changes * np.minimum(pauses, 1))
    elapsed = np.cumsum([0, *np.minimum(pauses, 1)])  # a burst of frames is short, however many it holds

    def within(start: int, end: int) -> list[int]:
        if elapsed[end - 1] - elapsed[start] <= longest:
            return []
        low, high = np.searchsorted(elapsed, np.linspace(elapsed[start], elapsed[end - 1], 4)[1:3])  # the middle third
        cut = int(low + merit[low - 1 : high].argmax())
        return [*within(start, cut), cut, *within(cut, end)]

    return within(0, len(drive.frames))


def gap(drive: Drive, cut: int, sketches: Sketches) -> Iterator[tuple[int, int]]:
    """Pairs of images on either side of a cut that are too close to lie in different splits."""
    for edge, others in ((cut, range(cut - 1, -1, -1)), (cut - 1, range(cut, len(drive.frames)))):
        for other in others:
            close = abs(other - edge) == 1 or abs(drive.times[other] - drive.times[edge]) <= REACH
            pair = np.array([drive.frames[edge][0], drive.frames[other][0]])
            if not close and (drive.fixed or as_copy(*sketches[pair]) is None):
                break
            yield from ((one, image) for one in drive.frames[edge] for image in drive.frames[other])
