"""What `weather.load(...).predict` and `.explain` return, and `weather explain` stores."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Prediction:
    path: str  # empty for an image that came as pixels
    predicted: str
    probability: float
    probabilities: dict[str, float]
    weather: str | None = None  # where class names have these parts: the most probable of each, over all classes
    time: str | None = None


@dataclass(frozen=True)
class Explanation:
    prediction: Prediction
    rgb: np.ndarray  # [H, W, 3] from 0 to 1: what the network saw
    maps: dict[str, np.ndarray]  # raw: "grad-cam" [h, w]; "ig-black" and "ig-mean" [C, H, W]
    nodes: dict[str, int]  # for each IG method
    residual: dict[str, float]
    converged: dict[str, bool]
