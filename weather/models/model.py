"""A classifier from any source, ready to run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn

from weather.accelerate.batches import repays_rewriting
from weather.config import Preprocessing
from weather.models.inference import evaluate
from weather.models.preprocessing import Preprocessor, Transform, preprocessor
from weather.models.runtime import Runtime
from weather.models.states import state_digest
from weather.records.checkpoint import CheckpointInfo
from weather.runs.formats import plain

if TYPE_CHECKING:  # `weather predict` starts sooner without what groups images
    from weather.data.collection import Collection


@dataclass
class Model:
    network: nn.Module  # in eval mode; gives logits [N, classes]
    name: str
    classes: list[str]
    preprocessing: Preprocessing | Transform
    runtime: Runtime
    constructor: Callable[[], nn.Module] | None = None  # draws the architecture's own random weights
    info: CheckpointInfo | None = None  # if it is a checkpoint of ours

    @cached_property
    def fast(self) -> nn.Module:
        """The network for inference and input gradients. Grad-CAM and resets need the original."""
        return self.runtime.frozen(self.network)

    def for_job(self, images: int) -> nn.Module:
        """The quickest network for one pass over so many images. Rounding depends on the job alone."""
        return self.fast if repays_rewriting(images, self.inputs.size) else self.network.to(self.runtime.device)

    @cached_property
    def inputs(self) -> Preprocessor:
        return preprocessor(self.preprocessing, self.runtime.device, next(self.network.parameters()).dtype)

    @property
    def cached_as(self) -> tuple[int, str]:
        """The size and resize at which its data is cached. A transform of its own reads the files instead."""
        if isinstance(self.preprocessing, Preprocessing):
            return self.preprocessing.size, self.preprocessing.resize
        return max(self.inputs.size), "square"

    @cached_property
    def weights_digest(self) -> str:
        return state_digest(self.network.state_dict())

    def conditions(self) -> dict[str, object]:
        """What saved work on this model depends on, beside its behaviour: see behaviour.py."""
        steps = plain(self.preprocessing) if isinstance(self.preprocessing, Preprocessing) else {"resize": "its own"}
        return {"weights": self.weights_digest, "class_names": self.classes, **steps}

    def logits(self, data: "Collection", indices: np.ndarray) -> Tensor:
        return evaluate(self.for_job(len(indices)), lambda batch: self.inputs.read(data, batch), indices)
