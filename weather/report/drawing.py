"""The look that all plots share."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from weather.report.blocks import Plot

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # safe for colour blindness
METHOD_NAMES = {"grad-cam": "Grad-CAM", "ig-black": "IG-black", "ig-mean": "IG-mean"}
MAX_CLASSES = 60  # more do not fit on an axis
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLOURS),
    "legend.frameon": False,
    "text.parse_math": False,  # class names are text, whatever dollar signs they hold
    "text.usetex": False,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def grid(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def plot(figure: Figure, id: str, title: str, note: str, folded: bool = False) -> Plot:
    return Plot(id, title, note, png(figure), figure.get_figwidth(), folded)


def legend_above(figure: Figure, axis: Any) -> None:
    figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=6)


def short(names: Sequence[str]) -> list[str]:
    return [name if len(name) <= 24 else f"{name[:23]}…" for name in names]


def confusion_figure(matrices: Mapping[str, np.ndarray], classes: Sequence[str]) -> Figure:
    side = max(3.0, 1.3 + 0.19 * len(classes))
    columns = min(len(matrices), max(1, int(11 // side)))
    rows = -(-len(matrices) // columns)
    figure, axes = grid(rows, columns, side * columns, side * rows)
    for axis in axes.flat[len(matrices) :]:
        axis.remove()
    for axis, (name, counts) in zip(axes.flat, matrices.items(), strict=False):
        shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
        axis.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for i, j in np.argwhere(counts):
            colour = "white" if shares[i, j] > 0.55 else "black"
            axis.text(j, i, counts[i, j], ha="center", va="center", color=colour, size=6 if len(classes) > 9 else 9)
        axis.set_xticks(range(len(classes)), short(classes), rotation=90, size=7.5)
        axis.set_yticks(range(len(classes)), short(classes), size=7.5)
        axis.set(title=name, xlabel="predicted", ylabel="true")
    return figure


def explanation_figure(examples: Sequence[tuple[str, np.ndarray, Mapping[str, np.ndarray]]]) -> Figure:
    """A row for each title, picture and raw maps: the input, Grad-CAM over it, and IG on symmetric scales."""
    figure, axes = grid(len(examples), 4, 10.5, 2.55 * len(examples), subplot_kw={"xticks": [], "yticks": []})
    for (title, rgb, maps), row in zip(examples, axes, strict=True):
        cam = maps["grad-cam"]
        row[0].imshow(rgb)
        row[0].set_title(title)
        row[1].imshow(rgb.mean(axis=2), cmap="gray", vmin=0, vmax=1)
        extent = (-0.5, rgb.shape[1] - 0.5, rgb.shape[0] - 0.5, -0.5)
        overlay = {"alpha": 0.6, "extent": extent, "interpolation": "bilinear"}
        shown = [row[1].imshow(cam, "inferno", vmin=0, vmax=cam.max() or 1, **overlay)]
        for axis, method in zip(row[2:], ("ig-black", "ig-mean"), strict=True):
            signed = maps[method].sum(axis=0)
            limit = np.quantile(np.abs(signed), 0.99) or 1
            shown.append(axis.imshow(signed, cmap="RdBu_r", vmin=-limit, vmax=limit))
        for axis, image, name in zip(row[1:], shown, METHOD_NAMES.values(), strict=True):
            axis.set_title(name)
            figure.colorbar(image, shrink=0.7, pad=0.02).ax.tick_params(labelsize=7)
        for axis in row:
            axis.spines[:].set(visible=True, color="#aaaaaa")
    return figure
