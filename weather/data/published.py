"""The layouts of published data sets and tools. Each rule returns None if the layout is not its own."""

import json
import posixpath
import re
from pathlib import Path, PurePosixPath

from weather.data import labels
from weather.data.folders import SplitFolders
from weather.data.listing import SUPPLEMENTARY, Contents, Listing, Sample
from weather.data.manifest import read_cells, tidy_name, tidy_path
from weather.errors import InputError

ROBOFLOW_TABLE = "_classes.csv"
ROBOFLOW = f"a Roboflow export with {ROBOFLOW_TABLE}"
_ONE_HOT = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}

_ACDC = re.compile(
    r"(?:^|/)(?P<condition>\w+)/(?:train|val|test)(?P<ref>_ref)?/(?P<sequence>[^/]+)/[^/]+_rgb(?:_ref)?_anon\.\w+$"
)
_BDD = re.compile(r"(?:^|/)100k/(train|val|test)/")
_PRESET = "|".join(sorted(labels.PRESETS, key=len, reverse=True))


def read_roboflow(root: Path, contents: Contents) -> Listing | None:
    """A classification export: each split's folder has a table with a column of 0 and 1 for each class."""
    tables = [path for path in contents.tables if posixpath.basename(path) == ROBOFLOW_TABLE]
    if not tables:
        return None
    label_of: dict[str, str] = {}
    doubt = ""
    try:
        for table in tables:
            folder = posixpath.dirname(table)
            label_of |= {posixpath.join(folder, name): label for name, label in _one_hot_labels(root / table).items()}
    except InputError as error:
        label_of, doubt = {}, str(error)
    paths = sorted({*contents.images, *label_of})  # a file that is listed and missing fails as unreadable
    places = SplitFolders(root, paths)
    samples = [Sample(path, root, label_of.get(path, ""), split=places[path].split) for path in paths]
    return Listing(root, ROBOFLOW, samples, doubt=doubt or places.doubt)


def read_roboflow_table(file: Path) -> Listing:
    """One split's table, given by itself."""
    samples = [Sample(path, file.parent, label) for path, label in _one_hot_labels(file).items()]
    return Listing(file, ROBOFLOW, samples)


def _one_hot_labels(file: Path) -> dict[str, str]:
    header, rows = read_cells(file, ["filename"])
    name_column = [name.lower() for name in header].index("filename")
    classes = {column: tidy_name(name) for column, name in enumerate(header) if name and column != name_column}
    label_of: dict[str, str] = {}
    for line, cells in rows:
        if not cells[name_column]:
            raise InputError(f"{file}, line {line}: the filename is empty.")
        marked = []
        for column, name in classes.items():
            if cells[column].lower() not in _ONE_HOT:
                raise InputError(f"{file}, line {line}: {name} is {cells[column]!r}, not 0 or 1.")
            if _ONE_HOT[cells[column].lower()] and name.lower() != "unlabeled":
                marked.append(name)
        path = tidy_path(cells[name_column])
        if len(marked) > 1:
            raise InputError(
                f"{file}, line {line}: {path} has the classes {' and '.join(marked)}, and a classifier takes one. "
                "Keep one, or give a CSV with path and label columns."
            )
        label = marked[0] if marked else ""
        if label_of.setdefault(path, label) != label:
            raise InputError(f"{file}, line {line}: {path} is listed again with another class.")
    return label_of


def read_acdc(root: Path, contents: Contents) -> Listing | None:
    """ACDC's own split cuts through its sequences, so it is dropped, and whole sequences are dealt instead."""
    above = "/".join(root.resolve().parts[-2:])  # the root may be one condition's folder
    samples = []
    for path in contents.images:
        match = _ACDC.search(f"{above}/{path}")
        if match:
            label = "normal" if match["ref"] else match["condition"]
            samples.append(Sample(path, root, label, group=match["sequence"]))
    return Listing(root, "ACDC", samples) if samples else None


def read_bdd100k(root: Path, contents: Contents) -> Listing | None:
    """Frames at any depth under `100k/<split>/`, and their weather and time in any JSON file under the root."""
    above = "/".join(root.resolve().parts[-3:])  # the root may be `images`, `100k` or one split
    split_of = {}
    for path in contents.images:
        match = _BDD.search(f"{above}/{path}")
        if match:
            split_of[path] = match[1]
    if not split_of:
        return None
    doubt = ""
    try:
        label_of = _bdd_labels([root / path for path in contents.tables if path.lower().endswith(".json")])
    except InputError as error:
        label_of, doubt = {}, str(error)
    samples = [
        Sample(path, root, label_of.get(PurePosixPath(path).stem, ""), split=split) for path, split in split_of.items()
    ]
    if not doubt and not any(sample.label for sample in samples):
        if all(labels.is_condition(PurePosixPath(path).parent.name) for path in split_of):
            return None  # somebody has sorted the frames into class folders
        doubt = (
            f"{root} holds BDD100K's images, but no JSON file under it gives their weather and time of day. "
            "Give the folder that holds both the images and the labels."
        )
    return Listing(root, "BDD100K", samples, doubt=doubt)


def _bdd_labels(files: list[Path]) -> dict[str, str]:
    """`<weather>_<timeofday>` by the stem of a frame's name."""
    label_of: dict[str, str] = {}
    for file in files:
        for name, label in _bdd_frames(file):
            other = label_of.setdefault(PurePosixPath(name).stem, label)
            if other != label:
                raise InputError(
                    f"{file} calls {name} {label}, and another JSON file calls it {other}. "
                    "Keep one release of the labels under the data's folder."
                )
    return label_of


def _bdd_frames(file: Path) -> list[tuple[str, str]]:
    """The names and labels in a list of frames, or in the file of one frame."""
    try:
        # Boxes and lanes are dropped while parsing: they are nearly all of a gigabyte.
        parsed = json.loads(file.read_bytes(), object_hook=lambda entry: entry | {"labels": None, "objects": None})
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read as JSON: {error}") from None
    if isinstance(parsed, dict):
        parsed = [parsed] if "attributes" in parsed else parsed.get("frames")
    frames = []
    for entry in parsed if isinstance(parsed, list) else []:
        match entry:
            case {"name": str(name), "attributes": {"weather": str(weather), "timeofday": str(time)}}:
                if "undefined" not in (weather, time):
                    frames.append((name, f"{weather}_{time}"))
    return frames


def read_carla(root: Path, contents: Contents) -> Listing | None:
    """A preset's name, and perhaps `<n>_cars`, anywhere in the path."""
    paths = contents.images
    traffic = [next(iter(re.findall(r"\d+_cars", path)), "") for path in paths]
    # Without its folders, only whole words count: a class HeavyWetNoon is not the preset WetNoon.
    pattern = re.compile(_PRESET if any(traffic) else rf"(?<![A-Za-z])(?:{_PRESET})(?![A-Za-z])")
    presets = [max(pattern.findall(path), key=_preference, default="") for path in paths]
    if not set(presets) - {"", *labels.SUPPLEMENTARY} or not (any(traffic) or all(presets)):
        return None

    places = SplitFolders(root, paths)
    listing = Listing(root, "CARLA presets", [], doubt=places.doubt)
    for path, preset, cars in zip(paths, presets, traffic, strict=True):
        folders, split, _ = places[path]
        label = labels.PRESETS.get(preset, "")
        folder = cars or "/".join(name for name in folders if not pattern.search(name))
        if label in labels.SUPPLEMENTARY:
            split = SUPPLEMENTARY
        listing.samples.append(Sample(path, root, label, folder, split=split))
        for name in folders:
            if preset and preset in name:
                listing.class_folders.setdefault(label, name)
    return listing


def _preference(preset: str) -> tuple[bool, int]:
    return preset != "Default", len(preset)  # "Default" is a common word in paths


def read_file_names(root: Path, contents: Contents) -> Listing | None:
    """`cloudy1.jpg` and `rain2.jpg` in one folder, as in MWD."""
    folders = {posixpath.dirname(path) for path in contents.images}
    if len(folders) != 1 or labels.is_condition(posixpath.basename(min(folders))):
        return None  # a class folder is one class, whatever its files are called
    samples = []
    for path in contents.images:
        match = re.fullmatch(r"([A-Za-z]+)\d+", PurePosixPath(path).stem)
        samples.append(Sample(path, root, match[1].lower() if match else ""))
    if sum(map(labels.is_condition, {sample.label for sample in samples})) < 2:
        return None
    return Listing(root, "classes in file names", samples)
