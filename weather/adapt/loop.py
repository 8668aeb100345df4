"""The one adaptation loop. Every epoch of every method is a candidate, and so is the unadapted model, as epoch 0."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from weather.adapt.problem import Method, NewMethod, Problem
from weather.adapt.selection import agreement, has_collapsed, macro_accuracy, select
from weather.models.epochs import History, resumable_epochs
from weather.records.checkpoint import AdaptedEpoch
from weather.runs.progress import progress
from weather.runs.store import Unit
from weather.stats import class_weights


class Outcome(NamedTuple):
    network: nn.Module  # at the selected epoch
    epoch: int
    history: list[AdaptedEpoch]  # from epoch 0
    predictions: np.ndarray  # [epochs + 1, sampled images]


class _Predictions(list[Tensor]):
    """Those of each epoch so far, as a part that a resumed run restores."""

    def state_dict(self) -> list[Tensor]:
        return list(self)

    def load_state_dict(self, state: list[Tensor]) -> None:
        self[:] = state


def run_method(
    new_method: NewMethod,
    problem: Problem,
    seed: int,
    oracle_labels: np.ndarray | None = None,
    result: Unit | None = None,
) -> Outcome:
    """Target labels enter as `oracle_labels` or not at all. They then weight the classes and pick the epoch."""
    rule, weights = "label-free", np.ones(problem.target.count, dtype=np.float32)
    if oracle_labels is not None:
        rule, known = "oracle", oracle_labels >= 0
        weights[known] = class_weights(oracle_labels[known])[oracle_labels[known]]
    torch.manual_seed(seed)
    method = new_method(problem, torch.from_numpy(weights))
    history, predictions = History(AdaptedEpoch), _Predictions()

    def judge(epoch: int, candidate: Method) -> None:
        with torch.no_grad():
            logits = candidate.sample_logits()
        predictions.append(logits.argmax(dim=1))
        predicted = predictions[-1].numpy()
        taught = problem.target.labels.numpy()
        label_free = agreement(predicted[: len(taught)], taught) if len(taught) else None
        record = AdaptedEpoch(
            epoch=epoch,
            label_free_score=label_free,
            score=(label_free or 0) if oracle_labels is None else macro_accuracy(oracle_labels, predicted),
            collapsed=has_collapsed(predicted) or not logits.isfinite().all(),
            precision=problem.runtime.training_precision(problem.network) if candidate.trains else None,
        )
        history.epochs.append(record)
        if select(history.epochs, rule) == epoch:
            history.keep_weights(candidate.network)

    judge(0, Method(problem))
    parts = {**method.parts, "history": history, "predictions": predictions}
    with progress(result.path.stem if result else "Adapting", method.epochs, "epoch") as bar:
        for epoch in resumable_epochs(method.epochs, seed, parts, result):
            method.train_epoch()
            judge(epoch, method)
            bar.update(epoch - bar.n)
    method.network.load_state_dict(history.best_weights)
    return Outcome(method.network, select(history.epochs, rule), history.epochs, torch.stack(predictions).numpy())
