"""The model under audit, with what the audit must know about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from weather.accelerate import accelerate
from weather.config import PANEL_SEED
from weather.data.collection import Collection
from weather.data.images import read_image, resized
from weather.errors import InputError
from weather.models.architectures import build, find_layers, head_name
from weather.models.checkpoint import Card
from weather.models.inputs import Preprocessing
from weather.runs.files import Row
from weather.sanity import reset_copy

Transform = Callable[[Image.Image], Tensor]  # an RGB image -> the network's input [C, H, W]


@dataclass
class Subject:
    model: nn.Module
    classes: Sequence[str]
    preprocessing: Preprocessing | Transform
    channel_means: Sequence[float]
    device: torch.device
    layer: str = ""  # Grad-CAM's; found if not given
    classifier: str = ""  # what the classifier-only reset redraws; found if not given
    constructor: Callable[[], nn.Module] | None = None
    about: Row = field(default_factory=dict)  # for the report

    def __post_init__(self) -> None:
        self.model.to(self.device)
        layer, classifier = find_layers(self.model, self.black)
        self.layer, self.classifier = self.layer or layer, self.classifier or classifier
        if not self.layer:
            raise InputError("Grad-CAM needs a layer that gives feature maps [N, C, H, W], and this model has none.")

    @classmethod
    def from_card(cls, model: nn.Module, card: Card, device: torch.device, means: Sequence[float]) -> "Subject":
        """`means` serve where the card has no channel means of its own."""
        about = {
            "model": card.arch,
            "channel_means_from": "its training split" if card.channel_means else "the audited images",
        }
        return cls(
            model, card.classes, card.preprocessing, card.channel_means or means, device,
            classifier=head_name(model) if card.head == "mlp" else "",
            constructor=partial(build, card.arch, len(card.classes), card.head), about=about,
        )  # fmt: skip

    @cached_property
    def fast(self) -> nn.Module:
        return accelerate(self.model)

    def reset(self, parts: Sequence[str]) -> "Subject":
        model = reset_copy(self.model, parts, seed=PANEL_SEED, constructor=self.constructor)
        return Subject(model, self.classes, self.preprocessing, self.channel_means, self.device, self.layer)

    def input(self, image: Image.Image) -> Tensor:
        """[1, C, H, W]"""
        if isinstance(steps := self.preprocessing, Preprocessing):
            return self._as_weights(steps(np.array(resized(image, steps.size, steps.resize))[None], self.device))
        x = steps(image)
        if not isinstance(x, Tensor) or x.ndim != 3:
            raise InputError("preprocess must turn one PIL image into one tensor [C, H, W].")
        return self._as_weights(x[None])

    def inputs(self, data: Collection, indices: Sequence[int] | np.ndarray) -> Tensor:
        if isinstance(self.preprocessing, Preprocessing):
            return self._as_weights(self.preprocessing(data.pixels[indices], self.device))
        inputs = [self.input(read_image(data.samples[i].file)) for i in indices]
        if other := {x.shape for x in inputs} - {self.black.shape}:
            raise InputError(f"preprocess must give one shape, not {list(self.black.shape)} and {list(other.pop())}.")
        return torch.cat(inputs)

    def _as_weights(self, x: Tensor) -> Tensor:
        return x.to(self.device, next(self.model.parameters()).dtype)

    def _flat(self, colour: Sequence[float]) -> Tensor:
        """An image of one colour, each channel from 0 to 1, in the network's units."""
        if isinstance(steps := self.preprocessing, Preprocessing):
            pixel = steps.normalise(torch.tensor(colour, dtype=torch.float64)[None, :, None, None])
            return self._as_weights(pixel).repeat(1, 1, steps.size, steps.size)
        return self.input(Image.new("RGB", (640, 360), tuple(round(255 * value) for value in colour)))

    @cached_property
    def black(self) -> Tensor:
        return self._flat((0, 0, 0))

    @cached_property
    def references(self) -> dict[str, Tensor]:
        """IG's references, which are also the constant fills."""
        return {"black": self.black, "mean": self._flat(self.channel_means)}

    @cached_property
    def _span(self) -> Tensor:
        return self._flat((1, 1, 1)) - self.black

    def rgb(self, x: Tensor) -> Tensor:
        """An input as the picture that it is, from 0 to 1: any affine normalisation is undone by black and white."""
        return ((x - self.black) / self._span).nan_to_num(0).clamp(0, 1)[:, :3].expand(-1, 3, -1, -1)

    def stages(self) -> list[str]:
        """The parts that a cascading reset redraws, from the classifier down to the input."""

        def weighted(module: nn.Module, prefix: str = "") -> list[str]:
            return [prefix + name for name, child in module.named_children() if list(child.parameters())]

        names = weighted(self.model)
        if len(names) <= 2:  # a trunk and a head: the trunk's own parts are the stages
            names = [part for name in names for part in weighted(self.model.get_submodule(name), f"{name}.") or [name]]
        return names[::-1]
