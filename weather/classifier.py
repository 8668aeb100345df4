"""`weather.load`: a model, ready to predict and explain."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from weather.audit.model import AuditedModel, layers_to_audit
from weather.config import AuditConfig
from weather.data.decoding import decode_blocks
from weather.data.images import ImageLike, as_image, report_unreadable
from weather.data.labels import label_parts
from weather.models.inference import evaluate, to_probabilities
from weather.models.model import Model
from weather.models.opening import ModelOptions, open_model
from weather.models.runtime import choose_runtime
from weather.records.explain import Explanation, Prediction


class Classifier:
    def __init__(self, model: Model) -> None:
        self._model, self.model, self.classes = model, model.network, model.classes

    @cached_property
    def _audited(self) -> AuditedModel:
        """Where the training images' mean colour is not known, that of the normalisation stands in."""
        model = self._model
        layers = layers_to_audit(model)
        if model.info:
            return AuditedModel(model, layers, model.info.channel_means)
        return AuditedModel(model, layers, model.inputs.to_picture(0 * model.inputs.black).mean(dim=(0, 2, 3)).tolist())

    def predict(self, images: ImageLike | Iterable[ImageLike], skip_bad: bool = False) -> list[Prediction]:
        """One prediction for each path, PIL image or uint8 RGB array. Unreadable files are all named in one error."""
        is_single = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) < 4
        given: list = [images] if is_single else list(images)  # type: ignore[arg-type]
        predictions: list[Prediction] = []
        unreadable: dict[Path, str] = {}
        network = self._model.for_job(len(given))
        for block in decode_blocks(given, self._model.inputs.prepare, "Predicting"):
            unreadable |= {Path(given[i]): cause for i, cause in block.unreadable.items()}
            if block.decoded and (skip_bad or not unreadable):
                predictions += self._predict(network, [given[i] for i in block.decoded], list(block.decoded.values()))
        report_unreadable(unreadable, len(given), skip_bad)
        return predictions

    def explain(self, image: ImageLike, nodes: Sequence[int] = AuditConfig.nodes) -> Explanation:
        """Grad-CAM and both IG maps for the predicted class."""
        from weather.audit.protocol import explain  # here, since it brings SciPy, which predicting need not wait for

        audited, inputs = self._audited, self._model.inputs
        prepared = [inputs.prepare(as_image(image))]
        [prediction], x = self._predict(self._model.for_job(1), [image], prepared), inputs.stack(prepared)
        maps = explain(audited, x, self.classes.index(prediction.predicted), nodes)
        return Explanation(
            prediction=prediction,
            rgb=inputs.to_picture(x)[0].permute(1, 2, 0).cpu().numpy(),
            maps=maps.by_method(),
            nodes={f"ig-{name}": ig.nodes for name, ig in maps.ig.items()},
            residual={f"ig-{name}": ig.residual for name, ig in maps.ig.items()},
            converged={f"ig-{name}": ig.converged for name, ig in maps.ig.items()},
        )

    def _predict(self, network: nn.Module, images: Sequence[ImageLike], prepared: Sequence[object]) -> list[Prediction]:
        model, everyone = self._model, np.arange(len(images))
        logits = evaluate(network, lambda batch: model.inputs.stack([prepared[i] for i in batch]), everyone)
        probabilities = to_probabilities(logits)
        parts = self._by_part(probabilities)
        return [
            Prediction(
                path=os.fspath(image) if isinstance(image, str | os.PathLike) else "",
                predicted=self.classes[row.argmax()],
                probability=row.max().item(),
                probabilities=dict(zip(self.classes, row.tolist(), strict=True)),
                **{part: names[marginal[i].argmax()] for part, (names, marginal) in parts.items()},
            )
            for i, (image, row) in enumerate(zip(images, probabilities, strict=True))
        ]

    def _by_part(self, probabilities: np.ndarray) -> dict[str, tuple[list[str], np.ndarray]]:
        """Where class names have a weather and a time, the values of each, with their probabilities."""
        parts = label_parts(self.classes)
        if not parts:
            return {}
        from weather.stats import merge_classes  # as in `explain`

        return {part: merge_classes(probabilities, values) for part, values in parts.items()}


def load(
    checkpoint: str | os.PathLike,
    arch: str | None = None,
    class_names: Sequence[str] | None = None,
    *,
    size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    transform_input: bool | None = None,
    device: str = "auto",
    accelerate: bool = True,
) -> Classifier:
    """A checkpoint of ours, a state dict with its `arch` and `class_names`, or a Hugging Face folder or hub id.

    A model that is not ours gets its architecture's own preprocessing, unless `size`, `mean` and `std` say otherwise.
    """
    options = ModelOptions(arch, class_names, size, mean, std, transform_input)
    return Classifier(open_model(checkpoint, options, choose_runtime(device, accelerate)))
