"""The 92 colour statistics against direct NumPy."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Row
from weather.data.colour import colour_statistics

SIZE = 224


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    sky_to_ground = np.linspace(rng.uniform(120, 230, (50, 1, 3)), rng.uniform(20, 120, (50, 1, 3)), SIZE, axis=1)
    images = (sky_to_ground + rng.normal(0, 12, (50, SIZE, SIZE, 3))).clip(0, 255).astype(np.uint8)
    yield Row(
        name=f"Colour statistics, {len(images)} images at {SIZE} px",
        peer_name="Direct NumPy",
        ours=lambda: np.array([colour_statistics(image) for image in images]),
        peer=lambda: np.array([direct_statistics(image) for image in images]),
        same=lambda ours, peer: np.allclose(ours, peer, rtol=0, atol=1e-12),
    )


def direct_statistics(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = np.ascontiguousarray(pixels.reshape(-1, 3).T, dtype=np.float64)
    luma = (2126 * red + 7152 * green + 722 * blue) / 2_550_000  # one rounding, so a value on a bin's edge stays on it
    statistics = []
    for values in (red / 255, green / 255, blue / 255, luma):
        statistics += [values.mean(), values.std(), *np.quantile(values, [0.1, 0.25, 0.5, 0.75, 0.9])]
        statistics += list(np.histogram(values, bins=16, range=(0, 1))[0] / len(values))
    return np.array(statistics)
