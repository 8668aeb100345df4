"""Each image is decoded once, into chunks on disk that are found again by content, wherever the data moves.

A chunk is `<name>.npy`, the pixels, `<name>.sketches`, what the copy finder needs, and `<name>.npz`, their index. The
index is written last.
"""

import hashlib
import logging
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
from PIL import Image

from weather.data import decoding, facts
from weather.data.copies.sketch import sketch
from weather.data.depth import declared_depths
from weather.data.facts import Facts
from weather.data.images import HASH_SIZE, report_unreadable, resized
from weather.runs import files as disk
from weather.runs import ranks
from weather.runs.formats import encode_arrays, read_arrays

REVISION = 3  # rises whenever a file would give other pixels, facts or sketches
PIXELS, SKETCHES = ".npy", ".sketches"
CHUNK_NAMES = "[0-9a-f]" * 16 + ".npz"  # nothing else in the folder is ours

logger = logging.getLogger(__name__)


class Pixels:
    """Cached images, read like an array: `pixels[indices]` is uint8 [n, size, size, 3]. Sketches are read so too."""

    def __init__(self, files: Sequence[Path], places: np.ndarray) -> None:
        self._files = files
        self._places = places  # [N, 2]: file and row
        self._header = cache(lambda file: _read_header(files[file]))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, indices: np.ndarray | Sequence[int]) -> np.ndarray:
        # Plain reads. Mappings would each hold a file descriptor, and among a thousand chunks be made again and again.
        places = self._places[indices].tolist()
        _, shape, dtype = self._header(places[0][0])
        rows = np.empty((len(places), *shape), dtype)
        for target, (file, row) in zip(rows.view(np.uint8).reshape(len(rows), -1), places, strict=True):
            with self._files[file].open("rb", buffering=0) as stream:
                stream.seek(self._header(file)[0] + row * len(target))
                if stream.readinto(target) != len(target):
                    raise disk.DamagedFile(self._files[file], "it is cut short")
        return rows

    def followed_by(self, other: "Pixels", indices: np.ndarray) -> "Pixels":
        places = np.concatenate([self._places, other._places[indices] + [len(self._files), 0]])
        return Pixels([*self._files, *other._files], places)


def _read_header(file: Path) -> tuple[int, tuple[int, ...], np.dtype]:
    """Where the rows start, and the shape and type of one."""
    with file.open("rb") as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        return stream.tell(), shape[1:], dtype


class _Converted(NamedTuple):
    pixels: np.ndarray
    sketch: np.ndarray
    facts: Facts


class Decoded(NamedTuple):
    readable: np.ndarray  # the indices of the files that the other fields describe, ordered by pixel digest
    facts: Facts
    file_digests: np.ndarray
    pixels: Pixels
    sketches: Pixels
    unreadable: dict[int, str]  # index -> cause


class _Index(NamedTuple):
    """A chunk's rows of pixels, and the files that are known to hold them. A moved file adds to the last two."""

    facts: Facts
    file_digests: np.ndarray
    checksums: np.ndarray
    stamps: np.ndarray
    stamped_rows: np.ndarray


def decode(files: Sequence[Path], out: Path, size: int, resize: str = "square") -> Decoded:
    """The files as pixels and facts, decoding only those that the cache under `out` lacks."""
    folder = out / "cache" / f"{size}-{resize}-{disk.digest([REVISION, declared_depths(files)])[:8]}"
    stamps = [_stamp(file) for file in files]
    missing = ranks.on_first(lambda: _missing(folder, files, stamps))
    blocks = [missing[start : start + decoding.BLOCK] for start in range(0, len(missing), decoding.BLOCK)]
    mine = [i for block in ranks.deal(blocks) for i in block]

    def convert(image: Image.Image) -> _Converted:
        square = resized(image, HASH_SIZE)
        seen_by_model = square if (size, resize) == (HASH_SIZE, "square") else resized(image, size, resize)
        return _Converted(np.asarray(seen_by_model), sketch(square), facts.measure(image, square))

    unreadable: dict[int, str] = {}
    for block in decoding.decode_blocks([files[i] for i in mine], convert, "Decoding"):
        unreadable |= {mine[place]: cause for place, cause in block.unreadable.items()}
        if block.decoded:
            indices = [mine[place] for place in block.decoded]
            _write_chunk(folder, [files[i] for i in indices], [stamps[i] for i in indices], [*block.decoded.values()])
    unreadable = {i: cause for of_rank in ranks.gather(unreadable) for i, cause in of_rank.items()}
    if len(unreadable) == len(files):
        report_unreadable({files[i]: cause for i, cause in unreadable.items()}, len(files), skip_bad=False)
    return _collect(folder, stamps, unreadable)


def _collect(folder: Path, stamps: Sequence[bytes], unreadable: dict[int, str]) -> Decoded:
    chunks = sorted(folder.glob(CHUNK_NAMES))
    indexes = [_read_index(chunk) for chunk in chunks]
    place_of = {
        stamp: (chunk, row)
        for chunk, index in enumerate(indexes)
        for stamp, row in zip(index.stamps.tolist(), index.stamped_rows.tolist(), strict=True)
    }
    readable = np.array([i for i in range(len(stamps)) if i not in unreadable])
    places = np.array([place_of[stamps[i]] for i in readable])
    first_rows = np.cumsum([0, *(len(index.checksums) for index in indexes)])
    rows = first_rows[places[:, 0]] + places[:, 1]
    cached = facts.concatenate([index.facts for index in indexes])
    file_digests = np.concatenate([index.file_digests for index in indexes])
    order = np.argsort(cached.rgb_digest[rows], kind="stable")
    rows = rows[order]
    pixels = Pixels([chunk.with_suffix(PIXELS) for chunk in chunks], places[order])
    sketches = Pixels([chunk.with_suffix(SKETCHES) for chunk in chunks], places[order])
    return Decoded(readable[order], cached.take(rows), file_digests[rows], pixels, sketches, unreadable)


def _stamp(file: Path) -> bytes:
    try:
        return disk.digest([file.name, *disk.stamp(file)])[:32].encode()
    except OSError:
        return b""  # decoding will name the cause


def _content(file: Path) -> bytes:
    try:
        return disk.file_digest(file).encode() if file.is_file() else b""
    except OSError:
        return b""


def _write_chunk(folder: Path, files: list[Path], stamps: list[bytes], rows: list[_Converted]) -> None:
    pixels, sketches = np.stack([row.pixels for row in rows]), np.stack([row.sketch for row in rows])
    with ranks.threads() as pool:
        file_digests = np.array(list(pool.map(_content, files)))
    index = _Index(
        facts=facts.concatenate([row.facts for row in rows]),
        file_digests=file_digests,
        checksums=_checksums(pixels, sketches),
        stamps=np.array(stamps),
        stamped_rows=np.arange(len(rows)),
    )
    chunk = folder / f"{hashlib.sha256(b''.join(stamps)).hexdigest()[:16]}.npz"
    for suffix, array in ((PIXELS, pixels), (SKETCHES, sketches)):
        with disk.atomic(chunk.with_suffix(suffix)) as partial, partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
            file.write(array.data)  # `np.save` would not say that the disk is full
    _write_index(chunk, index)


def _checksums(pixels: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(a.tobytes() + b.tobytes()) for a, b in zip(pixels, sketches, strict=True)])


def _write_index(chunk: Path, index: _Index) -> None:
    columns = index._asdict()
    with disk.atomic(chunk) as partial:
        partial.write_bytes(encode_arrays(columns.pop("facts")._asdict() | columns))


def _read_index(chunk: Path) -> _Index:
    columns = read_arrays(chunk)
    return _Index(Facts(*(columns.pop(name) for name in Facts._fields)), **columns)


def _missing(folder: Path, files: Sequence[Path], stamps: Sequence[bytes]) -> list[int]:
    """The files to decode. Damaged chunks are dropped, and files that were only moved or copied are stamped anew."""
    disk.remove_partials(folder)
    with ranks.threads() as pool:
        chunks = sorted(folder.glob(CHUNK_NAMES))
        intact = {chunk: index for chunk, index in zip(chunks, pool.map(_intact_index, chunks), strict=True) if index}
        known = {stamp for index in intact.values() for stamp in index.stamps.tolist()}
        unknown = [i for i, stamp in enumerate(stamps) if stamp not in known]
        if not intact:
            return unknown
        with_content: dict[bytes, list[int]] = {}
        for i, content in zip(unknown, pool.map(_content, [files[i] for i in unknown]), strict=True):
            with_content.setdefault(content, []).append(i)
    for chunk, index in intact.items():
        moved = {i: row for row, content in enumerate(index.file_digests) for i in with_content.pop(content, [])}
        if moved:
            all_stamps = np.append(index.stamps, [stamps[i] for i in moved])
            all_rows = np.append(index.stamped_rows, list(moved.values()))
            _write_index(chunk, index._replace(stamps=all_stamps, stamped_rows=all_rows))
    return sorted(i for indices in with_content.values() for i in indices)


def _intact_index(chunk: Path) -> _Index | None:
    """A damaged chunk is deleted."""
    try:
        index = _read_index(chunk)
        pixels, sketches = (np.load(chunk.with_suffix(suffix), mmap_mode="r") for suffix in (PIXELS, SKETCHES))
        if np.array_equal(_checksums(pixels, sketches), index.checksums):
            return index
    except (FileNotFoundError, ValueError, EOFError, KeyError, SyntaxError, TokenError):
        pass  # NumPy raises any of these on a damaged header
    logger.warning("The cache file %s is damaged; its images are decoded again.", chunk.with_suffix(PIXELS))
    chunk.unlink()
    for suffix in (PIXELS, SKETCHES):
        chunk.with_suffix(suffix).unlink(missing_ok=True)
    return None
