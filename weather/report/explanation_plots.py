"""The first paper's Figures 4 to 7."""

import numpy as np

from weather.config import HEADLINE_CELLS, MASKED_CELLS
from weather.report.blocks import Plot, distinct, select
from weather.report.drawing import COLOURS, METHOD_NAMES, explanation_figure, grid, legend_above, plot
from weather.runs.files import Arrays, Row

RESET_NAMES = {"classifier": "classifier reset", "all": "full reset"}


def masking_curves(record: Row) -> Plot:
    rows = select(record["masking"], subset="full")
    outcomes = [outcome for outcome in ("correct", "errors") if select(rows, outcome=outcome)]
    fills = distinct(rows, "fill")
    figure, axes = grid(len(outcomes), len(fills), 10.5, 0.5 + 2.3 * len(outcomes), sharex=True, sharey="row")
    for outcome, row in zip(outcomes, axes, strict=True):
        for fill, axis in zip(fills, row, strict=True):
            axis.axhline(0, color="#999999", linewidth=0.8)
            for method, name in METHOD_NAMES.items():
                found = [r["excess_logit_drop"] for r in select(rows, outcome=outcome, fill=fill, method=method)]
                mean, low, high = np.array([[f[key] for f in found] for key in ("mean", "low", "high")], dtype=float)
                axis.plot(MASKED_CELLS, mean, "o-", markersize=4, label=name)
                axis.fill_between(MASKED_CELLS, low, high, alpha=0.15, linewidth=0)
            axis.set(title=f"{outcome}, {fill} fill", xticks=MASKED_CELLS)
        row[0].set_ylabel("excess logit drop")
    figure.supxlabel("cells masked, of 49", size=9)
    legend_above(figure, axes[0, 0])
    note = (
        "Above zero, masking a method's top cells lowers the predicted class's logit more than masking random cells "
        "does. Bands are 95% intervals, where there are 20 groups."
    )
    return plot(figure, "figure-4", "Figure 4. Masking against random controls", note)


def paired_fills(record: Row) -> Plot:
    figure, [axes] = grid(1, 3, 9.5, 3.4)
    for axis, (method, name) in zip(axes, METHOD_NAMES.items(), strict=True):
        axis.axhline(0, color="#999999", linewidth=0.8)
        axis.axvline(0, color="#999999", linewidth=0.8)
        for row in select(record["reversals"], method=method, cells=HEADLINE_CELLS):
            label, marker, colour = ("correct", "o", COLOURS[5]) if row["correct"] else ("errors", "x", COLOURS[1])
            axis.plot(row["black"], row["mean"], marker, color=colour, markersize=4.5, label=label)
        axis.set(title=name, xlabel="excess logit drop, black fill")
    axes[0].set_ylabel("excess logit drop, mean fill")
    legend_above(figure, axes[0])
    note = "A point is one image. In the upper left or lower right quarter, the choice of fill reverses its verdict."
    return plot(figure, "figure-5", f"Figure 5. The two fills, image by image, at {HEADLINE_CELLS} cells", note)


def examples(pictures: Arrays) -> Plot:
    note = (
        "Bright Grad-CAM areas and red IG pixels speak for the predicted class, and blue ones against it. IG is summed "
        "over channels, and its scale ends at its 99th percentile. A plausible picture is no proof: the checks are."
    )
    return plot(explanation_figure(pictures), "figure-6", "Figure 6. Explanations of panel cases", note)


def correlations(record: Row) -> Plot:
    rows = select(record["randomization"], subset="full")
    figure, axes = grid(2, 3, 10.5, 5.4, sharey=True, sharex="col", width_ratios=[2, 5, 5])
    for (reset, reset_name), row in zip(RESET_NAMES.items(), axes, strict=True):
        for axis, colour, (method, name) in zip(row, COLOURS, METHOD_NAMES.items(), strict=False):
            found = select(rows, reset=reset, method=method)
            axis.axhline(0, color="#999999", linewidth=0.8)
            for i, cell in enumerate(found):
                values = np.array(cell["values"], dtype=float)
                axis.plot(i + np.linspace(-0.2, 0.2, len(values)), values, "o", color=colour, markersize=3, alpha=0.6)
                for level, style, label in (
                    (cell["spearman"]["mean"], "k-", "mean"),
                    (cell["null"], "k:", "model-free null"),
                ):
                    axis.plot([i - 0.35, i + 0.35], [level] * 2, style, label=None if i else label)
            axis.set_xticks(range(len(found)), [cell["representation"].replace("-", "\n") for cell in found])
            axis.set(title=f"{name}, {reset_name}", ylim=(-1.05, 1.05))
        row[0].set_ylabel("Spearman with the trained model")
    legend_above(figure, axes[0, 1])
    note = (
        "A dot is one image. An explanation that depends on the weights falls to the dotted line, which noise times "
        "(image − reference) reaches with no model at all."
    )
    return plot(figure, "figure-7", "Figure 7. Parameter randomisation, by representation", note)
