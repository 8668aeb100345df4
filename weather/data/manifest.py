"""CSV files as people save them from a spreadsheet."""

import csv
import io
import posixpath
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from weather.data.listing import MAX_IMAGES, REASONS, SPLIT_NAMES, Listing, Sample
from weather.data.roots import root_with, roots_of
from weather.errors import InputError
from weather.runs.formats import unguard

HEADER_LINES = 50  # how far down the header may stand


def read_table(file: Path, required: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with its line number, under lower-case column names."""
    header, rows = read_cells(file, required)
    columns = [name.lower() for name in header]
    return [(line, dict(zip(columns, cells, strict=True))) for line, cells in rows]


def read_cells(file: Path, required: Sequence[str]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header as it is written, and each row that is not blank, with its line number and a cell a column."""
    try:
        lines = io.StringIO(file.read_text("utf-8-sig")).readlines()
    except UnicodeDecodeError:
        raise InputError(f'{file} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error
    start, delimiter, header = _find_header(file, lines, required)
    columns = [name.lower() for name in header]
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for raw in reader:
            line = start + 1 + reader.line_num
            cells = [unguard(cell.strip()) for cell in raw]
            if any(cells[len(header) :]):
                raise InputError(f"{file}, line {line}: more cells than columns. Quote cells that hold {delimiter!r}.")
            cells = (cells + [""] * len(header))[: len(header)]
            if any(cells) and [cell.lower() for cell in cells] != columns:
                rows.append((line, cells))
    except csv.Error as error:
        raise InputError(f"{file}, line {start + 1 + reader.line_num}: {error}") from None
    if not rows:
        raise InputError(f"{file} has a header and no rows.")
    return header, rows


def _find_header(file: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    for start, line in enumerate(lines[:HEADER_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip() for cell in cells]
            columns = [name.lower() for name in header]
            if set(required) <= set(columns):
                repeated = [name for name in columns if name and columns.count(name) > 1]
                if repeated:
                    raise InputError(f"{file}, line {start + 1}: the column {repeated[0]!r} appears twice.")
                return start, delimiter, header
    first = "".join(lines[:1]).strip()[:80]
    raise InputError(f"{file} needs a header row that names {' and '.join(required)}. It starts with {first!r}.")


def tidy_path(cell: str) -> str:
    return posixpath.normpath(cell.replace("\\", "/"))


def tidy_name(cell: str) -> str:
    """One form for text that looks the same: spaces, and accents however they are composed."""
    return unicodedata.normalize("NFC", " ".join(cell.split()))


def read_manifest(file: Path) -> Listing:
    """`path`, relative to the CSV's folder, and optionally `label`, `folder`, `group` and `split`."""
    rows = read_table(file, ["path"])
    if len(rows) > MAX_IMAGES:
        raise InputError(f"{file} lists more than the limit of {MAX_IMAGES:,} images.")
    has_split = any(row.get("split") for _, row in rows)
    roots = roots_of(file)
    samples: dict[tuple[Path, str], Sample] = {}
    for line, row in rows:
        if not row["path"]:
            raise InputError(f"{file}, line {line}: the path is empty.")
        split = row.get("split", "").lower()
        if has_split and split not in SPLIT_NAMES and split not in REASONS:
            raise InputError(f"{file}, line {line}: split is {row['split']!r}, not train, val or test.")
        path = tidy_path(row["path"])
        label, folder, group = (tidy_name(row.get(name, "")) for name in ("label", "folder", "group"))
        root = root_with(path, row.get("file_digest", ""), roots)
        sample = Sample(path, root, label, folder, group, SPLIT_NAMES.get(split, split))
        if samples.setdefault((root, path), sample) != sample:
            raise InputError(f"{file}, line {line}: {path} is listed again with another label, folder, group or split.")
    layout = (
        "a CSV" if any(sample.label for sample in samples.values()) else "a CSV with no label column, or an empty one"
    )
    listing = Listing(file, layout, list(samples.values()))
    listing.passed_over.update(["repeated rows"] * (len(rows) - len(samples)))
    return listing
