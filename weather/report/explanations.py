"""The chapter on explanations: the first paper's Tables 3 to 5."""

from weather.config import HEADLINE_CELLS, IMAGENET_MEAN, IMAGENET_STD, MASKED_CELLS
from weather.report import explanation_plots as plots
from weather.report.blocks import Block, Chapter, Table, distinct, listed, number, select, spread
from weather.report.classification import scored_blocks
from weather.report.data import describe_data
from weather.report.drawing import METHOD_NAMES
from weather.runs.files import Arrays, Row

PAPER_FILLS = ("black", "mean")
REPRESENTATIONS = {
    "map": "Grad-CAM's raw map, clipped at zero, at its layer's resolution",
    "signed": "channels summed, not clipped, not pooled",
    "absolute": "absolute channels summed, not pooled",
    "clipped": "channels summed, negative pixels clipped, not pooled",
    "signed-grid": "channels summed, not clipped, cells averaged on the 7 × 7 grid",
    "positive-grid": "channels summed, negative pixels clipped, cells averaged on the 7 × 7 grid (Grad-CAM's map is "
    "first upsampled bilinearly, unless it is 7 × 7)",
}
PAPER_REPRESENTATIONS = ("map", "signed", "absolute", "positive-grid")


def explanation_chapter(record: Row, pictures: Arrays) -> Chapter:
    panel = record["panel"]
    paragraphs = [
        *describe_data(record["data"])[:1],
        _describe_subject(record["subject"]),
        f"The panel comes from {record['pool']['description']}: {panel['correct']} correct predictions and "
        f"{panel['errors']} errors, of which {panel['randomized']} are also randomised. Every check explains the class "
        f"that the trained model predicts. {' '.join(panel['cuts'])}",
    ]
    common = f"{panel['common_correct']} correct predictions and {panel['common_errors']} errors"
    blocks: list[Block] = [
        *scored_blocks("audited", "The audited model", record["pool"], record["subject"]["classes"]),
        _integration(record),
        plots.masking_curves(record),
        _masking(record, "full", "table-4", "Table 4. Excess logit drop over random masking", "The full panel."),
        plots.paired_fills(record),
        _reversals(record),
        plots.examples(pictures),
        plots.correlations(record),
        _correlations(record, "full", "correlations", "Spearman correlation after a reset", "All randomised cases."),
        _correlations(
            record, "common", "table-5", "Table 5. The same on the common subset",
            f"The {panel['common_randomized']} cases whose IG passed from both references, also after both resets.",
        ),
        _masking(
            record, "common", "masking-common", "Table 4 on the common subset",
            f"The {common} whose trained IG passed from both references.",
        ),
    ]  # fmt: skip
    return Chapter("explanations", "Explanations", paragraphs, blocks, [_headline(record)])


def _describe_subject(subject: Row) -> str:
    steps, (height, width) = subject["preprocessing"], subject["input"]
    if steps is None:
        inputs = "its own preprocessing"
    elif (tuple(steps["mean"]), tuple(steps["std"])) == (IMAGENET_MEAN, IMAGENET_STD):
        inputs = f"a {steps['resize']} resize and ImageNet normalisation"
    else:
        inputs = f"a {steps['resize']} resize, mean {steps['mean']} and SD {steps['std']}"
    return (
        f"The model is a {subject['model']} at {width} × {height}, with {inputs}. Grad-CAM reads {subject['layer']}, "
        f"and the classifier reset redraws {subject['classifier']}. Black is RGB 0. The mean colour, RGB "
        f"({', '.join(f'{255 * value:.0f}' for value in subject['channel_means'])}), is that of "
        f"{subject['channel_means_from']}."
    )


def definitions(rows: list[Row]) -> str:
    meanings = " ".join(f"{name.capitalize()}: {REPRESENTATIONS[name]}." for name in distinct(rows, "representation"))
    return f"{meanings} Nothing is rescaled. A constant map has no correlation, and is counted but not averaged."


def _integration(record: Row) -> Table:
    failed = [f"{path} ({r['weights']}, {r['reference']})" for r in record["integration"] for path in r["failed"]]
    return Table(
        "table-3",
        "Table 3. Completeness of Integrated Gradients",
        "IG passes when its sum is within 0.001 + 1% of the logit's change from the reference. Failures stay in the "
        f"full panel's tables: {listed(failed, 6) or 'there are none'}.",
        ["Weights", "Reference", "Cases", *(f"Passed at {count} nodes" for count in record["settings"]["nodes"])]
        + ["Failed", "Median residual", "Largest residual"],
        [
            [row["weights"], row["reference"], row["cases"], *row["passed_at"], len(row["failed"])]
            + [number(row["median_residual"], 4), number(row["max_residual"], 4)]
            for row in record["integration"]
        ],
        labels=2,
    )


def _masking(record: Row, subset: str, id: str, title: str, cases: str) -> Table:
    rows = [
        [outcome, name, fill, found[0]["excess_logit_drop"]["n"], *(spread(row["excess_logit_drop"]) for row in found)]
        + [sum(row["tied"] for row in found)]
        for outcome in ("correct", "errors")
        for method, name in METHOD_NAMES.items()
        for fill in PAPER_FILLS
        if (found := select(record["masking"], subset=subset, outcome=outcome, method=method, fill=fill))
    ]
    note = (
        f"{cases} Mean ± SD over images of the logit drop under the method's mask, less its mean under ten random "
        "masks of as many cells. Tied masks reached cells of equal score, which a seeded permutation then ordered."
    )
    header = ["Outcome", "Method", "Fill", "Cases", *(f"{cells} cells" for cells in MASKED_CELLS), "Tied masks"]
    return Table(id, title, note, header, rows, labels=3, folded=subset == "common")


def _reversals(record: Row) -> Table:
    rows = [
        [outcome, name, *(f"{row['reversed']} of {row['cases']}" for row in found)]
        for outcome in ("correct", "errors")
        for method, name in METHOD_NAMES.items()
        if (found := select(record["reversals"], correct=outcome == "correct", method=method))
    ]
    note = "Images whose excess logit drop has one sign under black fill and the other under mean fill."
    header = ["Outcome", "Method", *(f"{cells} cells" for cells in MASKED_CELLS)]
    return Table("reversals", "Sign reversals between the fills", note, header, rows, labels=2)


def _correlations(record: Row, subset: str, id: str, title: str, cases: str) -> Table:
    found = [
        row for row in select(record["randomization"], subset=subset) if row["representation"] in PAPER_REPRESENTATIONS
    ]
    rows = [
        [METHOD_NAMES[first["method"]], first["representation"]]
        + [
            cell
            for row in (first, last)
            for cell in (spread(row["spearman"]), f"{row['spearman']['n']} of {row['cases']}")
        ]
        + [number(last["null"])]
        for first, last in zip(select(found, reset="classifier"), select(found, reset="all"), strict=True)
    ]
    header = ["Method", "Representation", "Classifier reset", "Defined", "Full reset", "Defined", "Model-free null"]
    return Table(id, title, f"{cases} Mean ± SD. {definitions(found)}", header, rows, labels=2)


def _headline(record: Row) -> Table:
    masking = select(record["masking"], subset="full", outcome="all", cells=HEADLINE_CELLS)
    grids = select(record["randomization"], subset="full", reset="all", representation="positive-grid")
    return Table(
        "",
        f"Excess logit drop at {HEADLINE_CELLS} cells by fill, and the positive grid's Spearman after the full reset",
        "",
        ["Method", *distinct(masking, "fill"), "Spearman", "Null", "Verdict"],
        [
            [METHOD_NAMES[row["method"]]]
            + [number(cell["excess_logit_drop"]["mean"], 2) for cell in select(masking, method=row["method"])]
            + [number(row["spearman"]["mean"], 2), number(row["null"], 2), row["verdict"]]
            for row in grids
        ],
    )
