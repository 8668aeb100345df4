"""What the records of several sections share."""

import msgspec
import numpy as np


class Record(msgspec.Struct, kw_only=True):
    """Stored as a JSON object or, if its fields are arrays, as an `.npz` file."""


class Origin(Record, kw_only=True):
    """What a saved unit of work was computed from."""

    revision: int  # of the code that made it
    inputs: dict[str, object]  # data, weights and settings
    built_on: dict[str, str]  # the name and SHA-256 of each saved unit that it was made from


class Receipt(Record, kw_only=True):
    """`.weather/<name>.json` beside each file that we write."""

    # By SHA-256: the file, then the one that it replaced, which is still there if the process died in between.
    contents: dict[str, Origin | None]


class Spread(Record, kw_only=True):
    mean: float | None
    sd: float | None  # the sample's
    n: int  # how many values are defined


class Estimate(Spread, kw_only=True):
    """A mean over images, with a 95% interval that treats each group of similar images as one observation."""

    groups: int
    low: float | None
    high: float | None

    def is_above(self, level: float) -> bool:
        """Whether the whole interval is."""
        return self.low is not None and self.low > level

    def is_below(self, level: float) -> bool:
        return self.high is not None and self.high < level


class Scores(Record, kw_only=True):
    """Macro means cover the classes that have a true example. The others' scores are null."""

    accuracy: float
    errors: int
    macro_precision: float
    macro_recall: float
    macro_f1: float
    class_precision: list[float | None]
    class_recall: list[float | None]
    class_f1: list[float | None]
    confusion: list[list[int]]  # [true][predicted]


class ClassOrder(Record, kw_only=True):
    """Another naming of a model's outputs, and the accuracy under it."""

    class_names: list[str]
    accuracy: float


class PoolScores(Scores, kw_only=True):
    """One model on the images of a data set that it has not seen."""

    images: int
    macro_classes: list[str]
    accuracy_interval: Estimate
    description: str = "all of the data"
    excluded: dict[str, int] = {}  # why images were not scored, and how many
    better_order: ClassOrder | None = None  # if the class names seem to be in the wrong order


class DataSummary(Record, kw_only=True):
    name: str
    layout: str
    synthetic: bool
    images: int
    groups: int
    largest_group: int
    exact_duplicates: int
    conflicting: list[str]  # paths of identical pixels under different labels
    unreadable: dict[str, str]  # path -> cause
    passed_over: dict[str, int]
    grouping: str = "paper"


class Provenance(Record, kw_only=True):
    """What every `results.json` holds."""

    versions: dict[str, str]
    settings: dict[str, object]
    digests: dict[str, str | dict[str, str]]
    data: DataSummary
    device: str = "not recorded"  # of the command that wrote the file; each epoch of a fit has its own
    precision: str = "not recorded"


class DataPictures(Record, kw_only=True):
    """`pictures.npz` of a classification: the few small images from which a report is rebuilt without the data."""

    examples: np.ndarray  # uint8 [n, side, side, 3], a training image of each class
    example_labels: np.ndarray
    members: np.ndarray  # of the largest groups
    member_labels: np.ndarray
    member_rows: np.ndarray  # which of those groups each member is in
    group_sizes: np.ndarray
