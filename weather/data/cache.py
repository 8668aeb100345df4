"""Each image is decoded once, into memory-mapped chunks that are found again by content, wherever the data moves.

A chunk is `<name>.npy`, the pixels, and `<name>.npz`, the facts about each image. The facts are written last.
"""

import hashlib
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from weather.data.colour import colour_statistics
from weather.data.hashing import phash
from weather.data.images import HASH_SIZE, UnreadableImage, read_image, resized, thumbnail
from weather.runs import ranks
from weather.runs.files import Arrays, atomic, digest, read_arrays, write_arrays

CHUNK = 256


class Pixels:
    """Cached images, read like an array: `pixels[indices]` is uint8 [n, size, size, 3]."""

    def __init__(self, chunks: Sequence[Path], places: np.ndarray) -> None:
        self._places = places  # [N, 2]: chunk and row
        # Every mapping holds a file descriptor, and a process may have few.
        self._mapped = lru_cache(128)(lambda chunk: np.load(chunks[chunk].with_suffix(".npy"), mmap_mode="r"))

    def __getitem__(self, indices: Any) -> np.ndarray:
        return np.stack([self._mapped(chunk)[row] for chunk, row in self._places[indices].tolist()])


class Decoded(NamedTuple):
    readable: np.ndarray  # the indices of the files that the other fields describe, ordered by pixel digest
    facts: Arrays  # file_digest, rgb_digest, phash, mirrored_phash and colour, one row an image
    pixels: Pixels
    failures: dict[int, str]  # index -> cause


def decode(files: Sequence[Path], out: Path, size: int, resize: str = "square") -> Decoded:
    """The files as pixels and facts, decoding only those that the cache under `out` lacks."""
    folder = out / "cache" / f"{size}-{resize}"
    stamps = [_stamp(file) for file in files]
    missing = ranks.on_first(lambda: _missing(folder, files, stamps))
    failures: dict[int, str] = {}
    with ranks.threads() as pool, ranks.progress("Decoding", len(files), "image", len(files) - len(missing)) as bar:
        for batch in ranks.deal([missing[start : start + CHUNK] for start in range(0, len(missing), CHUNK)]):
            decoded = dict(zip(batch, pool.map(lambda i: _decode_one(files[i], size, resize), batch), strict=True))
            failures |= {i: result for i, result in decoded.items() if isinstance(result, str)}
            _write_chunk(folder, [row | {"stamp": stamps[i]} for i, row in decoded.items() if isinstance(row, dict)])
            bar.update(min(len(batch) * ranks.world_size(), len(files) - bar.n))
    failures = {i: cause for found in ranks.gather(failures) for i, cause in found.items()}

    chunks = sorted(folder.glob("*.npz"))
    facts, places = _index(chunks)
    row_of = {stamp: row for row, stamp in enumerate(facts.get("stamp", ()))}
    readable = [i for i in range(len(files)) if i not in failures]
    readable.sort(key=lambda i: facts["rgb_digest"][row_of[stamps[i]]])
    rows = np.array([row_of[stamps[i]] for i in readable], dtype=int)
    facts = {name: column[rows] for name, column in facts.items()}
    return Decoded(np.array(readable, dtype=int), facts, Pixels(chunks, places[rows]), failures)


def _stamp(file: Path) -> bytes:
    """Changes whenever the file is edited, replaced or copied."""
    try:
        status = file.stat()
    except OSError:
        return b""
    return digest([file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino])[:32].encode()


def _file_digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest().encode()


def _decode_one(file: Path, size: int, resize: str) -> dict[str, Any] | str:
    try:
        image = read_image(file)
    except UnreadableImage as error:
        return error.cause
    square = resized(image, HASH_SIZE)
    rgb = np.asarray(square)
    return {
        "pixels": rgb if (size, resize) == (HASH_SIZE, "square") else np.asarray(resized(image, size, resize)),
        "thumbnail": thumbnail(square),
        "file_digest": _file_digest(file),
        "rgb_digest": hashlib.sha256(rgb.data).hexdigest().encode(),
        "colour": colour_statistics(rgb),
    }


def _write_chunk(folder: Path, rows: list[dict[str, Any]]) -> None:
    if not rows:
        return
    facts = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    pixels, thumbnails = facts.pop("pixels"), facts.pop("thumbnail")
    facts["phash"], facts["mirrored_phash"] = phash(thumbnails), phash(thumbnails[:, :, ::-1])
    facts["checksum"] = np.array([zlib.crc32(image) for image in pixels])
    chunk = folder / f"{hashlib.sha256(facts['stamp'].tobytes()).hexdigest()[:16]}.npz"
    with atomic(chunk.with_suffix(".npy")) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(pixels))
        file.write(pixels.data)  # `np.save` would not say that the disk is full
    write_arrays(chunk, facts | {"row": np.arange(len(rows))})


def _index(chunks: Sequence[Path]) -> tuple[Arrays, np.ndarray]:
    """The facts of all chunks end to end, and for each row its place [chunk, row of pixels]."""
    parts = [read_arrays(chunk) for chunk in chunks]
    places = np.array([(chunk, row) for chunk, part in enumerate(parts) for row in part["row"].tolist()], dtype=int)
    facts = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0] if parts else ())}
    return facts, places.reshape(-1, 2)


def _missing(folder: Path, files: Sequence[Path], stamps: Sequence[bytes]) -> list[int]:
    """The files to decode. Damaged chunks are dropped, and files that were only moved or copied are stamped anew."""
    with ranks.threads() as pool:
        found = sorted(folder.glob("*.npz"))
        chunks = [chunk for chunk, intact in zip(found, pool.map(_keep_if_intact, found), strict=True) if intact]
        facts, places = _index(chunks)
        known = set(facts.get("stamp", ()))
        unknown = [i for i, stamp in enumerate(stamps) if stamp not in known]
        if not chunks:
            return unknown
        row_of = {content: row for row, content in enumerate(facts["file_digest"])}
        present = [i for i in unknown if files[i].is_file()]
        rows = pool.map(lambda i: row_of.get(_file_digest(files[i])), present)
        moved = {i: row for i, row in zip(present, rows, strict=True) if row is not None}
    by_chunk: dict[int, list[int]] = {}
    for i, row in moved.items():
        by_chunk.setdefault(places[row, 0], []).append(i)
    for chunk, indices in by_chunk.items():
        added = {name: column[[moved[i] for i in indices]] for name, column in facts.items()}
        added["stamp"] = np.array([stamps[i] for i in indices])
        stored = read_arrays(chunks[chunk])
        write_arrays(chunks[chunk], {name: np.concatenate([stored[name], added[name]]) for name in stored})
    return [i for i in unknown if i not in moved]


def _keep_if_intact(chunk: Path) -> bool:
    try:
        facts = read_arrays(chunk)
        checksums = np.array([zlib.crc32(image) for image in np.load(chunk.with_suffix(".npy"), mmap_mode="r")])
        intact = np.array_equal(checksums[facts["row"]], facts["checksum"])
    except (FileNotFoundError, ValueError, EOFError, IndexError, SyntaxError, TokenError):
        intact = False  # whatever cannot be read, a later release's chunk included, can be made again from the images
    if not intact:
        ranks.say(f"The cache file {chunk.with_suffix('.npy')} is damaged; its images are decoded again.")
    elif "mirrored_phash" in facts:  # release 0.1 stored none
        return True
    chunk.unlink()
    chunk.with_suffix(".npy").unlink(missing_ok=True)
    return False
