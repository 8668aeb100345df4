"""The one image decoder, used for hashing, training and explaining alike."""

import errno
import io
import logging
import os
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, features

from weather.data import depth
from weather.errors import InputError

logger = logging.getLogger(__name__)

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")  # tried whatever the suffix says
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm", ".avif"),
}
# Still images that we cannot decode. They are listed like any other, so that no run overlooks them.
UNSUPPORTED = {
    **dict.fromkeys((".heic", ".heif", ".hif"), "HEIC"),
    **dict.fromkeys((".jp2", ".j2k", ".jpf", ".jpx"), "JPEG 2000"),
    **dict.fromkeys((".raw", ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2"), "camera raw"),
    **dict.fromkeys((".raf", ".orf", ".rw2", ".pef", ".srw", ".gpr", ".3fr", ".x3f"), "camera raw"),
    **dict.fromkeys((".fits", ".fit"), "FITS"),
    ".jxl": "JPEG XL",
    ".jxr": "JPEG XR",
    ".exr": "OpenEXR",
    ".hdr": "Radiance HDR",
    ".pfm": "PFM",
    ".psd": "Photoshop",
    ".tga": "TGA",
    ".dds": "DDS",
    ".pcx": "PCX",
    ".qoi": "QOI",
    ".dcm": "DICOM",
}
MAX_PIXELS = 80_000_000
BACKGROUND = (255, 255, 255)  # shows through transparency
HASH_SIZE = 224  # digests and hashes come from this square, whatever size a model sees

# What each EXIF orientation asks for.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageLike = str | os.PathLike | Image.Image | np.ndarray


class UnreadableImage(InputError):
    def __init__(self, path: object, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.cause = cause


def read_image(path: str | os.PathLike) -> Image.Image:
    """An upright, 8-bit sRGB image, as a viewer shows the file. An animation gives its first frame."""
    file = Path(path)
    too_large = f"more than the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        with file.open("rb") as stream:
            image = Image.open(stream, formats=_installed_formats())
            if image.format == "TIFF" and file.suffix.lower() in UNSUPPORTED:
                raise Image.UnidentifiedImageError  # a raw file is a TIFF, of which Pillow would read the preview
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} is {too_large}")
            values = depth.deep_values(file) if depth.is_deep(image) else None
            image.load()
            return _as_shown(image, None if values is None else depth.to_eight_bits(values, file))
    except Image.DecompressionBombError as error:
        raise UnreadableImage(path, too_large) from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(path, _why_unidentified(file)) from error
    except OSError as error:
        raise UnreadableImage(path, _why_unopened(file, error)) from error
    except (ValueError, SyntaxError, EOFError, RuntimeError) as error:  # the last is from the AVIF decoder
        raise UnreadableImage(path, str(error)) from error


def _installed_formats() -> list[str]:
    has_avif = "avif" in features.modules and features.check_module("avif")
    return [name for name in FORMATS if name != "AVIF" or has_avif]


def _why_unidentified(file: Path) -> str:
    with file.open("rb") as stream:
        start = stream.read(12)
    if not start:
        return "the file is empty"
    if start[4:] in (b"ftypavif", b"ftypavis"):
        return "an AVIF file that is damaged, or needs Pillow 11.3 or later"
    # Phones leave HEIC files under the suffix .jpg.
    name = "HEIC" if start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1") else UNSUPPORTED.get(file.suffix.lower())
    if name:
        return f"the {name} format is not supported; convert the image to PNG or JPEG"
    return f"not an image ({', '.join(FORMATS)})"


def _why_unopened(file: Path, error: OSError) -> str:
    if error.errno == errno.ELOOP:
        return "a link that leads back to itself"
    if error.errno == errno.ENOENT and file.is_symlink():
        return f"a broken link to {file.readlink()}"
    return error.strerror or str(error)


def as_image(image: ImageLike) -> Image.Image:
    """A path, a PIL image or a uint8 array [H, W], [H, W, 3] or [H, W, 4], as `read_image` would give it."""
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        if not image.mode.startswith("I"):
            return _as_shown(image, image.copy())
        name = getattr(image, "filename", "")
        return _as_shown(image, depth.to_eight_bits(np.asarray(image), Path(name) if name else None))
    array = np.asarray(image)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InputError(f"An image array must be uint8 [H, W, 3] in RGB order, not {array.dtype} {list(array.shape)}.")
    return _as_shown(Image.fromarray(array))


def _as_shown(source: Image.Image, pixels: Image.Image | None = None) -> Image.Image:
    """The source's pixels, or those given in their place, under the source's orientation and colour profile."""
    image = source if pixels is None else pixels
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed range; save the image with 8 or 16 bits")
    profile = source.info.get("icc_profile")
    turn = _turn(source)
    if turn is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        if np.asarray(layer.getchannel("A")).min() == 255:
            image = layer.convert("RGB")
        else:
            image = Image.new("RGB", layer.size, BACKGROUND)
            image.paste(layer, mask=layer)
    if profile and image.mode in ("RGB", "CMYK"):
        image = _to_srgb(image, profile)
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info = {}  # orientation and profile are spent, and must not be applied again
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also writes the EXIF data back, and fails on any odd tag in it."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return None  # viewers, too, ignore EXIF data that is broken


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in (source.profile.profile_description or ""):
            return image
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image  # viewers, too, ignore a profile that is broken or does not fit the pixels


def resized(image: Image.Image, size: int, resize: str = "square") -> Image.Image:
    """Antialiased bilinear resize to size x size. "pad" keeps the aspect ratio, between black bars."""
    if resize == "square":
        return image.resize((size, size), Image.Resampling.BILINEAR)
    width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
    canvas = Image.new(image.mode, (size, size))
    canvas.paste(image.resize((width, height), Image.Resampling.BILINEAR), ((size - width) // 2, (size - height) // 2))
    return canvas


def thumbnail(square: Image.Image) -> np.ndarray:
    """What pHash reads: the `HASH_SIZE` square in grey at 32 x 32."""
    return np.asarray(resized(square.convert("L"), 32))


def report_unreadable(causes: Mapping[Path, str], total: int, skip_bad: bool) -> None:
    """List every unreadable file at once: as an error or, with `skip_bad`, as a warning."""
    if not causes:
        return
    listed = "".join(f"\n  {file}: {cause}" for file, cause in causes.items())
    message = f"{len(causes):,} of {total:,} images cannot be read:{listed}\n"
    if len(causes) == total:
        raise InputError(f"{message}None is left.")
    if not skip_bad:
        raise InputError(f"{message}Mend or remove them, or go on without them with --skip-bad.")
    logger.warning("%sGoing on without them.", message)
