"""The records of `internal/`, `holdout/` and `transfer/`."""

import numpy as np

from weather.config import Recipe
from weather.records.checkpoint import Epoch
from weather.records.common import DataSummary, Estimate, PoolScores, Provenance, Record, Scores, Spread

BaselineSetting = dict[str, str | int | float]


class Probabilities(Record, kw_only=True):
    """`scores/*.npz`: one model on the test split, whose images are in the order of their pixel digests."""

    probabilities: np.ndarray  # [images, classes]
    setting: int = 0  # of a colour baseline: which of its grid was selected


class FitScores(Scores, kw_only=True, omit_defaults=True):
    """One fitted model on the test split."""

    model: str
    seed: int
    baseline: bool
    # Of a colour baseline:
    setting: BaselineSetting | None = None
    # Of a network:
    start: str | None = None
    recipe: Recipe | None = None
    history: list[Epoch] = []
    selected_epoch: int | None = None
    weights_digest: str | None = None
    # Where every class names a weather and a time:
    weather_accuracy: float | None = None
    weather_macro_f1: float | None = None
    time_accuracy: float | None = None
    time_macro_f1: float | None = None


class ModelScores(Record, kw_only=True, omit_defaults=True):
    """One kind of model, over its seeds."""

    model: str
    baseline: bool
    seeds: list[int]
    accuracy: Spread
    macro_precision: Spread
    macro_recall: Spread
    macro_f1: Spread
    class_f1: list[float | None]
    accuracy_interval: Estimate
    weather_accuracy: Spread | None = None
    time_accuracy: Spread | None = None
    strict_accuracy: Estimate | None = None  # on the `strict_test_images`, if there are any


class Difference(Estimate, kw_only=True):
    """The accuracy of `model` less that of `minus`, on the same images."""

    model: str
    minus: str


class ClassifyResults(Provenance, kw_only=True):
    protocol: str
    populations: dict[str, int]  # train, val and test; then each reason for which images are in none
    classes: list[str]
    macro_classes: list[str]
    fits: list[FitScores]
    models: list[ModelScores]
    differences: list[Difference]
    # Under the paper's grouping: how many test images the strict one links to no training or validation image.
    strict_test_images: int | None = None


class TransferResults(PoolScores, kw_only=True):
    """It has the fields of `Provenance` beside its scores."""

    versions: dict[str, str]
    settings: dict[str, object]
    digests: dict[str, str | dict[str, str]]
    data: DataSummary
    device: str = "not recorded"
    precision: str = "not recorded"
    model: str
    classes: list[str]
    left_out: dict[str, int]  # the data's labels that no class maps to
