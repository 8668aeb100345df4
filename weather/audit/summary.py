"""The audit's tables (sections 4.2 to 4.4 of the first paper), from the rows saved for each case."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from weather.classify.intervals import estimate
from weather.classify.metrics import mean_and_sd
from weather.runs.files import Row
from weather.sanity import verdict

PAPER_WEIGHTS = ("trained", "classifier", "all")
NULL = "model-free"


def _grouped(rows: Iterable[Row], *keys: str) -> Iterator[tuple[Row, list[Row]]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return ((dict(zip(keys, values, strict=True)), members) for values, members in groups.items())


def _estimate(rows: Sequence[Row], column: str | Callable[[Row], float | None]) -> Row:
    """Images weigh equally; groups are resampled among correct predictions and among errors separately."""
    values = [row[column] if isinstance(column, str) else column(row) for row in rows]
    return estimate(values, [row["group"] for row in rows], [row["correct"] for row in rows])


def _mean(rows: Sequence[Row], column: str) -> float | None:
    return mean_and_sd([row[column] for row in rows])["mean"]


def _with_outcomes(rows: Iterable[Row]) -> list[Row]:
    return [
        row | {"outcome": outcome} for row in rows for outcome in ("correct" if row["correct"] else "errors", "all")
    ]


def _with_subsets(rows: Sequence[Row], failed: set[str]) -> list[Row]:
    return [row | {"subset": "full"} for row in rows] + [
        r | {"subset": "common"} for r in rows if r["path"] not in failed
    ]


def failures(integration: Iterable[Row], weights: Sequence[str]) -> set[str]:
    """The images that a common subset leaves out: some IG under these weights missed the tolerance."""
    return {row["path"] for row in integration if row["weights"] in weights and not row["converged"]}


def integration_table(rows: Sequence[Row], ladder: Sequence[int]) -> list[Row]:
    table = []
    for key, members in _grouped(rows, "weights", "reference"):
        passed = Counter(row["nodes"] for row in members if row["converged"])
        residuals = np.array([row["residual"] for row in members], dtype=float)
        table.append(
            key
            | {"cases": len(members), "passed_at": [passed[count] for count in ladder]}
            | {"failed": [row["path"] for row in members if not row["converged"]]}
            | {"median_residual": np.median(residuals), "max_residual": residuals.max()}
        )
    return table


def masking_table(rows: Sequence[Row], failed: set[str]) -> list[Row]:
    keys = ("subset", "outcome", "method", "fill", "cells")
    return [
        key
        | {column: _estimate(members, column) for column in ("excess_logit_drop", "excess_over_null")}
        | {column: _mean(members, column) for column in ("excess_probability_drop", "brightness_change")}
        | {"random_brightness_change": _mean(members, "random_brightness_change")}
        | {"tied": sum(row["tied"] for row in members)}
        for key, members in _grouped(_with_outcomes(_with_subsets(rows, failed)), *keys)
    ]


def reversal_table(rows: Sequence[Row]) -> list[Row]:
    """Each image's contrast under black and under mean fill, and how many change sign."""
    table = []
    for key, members in _grouped(rows, "correct", "method", "cells"):
        black, mean = ([row["excess_logit_drop"] for row in members if row["fill"] == f] for f in ("black", "mean"))
        reversed_ = np.count_nonzero(np.array(black, dtype=float) * np.array(mean, dtype=float) < 0)
        table.append(key | {"cases": len(black), "reversed": reversed_, "black": black, "mean": mean})
    return table


def with_null(rows: Sequence[Row]) -> list[Row]:
    """Each correlation with its image's model-free null and the excess over it.

    Grad-CAM has no factor of (image - reference), so that its null is zero.
    """
    nulls = {(r["path"], r["method"], r["representation"]): r["spearman"] for r in rows if r["reset"] == NULL}
    joined = []
    for row in rows:
        null = None if row["reset"] == NULL else nulls.get((row["path"], row["method"], row["representation"]), 0.0)
        excess = None if null is None or row["spearman"] is None else row["spearman"] - null
        joined.append(row | {"null": null, "excess": excess})
    return joined


def randomization_table(rows: Sequence[Row], failed: set[str]) -> list[Row]:
    table = []
    for key, members in _grouped(_with_subsets(rows, failed), "subset", "reset", "method", "representation"):
        excess = _estimate(members, "excess")
        table.append(
            key
            | {"cases": len(members), "spearman": _estimate(members, "spearman"), "null": _mean(members, "null")}
            | {"excess": excess, "verdict": verdict(excess["low"], excess["high"]) if key["reset"] == "all" else None}
            | {"values": [row["spearman"] for row in members]}
        )
    return table


def node_change_table(rows: Sequence[Row]) -> list[Row]:
    return [
        key | {column: _estimate(members, column) for column in ("relative_change", "grid_spearman")}
        for key, members in _grouped(rows, "method", "from", "to")
    ]


def region_table(rows: Sequence[Row]) -> list[Row]:
    return [
        key
        | {"area": _mean(members, "area"), "attribution": _mean(members, "attribution")}
        | {"excess": _estimate(members, lambda row: row["attribution"] - row["area"])}
        for key, members in _grouped((row for row in rows if row["attribution"] is not None), "region", "method")
        if any(row["area"] for row in members)
    ]
