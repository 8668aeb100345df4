"""How data sets lie on disk. Each rule reads relative paths, and returns nothing if the layout is not its own."""

import json
import re
from collections import Counter
from collections.abc import Callable
from itertools import groupby, takewhile
from pathlib import Path, PurePosixPath

from weather.data import labels
from weather.data.listing import SPLIT_NAMES, SUPPLEMENTARY, Listing, Sample, find_images
from weather.data.manifest import read_manifest
from weather.errors import InputError

NOT_CLASSES = ("alien_test",)

_PRESET = "|".join(sorted(labels.PRESETS, key=len, reverse=True))
_ACDC = re.compile(r"(?:^|/)(\w+)/(train|val|test)(_ref)?/([^/]+)/[^/]+_rgb(?:_ref)?_anon\.\w+$")


def read_listing(source: Path) -> Listing:
    """The images of a folder or a CSV. Those whose class is not evident have an empty label."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if source.is_file():
        return read_manifest(source)
    paths, passed_over = find_images(source)
    for layout, rule in RULES.items():
        if samples := rule(source, paths):
            passed_over += Counter({"masks and other images outside the layout": len(paths) - len(samples)})
            return Listing(source, layout, samples, passed_over)
    return Listing(source, *_tree(source, paths), passed_over)


def _acdc(root: Path, paths: list[str]) -> list[Sample]:
    above = "/".join(root.resolve().parts[-2:])  # the root may be one condition's folder
    return [
        Sample(path, root, "normal" if found[3] else found[1], group=found[4], split=found[2])
        for path in paths
        if (found := _ACDC.search(f"{above}/{path}"))
    ]


def _bdd(root: Path, paths: list[str]) -> list[Sample]:
    frames = {path: found[1] for path in paths if (found := re.search(r"(?:^|/)images/100k/(\w+)/", path))}
    if not frames:
        return []
    classes = {}
    for file in sorted(file for file in root.rglob("*.json") if not file.name.startswith(".")):
        try:
            # Boxes and lanes are dropped while parsing: they are nearly all of a gigabyte.
            listed = json.loads(file.read_bytes(), object_hook=lambda entry: entry | {"labels": None})
        except ValueError as error:
            raise InputError(f"{file} is not valid JSON: {error}") from None
        for frame in listed if isinstance(listed, list) else []:
            parts = [(frame.get("attributes") or {}).get(part, "undefined") for part in ("weather", "timeofday")]
            if "undefined" not in parts:
                classes[frame["name"]] = "_".join(parts)
    return [
        Sample(path, root, classes.get(path.rpartition("/")[2], ""), split=SPLIT_NAMES.get(split, ""))
        for path, split in frames.items()
    ]


def _carla(root: Path, paths: list[str]) -> list[Sample]:
    folders = [found[0] if (found := re.search(r"\d+_cars", path)) else "" for path in paths]
    # Without its folders, only whole words count: a class HeavyWetNoon is not the preset WetNoon.
    preset = re.compile(_PRESET if any(folders) else rf"(?<![A-Za-z])(?:{_PRESET})(?![A-Za-z])")
    names = [labels.PRESETS.get(max(preset.findall(path), key=_preference, default=""), "") for path in paths]
    if not set(names) - {"", *labels.SUPPLEMENTARY} or not (any(folders) or all(names)):
        return []
    samples = []
    for path, name, folder in zip(paths, names, folders, strict=True):
        directories, split = _without_split(path)
        folder = folder or "/".join(part for part in directories if not preset.search(part))
        samples.append(Sample(path, root, name, folder, split=SUPPLEMENTARY if name in labels.SUPPLEMENTARY else split))
    return samples


def _preference(preset: str) -> tuple[bool, int]:
    return preset != "Default", len(preset)  # "Default" is a common word in paths


def _names(root: Path, paths: list[str]) -> list[Sample]:
    files = [PurePosixPath(path) for path in paths]
    words = [found[1].lower() if (found := re.fullmatch(r"([A-Za-z]+)\d+", file.stem)) else "" for file in files]
    if len({file.parent for file in files}) > 1 or sum(map(labels.is_condition, set(words))) < 2:
        return []
    if labels.is_condition(files[0].parent.name):
        return []  # one class folder, whatever its files are called
    return [Sample(path, root, word) for path, word in zip(paths, words, strict=True)]


RULES: dict[str, Callable[[Path, list[str]], list[Sample]]] = {
    "ACDC": _acdc,
    "BDD100K": _bdd,
    "CARLA presets": _carla,
    "classes in file names": _names,
}


def _without_split(path: str) -> tuple[tuple[str, ...], str]:
    """A path's folders, with doubled names (`Fog/Fog`) taken once and the split's folder taken out; and that split."""
    directories = [name for name, _ in groupby(path.split("/")[:-1])]
    splits = [SPLIT_NAMES[name.lower()] for name in directories if name.lower() in SPLIT_NAMES]
    return tuple(name for name in directories if name.lower() not in SPLIT_NAMES), "".join(splits[-1:])


def _tree(root: Path, paths: list[str]) -> tuple[str, list[Sample]]:
    """`<class>/`, `<folder>/<class>/` or `<class>/<clip>/`, under any wrapper, with or without split folders."""
    places = {path: _without_split(path) for path in paths}
    leaves = {directories for directories, _ in places.values() if directories and directories[-1] not in NOT_CLASSES}
    wrapper = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*leaves, strict=False))))
    if any(len(leaf) == wrapper for leaf in leaves) and len(leaves) > 1 and not labels.is_condition(min(leaves)[-1]):
        leaves.remove(min(leaves))  # stray images beside the class folders
    level = _class_level(leaves, wrapper)
    if level is None:
        layout = "nested folders, of which no level is evidently the class" if leaves else "one folder of images"
        return layout, [Sample(path, root, split=split) for path, (_, split) in places.items()]
    subfolders = Counter(leaf[level] for leaf in leaves if len(leaf) > level + 1)
    samples = []
    for path, (directories, split) in places.items():
        if directories not in leaves:
            samples.append(Sample(path, root, split=split))
            continue
        # Too few subfolders to fill three splits are a way of filing, not clips.
        is_clip = subfolders[directories[level]] >= 3 and len(directories) > level + 1
        folder, clip = "/".join(directories[wrapper:level]), "/".join(directories) if is_clip else ""
        samples.append(Sample(path, root, directories[level], folder, clip, split))
    in_folders, in_clips = any(sample.folder for sample in samples), any(sample.group for sample in samples)
    return f"{'<folder>/' * in_folders}<class>/{'<clip>/' * in_clips}", samples


def _class_level(leaves: set[tuple[str, ...]], wrapper: int) -> int | None:
    """The depth at which folders name classes: where most are conditions, else the deepest whose names recur."""
    depth = min(map(len, leaves), default=0)
    if depth <= wrapper + 1:
        return min(wrapper, depth - 1) if depth else None
    names = {level: {leaf[level] for leaf in leaves} for level in reversed(range(wrapper, depth))}
    shares = {level: sum(map(labels.is_condition, found)) / len(found) for level, found in names.items()}
    if max(shares.values()) > 0:
        return max(shares, key=shares.__getitem__)
    if len(names[depth - 1]) == 1:  # `<class>/images/`
        return _class_level({leaf[: depth - 1] for leaf in leaves}, wrapper)
    return depth - 1 if len(names[depth - 1]) < len({leaf[:depth] for leaf in leaves}) else None
