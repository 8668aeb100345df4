"""Label images that say which pixels are sky, road or vehicle."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from weather.data.listing import Listing, Sample, find_images
from weather.data.sources import demo_root
from weather.errors import InputError

CITYSCAPES = {
    "sky": (23,),
    "road": (7,),
    "vehicle": (26, 27, 28, 29, 30, 31, 32, 33),
    "building": (11, 12, 13),
    "vegetation": (21, 22),
}  # label ids, as ACDC and the demo use them


@dataclass(frozen=True)
class Regions:
    files: Mapping[str, Path]  # an image's path -> its label image
    ids: Mapping[str, Sequence[int]]

    def masks(self, sample: Sample) -> dict[str, Image.Image]:
        """Each region in white on black; "other" is what no region claims."""
        file = self.files[sample.path]
        try:
            with Image.open(file, formats=["PNG"]) as image:
                labels = np.asarray(image)
        except OSError as error:
            raise InputError(f"The label image {file} cannot be read: {error}") from error
        if labels.ndim != 2:
            raise InputError(f"The label image {file} is in colour. It must hold one label id a pixel.")
        masks = {name: np.isin(labels, ids) for name, ids in self.ids.items()}
        masks["other"] = ~np.any(list(masks.values()), axis=0)
        return {name: Image.fromarray(mask).convert("RGB") for name, mask in masks.items()}

    def digest(self, samples: Sequence[Sample]) -> str:
        return hashlib.sha256(b"".join(self.files[sample.path].read_bytes() for sample in samples)).hexdigest()


def parse_region_ids(choices: Sequence[str] | None) -> dict[str, list[int]]:
    """`["sky=10", "vehicle=13,14"]` as names and ids."""
    ids = {}
    for choice in choices or ():
        match = re.fullmatch(r"(.+)=(\d+(?:,\d+)*)", choice)
        if not match:
            raise InputError(f"--region-ids {choice}: write a name and its ids, such as vehicle=26,27.")
        ids[match[1]] = [int(value) for value in match[2].split(",")]
    return ids


def find_regions(listing: Listing, root: Path | None, ids: Mapping[str, Sequence[int]] | None = None) -> Regions | None:
    """The label images under `root`, at each image's own relative path or named as ACDC names them.

    Without a root: the demo's own, or those in ACDC's `gt` folder.
    """
    if root is None:
        files = _own_label_images(listing)
        return Regions(files, ids or CITYSCAPES) if files else None
    if not root.is_dir():
        raise InputError(f"--regions {root} is not a folder.")
    paths = find_images(root)[0]
    files = _at_the_same_path(listing, root, paths) | _named_as_in_acdc(listing, root, paths)
    if not files:
        example = PurePosixPath(listing.samples[0].path).with_suffix(".png")
        raise InputError(f"--regions {root} holds no label image of the data, such as {root / example}.")
    return Regions(files, ids or CITYSCAPES)


def _own_label_images(listing: Listing) -> dict[str, Path]:
    demo = demo_root(listing.source)
    if demo and (demo / "regions").is_dir():
        return _at_the_same_path(listing, demo / "regions", find_images(demo / "regions")[0])
    if listing.layout != "ACDC":
        return {}
    # The masks lie anywhere under the source, or beside `rgb_anon` where the source is that folder or a part of it.
    source = listing.source.resolve()
    beside = [folder.parent / "gt" for folder in (source, *source.parents) if folder.name == "rgb_anon"]
    root = beside[0] if beside and beside[0].is_dir() else listing.source
    return _named_as_in_acdc(listing, root, find_images(root)[0])


def _at_the_same_path(listing: Listing, root: Path, paths: Sequence[str]) -> dict[str, Path]:
    present = set(paths)
    wanted = {sample.path: str(PurePosixPath(sample.path).with_suffix(".png")) for sample in listing.samples}
    return {image: root / path for image, path in wanted.items() if path in present}


def _named_as_in_acdc(listing: Listing, root: Path, paths: Sequence[str]) -> dict[str, Path]:
    by_stem = {PurePosixPath(path).stem: path for path in paths if path.endswith("_labelIds.png")}
    files = {}
    for sample in listing.samples:
        wanted = re.sub(r"_rgb(_ref)?_anon$", r"_gt\1_labelIds", PurePosixPath(sample.path).stem)
        if wanted in by_stem:
            files[sample.path] = root / by_stem[wanted]
    return files
