"""What every check is given, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image
from torch import Tensor

from weather.data.collection import Collection
from weather.data.unseen import Pool
from weather.models.inference import evaluate
from weather.models.model import Model
from weather.models.scoring import labels_for
from weather.records.check import Check, Example, Logits, Status
from weather.records.common import Estimate
from weather.runs.files import digest
from weather.runs.formats import array_format, plain
from weather.runs.store import Store, Unit, complete
from weather.stats import MIN_GROUPS

SHOWN = 12  # examples in a row
SHOWN_SIDE = 160
KEPT_INPUT_BYTES = 2**29

T = TypeVar("T")


@dataclass
class Trial:
    """A model on a data set. Each experiment is saved, so that a run can go on from where it was stopped."""

    store: Store
    model: Model
    data: Collection
    behaviour: Unit

    @cached_property
    def labels(self) -> np.ndarray:
        """For every image of the data, an index of the model's classes, or -1."""
        return labels_for(self.model, self.data)

    @cached_property
    def input(self) -> Callable[[int], Tensor]:
        """One image's input [1, C, H, W]. The last few hundred are kept."""
        inputs = self.model.inputs
        return lru_cache(KEPT_INPUT_BYTES // inputs.black.nbytes)(lambda i: inputs.read(self.data, [i]))

    def logits(self, name: str, jobs: Sequence[T] | np.ndarray, make: Callable[[T], Tensor], key: object) -> np.ndarray:
        """The model's outputs for the input that `make` gives for each job. `key` tells all that those depend on."""
        unit = self.store.unit(
            f"scores/{name}-{digest(plain(key))[:16]}.npz", array_format(Logits), {}, [self.behaviour]
        )

        def run() -> Logits:
            def read(batch: np.ndarray) -> Tensor:
                return torch.cat([make(jobs[i]) for i in batch])

            return Logits(logits=evaluate(self.model.fast, read, np.arange(len(jobs))).numpy())

        complete({unit: run}, name.capitalize(), "step")
        return unit.load().logits

    def picture(self, x: Tensor) -> np.ndarray:
        """An input [1, C, H, W] as a small uint8 picture."""
        rgb = (255 * self.model.inputs.to_picture(x)[0].permute(1, 2, 0)).round().to(torch.uint8).cpu().numpy()
        image = Image.fromarray(rgb)
        image.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
        return np.asarray(image)


@dataclass
class Evidence:
    """The model's answers on the images that it has not seen. Arrays have a row for each of those."""

    trial: Trial
    pool: Pool
    probabilities: np.ndarray

    def __post_init__(self) -> None:
        self.data, self.classes, self.indices = self.trial.data, self.trial.model.classes, self.pool.indices
        self.labels, self.groups = self.trial.labels[self.indices], self.data.groups[self.indices]
        self.predicted, self.confidence = self.probabilities.argmax(axis=1), self.probabilities.max(axis=1)
        self.hits = self.predicted == self.labels

    @property
    def is_enough(self) -> bool:
        """Whether there are enough different scenes for any check to pass."""
        return len(np.unique(self.groups)) >= MIN_GROUPS

    def examples(self, heading: str, rows: np.ndarray) -> list["Picture"]:
        """The first few of these rows, each with its label and the model's answer."""
        pictures = []
        for row in one_a_group(rows, self.groups)[:SHOWN]:
            i, answer = self.indices[row], f"{self.classes[self.predicted[row]]} {self.confidence[row]:.0%}"
            caption = f"{self.data.samples[i].path}: labelled {self.classes[self.labels[row]]}, predicted {answer}"
            pictures.append(Picture(heading, caption, self.trial.picture(self.trial.input(i))))
        return pictures


@dataclass(frozen=True)
class Picture:
    heading: str
    caption: str
    pixels: np.ndarray


@dataclass
class Outcome:
    check: Check
    pictures: Sequence[Picture] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.check.examples = [Example(heading=shown.heading, caption=shown.caption) for shown in self.pictures]


def one_a_group(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The first of these rows from each group, in their order."""
    return rows[np.sort(np.unique(groups[rows], return_index=True)[1])]


def skipped(name: str, why: str) -> Outcome:
    return Outcome(Check(name=name, status="skipped", summary=why))


def level_status(is_sound: bool) -> Status:
    """For what is a matter of degree: it fails only against a level that the user requires."""
    return "pass" if is_sound else "undecided"


def lowest(estimates: Sequence[Estimate]) -> Estimate:
    """The worst of several. It clears a level only if each does, so one that is missing leaves no lower end."""
    worst = min((estimate for estimate in estimates if estimate.n), key=lambda estimate: estimate.mean or 0)
    lows = [estimate.low for estimate in estimates if estimate.low is not None]
    return replace(worst, low=min(lows) if len(lows) == len(estimates) else None)
