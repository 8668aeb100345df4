"""A few plain sentences, computed from the records. Where the data cannot say, they say so."""

from collections.abc import Iterator

from weather.config import HEADLINE_CELLS
from weather.report.blocks import Finding, interval, listed, number, select, side_of_zero
from weather.report.drawing import METHOD_NAMES
from weather.runs.files import Row

TOO_FEW = "fewer than 20 similarity groups give no interval"


def findings(records: dict[str, Row]) -> Iterator[Finding]:
    classified = [name for name in ("internal", "holdout") if name in records]
    for name in classified:
        yield _colour(name, records[name])
    if audit := records.get("xai"):
        fitted = [digest for name in classified for digest in records[name]["digests"]["weights"].values()]
        if audit["digests"]["weights"] not in fitted:
            answer = "This run cannot say, as it has no colour baselines for that model. run_internal.py fits them."
            yield Finding("Does colour alone explain the audited model's accuracy?", answer)
        grids = select(audit["randomization"], subset="full", reset="all", representation="positive-grid")
        question = "Does each explanation change when the weights are reset, once the null is allowed for?"
        yield Finding(question, "\n".join(map(_sensitivity, grids)), "null-all")
        masking = select(audit["masking"], subset="full", outcome="all", cells=HEADLINE_CELLS)
        answer = "\n".join(_masking(name, select(masking, method=method)) for method, name in METHOD_NAMES.items())
        question = f"Does each beat random masking under every fill, at {HEADLINE_CELLS} of 49 cells?"
        yield Finding(question, answer, f"fills-{HEADLINE_CELLS}")
        if failed := sum(len(row["failed"]) for row in audit["integration"]):
            total = sum(row["cases"] for row in audit["integration"])
            answer = f"Not always: {failed} of {total} integrations missed the tolerance. They are kept and flagged."
            yield Finding("Is Integrated Gradients numerically complete?", answer, "table-3")


def _colour(section: str, record: Row) -> Finding:
    network, baseline = (
        max(select(record["models"], baseline=flag), key=lambda model: model["accuracy"]["mean"])
        for flag in (False, True)
    )
    gap = select(record["differences"], model=network["model"], minus=baseline["model"])[0]
    lead = {
        1: "No.",
        0: "It may: this test set cannot tell the two apart.",
        -1: "Yes, colour alone does better.",
        None: f"The data cannot say: {TOO_FEW}.",
    }[side_of_zero(gap)]
    answer = (
        f"{lead} The best network, {network['model']}, scores {number(network['accuracy']['mean'], 1, 100)}%, and the "
        f"best colour baseline, {baseline['model']}, {number(baseline['accuracy']['mean'], 1, 100)}%: a difference of "
        f"{interval(gap, 1, 100)} points."
    )
    return Finding(f"Does colour alone explain the accuracy on the {section} test set?", answer, "differences")


def _sensitivity(row: Row) -> str:
    name, spearman = METHOD_NAMES[row["method"]], row["spearman"]
    if not spearman["n"]:
        return f"{name}: the data cannot say, as in every case one of the two maps is constant."
    figures = f"its grid correlates at {number(spearman['mean'], 2)} against a null of {number(row['null'], 2)}"
    if row["excess"]["low"] is None:
        return f"{name}: the data cannot say; {figures} in {spearman['n']} defined cases, and {TOO_FEW}."
    lead = {
        "sensitive": "yes",
        "insensitive": "no, it is insensitive to the weights",
        "undecided": "the data cannot say",
    }
    return f"{name}: {lead[row['verdict']]}; {figures}, an excess of {interval(row['excess'])}."


def _masking(name: str, rows: list[Row]) -> str:
    sides = {row["fill"]: side_of_zero(row["excess_logit_drop"]) for row in rows}
    if None in sides.values():
        return f"{name}: the data cannot say; {TOO_FEW}."
    better, unclear, worse = ([fill for fill, side in sides.items() if side == wanted] for wanted in (1, 0, -1))
    lead = "no" if worse else "not shown" if unclear else "yes"
    parts = {"better": better, "not clearly different": unclear, "worse": worse}
    return f"{name}: {lead}; {'; '.join(f'{words} under {listed(fills)}' for words, fills in parts.items() if fills)}."
