"""The chapter on the controls that the first paper calls for."""

from weather.config import HEADLINE_CELLS, MASKED_CELLS
from weather.records.audit import AuditResults
from weather.report.audit_rows import REPRESENTATIONS, RESET_NAMES, after_reset, definitions, every_fill
from weather.report.blocks import Chapter, Table
from weather.report.drawing import METHOD_NAMES
from weather.report.wording import MISSING, interval, number, percent

PANEL_POPULATION = (
    "Brackets hold 95% bootstrap intervals over similarity groups; fewer than 20 groups get none. Correct predictions "
    "and errors are resampled apart, so that they describe this one model on panels drawn like this one, whose share "
    "of errors is not the data's."
)


def controls_chapter(results: AuditResults) -> Chapter:
    tables = [_null(results, "all"), _null(results, "classifier"), _cascade(results), _fills(results, HEADLINE_CELLS)]
    tables += [_fills(results, cells) for cells in MASKED_CELLS if cells != HEADLINE_CELLS]
    tables += [_regions(results), _node_change(results), _retrained(results)]
    return Chapter("controls", "Controls", [PANEL_POPULATION], [table for table in tables if table.rows])


def _null(results: AuditResults, reset: str) -> Table:
    views = after_reset(results, reset)
    return Table(
        f"null-{reset}",
        f"The {RESET_NAMES[reset]} against the model-free null",
        "The null is the correlation that Gaussian noise times (image − reference) reaches with the trained map; for "
        "Grad-CAM it is zero. The relative excess is the excess as a share of the room between the null and 1; "
        "Grad-CAM's comes from further images and resets. An explanation is sensitive to the weights if that whole "
        f"interval lies below {results.settings['margin']}, and insensitive if above. The clipped and signed-grid rows "
        f"tell clipping from pooling. {definitions(views)}",
        ["Method", "Representation", "Defined", "Spearman", "Null", "Excess", "Relative excess", "Verdict"],
        [
            [
                METHOD_NAMES[row.method],
                row.representation,
                f"{row.spearman.n} of {row.cases}",
                interval(row.spearman),
                number(row.null, 2),
                interval(row.excess),
                interval(row.relative_excess) if row.relative_excess else MISSING,
                row.verdict or MISSING,
            ]
            for row in views
        ],
        labels=2,
        folded=reset != "all",
    )


def _cascade(results: AuditResults) -> Table:
    means = {
        (r.method, r.representation, r.reset): r.spearman.mean for r in results.randomization if r.subset == "full"
    }
    resets = list(dict.fromkeys(row.reset for row in results.randomization))
    views = after_reset(results, "all") if any(reset.startswith("down-to-") for reset in resets) else []
    rows = []
    for view in views:
        by_reset = [number(means.get((view.method, view.representation, reset)), 2) for reset in resets]
        rows.append([METHOD_NAMES[view.method], view.representation, *by_reset])
    note = f"Mean Spearman as ever more stages are redrawn, from the classifier down. {definitions(views)}"
    return Table("cascade", "Cascading resets", note, ["Method", "Representation", *resets], rows, labels=2)


def _fills(results: AuditResults, cells: int) -> Table:
    return Table(
        f"fills-{cells}",
        f"Every fill, at {cells} cells",
        "Excess logit drop on the whole panel: over random masks under the same fill, and over the model-free "
        "ranking, which masks the cells that differ most from IG's reference (for black, the brightest). "
        "Brightness is the change in the image's mean luma, of 255.",
        ["Method", "Fill", "Over random", "Over the null", "Probability, over random", "Brightness", "Random's"],
        [
            [
                name,
                row.fill,
                interval(row.excess_logit_drop),
                interval(row.excess_over_null),
                number(row.excess_probability_drop),
                number(row.brightness_change, 1, 255),
                number(row.random_brightness_change, 1, 255),
            ]
            for method, name in METHOD_NAMES.items()
            for row in every_fill(results, method, cells)
        ],
        labels=2,
        folded=cells != HEADLINE_CELLS,
    )


def _regions(results: AuditResults) -> Table:
    order = list(dict.fromkeys(row.region for row in results.regions))
    rows = []
    for row in sorted(results.regions, key=lambda row: order.index(row.region)):
        shares = [percent(row.area), percent(row.attribution), interval(row.excess, 1, 100)]
        rows.append([row.region, METHOD_NAMES[row.method], row.excess.n, *shares])
    return Table(
        "regions",
        "Attribution by region, in percent",
        "A region's share of the positive attribution against its share of the area, on a panel of the images that "
        "have label images. Above zero, the method dwells on it.",
        ["Region", "Method", "Cases", "Area", "Attribution", "Difference"],
        rows,
        labels=2,
    )


def _node_change(results: AuditResults) -> Table:
    rows = []
    for row in results.node_change:
        changes = [interval(row.relative_change, 1, 100), interval(row.grid_spearman, 3)]
        rows.append([METHOD_NAMES[row.method], f"{row.coarse} to {row.fine}", *changes])
    return Table(
        "node-change",
        "IG's change between node counts",
        "Completeness checks only a map's sum. This is the L2 norm of the pixelwise change over that of the finer "
        f"map, and the Spearman correlation of the two positive grids: {REPRESENTATIONS['positive-grid']}.",
        ["Method", "Nodes", "Change, %", "Grid Spearman"],
        rows,
        labels=2,
    )


def _retrained(results: AuditResults) -> Table:
    rows = []
    for row in results.roar:
        scores = [interval(row.accuracy, 1, 100), percent(row.random_accuracy), interval(row.excess_loss, 1, 100)]
        rows.append([METHOD_NAMES[row.method], row.cells, *scores])
    return Table(
        "roar",
        "Remove and retrain, in percent",
        "A new model is trained and tested on images with their top cells in the mean colour. A method that finds "
        "what the task needs costs more accuracy than random removal. Each row is one seed, so that the intervals, "
        "which are those of accuracies, leave out how training varies.",
        ["Method", "Cells", "Accuracy", "After random removal", "Loss beyond random"],
        rows,
    )
