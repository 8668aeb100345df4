"""Plain trees of folders: which of them are splits, and which level is the class."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

from weather.data import labels
from weather.data.listing import SPLIT_NAMES, Contents, Listing, Sample, abridged
from weather.errors import InputError

NOT_CLASSES = ("alien_test",)
# These name a split only beside another. Each is the first of its splits that no other folder there is.
LOOSE_SPLIT_NAMES = {
    "dev": ("val",),
    "development": ("val",),
    "eval": ("test", "val"),
    "evaluation": ("test", "val"),
    "holdout": ("test",),
    "heldout": ("test",),
}
FILLERS = {"set", "split", "data", "dataset", "images", "image", "imgs", "img", "frames", "photos", "seg"}

Folders = tuple[str, ...]


class Place(NamedTuple):
    folders: Folders  # without the split's, and with doubled names (`Fog/Fog`) taken once
    split: str
    aside: bool  # in a folder of loose images beside the splits, such as `to_predict/`


class SplitFolders:
    """The split folders among some image paths."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        parents = {path.rpartition("/")[0] for path in paths}
        chains = {parent: tuple(name for name, _ in groupby(parent.split("/")) if name) for parent in parents}
        children: defaultdict[Folders, set[str]] = defaultdict(set)
        for chain in chains.values():
            for depth, name in enumerate(chain):
                children[chain[:depth]].add(name)

        self.doubt = ""  # set where a folder may be a split, but which is not evident
        self._splits: dict[Folders, str] = {}
        self._aside: set[Folders] = set()
        for above, names in sorted(children.items()):
            splits = _split_names(names)
            self._splits |= {(*above, name): split for name, split in splits.items()}
            training = sorted(name for name, split in splits.items() if split == "train")
            if not training:
                continue
            for name in sorted(names - set(splits)):
                loose_images = (*above, name) not in children and not labels.is_condition(name)
                if loose_images and (*above, training[0]) in children:
                    self._aside.add((*above, name))
                elif not self.doubt:
                    self.doubt = (
                        f"{root.joinpath(*above, name)} lies beside {training[0]}/, and is not evidently a split. "
                        "Name it val or test, move it into a split or out of the data, or give a CSV with path, "
                        "label and split columns."
                    )
        self._places = {parent: self._place(chain) for parent, chain in chains.items()}

    def __getitem__(self, path: str) -> Place:
        return self._places[path.rpartition("/")[0]]

    def _place(self, chain: Folders) -> Place:
        folders, split = [], ""
        for depth, name in enumerate(chain, 1):
            if chain[:depth] in self._splits:
                split = self._splits[chain[:depth]]
            else:
                folders.append(name)
        return Place(tuple(folders), split, chain in self._aside)


def _split_names(siblings: Collection[str]) -> dict[str, str]:
    """Those of the folders side by side that are splits, each with its split."""
    parsed = {}  # a name's word for a split, and its other words
    for name in sorted(siblings):
        words = labels.words(name.replace("-out", "out").replace("_out", "out"))
        keys = [word for word in words if word in SPLIT_NAMES or word in LOOSE_SPLIT_NAMES]
        if len(keys) == 1:
            rest = tuple(word for word in words if word != keys[0] and word not in FILLERS and not word.isdigit())
            parsed[name] = keys[0], rest
    # `roads_train` is a split beside `roads_test`. `train_station` is none.
    keys_with: defaultdict[Folders, set[str]] = defaultdict(set)
    for key, rest in parsed.values():
        keys_with[rest].add(key)
    keys_of = {name: key for name, (key, rest) in parsed.items() if not rest or len(keys_with[rest]) > 1}

    splits = {name: SPLIT_NAMES[key] for name, key in keys_of.items() if key in SPLIT_NAMES}
    if splits:
        loose = [name for name in keys_of if name not in splits]
        for name in sorted(loose, key=lambda name: len(LOOSE_SPLIT_NAMES[keys_of[name]])):
            free = [split for split in LOOSE_SPLIT_NAMES[keys_of[name]] if split not in splits.values()]
            if free:
                splits[name] = free[0]
    return splits


def read_folders(root: Path, contents: Contents) -> Listing:
    """`<class>/`, `<folder>/<class>/` or `<class>/<clip>/`, under any wrapper, with or without split folders."""
    split_folders = SplitFolders(root, contents.images)
    places = {path: split_folders[path] for path in contents.images}

    def unlabelled(layout: str, doubt: str = "") -> Listing:
        samples = [Sample(path, root, split=place.split) for path, place in places.items()]
        return Listing(root, layout, samples, doubt=doubt)

    if split_folders.doubt:
        return unlabelled("splits, and folders that are not evidently splits", split_folders.doubt)
    leaves = {place.folders for place in places.values() if place.folders and not place.aside}
    leaves = {leaf for leaf in leaves if leaf[-1] not in NOT_CLASSES}
    if not leaves:
        return unlabelled("one folder of images")
    wrapper = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*leaves, strict=False))))
    if len(leaves) > 1 and len(min(leaves)) == wrapper and not labels.is_condition(min(leaves)[-1]):
        leaves.remove(min(leaves))  # stray images beside the class folders
    try:
        level = _class_level(leaves, wrapper)
        _check_no_class_holds_others(leaves, level)
    except InputError as error:
        doubt = f"In {root}, {error} Put the images in one folder a class, or give a CSV with path and label columns."
        return unlabelled("nested folders, of which no level is evidently the class", doubt)

    subfolders = Counter(leaf[level] for leaf in leaves if len(leaf) > level + 1)
    samples = []
    for path, (folders, split, aside) in places.items():
        if aside or folders not in leaves:
            samples.append(Sample(path, root, split=split))
            continue
        # Too few subfolders to fill three splits are a way of filing, not clips.
        is_clip = subfolders[folders[level]] >= 3 and len(folders) > level + 1
        clip = "/".join(folders) if is_clip else ""
        samples.append(Sample(path, root, folders[level], "/".join(folders[wrapper:level]), clip, split))

    layout = "<class>/"
    if any(sample.folder for sample in samples):
        layout = "<folder>/" + layout
    if any(sample.group for sample in samples):
        layout += "<clip>/"
    return Listing(root, layout, samples)


def _class_level(leaves: set[Folders], wrapper: int) -> int:
    """The depth at which folders name classes: the one that has conditions, else the deepest if its names recur."""
    depth = min(map(len, leaves))
    if depth <= wrapper + 1:
        return min(wrapper, depth - 1)
    names = {level: sorted({leaf[level] for leaf in leaves}) for level in range(wrapper, depth)}
    deepest = names[depth - 1]
    if len(deepest) == 1 and not labels.is_condition(deepest[0]):  # `<class>/images/`
        return _class_level({leaf[: depth - 1] for leaf in leaves}, wrapper)

    shares = {level: sum(map(labels.is_condition, names[level])) / len(names[level]) for level in names}
    candidates = [level for level in names if shares[level] >= 0.5] or [level for level in names if shares[level] > 0]
    if len(candidates) > 1:  # `fog/day/` and `rain/day/` differ in the weather alone
        candidates = [level for level in candidates if len(names[level]) > 1]
    if len(candidates) == 1:
        return candidates[0]
    recur = len(deepest) < len({leaf[:depth] for leaf in leaves})
    if not candidates and recur and not _name_recordings(deepest, names[depth - 2]):
        return depth - 1
    choices = " or ".join(f"({abridged(level)})" for level in names.values())
    raise InputError(f"no level is evidently the class. Which is it: {choices}?")


def _name_recordings(names: list[str], above: list[str]) -> bool:
    """Whether these folders may be cameras or clips. Numbered names may be, unless those above them are."""
    if any(map(labels.is_place, names)):
        return True
    numbered = all(name[-1].isdigit() and not name.lower().startswith(("class", "label")) for name in names)
    return numbered and not all(map(labels.is_place, above))


def _check_no_class_holds_others(leaves: set[Folders], level: int) -> None:
    """`extra/fog/` beside `fog/` is more fog, or another split. It is not a class called extra."""
    classes = {leaf[level] for leaf in leaves}
    for leaf in sorted(leaves):
        inner = [name for name in leaf[level + 1 :] if name in classes and name != leaf[level]]
        if inner:
            raise InputError(f"{leaf[level]}/ lies among the classes, but holds a folder of the class {inner[0]}.")
        below = [name for name in leaf[level + 1 :] if labels.is_condition(name)]
        if below and not labels.is_condition(leaf[level]):
            raise InputError(f"no level is evidently the class. Which is it: {leaf[level]} or {below[0]} inside it?")
