"""The files that `weather explain` writes for one image."""

from pathlib import Path
from typing import Any

import numpy as np

from weather.report.drawing import explanation_figure, png, styled
from weather.runs.files import Row, atomic, write_arrays


def write_explanation(stem: Path, explanation: Any) -> Row:
    """Save a picture and the raw arrays beside `stem`, and return the row that describes them."""
    prediction = explanation.prediction
    row = {"path": prediction.path, "predicted": prediction.predicted, "probability": round(prediction.probability, 6)}
    row |= {
        f"{method}-{name}": value
        for name in ("nodes", "residual", "converged")
        for method, value in getattr(explanation, name).items()
    }
    arrays = explanation.maps | {"rgb": explanation.rgb}
    write_arrays(stem.with_name(f"{stem.name}.npz"), arrays | row)
    title = f"{prediction.predicted}, probability {prediction.probability:.3f}"
    with styled(), atomic(stem.with_name(f"{stem.name}.png")) as partial:
        figure = explanation_figure(
            {name: values[None] for name, values in arrays.items()} | {"titles": np.array([title])}
        )
        figure.supxlabel(f"Red speaks for the class and blue against it. {completeness(explanation)}", size=8)
        partial.write_bytes(png(figure))
    return row | {"picture": f"{stem.name}.png"}


def completeness(explanation: Any) -> str:
    return "Completeness residual: " + ", ".join(
        f"{method} {residual:.4f} at {explanation.nodes[method]} nodes"
        + ("" if explanation.converged[method] else " (not converged)")
        for method, residual in explanation.residual.items()
    )
