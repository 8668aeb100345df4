"""The records of `adda/`.

Its `pictures.npz` holds the labels of the embedded images under `source` and `target`, and each `Embedding` under
`<backbone>/<method>/points`.
"""

import msgspec
import numpy as np

from weather.records.checkpoint import AdaptedEpoch
from weather.records.common import DataSummary, Provenance, Record, Spread


class Features(Record, kw_only=True):
    """`teachers/<backbone>.npz`: the descriptions of the source's training images and of the target."""

    source: np.ndarray
    target: np.ndarray


class Teaching(Features, kw_only=True):
    """`teachers/<backbone>-seed<n>.npz`: a source model's features, and the teacher's labels for the target."""

    labels: np.ndarray
    unadapted: np.ndarray  # the source model's own predictions
    shift: float
    regime: str


class Predictions(Record, kw_only=True):
    """Class indices: [images] in `scores/`, and [epochs + 1, target images] in `epochs/`."""

    predictions: np.ndarray


class Embedding(Record, kw_only=True):
    points: np.ndarray  # t-SNE of some source images, then of some target images


class DomainCounts(Record, kw_only=True):
    domain: str
    name: str
    classes: dict[str, int]
    other: dict[str, int]


class Accuracy(Record, kw_only=True):
    macro: float
    overall: float
    by_class: list[float | None]


class Run(Record, kw_only=True, omit_defaults=True):
    """One backbone, method and seed. Target scores are there only given target labels."""

    backbone: str
    method: str
    seed: int
    start: str
    select: str
    epoch: int
    chosen: str | None = None
    history: list[AdaptedEpoch] = []
    shift: float
    regime: str
    predicted_shares: list[float]
    source: Accuracy
    target: Accuracy | None = None
    target_test: Accuracy | None = msgspec.field(name="target-test", default=None)
    # Target macro accuracy at the epoch that each rule takes, and the oracle's gain over the label-free rule:
    last: float | None = None
    label_free: float | None = None
    oracle: float | None = None
    flattery: float | None = None


class MeanAccuracy(Record, kw_only=True):
    macro: Spread
    overall: Spread
    by_class: list[float | None]


class MethodScores(Record, kw_only=True, omit_defaults=True):
    """The runs of one backbone and method, over their seeds."""

    backbone: str
    method: str
    select: str
    seeds: list[int]
    epochs: list[int]
    source: MeanAccuracy
    target: MeanAccuracy | None = None
    target_test: MeanAccuracy | None = msgspec.field(name="target-test", default=None)
    last: Spread | None = None
    label_free: Spread | None = None
    oracle: Spread | None = None
    flattery: Spread | None = None


class AdaptResults(Provenance, kw_only=True):
    """`data` is the target."""

    source_data: DataSummary
    classes: list[str]
    domains: list[DomainCounts]
    populations: dict[str, int]
    seen_in_target: int  # test images left out as copies of target images
    seen_in_source: int = 0  # and of source images
    runs: list[Run]
    models: list[MethodScores]
