"""Which images a data set holds and what is known about each, before any is decoded."""

import os
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from weather.data.images import SUFFIXES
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
REASONS = (SUPPLEMENTARY, CONFLICTING, PURGED, UNREADABLE, *LEAKS.values())


@dataclass(frozen=True, slots=True)
class Sample:
    path: str  # as records show it: relative to `root`, so that the data can move
    root: Path
    label: str = ""
    folder: str = ""
    group: str = ""  # a route, clip or sequence that the user knows of
    split: str = ""  # the user's own split, or the reason why the image stays out of all

    @property
    def file(self) -> Path:
        return self.root / self.path


@dataclass
class Listing:
    source: Path
    layout: str
    samples: list[Sample]
    passed_over: Counter[str] = field(default_factory=Counter)

    def labelled(self) -> "Listing":
        """Without the images that have no class."""
        kept = [sample for sample in self.samples if sample.label]
        if not kept:
            raise InputError(
                f"No image in {self.source} has a class: the layout is {self.layout}. "
                "Put the images in one folder a class, or give a CSV with path and label columns."
            )
        for kind in ("label", "folder", "group"):
            spellings: dict[str, str] = {}
            for name in sorted({getattr(sample, kind) for sample in kept}):
                key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
                if (other := spellings.setdefault(key, name)) != name:
                    raise InputError(f"{self.source} has the {kind}s {other!r} and {name!r}. Spell each one way.")
        unlabelled = Counter({"images with no class": len(self.samples) - len(kept)})
        return Listing(self.source, self.layout, kept, self.passed_over + unlabelled)

    def describe(self) -> str:
        lines = [f"{self.source}: {len(self.samples):,} images, read as {self.layout}"]
        for title, counts in {
            "classes": Counter(sample.label for sample in self.samples if sample.split != SUPPLEMENTARY),
            "grouping only": Counter(sample.label for sample in self.samples if sample.split == SUPPLEMENTARY),
            "folders": Counter(sample.folder for sample in self.samples),
            "given split": Counter(sample.split for sample in self.samples if sample.split in SPLITS),
            "passed over": self.passed_over,
        }.items():
            named = [f"{name} {count:,}" for name, count in sorted(counts.items()) if name]
            if named:
                lines.append(f"  {title}: {', '.join(named[:40])}{f' and {len(named) - 40} more' * (len(named) > 40)}")
        return "\n".join(lines)


def find_images(root: Path) -> tuple[list[str], Counter[str]]:
    """The image files under `root`, as sorted relative paths, and counts of what else is there."""
    paths: list[str] = []
    passed_over: Counter[str] = Counter()

    def visit(folder: Path, prefix: str, ancestors: frozenset[Path]) -> None:
        if (real := folder.resolve()) in ancestors:  # a link back to a folder above
            return
        for entry in list(os.scandir(folder)):
            suffix = entry.name[entry.name.rfind(".") :].lower() if "." in entry.name else "other"
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                passed_over["hidden entries"] += 1
            elif entry.is_dir():
                visit(Path(entry), f"{prefix}{entry.name}/", ancestors | {real})
            elif suffix in SUFFIXES:
                paths.append(prefix + entry.name)
            else:
                passed_over[f"{suffix} files"] += 1
        if len(paths) > MAX_IMAGES:
            raise InputError(f"{root} holds more than the limit of {MAX_IMAGES:,} images.")

    visit(root, "", frozenset())
    if not paths:
        others = ", ".join(f"{count} {kind}" for kind, count in passed_over.items()) or "nothing"
        raise InputError(f"No images in {root}: it holds {others}. Images end in {', '.join(sorted(SUFFIXES))}.")
    return sorted(paths), passed_over
