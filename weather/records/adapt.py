"""The records of `adda/`.

Its `pictures.npz` holds the labels of the embedded images under `source` and `target`, and each `Embedding` under
`<backbone>/<method>/points`. For a model that was given, it holds the frames to label, under `to_label`.
"""

import msgspec
import numpy as np

from weather.records.checkpoint import AdaptedEpoch
from weather.records.common import DataSummary, Estimate, Provenance, Record, Spread


class Teaching(Record, kw_only=True):
    """`teachers/<backbone>-seed<n>.npz`: the teacher's labels for the first so many target images."""

    labels: np.ndarray
    names: float  # how far the class names were trusted, from 0 to 1
    centring: float  # how much of the target's mean was removed, from 0 to 1
    keeps: str  # why the labels are the unadapted model's own, or ""


class Predictions(Record, kw_only=True):
    """Class indices: [images] in `scores/`, and [epochs + 1, the first target images] in `epochs/`."""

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


class TeacherSummary(Record, kw_only=True):
    """As in `Teaching`."""

    images: int
    names: float
    centring: float
    keeps: str | None
    macro: float | None  # of its labels, given the target's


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
    teacher: TeacherSummary | None = None
    shift: float | None = None  # this and the next are of the teacher of release 0.2.0
    regime: str | None = None
    predicted_shares: list[float]
    source: Accuracy | None = None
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
    source: MeanAccuracy | None = None
    target: MeanAccuracy | None = None
    target_test: MeanAccuracy | None = msgspec.field(name="target-test", default=None)
    last: Spread | None = None
    label_free: Spread | None = None
    oracle: Spread | None = None
    flattery: Spread | None = None


class Change(Record, kw_only=True):
    before: str
    after: str
    frames: int


class ChangedFrame(Record, kw_only=True):
    path: str
    before: str
    after: str


class Decision(Record, kw_only=True):
    action: str  # "deploy", "keep" or "label"
    method: str  # of the best adapted model, or "source-only" if none beat the unadapted one
    changes: list[Change]  # of its predictions on the target
    to_label: list[ChangedFrame]
    unlabelled: int  # how many of those have no label yet
    evidence: str | None  # "unseen" test images, or the labelled "sample" of changed frames
    gain: Estimate | None  # in accuracy, on that evidence
    weights: str = ""  # the file or folder of the recommended model


class AdaptResults(Provenance, kw_only=True):
    """`data` is the target."""

    source_data: DataSummary | None
    classes: list[str]
    domains: list[DomainCounts]
    populations: dict[str, int]
    seen_in_target: int  # test images left out as copies of target images
    seen_in_source: int = 0  # and of source images
    target_trained_on: int = 0  # labelled target images that a given model has seen, and that are not scored
    runs: list[Run]
    models: list[MethodScores]
    decision: Decision | None = None  # for a model that was given
