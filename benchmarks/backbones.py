"""IG on the other backbones and at other sizes, where the aim is never to be the slower."""

from collections.abc import Iterator

from benchmarks.explaining import ig_row
from benchmarks.harness import Row
from weather.config import BACKBONES


def rows() -> Iterator[Row]:
    yield ig_row("resnet18", 64, 256, 1, (16, 64), 2)
    yield ig_row("resnet18", 300, 32, 1, (2, 4), 2)
    for arch in list(BACKBONES)[1:]:
        yield ig_row(arch, 128, 64, 1, (4, 8, 16), 2)
