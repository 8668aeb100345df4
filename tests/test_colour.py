"""The colour statistics against direct NumPy."""

import numpy as np
import pytest

from weather.data.colour import colour_statistics


def direct_statistics(pixels):
    rgb = pixels.reshape(-1, 3).astype(np.int64)
    luma = rgb @ [2126, 7152, 722] / 2_550_000  # one rounding, so a value on a bin's edge stays on it
    statistics = []
    for values in (*(rgb.T / 255), luma):
        statistics += [values.mean(), values.std(), *np.quantile(values, [0.1, 0.25, 0.5, 0.75, 0.9])]
        statistics += list(np.histogram(values, bins=16, range=(0, 1))[0] / len(values))
    return np.array(statistics)


def assert_matches_numpy(pixels):
    np.testing.assert_allclose(colour_statistics(pixels), direct_statistics(pixels), rtol=0, atol=1e-12, strict=True)


@pytest.mark.parametrize("size", [(1, 1), (1, 2), (3, 7), (11, 1), (224, 224)])
@pytest.mark.parametrize("levels", [range(256), range(8), [0, 255], [15, 16, 239, 240], [0], [255]])
def test_matches_numpy(size, levels):
    assert_matches_numpy(np.random.default_rng(0).choice(levels, (*size, 3)).astype(np.uint8))


def test_luma_on_a_bin_edge_goes_to_the_upper_bin():
    colours = np.mgrid[:256, :256, :16].reshape(3, -1).T
    on_an_edge = colours[colours @ [2126, 7152, 722] % (2_550_000 // 16) == 0]
    assert len(on_an_edge) > 1
    assert_matches_numpy(on_an_edge[None].astype(np.uint8))


def test_order_is_red_green_blue_luma():
    statistics = colour_statistics(np.full((2, 2, 3), (255, 0, 51), dtype=np.uint8))
    np.testing.assert_allclose(statistics[[0, 23, 46, 69]], [1, 0, 0.2, 0.2126 + 0.2 * 0.0722])
    assert statistics[7:23].tolist() == [0] * 15 + [1]


def test_read_only_views_work():
    pixels = np.random.default_rng(1).integers(0, 256, (3, 20, 30), dtype=np.uint8)
    pixels.flags.writeable = False
    assert_matches_numpy(pixels.transpose(1, 2, 0)[::2, ::-1])


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="uint8, not float64"):
        colour_statistics(np.zeros((4, 4, 3)))
    for shape in [(4, 3), (4, 4, 4), (0, 4, 3), (1, 4, 4, 3)]:
        with pytest.raises(ValueError, match=r"\[H, W, 3\]"):
            colour_statistics(np.zeros(shape, np.uint8))
