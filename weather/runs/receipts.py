"""Which files are ours. Each one that we write gets a receipt with its SHA-256, and no other is ever replaced."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from weather.errors import InputError
from weather.records.common import Origin, Receipt
from weather.runs.files import DamagedFile, atomic, file_digest
from weather.runs.formats import encode_json, read_json

RECEIPTS = ".weather"  # a folder beside the files, so that it moves and is deleted with them


def receipt_path(path: Path) -> Path:
    return path.parent / RECEIPTS / f"{path.name}.json"


def verify(path: Path, known_start: bytes = b"") -> Origin | None:
    """Stop unless `path` is free, or is as we wrote it. Returns its origin, if it has one.

    A file without a receipt, such as an earlier release's page, counts as ours if it begins with `known_start`.
    """
    # Read first, so that another file at the receipt's own name is not replaced either.
    receipt = read_json(receipt_path(path), Receipt) if receipt_path(path).exists() else None
    if not os.path.lexists(path):
        return None
    if receipt and path.is_file():
        if file_digest(path) not in receipt.contents:
            raise DamagedFile(path, "or was changed: it is not the file that was written there")
        return receipt.contents[file_digest(path)]
    if known_start and path.is_file():
        with path.open("rb") as file:
            if file.read(len(known_start)) == known_start:
                return None
    raise InputError(
        f"{path} was not written by this release of weather, so it is neither used nor overwritten. Choose another "
        "--out, or move it away. The work of an earlier release still opens with `weather report` and --checkpoint."
    )


def write(path: Path, content: bytes, origin: Origin | None = None, known_start: bytes = b"") -> None:
    """Write a file whole or not at all, with its receipt."""
    earlier_origin = verify(path, known_start)
    contents = {hashlib.sha256(content).hexdigest(): origin}
    if path.exists():
        if contents == {file_digest(path): earlier_origin} and receipt_path(path).exists():
            return
        contents.setdefault(file_digest(path), earlier_origin)
    with atomic(path) as partial:
        partial.write_bytes(content)
        with atomic(receipt_path(path)) as receipt:
            receipt.write_bytes(encode_json(Receipt(contents=contents)))


def remove(path: Path) -> None:
    verify(path)
    path.unlink(missing_ok=True)
    receipt_path(path).unlink(missing_ok=True)


def origins_under(folder: Path) -> Iterator[Origin]:
    """Those of all the files that are still there."""
    for receipt in sorted(folder.rglob(f"{RECEIPTS}/*.json")):
        if (receipt.parents[1] / receipt.stem).exists():
            yield from filter(None, read_json(receipt, Receipt).contents.values())
