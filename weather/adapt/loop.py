"""The one adaptation loop. Every epoch of every method is a candidate, and so is the unadapted model, as epoch 0."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from weather.adapt.methods import Method, new_method
from weather.adapt.problem import Problem
from weather.adapt.selection import MARGIN, agreement, best, has_collapsed
from weather.classify.metrics import scores
from weather.config import Adaptation
from weather.models.epochs import resumable_epochs
from weather.models.training import class_weights
from weather.runs import ranks
from weather.runs.files import Row


class Adapted(NamedTuple):
    model: nn.Module  # at the selected epoch
    history: list[Row]  # from epoch 0
    predictions: np.ndarray  # [epochs + 1, target images]


def macro_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    """Over the images that have a label, which is -1 otherwise."""
    known = labels >= 0
    return scores(labels[known], predicted[known], int(max(labels.max(), predicted.max())) + 1)["macro_recall"]


def adapt(
    name: str,
    problem: Problem,
    settings: Adaptation,
    seed: int,
    oracle_labels: np.ndarray | None = None,
    progress: Path | None = None,
) -> Adapted:
    """Target labels enter as `oracle_labels` or not at all. They then weight the classes and pick the epoch."""
    weights = torch.ones(len(problem.everyone))
    if oracle_labels is not None:
        known = oracle_labels[oracle_labels >= 0]
        weights[torch.from_numpy(oracle_labels >= 0)] = class_weights(known)[known]
    torch.manual_seed(seed)
    method = new_method(name, problem, settings, weights)
    kept: dict[str, Any] = {"history": [], "predictions": [], "best": problem.model.state_dict()}

    def record(epoch: int, judged: Method) -> None:
        with torch.no_grad():
            logits = judged.target_logits()
        predicted = logits.argmax(dim=1).numpy()
        label_free = agreement(predicted, problem.pseudo_labels.numpy()) + MARGIN * (epoch == 0)
        kept["predictions"].append(logits.argmax(dim=1))
        kept["history"].append(
            {"epoch": epoch, "label_free_score": label_free}
            | {"score": label_free if oracle_labels is None else macro_accuracy(oracle_labels, predicted)}
            | {"collapsed": has_collapsed(predicted) or not logits.isfinite().all()}
        )

    record(0, Method(problem, settings))
    title = progress.stem if progress else name
    with ranks.progress(title, method.epochs, "epoch") as bar:
        for epoch in resumable_epochs(method.epochs, seed, method.parts, kept, progress):
            method.train_epoch()
            record(epoch, method)
            if best(kept["history"]) == epoch:
                kept["best"] = {key: value.to("cpu", copy=True) for key, value in method.model.state_dict().items()}
            bar.update(epoch - bar.n)
    method.model.load_state_dict(kept["best"])
    return Adapted(method.model, kept["history"], torch.stack(kept["predictions"]).numpy())
