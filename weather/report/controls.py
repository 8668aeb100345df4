"""The chapter on the controls that the first paper calls for."""

from collections.abc import Iterator

from weather.config import HEADLINE_CELLS, MASKED_CELLS
from weather.report import explanation_plots as plots
from weather.report.blocks import MISSING, Chapter, Table, distinct, interval, number, select
from weather.report.classification import INTERVALS
from weather.report.drawing import METHOD_NAMES
from weather.report.explanations import REPRESENTATIONS, definitions
from weather.runs.files import Row

PANEL_POPULATION = (
    f"{INTERVALS} Correct predictions and errors are resampled apart, so that they describe this one model on panels "
    "drawn like this one, whose share of errors is not the data's."
)


def controls_chapter(record: Row) -> Chapter:
    blocks = [*_null(record), *_fills(record), *_on_request(record)]
    return Chapter("controls", "Controls", [PANEL_POPULATION], blocks)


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
            f"signed-grid rows tell clipping from pooling. {definitions(found)}",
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
            f"Mean Spearman as ever more stages are redrawn, from the classifier down. {definitions(found)}",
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
