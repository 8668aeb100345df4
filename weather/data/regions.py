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
        found = {name: np.isin(labels, ids) for name, ids in self.ids.items()}
        found["other"] = ~np.any(list(found.values()), axis=0)
        return {name: Image.fromarray(mask).convert("RGB") for name, mask in found.items()}

    def digest(self, samples: Sequence[Sample]) -> str:
        return hashlib.sha256(b"".join(self.files[sample.path].read_bytes() for sample in samples)).hexdigest()


def parse_region_ids(choices: Sequence[str] | None) -> dict[str, list[int]]:
    """`["sky=10", "vehicle=13,14"]` as names and ids."""
    ids = {}
    for choice in choices or ():
        if not (found := re.fullmatch(r"(.+)=(\d+(?:,\d+)*)", choice)):
            raise InputError(f"--region-ids {choice}: write a name and its ids, such as vehicle=26,27.")
        ids[found[1]] = [int(value) for value in found[2].split(",")]
    return ids


def find_regions(listing: Listing, root: Path | None, ids: Mapping[str, Sequence[int]] | None = None) -> Regions | None:
    """The label images under `root`, at each image's own relative path or named as ACDC names them.

    Without a root: the demo's own, or those in ACDC's `gt` folder.
    """
    if root is None:
        demo = demo_root(listing.source)
        own = demo / "regions" if demo else listing.source / "gt" if listing.layout == "ACDC" else None
        return _match(listing, own, ids or CITYSCAPES) if own and own.is_dir() else None
    if not root.is_dir():
        raise InputError(f"--regions {root} is not a folder.")
    if regions := _match(listing, root, ids or CITYSCAPES):
        return regions
    example = PurePosixPath(listing.samples[0].path).with_suffix(".png")
    raise InputError(f"--regions {root} holds no label image of the data, such as {root / example}.")


def _match(listing: Listing, root: Path, ids: Mapping[str, Sequence[int]]) -> Regions | None:
    paths = find_images(root)[0]
    known = {path: path for path in paths}
    acdc = {PurePosixPath(p).name.replace("_gt_labelIds", "_rgb_anon"): p for p in paths if "_gt_labelIds" in p}
    files = {}
    for sample in listing.samples:
        wanted = PurePosixPath(sample.path).with_suffix(".png")
        if found := known.get(str(wanted)) or acdc.get(wanted.name):
            files[sample.path] = root / found
    return Regions(files, ids) if files else None
