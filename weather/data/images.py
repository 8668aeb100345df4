"""The one image decoder, used for hashing, training and explaining alike."""

import io
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from weather.errors import InputError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # tried whatever the suffix says
MAX_PIXELS = 80_000_000
BACKGROUND = (255, 255, 255)  # shows through transparency
HASH_SIZE = 224  # digests and hashes come from this square, whatever size a model sees

ImageLike = str | os.PathLike | Image.Image | np.ndarray

# Images of that size are refused here, with a message of our own.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(InputError):
    def __init__(self, path: object, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.cause = cause


def read_image(path: str | os.PathLike) -> Image.Image:
    """An upright, 8-bit sRGB image, as a viewer shows the file. An animation gives its first frame."""
    too_large = f"more than the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        with Path(path).open("rb") as file:
            image = Image.open(file, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} is {too_large}")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except Image.DecompressionBombError as error:
        raise UnreadableImage(path, too_large) from error
    except Image.UnidentifiedImageError as error:
        cause = f"not an image ({', '.join(FORMATS)})" if Path(path).stat().st_size else "the file is empty"
        raise UnreadableImage(path, cause) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error)) from error


def as_image(image: ImageLike) -> Image.Image:
    """A path, a PIL image or a uint8 array [H, W], [H, W, 3] or [H, W, 4], as `read_image` would give it."""
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        return _to_rgb(ImageOps.exif_transpose(image))
    array = np.asarray(image)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InputError(f"An image array must be uint8 [H, W, 3] in RGB order, not {array.dtype} {list(array.shape)}.")
    return _to_rgb(Image.fromarray(array))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise InputError("floating-point pixels have no fixed range; save the image with 8 or 16 bits")
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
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
    """List every unreadable file at once: as an error or, with `skip_bad`, on standard error."""
    if not causes:
        return
    listed = "".join(f"\n  {file}: {cause}" for file, cause in causes.items())
    message = f"{len(causes):,} of {total:,} images cannot be read:{listed}\n"
    if len(causes) == total:
        raise InputError(f"{message}None is left.")
    if not skip_bad:
        raise InputError(f"{message}Mend or remove them, or go on without them with --skip-bad.")
    print(f"{message}Going on without them.", file=sys.stderr)
