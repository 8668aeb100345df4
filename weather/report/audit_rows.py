"""The rows of an audit's tables that several parts of the page show."""

from weather.config import HEADLINE_CELLS
from weather.records.audit import AuditResults, MaskingSummary, RandomizationSummary

RESET_NAMES = {"classifier": "classifier reset", "all": "full reset"}
REPRESENTATIONS = {
    "map": "Grad-CAM's raw map, clipped at zero, at its layer's resolution",
    "signed": "channels summed, not clipped, not pooled",
    "absolute": "absolute channels summed, not pooled",
    "clipped": "channels summed, negative pixels clipped, not pooled",
    "signed-grid": "channels summed, not clipped, cells averaged on the 7 × 7 grid",
    "positive-grid": "channels summed, negative pixels clipped, cells averaged on the 7 × 7 grid (Grad-CAM's map is "
    "first upsampled bilinearly, unless it is 7 × 7)",
}


def masking_rows(
    results: AuditResults, method: str, outcome: str = "all", subset: str = "full"
) -> list[MaskingSummary]:
    """By fill, then by area."""
    return [row for row in results.masking if (row.method, row.outcome, row.subset) == (method, outcome, subset)]


def every_fill(results: AuditResults, method: str, cells: int = HEADLINE_CELLS) -> list[MaskingSummary]:
    return [row for row in masking_rows(results, method) if row.cells == cells]


def after_reset(results: AuditResults, reset: str, subset: str = "full") -> list[RandomizationSummary]:
    """By method, then by representation."""
    return [row for row in results.randomization if (row.reset, row.subset) == (reset, subset)]


def judged_grids(results: AuditResults) -> list[RandomizationSummary]:
    """For each method, the row on which its verdict is given."""
    return [row for row in after_reset(results, "all") if row.representation == "positive-grid"]


def definitions(rows: list[RandomizationSummary]) -> str:
    names = dict.fromkeys(row.representation for row in rows)
    meanings = " ".join(f"{name.capitalize()}: {REPRESENTATIONS[name]}." for name in names)
    return f"{meanings} Nothing is rescaled. A constant map has no correlation, and is counted but not averaged."
