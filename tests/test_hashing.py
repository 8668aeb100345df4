"""pHash against SciPy's DCT, and grouping against a comparison of all pairs."""

import subprocess
import sys

import _weather_native
import numpy as np
import pytest
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from weather.data.hashing import components, phash
from weather.errors import InputError


def scipy_phash(thumbnail):
    low = dctn(thumbnail.astype(np.float64), norm="ortho")[:8, :8].ravel()
    return int("".join("1" if bit else "0" for bit in low - np.median(low) > 1e-7), 2)


def brute_force_components(hashes, radius):
    near = [np.flatnonzero(np.bitwise_count(hashes[:index] ^ value) <= radius) for index, value in enumerate(hashes)]
    rows, columns = np.repeat(np.arange(len(hashes)), [len(row) for row in near]), np.concatenate(near)
    graph = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(len(hashes),) * 2)
    labels = connected_components(graph, directed=False)[1]
    return np.unique(labels, return_index=True)[1][labels]


def uniform(rng, count):
    return rng.integers(0, 2**64, count, dtype=np.uint64)


def flips(rng, count, bits):
    """Masks with exactly `bits` bits set."""
    chosen = rng.random((count, 64)).argsort(axis=1)[:, :bits].astype(np.uint64)
    return np.bitwise_or.reduce(np.uint64(1) << chosen, axis=1)


def pairs_at_the_limit(rng, count, radius):
    """Isolated pairs exactly at the radius and just beyond it: no other path makes up for a missed link."""
    first, quarter = uniform(rng, count // 2), count // 4
    return np.r_[first, first ^ np.r_[flips(rng, quarter, radius), flips(rng, quarter, radius + 1)]]


def dense_core_with_strays(rng, count, radius):
    core = uniform(rng, count // 2) & np.uint64(0xFFF0)
    return np.r_[core, rng.choice(core, count // 2) ^ (flips(rng, count // 2, radius) & ~np.uint64(0xF))]


SHAPES = {
    "pairs": pairs_at_the_limit,
    "core": dense_core_with_strays,
    "chains": lambda rng, n, r: np.bitwise_xor.accumulate(flips(rng, n, r) ^ flips(rng, n, 1) * (rng.random(n) < 0.02)),
    "clusters": lambda rng, n, r: rng.choice(uniform(rng, 12), n) ^ flips(rng, n, r // 2 + 2),
    "repeats": lambda rng, n, r: rng.choice(pairs_at_the_limit(rng, n // 4, r), n),
    "skewed": lambda rng, n, r: uniform(rng, n) & uniform(rng, n) & uniform(rng, n),
    "constant bits": lambda rng, n, r: uniform(rng, n) & flips(rng, 1, 20 + 3 * r),
    "copied bits": lambda rng, n, r: (uniform(rng, n) >> np.uint64(32)) * np.uint64(2**32 + 1),
    "mixed widths": lambda rng, n, r: uniform(rng, n) >> rng.integers(0, 50, n, dtype=np.uint64),
}


def test_known_hashes():
    y, x = np.mgrid[:32, :32]
    pattern = (2 * x**2 + 7 * y**2 + 3 * x * y + 11 * x) % 256
    hashes = phash(np.array([pattern, 0 * x, np.where(y < 16, 200, 50)], dtype=np.uint8))
    assert hashes.dtype == np.uint64
    assert hashes.tolist() == [0xCB59935223A595AB, 0, 0x8080000000800000]


def test_every_flat_grey_sets_only_the_dc_bit():
    greys = np.broadcast_to(np.arange(1, 256, dtype=np.uint8)[:, None, None], (255, 32, 32))
    assert set(phash(greys).tolist()) == {1 << 63}


def test_phash_matches_scipy():
    noise = np.random.default_rng(0).integers(0, 256, (101, 32, 32), dtype=np.uint8)
    with_tied_coefficients = [np.maximum(noise, noise[:, ::-1]), noise[:, :1].repeat(32, axis=1)]
    thumbnails = np.concatenate([noise, noise // 128 * 255, noise // 255, np.sort(noise), *with_tied_coefficients])
    expected = [scipy_phash(thumbnail) for thumbnail in thumbnails]
    assert phash(thumbnails).tolist() == expected
    for threads in (1, 5):
        assert _weather_native.phash(thumbnails, threads).tolist() == expected


def test_grouping_is_transitive_and_stops_at_the_radius():
    assert components([0x00, 0xFF, 0x0F]).tolist() == [0, 0, 0]
    assert components([0x00, 0xFF]).tolist() == [0, 1]
    assert components([0x00, 0x1F]).tolist() == [0, 1]


@pytest.mark.parametrize("radius", [0, 1, 2, 4, 7, 10])
@pytest.mark.parametrize("shape", SHAPES)
def test_grouping_matches_brute_force(shape, radius):
    rng = np.random.default_rng(radius)
    hashes = rng.permutation(SHAPES[shape](rng, 2400, radius))
    np.testing.assert_array_equal(components(hashes, radius), brute_force_components(hashes, radius))


def test_every_radius_matches_brute_force():
    rng = np.random.default_rng(0)
    for radius in range(65):
        for count in (4, 60, 300):
            hashes = pairs_at_the_limit(rng, count, radius)
            np.testing.assert_array_equal(components(hashes, radius), brute_force_components(hashes, radius))
    assert components([0, 2**64 - 1], 63).tolist() == [0, 1]
    assert components([0, 2**64 - 1], 64).tolist() == [0, 0]


@pytest.mark.parametrize("shape", ["core", "skewed", "mixed widths"])
def test_threads_do_not_change_the_groups(shape):
    rng = np.random.default_rng(1)
    hashes = rng.permutation(SHAPES[shape](rng, 14_000, 3))
    expected = components(hashes, 3) if shape == "core" else brute_force_components(hashes, 3)
    for threads in (1, 2, 7):
        np.testing.assert_array_equal(_weather_native.components(hashes, 3, threads), expected)


def test_large_input_finds_every_planted_pair():
    hashes = pairs_at_the_limit(np.random.default_rng(2), 200_000, 4)
    expected = np.arange(200_000)
    expected[100_000:150_000] -= 100_000
    np.testing.assert_array_equal(components(hashes), expected)


def test_one_huge_group_is_not_quadratic():
    assert not components(np.full(1_000_000, 7, dtype=np.uint64)).any()
    rng = np.random.default_rng(3)
    chain = np.bitwise_xor.accumulate(np.uint64(1) << rng.integers(0, 64, 200_000, dtype=np.uint64))
    assert not components(rng.permutation(chain)).any()


def test_views_lists_and_empty_input():
    rng = np.random.default_rng(4)
    view = rng.integers(0, 256, (6, 32, 64), dtype=np.uint8)[::-2, :, ::2].transpose(0, 2, 1)
    assert phash(view).tolist() == [scipy_phash(thumbnail) for thumbnail in view]
    hashes = pairs_at_the_limit(rng, 200, 4)[::-2]
    for given in (hashes, hashes.tolist(), tuple(hashes)):
        np.testing.assert_array_equal(components(given), brute_force_components(hashes, 4), strict=True)
    assert components([2**63 + 1, 1, 2**63], np.int64(0)).tolist() == [0, 1, 2]
    assert phash(np.empty((0, 32, 32), np.uint8)).shape == components([]).shape == (0,)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (phash, [np.zeros((1, 32, 32))], TypeError, "uint8, not float64"),
        (phash, [np.zeros((32, 32), np.uint8)], ValueError, r"\[N, 32, 32\], not \[32, 32\]"),
        (components, [np.zeros(3, np.int64)], TypeError, "not int64"),
        (components, [np.zeros((3, 1), np.uint64)], ValueError, r"\[N\], not \[3, 1\]"),
        (components, [[1.0]], TypeError, "not float"),
        (components, [[-1]], ValueError, "not -1"),
        (components, [[2**64]], ValueError, "from 0 to 2"),
        (components, [[1], -1], ValueError, "radius"),
        (components, [[1], 65], ValueError, "radius"),
        (components, [[1], 4.0], TypeError, "radius"),
        (components, [[1], True], TypeError, "radius"),
        (_weather_native.components, [np.zeros(3, np.uint32), 4, 1], TypeError, "incompatible"),
    ],
)
def test_bad_input_is_named(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


def test_missing_extension_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "_weather_native", None)
    with pytest.raises(InputError, match="build_ext --inplace"):
        components([1])


def test_import_needs_neither_torch_nor_the_extension():
    code = "import sys; sys.modules.update(torch=None, _weather_native=None); import weather.data.hashing"
    subprocess.run([sys.executable, "-c", code], check=True)
