"""The parts of a picture in which a shortcut is sought. None covers more than a seventh of it."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from weather.config import CELLS

BORDER = 1 / 28  # of each side: the border then has about the area of a strip


@dataclass(frozen=True)
class Part:
    """A box, as shares of the picture's sides; for the border, all that lies outside it; for a mark, its outline."""

    left: float
    top: float
    right: float
    bottom: float
    is_border: bool = False
    outline: tuple[tuple[float, float], ...] = ()  # x and y

    def mask(self, height: int, width: int) -> Tensor:
        if self.outline:
            image = Image.new("1", (width, height))
            ImageDraw.Draw(image).polygon(self._corners(image), fill=1)
            return torch.from_numpy(np.array(image))
        inside = torch.zeros(height, width, dtype=torch.bool)
        rows = slice(round(self.top * height), round(self.bottom * height))
        inside[rows, round(self.left * width) : round(self.right * width)] = True
        return ~inside if self.is_border else inside

    def overlaps(self, other: "Part") -> bool:
        side = round(2 / BORDER)
        return bool((self.mask(side, side) & other.mask(side, side)).any())

    @property
    def is_block(self) -> bool:
        return max(self.right - self.left, self.bottom - self.top) < 0.7

    @property
    def is_inner(self) -> bool:
        """Whether it lies off the edges, along which a mark may run on. A strip across the picture must touch two."""
        clear_of_sides = (self.left > 0) == (self.right < 1)
        return not self.is_border and self.top > 0 and self.bottom < 1 and clear_of_sides

    def outlined(self, pixels: np.ndarray) -> np.ndarray:
        image = Image.fromarray(pixels)
        ImageDraw.Draw(image).polygon(self._corners(image), outline="magenta")
        return np.asarray(image)

    def describe(self) -> str:
        if self.is_border:
            return "the border"
        row = ("top", "middle", "bottom")[min(2, int(1.5 * (self.top + self.bottom)))]
        column = ("left", "centre", "right")[min(2, int(1.5 * (self.left + self.right)))]
        if self.is_block:
            place = "centre" if (row, column) == ("middle", "centre") else f"{row} {column}"
            return f"{'a mark' if self.outline else 'a block'} at the {place}"
        way = f"across the {row}" if self.right - self.left > self.bottom - self.top else f"down the {column}"
        return f"{'a mark' if self.outline else 'a strip'} {way}"

    def _corners(self, image: Image.Image) -> list[tuple[int, int]]:
        box = (self.left, self.top), (self.right, self.top), (self.right, self.bottom), (self.left, self.bottom)
        return [(round(x * (image.width - 1)), round(y * (image.height - 1))) for x, y in self.outline or box]


def _cells(column: int, row: int, across: int, down: int) -> Part:
    return Part(column / CELLS, row / CELLS, (column + across) / CELLS, (row + down) / CELLS)


PARTS = [
    *(_cells(column, row, 2, 2) for row in range(CELLS - 1) for column in range(CELLS - 1)),
    *(_cells(0, row, CELLS, 1) for row in range(CELLS)),
    *(_cells(column, 0, 1, CELLS) for column in (0, CELLS - 1)),
    Part(BORDER, BORDER, 1 - BORDER, 1 - BORDER, is_border=True),
]
