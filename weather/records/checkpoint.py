"""The JSON under a checkpoint's metadata key `weather`."""

from weather.config import Preprocessing, Recipe
from weather.records.common import Record


class Epoch(Record, kw_only=True):
    epoch: int
    loss: float
    val_macro_f1: float
    device: str = "not recorded"  # a fit can resume on another
    precision: str = "not recorded"


class AdaptedEpoch(Record, kw_only=True, omit_defaults=True):
    epoch: int  # 0 is the unadapted model
    label_free_score: float | None = None  # agreement with the teacher, which the paper's protocol does without
    score: float  # what selects: that agreement or, under the oracle protocol, target macro accuracy
    collapsed: bool
    precision: str | None = None  # of its training steps, if it had any
    macro: float | None = None  # target macro accuracy; in results.json alone, and only given target labels


class Adaptation(Record, kw_only=True, omit_defaults=True):
    method: str
    select: str  # "label-free" or "oracle"
    epoch: int
    history: list[AdaptedEpoch] = []
    chosen: str | None = None  # the method that `auto` took


class Training(Record, kw_only=True, omit_defaults=True):
    start: str  # where the first weights came from
    recipe: Recipe
    seed: int
    history: list[Epoch]
    selected_epoch: int
    adaptation: Adaptation | None = None


class CheckpointInfo(Record, kw_only=True):
    arch: str
    head: str  # "linear" or "mlp"
    classes: list[str]
    preprocessing: Preprocessing
    channel_means: list[float]  # of the training split: IG's mean reference, and the mean fill
    data_digest: str
    test_images: list[str]  # the pixel digests of its test split
    training: Training
    seen_images: str | None = None  # fingerprints of what it was trained, validated or adapted on: see data/unseen.py
