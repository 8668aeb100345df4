"""The records of `check/`."""

import math
from typing import Literal

import numpy as np

from weather.records.common import Estimate, PoolScores, Provenance, Record

Status = Literal["pass", "fail", "undecided", "skipped"]


class Figure(Record, kw_only=True):
    """One measured share, or difference of shares."""

    name: str
    estimate: Estimate
    reference: float | None = None  # what it is set against, such as chance

    @property
    def mean(self) -> float:
        return math.nan if self.estimate.mean is None else self.estimate.mean


class Example(Record, kw_only=True):
    """A picture that a check shows. Its pixels are in `pictures.npz`, under `<check>/<place in the list>`."""

    heading: str
    caption: str


class Shortcut(Record, kw_only=True):
    """A part of the picture that was pasted from images of a class into other images."""

    label: str
    place: str
    box: list[float]  # left, top, right and bottom, as shares of the input; for the border, what lies inside it
    turned: Estimate  # the share of the other images that then became this class
    turned_elsewhere: Estimate  # the same for the most persuasive part that lies away from this one
    lost: Estimate  # the share of the class's images that left it when this part was inpainted
    lost_elsewhere: Estimate
    is_mark: bool  # whether the class's images, and no others, show the same edges here
    proven: bool


class Suspect(Record, kw_only=True):
    path: str
    label: str
    predicted: str
    label_probability: float


class Check(Record, kw_only=True):
    name: str
    status: Status
    summary: str  # one plain sentence
    weak: bool = False  # it found a weakness whose acceptable level is the user's to set
    axis: str = ""  # what the figures measure
    figures: list[Figure] = []
    measures: dict[str, Estimate] = {}  # those that `--require` can name
    examples: list[Example] = []
    shortcuts: list[Shortcut] = []
    suspects: list[Suspect] = []  # the likeliest first
    threshold: float | None = None  # of confidence, from which the wanted accuracy is reached
    leaked: int | None = None  # how many test images


class Requirement(Record, kw_only=True):
    name: str
    check: str
    level: float
    status: Status  # only "pass" meets it
    summary: str


class CheckResults(Provenance, kw_only=True):
    model: str
    classes: list[str]
    verdict: Status  # "fail" ends the command with 1
    summary: str
    pool: PoolScores
    checks: list[Check]
    requirements: list[Requirement]


class Logits(Record, kw_only=True):
    """`scores/*.npz`: the model's outputs for some images, changed or not."""

    logits: np.ndarray
