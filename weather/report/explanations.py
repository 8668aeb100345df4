"""The chapters on explanations: the first paper's Tables 3 to 5, and the controls that it calls for."""

from collections.abc import Iterator

from weather.report import explanation_plots as plots
from weather.report.blocks import MISSING, Block, Chapter, Table, distinct, interval, listed, number, select, spread
from weather.report.classification import INTERVALS, describe_data, scored_blocks
from weather.report.drawing import METHOD_NAMES
from weather.settings import HEADLINE_CELLS, IMAGENET_MEAN, IMAGENET_STD, MASKED_CELLS
from weather.storage import Arrays, Row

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
PANEL_POPULATION = (
    f"{INTERVALS} Correct predictions and errors are resampled apart, so that they describe this one model on panels "
    "drawn like this one, whose share of errors is not the data's."
)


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


def controls_chapter(record: Row) -> Chapter:
    blocks = [*_null(record), *_fills(record), *_on_request(record)]
    return Chapter("controls", "Controls", [PANEL_POPULATION], blocks)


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


def _definitions(rows: list[Row]) -> str:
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
    return Table(id, title, f"{cases} Mean ± SD. {_definitions(found)}", header, rows, labels=2)


def _null(record: Row) -> Iterator[Table]:
    full = select(record["randomization"], subset="full")
    for reset, name in reversed(plots.RESET_NAMES.items()):
        found = select(full, reset=reset)
        yield Table(
            f"null-{reset}",
            f"The {name} against the model-free null",
            "The null is the correlation that Gaussian noise times (image − reference) reaches with the trained map; "
            "for Grad-CAM it is zero. After the full reset, an explanation is sensitive to the weights if the excess's "
            f"whole interval lies below {record['settings']['margin']}, and insensitive if above. The clipped and "
            f"signed-grid rows tell clipping from pooling. {_definitions(found)}",
            ["Method", "Representation", "Defined", "Spearman", "Null", "Excess", "Verdict"],
            [
                [METHOD_NAMES[row["method"]], row["representation"], f"{row['spearman']['n']} of {row['cases']}"]
                + [
                    interval(row["spearman"]),
                    number(row["null"], 2),
                    interval(row["excess"]),
                    row["verdict"] or MISSING,
                ]
                for row in found
            ],
            labels=2,
            folded=reset != "all",
        )
    if len(resets := distinct(full, "reset")) > 3:
        found = select(full, reset="all")
        yield Table(
            "cascade",
            "Cascading resets",
            f"Mean Spearman as ever more stages are redrawn, from the classifier down. {_definitions(found)}",
            ["Method", "Representation", *resets],
            [
                [METHOD_NAMES[row["method"]], row["representation"]]
                + [number(cells[0]["spearman"]["mean"], 2) if cells else MISSING for cells in by_reset]
                for row in found
                if (same := select(full, method=row["method"], representation=row["representation"]))
                and (by_reset := [select(same, reset=reset) for reset in resets])
            ],
            labels=2,
        )


def _fills(record: Row) -> Iterator[Table]:
    for cells in sorted(MASKED_CELLS, key=lambda cells: cells != HEADLINE_CELLS):
        yield Table(
            f"fills-{cells}",
            f"Every fill, at {cells} cells",
            "Excess logit drop on the whole panel: over random masks under the same fill, and over the model-free "
            "ranking, which masks the cells that differ most from IG's reference (for black, the brightest). "
            "Brightness is the change in the image's mean luma, of 255.",
            ["Method", "Fill", "Over random", "Over the null", "Probability, over random", "Brightness", "Random's"],
            [
                [name, row["fill"], interval(row["excess_logit_drop"]), interval(row["excess_over_null"])]
                + [number(row["excess_probability_drop"])]
                + [number(row[key], 1, 255) for key in ("brightness_change", "random_brightness_change")]
                for method, name in METHOD_NAMES.items()
                for row in select(record["masking"], subset="full", outcome="all", cells=cells, method=method)
            ],
            labels=2,
            folded=cells != HEADLINE_CELLS,
        )


def _on_request(record: Row) -> Iterator[Table]:
    if rows := record["regions"]:
        yield Table(
            "regions",
            "Attribution by region, in percent",
            "A region's share of the positive attribution against its share of the area. Above zero, the method "
            "dwells on it.",
            ["Region", "Method", "Cases", "Area", "Attribution", "Difference"],
            [
                [row["region"], METHOD_NAMES[row["method"]], row["excess"]["n"], number(row["area"], 1, 100)]
                + [number(row["attribution"], 1, 100), interval(row["excess"], 1, 100)]
                for region in distinct(rows, "region")
                for row in select(rows, region=region)
            ],
            labels=2,
        )
    if rows := record["node_change"]:
        yield Table(
            "node-change",
            "IG's change between node counts",
            "Completeness checks only a map's sum. This is the L2 norm of the pixelwise change over that of the finer "
            f"map, and the Spearman correlation of the two positive grids: {REPRESENTATIONS['positive-grid']}.",
            ["Method", "Nodes", "Change, %", "Grid Spearman"],
            [
                [METHOD_NAMES[row["method"]], f"{row['from']} to {row['to']}"]
                + [interval(row["relative_change"], 1, 100), interval(row["grid_spearman"], 3)]
                for row in rows
            ],
            labels=2,
        )
    if rows := record["roar"]:
        yield Table(
            "roar",
            "Remove and retrain, in percent",
            "A new model is trained and tested on images with their top cells in the mean colour. A method that finds "
            "what the task needs costs more accuracy than random removal. Each row is one seed, so that the intervals, "
            "over test groups, leave out how training varies.",
            ["Method", "Cells", "Accuracy", "After random removal", "Loss beyond random"],
            [
                [METHOD_NAMES[row["method"]], row["cells"], interval(row["accuracy"], 1, 100)]
                + [number(row["random_accuracy"], 1, 100), interval(row["excess_loss"], 1, 100)]
                for row in rows
            ],
        )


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
