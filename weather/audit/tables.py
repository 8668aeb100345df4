"""The audit's tables (sections 4.2 to 4.4 of the first paper), from the rows of each case."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from weather.audit.panel import Case
from weather.audit.work import Rows
from weather.config import HEADLINE_CELLS
from weather.records.audit import (
    ClassMasking,
    Correlation,
    Integration,
    IntegrationSummary,
    MaskingRow,
    MaskingSummary,
    NodeChange,
    NodeChangeSummary,
    RandomizationSummary,
    RegionShare,
    RegionSummary,
    Reversals,
)
from weather.records.common import Estimate, Record
from weather.sanity import verdict
from weather.stats import bootstrap, spread

PAPER_WEIGHTS = ("trained", "classifier", "all")

R = TypeVar("R", bound=Record)
K = TypeVar("K", bound=Hashable)


def _grouped(rows: Rows[R], key: Callable[[R], K]) -> Mapping[K, Rows[R]]:
    groups: defaultdict[K, Rows[R]] = defaultdict(list)
    for case, row in rows:
        groups[key(row)].append((case, row))
    return groups


def _estimate(rows: Rows[R], value: Callable[[R], float | None], per: Sequence[float] | None = None) -> Estimate:
    """Images weigh equally; groups are resampled among correct predictions and among errors separately."""
    groups, outcomes = [case.group for case, _ in rows], [case.correct for case, _ in rows]
    return bootstrap([value(row) for _, row in rows], groups, outcomes, per)


def _subsets(rows: Rows[R], failed: set[Case]) -> Iterator[tuple[str, Rows[R]]]:
    yield "full", rows
    yield "common", [(case, row) for case, row in rows if case not in failed]


def _outcomes(rows: Rows[R]) -> Iterator[tuple[str, Rows[R]]]:
    yield "correct", [(case, row) for case, row in rows if case.correct]
    yield "errors", [(case, row) for case, row in rows if not case.correct]
    yield "all", rows


def failures(integrations: Rows[Integration], weights: Sequence[str]) -> set[Case]:
    """The cases that a common subset leaves out: some IG under these weights missed the tolerance."""
    return {case for case, row in integrations if row.weights in weights and not row.converged}


def integration_table(rows: Rows[Integration], ladder: Sequence[int]) -> list[IntegrationSummary]:
    table = []
    for (weights, reference), members in _grouped(rows, lambda row: (row.weights, row.reference)).items():
        passed = Counter(row.nodes for _, row in members if row.converged)
        residuals = [row.residual for _, row in members]
        summary = IntegrationSummary(
            weights=weights,
            reference=reference,
            cases=len(members),
            passed_at=[passed[count] for count in ladder],
            failed=[case.path for case, row in members if not row.converged],
            median_residual=float(np.median(residuals)),
            max_residual=max(residuals),
        )
        table.append(summary)
    return table


def masking_table(rows: Rows[MaskingRow], failed: set[Case]) -> list[MaskingSummary]:
    table = []
    for subset, in_subset in _subsets(rows, failed):
        for outcome, in_outcome in _outcomes(in_subset):
            cells_of_table = _grouped(in_outcome, lambda row: (row.method, row.fill, row.cells))
            for (method, fill, cells), members in cells_of_table.items():
                summary = MaskingSummary(
                    subset=subset,
                    outcome=outcome,
                    method=method,
                    fill=fill,
                    cells=cells,
                    excess_logit_drop=_estimate(members, lambda row: row.excess_logit_drop),
                    excess_over_null=_estimate(members, lambda row: row.excess_over_null),
                    excess_probability_drop=spread([row.excess_probability_drop for _, row in members]).mean,
                    brightness_change=spread([row.brightness_change for _, row in members]).mean,
                    random_brightness_change=spread([row.random_brightness_change for _, row in members]).mean,
                    tied=sum(row.tied for _, row in members),
                )
                table.append(summary)
    return table


def class_masking_table(rows: Rows[MaskingRow]) -> list[ClassMasking]:
    """A class whose evidence lies in a few cells would vanish in the mean over all."""
    table = []
    for predicted in sorted({case.predicted for case, _ in rows}):
        of_class = [(case, row) for case, row in rows if case.predicted == predicted and row.cells == HEADLINE_CELLS]
        for (method, fill), members in _grouped(of_class, lambda row: (row.method, row.fill)).items():
            excess = _estimate(members, lambda row: row.excess_logit_drop)
            table.append(ClassMasking(predicted=predicted, method=method, fill=fill, excess_logit_drop=excess))
    return table


def reversal_table(rows: Rows[MaskingRow]) -> list[Reversals]:
    table = []
    for correct in (True, False):
        in_outcome = [(case, row) for case, row in rows if case.correct == correct]
        for (method, cells), members in _grouped(in_outcome, lambda row: (row.method, row.cells)).items():
            black = np.array([row.excess_logit_drop for _, row in members if row.fill == "black"])
            mean = np.array([row.excess_logit_drop for _, row in members if row.fill == "mean"])
            summary = Reversals(
                correct=correct,
                method=method,
                cells=cells,
                cases=len(black),
                reversed=int(np.count_nonzero(black * mean < 0)),
                black=black.tolist(),
                mean=mean.tolist(),
            )
            table.append(summary)
    return table


def relative_excess(rows: Rows[Correlation]) -> Estimate:
    """The excess over the null as a share of the room above it. A map that no reset changes gets 1, at any null."""
    return _estimate(rows, lambda row: row.excess, per=[1 - (row.null or 0) for _, row in rows])


def randomization_table(
    rows: Rows[Correlation], more_grad_cam: Rows[Correlation], failed: set[Case]
) -> list[RandomizationSummary]:
    """Both kinds of rows hold their nulls. Grad-CAM's verdict on the full panel rests on the further ones, if any."""

    def key(row: Correlation) -> tuple[str, str, str]:
        return row.reset, row.method, row.representation

    table, further = [], _grouped(more_grad_cam, key)
    for subset, in_subset in _subsets(rows, failed):
        for (reset, method, representation), members in _grouped(in_subset, key).items():
            summary = RandomizationSummary(
                subset=subset,
                reset=reset,
                method=method,
                representation=representation,
                cases=len(members),
                values=[row.spearman for _, row in members],
                spearman=_estimate(members, lambda row: row.spearman),
                null=spread([row.null for _, row in members]).mean,
                excess=_estimate(members, lambda row: row.excess),
                verdict=None,
            )
            if reset == "all":
                judged = further.get((reset, method, representation), members) if subset == "full" else members
                summary.relative_excess = relative_excess(judged)
                summary.verdict = verdict(summary.relative_excess.low, summary.relative_excess.high)
            table.append(summary)
    return table


def node_change_table(rows: Rows[NodeChange]) -> list[NodeChangeSummary]:
    return [
        NodeChangeSummary(
            method=method,
            coarse=coarse,
            fine=fine,
            relative_change=_estimate(members, lambda row: row.relative_change),
            grid_spearman=_estimate(members, lambda row: row.grid_spearman),
        )
        for (method, coarse, fine), members in _grouped(rows, lambda row: (row.method, row.coarse, row.fine)).items()
    ]


def region_table(rows: Rows[RegionShare]) -> list[RegionSummary]:
    defined = [(case, row) for case, row in rows if row.attribution is not None]
    return [
        RegionSummary(
            region=region,
            method=method,
            area=spread([row.area for _, row in members]).mean,
            attribution=spread([row.attribution for _, row in members]).mean,
            excess=_estimate(members, lambda row: (row.attribution or 0) - row.area),
        )
        for (region, method), members in _grouped(defined, lambda row: (row.region, row.method)).items()
        if any(row.area for _, row in members)
    ]
