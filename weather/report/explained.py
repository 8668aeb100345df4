"""What `weather explain` shows of one image."""

from weather.records.explain import Explanation
from weather.report.drawing import explanation_figure, png, styled


def explanation_png(explanation: Explanation) -> bytes:
    title = f"{explanation.prediction.predicted}, probability {explanation.prediction.probability:.3f}"
    with styled():
        figure = explanation_figure([(title, explanation.rgb, explanation.maps)])
        figure.supxlabel(f"Red speaks for the class and blue against it. {completeness(explanation)}", size=8)
        return png(figure)


def completeness(explanation: Explanation) -> str:
    parts = []
    for method, residual in explanation.residual.items():
        flag = "" if explanation.converged[method] else " (not converged)"
        parts.append(f"{method} {residual:.4f} at {explanation.nodes[method]} nodes{flag}")
    return f"Completeness residual: {', '.join(parts)}"
