"""The few small pictures that a report shows of the data, saved so that it can be rebuilt without the data."""

import numpy as np
from PIL import Image

from weather.data.collection import Collection
from weather.data.images import resized
from weather.records.common import DataPictures

SIDE = 160
MAX_CLASSES, MAX_GROUPS, MAX_MEMBERS = 42, 6, 8


def data_pictures(data: Collection, train: np.ndarray) -> DataPictures:
    """A training image of each class, and some members of each of the largest groups."""
    examples = train[np.unique(data.labels[train], return_index=True)[1]][:MAX_CLASSES]
    sizes = np.bincount(data.groups)
    largest = [group for group in np.argsort(-sizes, kind="stable")[:MAX_GROUPS] if sizes[group] > 1]
    members = [i for group in largest for i in np.flatnonzero(data.groups == group)[:MAX_MEMBERS]]

    def small(indices: np.ndarray | list) -> np.ndarray:
        images = [Image.fromarray(data.pixels[[i]][0]) for i in indices]
        return np.array([resized(image, min(SIDE, image.width)) for image in images], dtype=np.uint8)

    return DataPictures(
        examples=small(examples),
        example_labels=np.array([data.samples[i].label for i in examples]),
        members=small(members),
        member_labels=np.array([data.samples[i].label for i in members], dtype=str),
        member_rows=np.array([largest.index(data.groups[i]) for i in members], dtype=int),
        group_sizes=sizes[largest],
    )
