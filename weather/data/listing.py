"""Which images a data set holds and what is known about each, before any is decoded."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from weather.data.images import SUFFIXES, UNSUPPORTED
from weather.errors import InputError

MAX_IMAGES = 2_000_000
SPLITS = ("train", "val", "test")
SPLIT_NAMES = {name: name for name in SPLITS} | {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}
# Why an image is in no split.
SUPPLEMENTARY, CONFLICTING, PURGED, UNREADABLE = "supplementary", "conflicting-labels", "purged", "unreadable"
LEAKS = {"test": "leaks-into-test", "val": "leaks-into-val"}
GAP, IN_TARGET = "gap", "duplicates-target"
DROPPED = (PURGED, GAP, IN_TARGET, *LEAKS.values())  # for being too like other images
REASONS = (SUPPLEMENTARY, CONFLICTING, UNREADABLE, *DROPPED)

VIDEOS = "videos"  # their key in `passed_over`
VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".flv", ".3gp"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".ogv", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"),
}
SYSTEM_FOLDERS = ("__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN", "@eaDir")
DEMO_MARKER = "synthetic.json"
_EXPLANATION = re.compile(r"(.*-[0-9a-f]{6,})\.png", re.DOTALL)  # a picture of `weather explain`, if it has its .npz
NAMES_SHOWN = 40


@dataclass(frozen=True, slots=True)
class Sample:
    path: str  # as records show it: relative to `root`, so that the data can move
    root: Path
    label: str = ""
    folder: str = ""
    group: str = ""  # a route, clip or sequence that the user knows of
    split: str = ""  # the user's own split, or the reason why the image stays out of all
    blocked: bool = False  # a folder or link that cannot be followed: it has no class, and fails to decode

    @property
    def file(self) -> Path:
        return self.root / self.path


@dataclass
class Listing:
    source: Path
    layout: str
    samples: list[Sample]
    passed_over: Counter[str] = field(default_factory=Counter)
    doubt: str = ""  # why the labels cannot be told, and what to give instead
    class_folders: dict[str, str] = field(default_factory=dict)  # a label's folder, where the two names may differ

    def labelled(self) -> "Listing":
        """Without the images that have no class. Stops where the classes are not evident."""
        if self.doubt:
            raise InputError(printable(self.doubt))
        kept = [sample for sample in self.samples if sample.label or sample.blocked]
        if not any(sample.label for sample in kept):
            blocked = "".join(f" {sample.file} cannot be opened." for sample in kept[:3])
            raise InputError(
                f"No image in {self.source} has a class: the layout is {self.layout}.{blocked} "
                "Put the images in one folder a class, or give a CSV with path and label columns."
            )
        for kind in ("label", "folder", "group"):
            self._check_names(kind, {getattr(sample, kind) for sample in kept} - {""})
        unlabelled = Counter({"images with no class": len(self.samples) - len(kept)})
        return replace(self, samples=kept, passed_over=self.passed_over + unlabelled)

    def _check_names(self, kind: str, names: set[str]) -> None:
        spellings: dict[str, str] = {}
        for name in sorted(names):
            if printable(name) != name:
                raise InputError(
                    printable(f"{self.source} has the {kind} '{name}', whose name is not UTF-8. Rename its folder.")
                )
            key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            other = spellings.setdefault(key, name)
            if other != name:
                raise InputError(f"{self.source} has the {kind}s {other!r} and {name!r}. Spell each one way.")

    def class_order(self) -> list[str]:
        """The labels in the order that torchvision's ImageFolder gives their folders; without folders, sorted."""
        labels = {
            sample.label
            for sample in self.samples
            if sample.split != SUPPLEMENTARY or sample.label in self.class_folders
        }
        return sorted(labels - {""}, key=lambda label: (self.class_folders.get(label, label), label))

    def describe(self) -> str:
        images = [sample for sample in self.samples if not sample.blocked]
        lines = [f"{self.source}: {len(images):,} images, read as {self.layout}"]
        for title, counts in {
            "classes": Counter(sample.label for sample in images if sample.split != SUPPLEMENTARY),
            "grouping only": Counter(sample.label for sample in images if sample.split == SUPPLEMENTARY),
            "folders": Counter(sample.folder for sample in images),
            "given split": Counter(sample.split for sample in images if sample.split in SPLITS),
            "cannot be opened": Counter("folders and links" for sample in self.samples if sample.blocked),
            "passed over": self.passed_over,
        }.items():
            named = [f"{name} {count:,}" for name, count in sorted(counts.items()) if name]
            if named:
                lines.append(f"  {title}: {abridged(named, NAMES_SHOWN)}")
        return printable("\n".join(lines))


def abridged(names: list[str], limit: int = 6) -> str:
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def printable(text: str) -> str:
    """With the bytes of a file name that are not UTF-8 written as escapes."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


@dataclass
class Contents:
    """What lies under a folder, as relative paths."""

    images: list[str] = field(default_factory=list)  # those of unsupported formats too
    blocked: list[str] = field(default_factory=list)  # folders that may not be read, and links that lead nowhere
    tables: list[str] = field(default_factory=list)  # JSON and CSV files, which may hold labels
    passed_over: Counter[str] = field(default_factory=Counter)


def find_images(root: Path) -> tuple[list[str], Counter[str]]:
    """The image files under `root`, as sorted relative paths, and counts of what else is there.

    What may hide images is among the paths too, and `read_image` says why it cannot be read.
    """
    contents = find_contents(root)
    return sorted(contents.images + contents.blocked), contents.passed_over


def find_contents(root: Path) -> Contents:
    contents = Contents()
    _visit(root, "", frozenset(), contents)
    if not contents.images and not contents.blocked:
        others = ", ".join(f"{count} {kind}" for kind, count in contents.passed_over.items()) or "nothing"
        raise InputError(f"No images in {root}: it holds {others}. Images end in {', '.join(sorted(SUFFIXES))}.")
    contents.images.sort()
    contents.blocked.sort()
    contents.tables.sort()
    return contents


def _visit(folder: Path, prefix: str, ancestors: frozenset[Path], contents: Contents) -> None:
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        if not prefix:
            raise InputError(f"{folder} cannot be read: {error.strerror}.") from error
        contents.blocked.append(prefix.removesuffix("/"))
        return
    real = folder.resolve()
    if real in ancestors:
        contents.passed_over["links to a folder above"] += 1
        return
    names = {entry.name for entry in entries}
    if prefix and DEMO_MARKER in names:
        contents.passed_over["demo folders"] += 1
        return

    for entry in entries:
        path = prefix + entry.name
        suffix = entry.name[entry.name.rfind(".") :].lower() if "." in entry.name else "other"
        explanation = _EXPLANATION.fullmatch(entry.name)
        leads_nowhere = entry.is_symlink() and not os.access(entry, os.F_OK)
        if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
            contents.passed_over["hidden entries"] += 1
        elif not leads_nowhere and entry.is_dir():
            _visit(Path(entry), f"{path}/", ancestors | {real}, contents)
        elif explanation and f"{explanation[1]}.npz" in names:
            contents.passed_over["pictures of `weather explain`"] += 1
        elif suffix in SUFFIXES or suffix in UNSUPPORTED:
            contents.images.append(path)
        elif leads_nowhere:
            contents.blocked.append(path)
        elif suffix in VIDEO_SUFFIXES:
            contents.passed_over[VIDEOS] += 1
        else:
            contents.passed_over[f"{suffix} files"] += 1
            if suffix in (".json", ".csv"):
                contents.tables.append(path)
    if len(contents.images) > MAX_IMAGES:
        raise InputError(f"More than the limit of {MAX_IMAGES:,} images were found on reaching {folder}.")
