"""Atomic files, and the digests that tie them together."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from weather.errors import InputError

PARTIAL_SUFFIX = ".weather-partial"


class DamagedFile(InputError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({cause}). Restore it, or delete it and run again to make it anew.")


def digest(value: object) -> str:
    """SHA-256 of a value's JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def seed_from(*parts: object) -> int:
    """A seed that depends on `parts` alone, so that no result depends on the order of the work."""
    return int(digest(parts)[:15], 16)


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file is edited, replaced or copied."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def file_digest(path: Path) -> str:
    return _file_digest(path, stamp(path))


@lru_cache(maxsize=256)  # many units are built on one checkpoint
def _file_digest(path: Path, _stamp: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """What a killed process left half written."""
    for leftover in folder.rglob(f".*{PARTIAL_SUFFIX}"):
        leftover.unlink()
