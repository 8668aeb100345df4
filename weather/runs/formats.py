"""Records as versioned JSON and `.npz` files, and rows as CSV."""

import csv
import io
import json
import math
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TextIO, TypeVar

import msgspec
import numpy as np

from weather.errors import InputError
from weather.records.common import Record
from weather.runs.files import DamagedFile

FORMAT_VERSION = 2
READABLE_VERSIONS = (1, 2)  # version 2 only adds fields

T = TypeVar("T")
R = TypeVar("R", bound=Record)
CsvRow = Mapping[str, object]

_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")


@dataclass(frozen=True)
class Format(Generic[T]):
    """How one type of value is kept in a file."""

    encode: Callable[[T], bytes]
    read: Callable[[Path], T]


def check_version(version: object, path: Path) -> None:
    if version not in READABLE_VERSIONS:
        raise InputError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade weather.")


def plain(value: object) -> Any:
    """`value` in JSON's own types, with None for what is undefined."""
    return _finite(msgspec.to_builtins(value, enc_hook=lambda array: array.tolist()))


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def encode_json(record: object) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **plain(record)}, indent=1).encode()


def read_json(path: Path, kind: type[T]) -> T:
    try:
        stored = json.loads(path.read_bytes())
        version = stored.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFile(path, error) from error
    check_version(version, path)
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise DamagedFile(path, error) from error


def json_format(kind: type[R]) -> Format[R]:
    return Format(encode_json, lambda path: read_json(path, kind))


def rows_format(kind: type[R]) -> Format[list[R]]:
    table = dict[str, list[kind]]  # type: ignore[valid-type]
    return Format(lambda rows: encode_json({"rows": rows}), lambda path: read_json(path, table)["rows"])


def encode_arrays(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, format_version=FORMAT_VERSION, **arrays)
    return buffer.getvalue()


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The zip container's checksums are verified on the way."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            arrays = dict(archive)
        version = arrays.pop("format_version")
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError) as error:
        raise DamagedFile(path, error) from error
    check_version(int(version), path)
    return arrays


def array_format(kind: type[R]) -> Format[R]:
    """For a record of arrays and single numbers or words."""
    keys = {field.name: field.encode_name for field in msgspec.structs.fields(kind)}

    def encode(record: R) -> bytes:
        values = msgspec.structs.asdict(record)
        return encode_arrays({keys[name]: value for name, value in values.items() if value is not None})

    def read(path: Path) -> R:
        stored = {key: value if value.ndim else value.item() for key, value in read_arrays(path).items()}
        return kind(**{name: stored[key] for name, key in keys.items() if key in stored})

    return Format(encode, read)


def print_csv(file: TextIO, rows: Iterable[CsvRow], columns: Sequence[str]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Undefined values are empty."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_guard, columns))
    for row in rows:
        writer.writerow(_guard(row.get(column)) for column in columns)


def _guard(cell: object) -> object:
    if isinstance(cell, str):
        return f"'{cell}" if _FORMULA.match(cell) else cell
    return plain(cell)


def unguard(cell: str) -> str:
    """The text that `print_csv` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def encode_csv(rows: Sequence[CsvRow], columns: Sequence[str] = ()) -> bytes:
    """The columns are those of the first row, unless given."""
    text = io.StringIO()
    print_csv(text, rows, columns or list(rows[0]))
    return text.getvalue().encode("utf-8", "surrogateescape")
