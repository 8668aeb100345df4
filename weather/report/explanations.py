"""The chapter on explanations: the first paper's Tables 3 to 5."""

from weather.config import FILLS, HEADLINE_CELLS, IMAGENET_MEAN, IMAGENET_STD, MASKED_CELLS, REFERENCES
from weather.records.audit import AuditPictures, AuditResults, ModelSummary
from weather.report import explanation_plots as plots
from weather.report.audit_rows import after_reset, definitions, every_fill, judged_grids, masking_rows
from weather.report.blocks import Block, Chapter, Table
from weather.report.data import describe_data, describe_omissions
from weather.report.drawing import METHOD_NAMES
from weather.report.scores import confusion_plots, describe_scores, score_table
from weather.report.wording import listed, mean_and_sd, number

PAPER_REPRESENTATIONS = ("map", "signed", "absolute", "positive-grid")


def explanation_chapter(results: AuditResults, pictures: AuditPictures) -> Chapter:
    panel, classes = results.panel, results.subject.classes
    paragraphs = [
        describe_data(results.data),
        *describe_omissions(results.data),
        _describe_model(results.subject),
        f"The panel comes from {results.pool.description}: {panel.correct} correct predictions and {panel.errors} "
        f"errors, of which {panel.randomized} are also randomised. Every check explains the class that the trained "
        f"model predicts. {' '.join(panel.cuts)}",
    ]
    common_masked = (
        f"The {panel.common_correct} correct predictions and {panel.common_errors} errors whose trained IG passed from "
        "both references."
    )
    common_reset = f"The {panel.common_randomized} cases whose IG passed from both references, also after both resets."
    blocks: list[Block] = [
        score_table("audited", "The audited model", results.pool, classes),
        *confusion_plots("audited", results.pool, classes),
        _integration(results),
        plots.masking_curves(results),
        _masking(results, "full", "table-4", "Table 4. Excess logit drop over random masking", "The full panel."),
        *_masking_by_class(results),
        plots.paired_fills(results),
        _reversals(results),
        plots.examples(pictures),
        *plots.class_means(pictures),
        *plots.every_case(pictures),
        plots.correlations(results),
        _correlations(results, "full", "correlations", "Spearman correlation after a reset", "All randomised cases."),
        _correlations(results, "common", "table-5", "Table 5. The same on the common subset", common_reset),
        _masking(results, "common", "masking-common", "Table 4 on the common subset", common_masked),
    ]
    accuracy = f"The audited model is a {results.subject.model}. {describe_scores(results.pool)}"
    return Chapter("explanations", "Explanations", paragraphs, blocks, [accuracy, _headline(results)])


def _describe_model(model: ModelSummary) -> str:
    steps, (height, width) = model.preprocessing, model.input
    if steps is None:
        inputs = "its own preprocessing"
    elif (steps.mean, steps.std) == (IMAGENET_MEAN, IMAGENET_STD):
        inputs = f"a {steps.resize} resize and ImageNet normalisation"
    else:
        inputs = f"a {steps.resize} resize, mean {steps.mean} and SD {steps.std}"
    colour = ", ".join(f"{255 * value:.0f}" for value in model.channel_means)
    return (
        f"The model is a {model.model} at {width} × {height}, with {inputs}. Its outputs are, in order, "
        f"{listed(model.classes, 60)}. Grad-CAM reads {model.layer}, and the classifier reset redraws "
        f"{model.classifier}. Black is RGB 0. The mean colour, RGB ({colour}), is that of {model.channel_means_from}."
    )


def _integration(results: AuditResults) -> Table:
    ladder = results.settings["nodes"]
    assert isinstance(ladder, list)
    failed = [f"{path} ({row.weights}, {row.reference})" for row in results.integration for path in row.failed]
    rows = []
    for row in results.integration:
        residuals = [number(row.median_residual, 4), number(row.max_residual, 4)]
        rows.append([row.weights, row.reference, row.cases, *row.passed_at, len(row.failed), *residuals])
    passed = [f"Passed at {count} nodes" for count in ladder]
    return Table(
        "table-3",
        "Table 3. Completeness of Integrated Gradients",
        "IG passes when its sum is within 0.001 + 1% of the logit's change from the reference. Failures stay in the "
        f"full panel's tables: {listed(failed, 6) or 'there are none'}.",
        ["Weights", "Reference", "Cases", *passed, "Failed", "Median residual", "Largest residual"],
        rows,
        labels=2,
    )


def _masking(results: AuditResults, subset: str, id: str, title: str, cases: str) -> Table:
    rows = []
    for outcome in ("correct", "errors"):
        for method, name in METHOD_NAMES.items():
            for fill in REFERENCES:
                by_area = [row for row in masking_rows(results, method, outcome, subset) if row.fill == fill]
                if by_area:
                    drops = [mean_and_sd(row.excess_logit_drop) for row in by_area]
                    tied = sum(row.tied for row in by_area)
                    rows.append([outcome, name, fill, by_area[0].excess_logit_drop.n, *drops, tied])
    note = (
        f"{cases} Mean ± SD over images of the logit drop under the method's mask, less its mean under ten random "
        "masks of as many cells. Tied masks reached cells of equal score, which a seeded permutation then ordered."
    )
    header = ["Outcome", "Method", "Fill", "Cases", *(f"{cells} cells" for cells in MASKED_CELLS), "Tied masks"]
    return Table(id, title, note, header, rows, labels=3, folded=subset == "common")


def _masking_by_class(results: AuditResults) -> list[Table]:
    rows: dict[tuple[str, str], list[object]] = {}
    for row in results.masking_by_class:
        cells = rows.setdefault((row.predicted, row.method), [row.predicted, METHOD_NAMES[row.method]])
        if row.fill == FILLS[0]:
            cells.append(row.excess_logit_drop.n)
        cells.append(mean_and_sd(row.excess_logit_drop, 2))
    table = Table(
        "masking-by-class",
        f"Excess logit drop by predicted class, at {HEADLINE_CELLS} cells",
        "Mean ± SD under each fill. A class far above the others rests on a small part of the picture.",
        ["Predicted", "Method", "Cases", *FILLS],
        list(rows.values()),
        labels=2,
        folded=len(rows) > 24,
    )
    return [table] if rows else []


def _reversals(results: AuditResults) -> Table:
    rows: dict[tuple[bool, str], list[str]] = {}
    for row in results.reversals:
        first_cells = ["correct" if row.correct else "errors", METHOD_NAMES[row.method]]
        rows.setdefault((row.correct, row.method), first_cells).append(f"{row.reversed} of {row.cases}")
    note = "Images whose excess logit drop has one sign under black fill and the other under mean fill."
    header = ["Outcome", "Method", *(f"{cells} cells" for cells in MASKED_CELLS)]
    return Table("reversals", "Sign reversals between the fills", note, header, list(rows.values()), labels=2)


def _correlations(results: AuditResults, subset: str, id: str, title: str, cases: str) -> Table:
    rows, shown = [], []
    for head, full in zip(after_reset(results, "classifier", subset), after_reset(results, "all", subset), strict=True):
        if full.representation in PAPER_REPRESENTATIONS:
            cells = [METHOD_NAMES[full.method], full.representation]
            for row in (head, full):
                cells += [mean_and_sd(row.spearman), f"{row.spearman.n} of {row.cases}"]
            rows.append([*cells, number(full.null)])
            shown.append(full)
    header = ["Method", "Representation", "Classifier reset", "Defined", "Full reset", "Defined", "Model-free null"]
    return Table(id, title, f"{cases} Mean ± SD. {definitions(shown)}", header, rows, labels=2)


def _headline(results: AuditResults) -> Table:
    rows = []
    for row in judged_grids(results):
        drops = [number(fill.excess_logit_drop.mean, 2) for fill in every_fill(results, row.method)]
        rows.append([METHOD_NAMES[row.method], *drops, number(row.spearman.mean, 2), number(row.null, 2), row.verdict])
    title = (
        f"Excess logit drop at {HEADLINE_CELLS} cells by fill, and the positive grid's Spearman after the full reset"
    )
    return Table("", title, "", ["Method", *FILLS, "Spearman", "Null", "Verdict"], rows)
