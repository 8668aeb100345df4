"""The first paper's Figures 4 to 7, and the pictures of every case and class."""

from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps

from weather.config import FILLS, HEADLINE_CELLS, MASKED_CELLS
from weather.records.audit import AuditPictures, AuditResults
from weather.report.audit_rows import RESET_NAMES, after_reset, masking_rows
from weather.report.blocks import Gallery, Plot, picture
from weather.report.drawing import COLOURS, METHOD_NAMES, explanation_figure, grid, legend_above, plot

GRID_PIXELS = 12  # of each cell, where a class's mean is drawn


def masking_curves(results: AuditResults) -> Plot:
    outcomes = [outcome for outcome in ("correct", "errors") if masking_rows(results, "grad-cam", outcome)]
    figure, axes = grid(len(outcomes), len(FILLS), 10.5, 0.5 + 2.3 * len(outcomes), sharex=True, sharey="row")
    for outcome, row in zip(outcomes, axes, strict=True):
        for fill, axis in zip(FILLS, row, strict=True):
            axis.axhline(0, color="#999999", linewidth=0.8)
            for method, name in METHOD_NAMES.items():
                drops = [r.excess_logit_drop for r in masking_rows(results, method, outcome) if r.fill == fill]
                mean, low, high = np.array([(drop.mean, drop.low, drop.high) for drop in drops], dtype=float).T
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


def paired_fills(results: AuditResults) -> Plot:
    figure, [axes] = grid(1, 3, 9.5, 3.4)
    for axis, (method, name) in zip(axes, METHOD_NAMES.items(), strict=True):
        axis.axhline(0, color="#999999", linewidth=0.8)
        axis.axvline(0, color="#999999", linewidth=0.8)
        for row in results.reversals:
            if (row.method, row.cells) == (method, HEADLINE_CELLS):
                label, marker, colour = ("correct", "o", COLOURS[5]) if row.correct else ("errors", "x", COLOURS[1])
                axis.plot(row.black, row.mean, marker, color=colour, markersize=4.5, label=label)
        axis.set(title=name, xlabel="excess logit drop, black fill")
    axes[0].set_ylabel("excess logit drop, mean fill")
    legend_above(figure, axes[0])
    note = "A point is one image. In the upper left or lower right quarter, the choice of fill reverses its verdict."
    return plot(figure, "figure-5", f"Figure 5. The two fills, image by image, at {HEADLINE_CELLS} cells", note)


def examples(pictures: AuditPictures) -> Plot:
    maps = zip(pictures.grad_cam, pictures.ig_black, pictures.ig_mean, strict=True)
    by_method = [dict(zip(METHOD_NAMES, of_case, strict=True)) for of_case in maps]
    figure = explanation_figure(list(zip(pictures.titles.tolist(), pictures.rgb, by_method, strict=True)))
    note = (
        "Bright Grad-CAM areas and red IG pixels speak for the predicted class, and blue ones against it. IG is summed "
        "over channels, and its scale ends at its 99th percentile. A plausible picture is no proof: the checks are."
    )
    return plot(figure, "figure-6", "Figure 6. Explanations of panel cases", note)


def class_means(pictures: AuditPictures) -> Iterator[Gallery]:
    if pictures.class_grids is None or pictures.class_titles is None:
        return
    shown = []
    brightest = pictures.class_grids.max(axis=(0, 2, 3), keepdims=True).clip(min=1e-9)
    for title, grids in zip(pictures.class_titles.tolist(), pictures.class_grids / brightest, strict=True):
        enlarged = grids.repeat(GRID_PIXELS, axis=1).repeat(GRID_PIXELS, axis=2)
        shown.append((_side_by_side([colormaps["inferno"](one)[..., :3] for one in enlarged]), title))
    note = (
        "Grad-CAM, IG-black and IG-mean on the 7 × 7 grid, averaged over the cases predicted as each class, whose "
        "number is in brackets. Each method has one scale. A bright spot that stays in one place may be a shortcut."
    )
    yield Gallery("class-means", "Each class's mean map", note, [("", shown)], width=240)


def every_case(pictures: AuditPictures) -> Iterator[Gallery]:
    if pictures.case_rgb is None or pictures.case_maps is None or pictures.case_titles is None:
        return
    shown = []
    for title, pixels, maps in zip(pictures.case_titles.tolist(), pictures.case_rgb, pictures.case_maps, strict=True):
        rgb, (cam, *ig) = pixels / 255, maps.astype(float)
        overlay = 0.4 * rgb.mean(axis=2, keepdims=True) + 0.6 * colormaps["inferno"](cam)[..., :3]
        signed = [colormaps["RdBu_r"]((one + 1) / 2)[..., :3] for one in ig]
        shown.append((_side_by_side([rgb, overlay, *signed]), title))
    note = "From left to right: the input, Grad-CAM, IG-black and IG-mean, as in Figure 6."
    yield Gallery("cases", "Every case of the panel", note, [("", shown)], folded=len(shown) > 60, width=330)


def _side_by_side(panes: list[np.ndarray]) -> str:
    """Pictures [H, W, 3] from 0 to 1, with a white line between them."""
    spaced = np.hstack([np.pad(pane, ((0, 0), (0, 2), (0, 0)), constant_values=1) for pane in panes])
    return picture((255 * spaced[:, :-2]).round().astype(np.uint8))


def correlations(results: AuditResults) -> Plot:
    figure, axes = grid(2, 3, 10.5, 5.4, sharey=True, sharex="col", width_ratios=[2, 5, 5])
    for (reset, reset_name), row in zip(RESET_NAMES.items(), axes, strict=True):
        for axis, colour, (method, name) in zip(row, COLOURS, METHOD_NAMES.items(), strict=False):
            views = [view for view in after_reset(results, reset) if view.method == method]
            axis.axhline(0, color="#999999", linewidth=0.8)
            for i, view in enumerate(views):
                values, ends = np.array(view.values, dtype=float), [i - 0.35, i + 0.35]
                axis.plot(i + np.linspace(-0.2, 0.2, len(values)), values, "o", color=colour, markersize=3, alpha=0.6)
                axis.plot(ends, [view.spearman.mean] * 2, "k-", label=None if i else "mean")
                axis.plot(ends, [view.null] * 2, "k:", label=None if i else "model-free null")
            axis.set_xticks(range(len(views)), [view.representation.replace("-", "\n") for view in views])
            axis.set(title=f"{name}, {reset_name}", ylim=(-1.05, 1.05))
        row[0].set_ylabel("Spearman with the trained model")
    legend_above(figure, axes[0, 1])
    note = (
        "A dot is one image. An explanation that depends on the weights falls to the dotted line, which noise times "
        "(image − reference) reaches with no model at all."
    )
    return plot(figure, "figure-7", "Figure 7. Parameter randomisation, by representation", note)
