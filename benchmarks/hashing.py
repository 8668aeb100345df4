"""pHash against ImageHash, and grouping against faiss range search with SciPy's connected components."""

from collections.abc import Iterator

import faiss
import imagehash
import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from benchmarks.harness import Row
from weather.data.hashing import components, phash

FLAT = 0  # in place of a number of hash tables: faiss's exhaustive index


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)

    def uniform(count: int) -> np.ndarray:
        return rng.integers(0, 2**64, count, dtype=np.uint64)

    def flips(count: int, most: int) -> np.ndarray:
        return np.bitwise_xor.reduce(np.uint64(1) << rng.integers(0, 64, (most, count), dtype=np.uint64))

    def with_near_duplicates(count: int, radius: int = 4) -> np.ndarray:
        copies = count // 20
        originals = uniform(count - copies)
        return rng.permutation(np.r_[originals, originals[:copies] ^ flips(copies, radius)])

    yield phash_row(rng.integers(0, 256, (5_000, 32, 32), dtype=np.uint8))

    # Each row gives faiss the index that is fastest on its data.
    yield grouping_row("hashes", with_near_duplicates(34_420), tables=5)
    yield grouping_row("hashes", with_near_duplicates(1_000_000), tables=3, repeats=1)
    yield grouping_row("hashes", with_near_duplicates(200), tables=FLAT)
    yield grouping_row("hashes", with_near_duplicates(34_420, 7), tables=4, radius=7)
    yield grouping_row("hashes", with_near_duplicates(34_420, 10), tables=FLAT, radius=10)
    yield grouping_row("identical hashes", uniform(1).repeat(1_000_000), tables=FLAT, deduplicate=True)

    chain = rng.permutation(np.bitwise_xor.accumulate(flips(100_000, 4)))
    yield grouping_row("hashes in one chain", chain, tables=3)
    skewed = uniform(30_000) & uniform(30_000) & uniform(30_000)
    yield grouping_row("hashes with skewed bits", skewed, tables=FLAT)
    yield grouping_row("hashes with 32 constant bits", uniform(30_000) >> np.uint64(32), tables=FLAT)
    frames = uniform(100).repeat(300) ^ flips(30_000, 3)
    yield grouping_row("hashes in 100 dense clusters", frames, tables=FLAT)


def phash_row(thumbnails: np.ndarray) -> Row:
    images = [Image.fromarray(thumbnail) for thumbnail in thumbnails]
    return Row(
        name=f"pHash, {len(thumbnails):,} thumbnails",
        peer_name="ImageHash",
        ours=lambda: phash(thumbnails),
        peer=lambda: [imagehash.phash(image) for image in images],
        # ImageHash's DCT is unnormalised, so its bits differ from the paper's.
        same=lambda ours, _: np.array_equal(ours, scipy_phash(thumbnails)),
    )


def scipy_phash(thumbnails: np.ndarray) -> np.ndarray:
    low = dctn(thumbnails.astype(np.float64), axes=(1, 2), norm="ortho")[:, :8, :8].reshape(-1, 64)
    return np.packbits(low - np.median(low, axis=1, keepdims=True) > 1e-7, axis=1).view(">u8").ravel()


def grouping_row(
    what: str,
    hashes: np.ndarray,
    *,
    tables: int,
    radius: int = 4,
    repeats: int = 3,
    deduplicate: bool = False,
) -> Row:
    def peer() -> np.ndarray:
        if not deduplicate:
            return faiss_labels(hashes, radius, tables)
        distinct, positions = np.unique(hashes, return_inverse=True)  # or faiss would list every pair of copies
        return faiss_labels(distinct, radius, tables)[positions]

    return Row(
        name=f"Grouping {len(hashes):,} {what}, radius {radius}",
        peer_name=f"faiss {'flat' if tables == FLAT else 'multi-hash'} + SciPy",
        ours=lambda: components(hashes, radius),
        peer=peer,
        same=lambda ours, labels: np.array_equal(ours, np.unique(labels, return_index=True)[1][labels]),
        repeats=repeats,
    )


def faiss_labels(hashes: np.ndarray, radius: int, tables: int) -> np.ndarray:
    codes = hashes.view(np.uint8).reshape(-1, 8)
    if tables == FLAT:
        index = faiss.IndexBinaryFlat(64)
    else:
        index = faiss.IndexBinaryMultiHash(64, tables, 64 // tables)
        index.nflip = radius // tables  # the fewest that miss no pair
    index.add(codes)
    starts, _, neighbours = index.range_search(codes, radius + 1)  # faiss's bound is exclusive
    graph = csr_array((np.ones(len(neighbours)), neighbours, starts.astype(np.int64)), shape=(len(hashes),) * 2)
    return connected_components(graph, connection="strong")[1]  # the graph is symmetric; this saves a transpose
