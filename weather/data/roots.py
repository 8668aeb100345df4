"""Where a run's images lie. Its records name them relative to the data, so that they are the same wherever that is."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from weather.runs.files import atomic, file_digest
from weather.runs.receipts import RECEIPTS

NOTE = Path(RECEIPTS) / "data-folders"


def note_roots(out: Path, roots: Iterable[Path]) -> None:
    """Both ways to each: the relative one holds if run and data move together, the absolute one if the run alone."""
    resolved = sorted({root.resolve() for root in roots})
    ways = [way for root in resolved for way in (os.path.relpath(root, out.resolve()), str(root))]
    with atomic(out / NOTE) as partial:
        partial.write_text(json.dumps(list(dict.fromkeys([*ways, *_noted(out)]))))


def roots_of(table: Path) -> list[Path]:
    """The folders that a CSV's paths may start from: its own, and for a run's `split.csv` those of the run's data."""
    if table.name != "split.csv":
        return [table.parent]
    out = table.resolve().parent.parent
    return [table.parent, *dict.fromkeys((out / way).resolve() for way in _noted(out))]


def root_with(path: str, content: str, roots: Sequence[Path]) -> Path:
    """The first of the roots that holds this file. Where several have one of its name, its SHA-256 decides."""
    if len(roots) == 1:
        return roots[0]
    holders = [root for root in roots if (root / path).is_file()] or [roots[0]]
    if len(holders) == 1:
        return holders[0]
    return next((root for root in holders if file_digest(root / path) == content), holders[0])


def _noted(out: Path) -> list[str]:
    try:
        return json.loads((out / NOTE).read_text())
    except (OSError, ValueError):
        return []
