"""A model is known by what it computes: the same weights under a mended `forward` or `preprocess` are another model."""

import numpy as np
import torch
from torch import Tensor

from weather.attribution import exact_eval
from weather.data.collection import Collection
from weather.models.inference import evaluate, to_probabilities
from weather.models.model import Model
from weather.models.preprocessing import noise_image
from weather.records.audit import Behaviour
from weather.runs import ranks
from weather.runs.formats import array_format
from weather.runs.store import Store, Unit

# Relative to the largest value. Another device rounds differently, which may also switch a few ReLUs.
INPUT_TOLERANCE, OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-3, 5e-2


def pin_behaviour(
    store: Store, model: Model, data: Collection, indices: np.ndarray, with_gradient: bool, name: str = "scores.npz"
) -> Unit[Behaviour]:
    """Run the model on these images. The first run saves what it gave, and a later one stops unless it agrees."""
    unit = store.unit(name, array_format(Behaviour))

    def measure_and_compare() -> None:
        now = _measure(model, data, indices, with_gradient)
        if not unit.is_done():
            unit.save(now)
        changes = _changes(unit.load(), now)
        if changes:
            raise store.conflict(changes)

    ranks.on_first(measure_and_compare)
    return unit


def _measure(model: Model, data: Collection, indices: np.ndarray, with_gradient: bool) -> Behaviour:
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(model.inputs.black.shape, generator=generator).to(model.inputs.black)

    def projection_and_logits(x: Tensor) -> Tensor:
        projection = (x * direction).sum(dim=(1, 2, 3))  # first, since a model may change its input in place
        return torch.cat([projection[:, None], model.fast(x)], dim=1)

    outputs = evaluate(projection_and_logits, lambda batch: model.inputs.read(data, batch), indices)
    to_probabilities(outputs[:, 1:])  # refuses NaN before anything is saved
    gradient = np.zeros(0)
    if with_gradient:
        with exact_eval(model.fast, model.runtime.device):
            x = model.inputs.of(noise_image()).clone().requires_grad_()
            weights = torch.randn(len(model.classes), generator=generator).to(x)
            gradient = torch.autograd.grad((model.fast(x.clone()) * weights).sum(), x)[0].cpu().numpy()
    return Behaviour(logits=outputs[:, 1:].numpy(), inputs=outputs[:, 0].numpy(), gradient=gradient)


def _changes(before: Behaviour, now: Behaviour) -> list[str]:
    def differ(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
        return a.shape != b.shape or bool(np.abs(a - b).max() > tolerance * np.abs(a).max())

    if differ(before.inputs, now.inputs, INPUT_TOLERANCE):
        return ["preprocess: it gives other inputs for the same images"]
    if differ(before.logits, now.logits, OUTPUT_TOLERANCE):
        return ["model: the same weights give other outputs, so its code has changed"]
    if np.linalg.norm(before.gradient - now.gradient) > GRADIENT_TOLERANCE * np.linalg.norm(before.gradient):
        return ["model: the same weights give other gradients, so its code has changed"]
    return []
