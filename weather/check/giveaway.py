"""Does a file's size or format give its class away, and does the model use that?"""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from weather.check.evidence import Trial
from weather.data.images import read_image
from weather.records.common import Estimate
from weather.stats import share

MAX_IMAGES = 5000
TELLING = 0.8  # the recall and the precision from which files give a class away
TRIED = 40


class Giveaway(NamedTuple):
    label: int
    cue: str  # "size" or "format"
    recognised: Estimate  # the share of the class's images that the cue alone finds


def find_giveaway(trial: Trial, images: np.ndarray) -> Giveaway | None:
    """A small tree is fitted on half of the groups and tried on the other half, both ways round."""
    from sklearn.tree import DecisionTreeClassifier

    images = images[:MAX_IMAGES]
    labels, groups = trial.labels[images], trial.data.groups[images]
    half = np.unique(groups, return_inverse=True)[1] % 2
    if not half.any():
        return None
    width, height = trial.data.facts.shape[images].T
    formats = np.array([_format(trial, i) for i in images])
    cues = {"format": formats[:, None] == np.unique(formats), "size": np.column_stack([width, height, width / height])}
    for cue, features in cues.items():
        for label in np.unique(labels):
            is_label, claimed = labels == label, np.zeros(len(images), dtype=bool)
            for side in (0, 1):
                tree = DecisionTreeClassifier(max_depth=3, class_weight="balanced", random_state=0)
                claimed[half == side] = tree.fit(features[half != side], is_label[half != side]).predict(
                    features[half == side]
                )
            recall, false_alarms = (share(claimed[rows], groups[rows]) for rows in (is_label, ~is_label))
            is_precise = is_label[claimed].sum() >= TELLING * claimed.sum()
            if claimed[is_label].mean() >= TELLING and is_precise and recall.is_above(false_alarms.high or 1):
                return Giveaway(int(label), cue, recall)
    return None


def turned_by_saving(trial: Trial, label: int, donors: np.ndarray, hosts: np.ndarray) -> Estimate:
    """The share of other images that become this class once they are saved at the size and in the format of its own."""
    hosts = hosts[:TRIED]
    pairs = list(zip(np.resize(donors, len(hosts)).tolist(), hosts.tolist(), strict=True))
    formats = [_format(trial, donor) for donor, _ in pairs]
    logits = trial.logits(
        "saving", pairs, lambda pair: trial.model.inputs.of(_saved_like(trial, *pair)), [pairs, formats]
    )
    return share(logits.argmax(axis=1) == label, trial.data.groups[hosts])


def _format(trial: Trial, image: int) -> str:
    return Image.registered_extensions().get(trial.data.samples[image].file.suffix.lower(), "")


def _saved_like(trial: Trial, donor: int, host: int) -> Image.Image:
    width, height = trial.data.facts.shape[donor].tolist()
    image = ImageOps.fit(read_image(trial.data.samples[host].file), (width, height))
    with Image.open(trial.data.samples[donor].file) as opened:
        tables = getattr(opened, "quantization", None)
    if not tables:  # only JPEG's loss is repeated
        return image
    file = io.BytesIO()
    image.save(file, "JPEG", qtables=tables)
    return Image.open(file).convert("RGB")
