"""What file names claim: that files were made from one photo, or that they follow one another."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from itertools import pairwise
from pathlib import PurePosixPath
from statistics import median
from typing import NamedTuple

from weather.data.listing import SPLIT_NAMES

MIN_FRAMES = 16  # fewer could look ordered by chance
MIN_DISTINCT = 0.9  # where more numbers repeat, each folder counts for itself

_TIME = re.compile(r"(?<!\d)((?:19|20)\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)(?:\D?(\d\d)(?![\dm]))?")
_NUMBER = re.compile(r"\d{1,30}")


class Numbered(NamedTuple):
    """Files whose names differ in their numbers alone, in the order of those numbers."""

    frames: list[list[int]]  # the images that bear each number: mostly one
    tracks: list[int]  # frames of one track share the numbers before the counter, such as a video's
    times: list[float]  # the counter, in units of its usual step
    dated: bool  # the names hold a date and a time


def source_photo(path: str) -> str:
    """The photo that a Roboflow export made this file from, or ""."""
    photo, marker, _ = PurePosixPath(path).name.rpartition(".rf.")
    return photo if marker else ""


def stem(path: str) -> str:
    return source_photo(path) or PurePosixPath(path).stem


def _without_splits(path: str) -> str:
    folders = [name for name in PurePosixPath(path).parent.parts if name.lower() not in SPLIT_NAMES]
    return "/".join([*folders, stem(path)])


def _with_folders(path: str) -> str:
    return f"{PurePosixPath(path).parent}/{stem(path)}"


# The frames of one camera may have been sorted into classes and splits, or only into splits, or not at all.
READINGS = (stem, _without_splits, _with_folders)


def numbered(paths: Sequence[str], images: Iterable[int], reading: Callable[[str], str]) -> list[Numbered]:
    """The sequences that these images' names suggest, when `reading` says which part of a path is the name."""
    patterns: defaultdict[str, defaultdict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for image in images:
        name = _TIME.sub(_as_seconds, reading(paths[image]))
        patterns[_NUMBER.sub("#", name)][tuple(map(int, _NUMBER.findall(name)))].append(image)
    sequences = []
    for _, by_numbers in sorted(patterns.items()):
        files = {_with_folders(paths[image]) for frame in by_numbers.values() for image in frame}
        if len(by_numbers) >= max(MIN_FRAMES, MIN_DISTINCT * len(files)):
            numbers = sorted(by_numbers)
            frames = _one_folder_each([by_numbers[key] for key in numbers], paths)
            first = reading(paths[frames[0][0]])
            sequences.append(Numbered(frames, *_tracks_and_times(numbers), _TIME.sub(_as_seconds, first) != first))
    return sequences


def _one_folder_each(frames: list[list[int]], paths: Sequence[str]) -> list[list[int]]:
    """Where two folders use a number, it is the frame of the one that holds more of the sequence."""
    folder_of = {image: posixpath.dirname(paths[image]) for frame in frames for image in frame}
    sizes = Counter(folder_of.values())
    kept = []
    for frame in frames:
        main = max((folder_of[image] for image in frame), key=lambda folder: sizes[folder])
        kept.append([image for image in frame if folder_of[image] == main])
    return kept


def _as_seconds(match: re.Match[str]) -> str:
    """A date and time as one number, so that 08:59 lies next to 09:00."""
    year, month, day, hour, minute, second = map(int, match.groups("0"))
    try:
        return str(round((datetime(year, month, day, hour, minute, second) - datetime.min).total_seconds()))
    except ValueError:
        return match[0]


def _tracks_and_times(numbers: list[tuple[int, ...]]) -> tuple[list[int], list[float]]:
    """The counter is the number that most often is the first to change from one name to the next."""
    changes = [next(k for k in range(len(one)) if one[k] != other[k]) for one, other in pairwise(numbers)]
    counter = Counter(changes).most_common(1)[0][0]
    steps = [other[counter] - one[counter] for one, other in pairwise(numbers)]
    usual = median(step for step, change in zip(steps, changes, strict=True) if change == counter)
    tracks = [0]
    for change in changes:
        tracks.append(tracks[-1] + 1 if change < counter else tracks[-1])
    return tracks, [(key[counter] - numbers[0][counter]) / usual for key in numbers]
