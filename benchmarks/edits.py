"""Generated scenes, and the edits by which people and augmentation tools make a copy of one."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

Edit = Callable[[Image.Image, np.random.Generator], Image.Image]


def shapes(seed: int, size: tuple[int, int] = (160, 120)) -> Image.Image:
    """A heap of discs and boxes of all sizes, which has the edges and corners of a photo. No two are related."""
    rng = np.random.default_rng(seed)
    count = size[0] * size[1] // 80
    centres = rng.random((count, 2)) * size
    radii = np.sort(2.5 / rng.uniform(0.06, 1, count))[::-1, None] * rng.uniform(0.6, 1.4, (count, 2))
    boxes, colours = np.hstack([centres - radii, centres + radii]), rng.integers(0, 256, (count, 3))
    image = Image.new("RGB", size, "grey")
    draw = ImageDraw.Draw(image)
    for box, (red, green, blue) in zip(boxes.tolist(), colours.tolist(), strict=True):
        (draw.ellipse if red % 2 else draw.rectangle)(box, fill=(red, green, blue))
    return image


def pan(frames: int, step: int = 12, seed: int = 0) -> list[Image.Image]:
    """A camera that travels `step` pixels a frame along a wall of shapes, which grows lighter and darker."""
    wall = np.asarray(shapes(seed, (160 + frames * step, 120)), dtype=float)
    light = 60 * np.sin(np.arange(wall.shape[1]) / 90)[:, None]
    lit = Image.fromarray((0.5 * wall + 64 + light).astype(np.uint8))
    return [lit.crop((k * step, 0, k * step + 160, 120)) for k in range(frames)]


def fixed_camera(frames: int, drift: float = 0) -> list[Image.Image]:
    """One view under noise, whose brightness rises by `drift` a frame."""
    view, rng = 0.5 * np.asarray(shapes(1), dtype=float) + 10, np.random.default_rng(0)
    return [Image.fromarray((view + drift * k + rng.normal(0, 2, view.shape)).astype(np.uint8)) for k in range(frames)]


def crop(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Each side is cut to between 70% and 90%, anywhere in the picture."""
    width, height = (round(side * rng.uniform(0.7, 0.9)) for side in image.size)
    left, top = int(rng.integers(image.width - width + 1)), int(rng.integers(image.height - height + 1))
    return image.crop((left, top, left + width, top + height))


def corner(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """The hardest crop: 70% of each side, in a corner."""
    width, height = (round(side * 0.7) for side in image.size)
    left, top = int(rng.choice([0, image.width - width])), int(rng.choice([0, image.height - height]))
    return image.crop((left, top, left + width, top + height))


def turn(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    degrees = rng.choice([-10, -7, -3, 3, 7, 10])
    return image.rotate(degrees, Image.Resampling.BILINEAR, expand=rng.random() < 0.3)


def flip(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """One of the seven flips and quarter turns."""
    return image.transpose(Image.Transpose(rng.integers(7)))


def bars(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    side = max(image.size)
    size = (side, side) if rng.random() < 0.5 else (round(image.width * 1.3), image.height)
    return ImageOps.pad(image, size, color=str(rng.choice(["black", "white", "grey"])))


def caption(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """The same words on every image, over the picture or on a band that hides its foot."""
    image = image.copy()
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(max(8, image.height // 9))
    if rng.random() < 0.5:
        draw.rectangle((0, image.height * 0.82, image.width, image.height), fill="black")
    words = "BREAKING: storm warning 14:05"
    draw.text((6, image.height * 0.84), words, fill="white", font=font, stroke_width=1, stroke_fill="black")
    return image


def brightness(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(rng.choice([0.6, 0.75, 1.25, 1.4]))


def colour(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Saturation, contrast and gamma together."""
    image = ImageEnhance.Color(image).enhance(rng.uniform(0, 2))
    image = ImageEnhance.Contrast(image).enhance(rng.uniform(0.7, 1.3))
    gamma = rng.uniform(0.7, 1.4)
    return image.point(lambda level: round(255 * (level / 255) ** gamma))


def combined(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Mirrored, cropped, stretched to a square, turned and brightened."""
    square = crop(ImageOps.mirror(image), rng).resize((256, 256))
    return brightness(turn(square, rng), rng)


EDITS: dict[str, Edit] = {
    edit.__name__: edit for edit in (crop, corner, turn, flip, bars, caption, brightness, colour, combined)
}


def edited(image: Image.Image, edit: Edit, rng: np.random.Generator) -> Image.Image:
    """The edit, saved as a JPEG and opened again."""
    file = io.BytesIO()
    edit(image, rng).save(file, "JPEG", quality=80)
    return Image.open(file).convert("RGB")
