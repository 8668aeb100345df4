"""Atomic, versioned files, and the digests that tie them together."""

import csv
import hashlib
import json
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from weather.errors import InputError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"

Row = dict[str, Any]
Arrays = dict[str, np.ndarray]

_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")


class DamagedFile(InputError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({cause}). Restore it, or delete it and run again to make it anew.")


def digest(value: Any) -> str:
    """SHA-256 of a value's JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def seed_from(*parts: Any) -> int:
    """A seed that depends on `parts` alone, so that no result depends on the order of the work."""
    return int(digest(parts)[:15], 16)


def check_version(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade weather.")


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


def plain(value: Any) -> Any:
    """`value` in JSON's own types, with None for what is undefined."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(plain({"format_version": FORMAT_VERSION, **record}), indent=1), "utf-8")


def read_json(path: Path) -> Row:
    try:
        record = json.loads(path.read_text("utf-8"))
        version = record.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFile(path, error) from error
    check_version(version, path)
    return record


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, format_version=FORMAT_VERSION, **arrays)


def read_arrays(path: Path, only: Sequence[str] = ()) -> Arrays:
    """The zip container's checksums are verified on the way."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            arrays = {name: archive[name] for name in archive if not only or name in (*only, "format_version")}
        version = arrays.pop("format_version")
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError) as error:
        raise DamagedFile(path, error) from error
    check_version(int(version), path)
    return arrays


def print_csv(file: TextIO, rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Undefined values are empty."""
    writer = csv.writer(file, lineterminator="\n")
    for cells in _with_header(rows, columns):
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells)


def _with_header(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> Iterator[Sequence[Any]]:
    yield columns
    for row in rows:
        yield [plain(row.get(column)) for column in columns]


def unguard(cell: str) -> str:
    """The text that `print_csv` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        print_csv(file, rows, columns or list(dict.fromkeys(column for row in rows for column in row)))
