"""From Full-HD PNGs to the cache, hashes and statistics, against decoding and nothing else."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Row
from benchmarks.inputs import image_folder, scratch
from weather.data.cache import Decoded, decode
from weather.runs import ranks


def rows() -> Iterator[Row]:
    files = sorted(image_folder(80, 1920, 1080, ".png").glob("*/*"))

    def bare(file: Path) -> None:
        with Image.open(file) as image:
            image.load()

    def floor() -> None:
        with ranks.threads() as pool:
            list(pool.map(bare, files))

    def same(decoded: Decoded, _: None) -> bool:
        with Image.open(files[decoded.readable[0]]) as image:
            expected = image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
        return np.array_equal(decoded.pixels[[0]][0], expected)

    name = "80 Full-HD PNGs to cache, hashes and statistics"
    yield Row(name, "Bare Pillow on every core", lambda: decode(files, scratch(), 224), floor, same)
