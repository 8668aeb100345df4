"""How many of a 16-bit file's bits are in use. Cameras store 10, 12 or 14 bits in such files, mostly without a word.

One frame cannot tell: a night at 16 bits has the values of a day at 12. So a depth that nothing declares is taken from
the frames around it, and only where they show it.
"""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from weather.errors import InputError

DEPTH_FILE = "bit-depth.txt"
CAMERA_DEPTHS = (8, 10, 12, 14)
CLIPPED_VALUES = 4  # noise does not put this many values at a frame's very maximum; a saturated sensor does
FRAMES_ASKED, FOLDERS_ASKED = 32, 16
DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm")

_asking = threading.Lock()  # or every decoding thread would read the same neighbours


class Exposure(NamedTuple):
    peak: int
    depth: int | None  # the depth that this frame shows by itself, if any


def deep_values(file: Path) -> np.ndarray | None:
    """The stored values [H, W] or [H, W, channels] of a file with more than 8 bits, or None for any other."""
    with Image.open(file, formats=["PNG", "TIFF", "PPM"]) as image:
        if not is_deep(image):
            return None
        if image.mode.startswith("I"):
            return np.asarray(image)
        packing = _packing(image)
    if packing == "LA;16B":
        return _unpacked(file, "RGBA").view(">u2")  # four bytes a pixel, as they are stored
    # Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    big_endian = packing.endswith("B") or (packing.endswith("N") and sys.byteorder == "big")
    high = _unpacked(file, packing)
    low = _unpacked(file, packing[:-1] + ("L" if big_endian else "B"))
    return high.astype(np.uint16) * 256 + low


def is_deep(image: ImageFile.ImageFile) -> bool:
    """Whether an image that is open, and not yet loaded, has 16-bit values that Pillow does not scale itself."""
    if image.mode.startswith("I"):
        return True
    return _packing(image).startswith(("RGB;16", "RGBA;16", "RGBX;16", "LA;16"))


def _packing(image: ImageFile.ImageFile) -> str:
    """Pillow's name for the way in which the file's bytes make pixels."""
    if image.format not in ("PNG", "TIFF", "PPM") or not image.tile:
        return ""
    codec, _, _, arguments = image.tile[0]
    if codec == "ppm" and arguments == ("RGB", 65535):
        return "RGB;16B"
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _unpacked(file: Path, packing: str) -> np.ndarray:
    with Image.open(file) as image:
        for i, tile in enumerate(image.tile):
            if isinstance(tile.args, tuple) and image.format == "TIFF":
                image.tile[i] = tile._replace(args=(packing, *tile.args[1:]))
            elif image.format == "PPM":
                image.tile[i] = tile._replace(codec_name="raw", args=packing)
            else:
                image.tile[i] = tile._replace(args=packing)
        return np.array(image)


def to_eight_bits(values: np.ndarray, file: Path | None) -> Image.Image:
    """The values scaled from their own range. `file` is where they come from, if they do."""
    white = 2 ** _depth(values, file) - 1
    scaled = values.clip(0, None).astype(np.float32) * 255 / white
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def _depth(values: np.ndarray, file: Path | None) -> int:
    own = _exposure(values)
    frames = [own]
    if file is not None:
        file = Path(os.path.abspath(file))  # noqa: PTH100 - a linked frame belongs where the link lies
        declared = _declared_in_file(file, values, own.peak) or _declared_by_user(file, own.peak)
        if declared:
            return declared
    if own.depth == 16 or own.peak == 0:
        return 16
    if file is not None:
        frames += _neighbours(file.parent)

    depths = sorted({frame.depth for frame in frames if frame.depth})
    if len(depths) == 1 and max(frame.peak for frame in frames) < 2 ** depths[0]:
        return depths[0]
    raise InputError(
        f"a 16-bit image whose values end at {own.peak:,}. It may be dark, or come from a camera of fewer bits, and "
        f"the frames around it do not settle which. Write the number of bits, such as 12, into a file {DEPTH_FILE} "
        "in the images' folder or one above it, or save them with 8 bits"
    )


def _exposure(values: np.ndarray) -> Exposure:
    if values.ndim == 3 and values.shape[2] in (2, 4):
        values = values[..., :-1]  # alpha says nothing about the light
    peak = max(0, int(values.max()))
    if peak >= 2 ** max(CAMERA_DEPTHS):
        return Exposure(peak, 16)
    bits = peak.bit_length()
    at_the_top = peak >= 2**bits * 255 / 256
    if bits in CAMERA_DEPTHS and at_the_top and np.count_nonzero(values == peak) >= CLIPPED_VALUES:
        return Exposure(peak, bits)
    return Exposure(peak, None)


def _declared_in_file(file: Path, values: np.ndarray, peak: int) -> int | None:
    with Image.open(file) as image:
        if image.format == "PPM":
            # Pillow has stretched the values to 16 bits, unless the header's maximum is 65535, which says nothing.
            arguments = image.tile[0].args
            return 16 if isinstance(arguments, tuple) and arguments[-1] != 65535 else None
        if image.format == "TIFF":
            tags = image.getexif()
            stored = int(np.max(tags.get(ExifTags.Base.BitsPerSample, 16)))
            highest = int(np.max(tags.get(ExifTags.Base.MaxSampleValue, 0)))
            if stored < 16:
                return stored
            # Some programs write each frame's own maximum here, which is no depth.
            return next((bits for bits in CAMERA_DEPTHS if peak <= highest == 2**bits - 1), None)
    bits = _significant_bits(file)
    if bits is None:
        return None
    # The PNG standard has such values stretched to 16 bits, which leaves gaps between them. Cameras often do not.
    steps = np.diff(np.unique(values))
    stretched = peak >= 2**bits or (len(steps) > 0 and steps.min() >= 2 ** (16 - bits))
    return 16 if stretched else bits


def _significant_bits(file: Path) -> int | None:
    """A PNG's sBIT chunk, which Pillow skips."""
    with file.open("rb") as stream:
        stream.seek(8)
        while True:
            head = stream.read(8)
            length, kind = int.from_bytes(head[:4]), head[4:]
            if kind == b"sBIT":
                bits = int.from_bytes(stream.read(1))
                return bits if 1 <= bits <= 16 else None
            if kind in (b"IDAT", b""):
                return None
            stream.seek(length + 4, os.SEEK_CUR)


def declared_depths(files: Sequence[Path]) -> list[tuple[str, str]]:
    """The folder's name and the text of each `DEPTH_FILE` that these files' pixels may depend on."""
    folders = {Path(os.path.abspath(folder)) for folder in {file.parent for file in files}}  # noqa: PTH100
    notes = {above / DEPTH_FILE for folder in folders for above in (folder, *folder.parents)}
    return sorted(
        (note.parent.name, note.read_text("utf-8-sig", "replace")) for note in notes if os.access(note, os.R_OK)
    )


def _declared_by_user(file: Path, peak: int) -> int | None:
    for folder in file.parents:
        note = folder / DEPTH_FILE
        if note.is_file():
            text = note.read_text("utf-8-sig").strip()
            if not text.isdecimal() or not 8 <= int(text) <= 16:
                raise InputError(f"{note} must hold one number from 8 to 16, not {text[:20]!r}")
            if peak >= 2 ** int(text):
                raise InputError(f"its values reach {peak:,}, more than the {text} bits that {note} gives")
            return int(text)
    return None


def _neighbours(folder: Path) -> list[Exposure]:
    """Frames of this folder and of those beside it: one folder alone may be the class `night`."""
    frames = []
    with _asking:
        folders = {folder}
        with suppress(OSError):
            folders.update(_subfolders(folder.parent, folder.parent.stat().st_mtime_ns))
        for each in folders:
            with suppress(OSError):
                frames += _exposures(each, each.stat().st_mtime_ns)
    return frames


@lru_cache(1024)
def _subfolders(folder: Path, modified: int) -> list[Path]:
    """`modified` only keys the cache."""
    with os.scandir(folder) as entries:
        visible = [Path(entry) for entry in entries if not entry.name.startswith(".")]
    return _spread([path for path in visible if os.path.isdir(path)], FOLDERS_ASKED)  # noqa: PTH112 - never raises


@lru_cache(1024)
def _exposures(folder: Path, modified: int) -> list[Exposure]:
    frames = []
    files = [file for file in folder.iterdir() if file.suffix.lower() in DEEP_SUFFIXES and file.name[0] != "."]
    for file in _spread(files, FRAMES_ASKED):
        # A damaged neighbour is reported when its own turn comes.
        with suppress(OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
            values = deep_values(file)
            if values is not None:
                exposure = _exposure(values)
                if _declared_in_file(file, values, exposure.peak) is None:
                    frames.append(exposure)
    return frames


def _spread(paths: Sequence[Path], count: int) -> list[Path]:
    """At most `count` of the paths, evenly spaced by name."""
    return sorted(paths)[:: len(paths) // count + 1]
