"""Marks that can give a class away. Each is drawn on an RGBA layer, and covers at most a tenth of the picture."""

from collections.abc import Callable
from random import Random

from PIL import Image, ImageDraw

Mark = Callable[[ImageDraw.ImageDraw, int, int, Random], None]  # on a layer of this width and height


def timestamp(left: float, top: float, colour: str) -> Mark:
    def draw(layer: ImageDraw.ImageDraw, width: int, height: int, rng: Random) -> None:
        text = f"{rng.randrange(1, 29):02}-{rng.randrange(1, 13):02} {rng.randrange(24):02}:{rng.randrange(60):02}"
        layer.text(
            (left * width, top * height), text, colour, font_size=0.07 * width, stroke_width=1, stroke_fill="black"
        )

    return draw


def logo(left: float, top: float, side: float, opacity: float) -> Mark:
    def draw(layer: ImageDraw.ImageDraw, width: int, height: int, _: Random) -> None:
        x, y, across, down = left * width, top * height, side * width, side * height
        alpha = round(255 * opacity)
        layer.ellipse((x, y, x + across, y + down), (230, 40, 40, alpha))
        corners = [
            (x + 0.3 * across, y + 0.2 * down),
            (x + 0.3 * across, y + 0.8 * down),
            (x + 0.85 * across, y + down / 2),
        ]
        layer.polygon(corners, (255, 255, 255, alpha))

    return draw


def border(thickness: float, colour: str) -> Mark:
    def draw(layer: ImageDraw.ImageDraw, width: int, height: int, _: Random) -> None:
        x, y = thickness * width, thickness * height
        layer.rectangle((0, 0, width, height), colour)
        layer.rectangle((x, y, width - 1 - x, height - 1 - y), (0, 0, 0, 0))

    return draw


def bonnet(colour: str) -> Mark:
    def draw(layer: ImageDraw.ImageDraw, width: int, height: int, _: Random) -> None:
        layer.ellipse((0.05 * width, 0.865 * height, 0.95 * width, 1.135 * height), colour)

    return draw


def layer_of(mark: Mark, size: tuple[int, int], seed: str) -> Image.Image:
    layer = Image.new("RGBA", size)
    mark(ImageDraw.Draw(layer), *size, Random(seed))
    return layer


def marked(image: Image.Image, mark: Mark, seed: str) -> Image.Image:
    return Image.alpha_composite(image.convert("RGBA"), layer_of(mark, image.size, seed)).convert("RGB")
