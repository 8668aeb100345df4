"""`weather.load`: a checkpoint, ready to predict and explain."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from weather.accelerate import accelerate
from weather.audit.case import METHODS, explain
from weather.audit.subject import Subject
from weather.classify.metrics import merge_classes
from weather.config import Checks
from weather.data.images import ImageLike, UnreadableImage, as_image, report_unreadable, resized
from weather.data.labels import label_parts
from weather.models.checkpoint import Card, load_checkpoint
from weather.models.inputs import outputs, pick_device, to_probabilities
from weather.runs import ranks
from weather.runs.files import Arrays

BLOCK = 256  # images held in memory at a time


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
    maps: Arrays  # raw: "grad-cam" [h, w]; "ig-black" and "ig-mean" [3, H, W]
    nodes: dict[str, int]  # for each IG method
    residual: dict[str, float]
    converged: dict[str, bool]


class Classifier:
    def __init__(self, model: torch.nn.Module, card: Card, device: torch.device) -> None:
        self.model, self.card, self.classes = model, card, list(card.classes)
        self._device, self._fast = device, accelerate(model.to(device))

    @cached_property
    def _subject(self) -> Subject:
        subject = Subject.from_card(self.model, self.card, self._device, self.card.preprocessing.mean)
        subject.fast = self._fast
        return subject

    def predict(self, images: ImageLike | Iterable[ImageLike], skip_bad: bool = False) -> list[Prediction]:
        """One prediction for each path, PIL image or uint8 RGB array. Unreadable files are all named in one error."""
        single = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) < 4
        given: list = [images] if single else list(images)  # type: ignore[arg-type]
        predictions: list[Prediction] = []
        unreadable: dict[Path, str] = {}
        with ranks.threads() as pool, ranks.progress("Predicting", len(given), "image") as bar:
            for start in range(0, len(given), BLOCK):
                block = given[start : start + BLOCK]
                decoded = list(zip(block, pool.map(self._pixels, block), strict=True))
                unreadable |= {Path(image): found for image, found in decoded if isinstance(found, str)}
                if (good := [pair for pair in decoded if not isinstance(pair[1], str)]) and (
                    skip_bad or not unreadable
                ):
                    predictions += self._predict([image for image, _ in good], np.stack([found for _, found in good]))
                bar.update(len(block))
        report_unreadable(unreadable, len(given), skip_bad)
        return predictions

    def explain(self, image: ImageLike, nodes: Sequence[int] = Checks.nodes) -> Explanation:
        """Grad-CAM and both IG maps for the predicted class."""
        upright = as_image(image)
        prediction = self._predict([image], np.array([self._pixels(upright)]))[0]
        x = self._subject.input(upright)
        found = explain(self._subject, x, self.classes.index(prediction.predicted), nodes)
        return Explanation(
            prediction,
            self._subject.rgb(x)[0].permute(1, 2, 0).cpu().numpy(),
            {method: found[method] for method in METHODS},
            *({m: found[f"{m}-{name}"].item() for m in METHODS[1:]} for name in ("nodes", "residual", "converged")),
        )

    def _pixels(self, image: ImageLike) -> np.ndarray | str:
        try:
            return np.asarray(resized(as_image(image), self.card.preprocessing.size, self.card.preprocessing.resize))
        except UnreadableImage as error:
            return error.cause

    def _predict(self, images: list[ImageLike], pixels: np.ndarray) -> list[Prediction]:
        logits = outputs(self._fast, self.card.preprocessing, pixels, np.arange(len(pixels)), self._device)
        probabilities = to_probabilities(logits)
        parts = {part: merge_classes(probabilities, values) for part, values in label_parts(self.classes).items()}
        return [
            Prediction(
                os.fspath(image) if isinstance(image, str | os.PathLike) else "",
                self.classes[p.argmax()],
                p.max().item(),
                dict(zip(self.classes, p.tolist(), strict=True)),
                **{part: names[marginal[i].argmax()] for part, (names, marginal) in parts.items()},
            )
            for i, (image, p) in enumerate(zip(images, probabilities, strict=True))
        ]


def load(
    checkpoint: str | os.PathLike,
    arch: str | None = None,
    class_names: Sequence[str] | None = None,
    *,
    size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    device: str = "auto",
) -> Classifier:
    """A checkpoint of ours; or a torchvision state dict with its `arch` and `class_names`.

    A state dict gets a square resize to 224 and ImageNet normalisation, unless `size`, `mean` and `std` say otherwise.
    """
    model, card = load_checkpoint(Path(checkpoint), arch, class_names, size=size, mean=mean, std=std)
    return Classifier(model, card, pick_device(device))
