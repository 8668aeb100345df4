"""A few plain sentences on the first paper's sections, from their records. Where the data cannot say, they say so."""

from collections.abc import Iterator, Mapping

from weather.config import HEADLINE_CELLS
from weather.records.audit import AuditResults, MaskingSummary, RandomizationSummary
from weather.records.classify import ClassifyResults, ModelScores
from weather.report.audit_rows import every_fill, judged_grids
from weather.report.blocks import Finding
from weather.report.drawing import METHOD_NAMES
from weather.report.scores import describe_scores
from weather.report.wording import interval, listed, number, percent, side_of_zero

TOO_FEW = "fewer than 20 similarity groups give no interval"


def findings(classified: Mapping[str, ClassifyResults], audit: AuditResults | None) -> Iterator[Finding]:
    if audit:
        yield Finding("How accurate is the audited model?", describe_scores(audit.pool), "audited")
    for name, results in classified.items():
        yield colour_finding(name, results)
    if not audit:
        return
    fitted = [fit.weights_digest for results in classified.values() for fit in results.fits]
    if audit.digests["weights"] not in fitted:
        answer = "This run cannot say, as it has no colour baselines for that model. `weather check` fits one."
        yield Finding("Does colour alone explain the audited model's accuracy?", answer)

    question = "Does each explanation change when the weights are reset, once the null is allowed for?"
    yield Finding(question, "\n".join(map(_sensitivity, judged_grids(audit))), "null-all")

    question = f"Does each beat random masking under every fill, at {HEADLINE_CELLS} of 49 cells?"
    answers = [_masking(name, every_fill(audit, method)) for method, name in METHOD_NAMES.items()]
    yield Finding(question, "\n".join(answers), f"fills-{HEADLINE_CELLS}")

    # After a reset the logit barely moves, so that its tolerance is far tighter. Table 3 has those integrations too.
    trained = [row for row in audit.integration if row.weights == "trained"]
    failed, total = sum(len(row.failed) for row in trained), sum(row.cases for row in trained)
    if failed:
        answer = f"In {total - failed} of {total} integrations. The others missed the tolerance, and are flagged."
        yield Finding("Is Integrated Gradients numerically complete for this model?", answer, "table-3")


def colour_finding(section: str, results: ClassifyResults) -> Finding:
    def best(baseline: bool) -> ModelScores:
        return max((m for m in results.models if m.baseline == baseline), key=lambda m: m.accuracy.mean or 0)

    network, baseline = best(baseline=False), best(baseline=True)
    [gap] = [row for row in results.differences if (row.model, row.minus) == (network.model, baseline.model)]
    leads = {
        "above": "No.",
        "across": "It may: this test set cannot tell the two apart.",
        "below": "Yes, colour alone does better.",
        "unknown": f"The data cannot say: {TOO_FEW}.",
    }
    answer = (
        f"{leads[side_of_zero(gap)]} The best network, {network.model}, scores {percent(network.accuracy.mean)}%, and "
        f"the best colour baseline, {baseline.model}, {percent(baseline.accuracy.mean)}%: a difference of "
        f"{interval(gap, 1, 100)} points."
    )
    return Finding(f"Does colour alone explain the accuracy on the {section} test set?", answer, "differences")


def _sensitivity(row: RandomizationSummary) -> str:
    name, excess = METHOD_NAMES[row.method], row.relative_excess or row.excess
    if not excess.n:
        return f"{name}: the data cannot say, as in every case one of the two maps is constant."
    if excess.low is None:
        figures = f"its grid correlates at {number(row.spearman.mean, 2)} against a null of {number(row.null, 2)}"
        return f"{name}: the data cannot say; {figures} in {excess.n} defined cases, and {TOO_FEW}."
    leads = {"sensitive": "yes", "insensitive": "no, it is insensitive to the weights"}
    kind = "relative excess" if row.relative_excess else "excess"
    return (
        f"{name}: {leads.get(row.verdict or '', 'the data cannot say')}; over {excess.n} reset maps, its grid's {kind} "
        f"over the null of {number(row.null, 2)} is {interval(excess)}."
    )


def _masking(name: str, rows: list[MaskingSummary]) -> str:
    fills_on: dict[str, list[str]] = {}
    for row in rows:
        fills_on.setdefault(side_of_zero(row.excess_logit_drop), []).append(row.fill)
    if "unknown" in fills_on:
        return f"{name}: the data cannot say; {TOO_FEW}."
    if "below" in fills_on:
        lead = "no"
    elif "across" in fills_on:
        lead = "not shown"
    else:
        lead = "yes"
    words = {"above": "better", "across": "not clearly different", "below": "worse"}
    parts = [f"{word} under {listed(fills_on[side])}" for side, word in words.items() if side in fills_on]
    return f"{name}: {lead}; {'; '.join(parts)}."
