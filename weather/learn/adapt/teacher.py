"""Pseudo-labels for the target, and the one label-free rule that selects epochs and methods by them.

A model cannot be judged by its own confidence. The teacher adds a second opinion, from the backbone as it was before
source training, and gives that opinion more weight the further the target lies from the source.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

NO_SHIFT, LARGE_SHIFT = 0.1, 0.5  # in units of the source's within-class radius
VIEWS_AGREE = 0.5  # macro-F1 between the two opinions
NEIGHBOURS = 5
MARGIN = 0.02  # by which an adapted model must beat the unadapted one
COLLAPSE = 0.99  # the share of the target in one class at which a model has collapsed


class Teacher(NamedTuple):
    labels: Tensor  # [N]
    shift: float
    regime: str


def teach(source: Tensor, labels: Tensor, target: Tensor, early: int, unadapted: Tensor) -> Teacher:
    """From descriptions [N, d], whose first `early` columns are early statistics, and the source model's logits."""
    standardise = _standardiser(source[:, :early], balanced(labels))
    near_source, near_target = standardise(source[:, :early]), standardise(target[:, :early])
    distance, own = shift(near_source, labels, near_target), unadapted.log_softmax(dim=1)
    if distance < NO_SHIFT:
        return Teacher(own.argmax(dim=1), distance, "none")
    second = _probe(near_source, labels, near_target)
    if distance < LARGE_SHIFT:
        return Teacher(_smooth(second + own / 2, target, reach=0.5).argmax(dim=1), distance, "moderate")
    a, b = (F.one_hot(opinion.argmax(dim=1), own.shape[1]) for opinion in (own, second))
    if (2 * (a * b).sum(dim=0) / (a.sum(dim=0) + b.sum(dim=0) + 1)).mean() >= VIEWS_AGREE:
        return Teacher((second + 2 * own).argmax(dim=1), distance, "large")
    # The source model is lost. Each domain goes on its own scale: the only step that assumes a balanced target.
    rescaled = _probe(_standardiser(source, balanced(labels))(source), labels, _standardiser(target)(target))
    votes = _smooth(rescaled.exp(), target, reach=0.9)
    return Teacher((votes / votes.sum(dim=0)).argmax(dim=1), distance, "severe")


def agreement(predicted: np.ndarray, pseudo_labels: np.ndarray) -> float:
    """Macro recall of the pseudo-labels, in which a class of n images weighs n / (n + 5).

    It rewards no particular class balance, and a class that the teacher names only a few times cannot decide it.
    """
    sizes = np.bincount(pseudo_labels)
    hits = np.bincount(pseudo_labels[predicted == pseudo_labels], minlength=len(sizes))
    return float((hits / (sizes + 5)).sum() / (sizes / (sizes + 5)).sum())


def has_collapsed(predicted: np.ndarray) -> bool:
    return bool(np.bincount(predicted).max() >= COLLAPSE * len(predicted))


def balanced(labels: Tensor) -> Tensor:
    """Weights [N] that sum to 1 and give each class the same."""
    weights = 1 / labels.bincount()[labels]
    return weights / weights.sum()


def shift(source: Tensor, labels: Tensor, target: Tensor) -> float:
    """How far the target's mean is from any mixture of the source's class means, so that class balance is no shift."""
    means = torch.stack([source[labels == label].mean(dim=0) for label in range(int(labels.max()) + 1)])
    squared_radius, centre = (source - means[labels]).square().sum(dim=1).mean().clamp(min=1e-12), target.mean(dim=0)
    mixture = torch.zeros(len(means), requires_grad=True)

    def gap() -> Tensor:
        return (centre - mixture.softmax(dim=0) @ means).square().sum() / squared_radius

    _minimise(gap, mixture)
    sampling_noise = 1 / len(target) + (mixture.softmax(dim=0) ** 2 / labels.bincount()).sum()
    return (gap() - sampling_noise).clamp(min=0).sqrt().item()


def _standardiser(x: Tensor, weights: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    weights = torch.full((len(x),), 1 / len(x)) if weights is None else weights
    mean = weights @ x
    sd = (weights @ (x - mean) ** 2).sqrt()
    return lambda z: (z - mean) / (sd + 0.1 * sd.mean() + 1e-12)  # the floor keeps dead channels quiet


def _probe(source: Tensor, labels: Tensor, target: Tensor, decay: float = 0.03) -> Tensor:
    """The target's log-probabilities under a class-balanced logistic regression on the source."""
    shares, classes = balanced(labels), int(labels.max()) + 1
    weight, bias = torch.zeros(source.shape[1], classes, requires_grad=True), torch.zeros(classes, requires_grad=True)

    def loss() -> Tensor:
        return (
            shares @ F.cross_entropy(source @ weight + bias, labels, reduction="none")
            + decay / 2 * weight.square().sum()
        )

    _minimise(loss, weight, bias)
    return (target @ weight + bias).detach().log_softmax(dim=1)


def _smooth(scores: Tensor, descriptions: Tensor, reach: float) -> Tensor:
    """Propagate scores [N, classes] over the symmetrised graph of each image's nearest neighbours by cosine."""
    z = F.normalize(_standardiser(descriptions)(descriptions))
    count = min(NEIGHBOURS, len(z) - 1)
    nearest = torch.cat([(block @ z.T).topk(count + 1).indices[:, 1:] for block in z.split(512)]).flatten()
    own = torch.arange(len(z)).repeat_interleave(count)
    into, out_of = torch.cat([own, nearest]), torch.cat([nearest, own])
    degree, smoothed = into.bincount()[:, None], scores
    for _ in range(20):
        around = torch.zeros_like(scores).index_add_(0, into, smoothed[out_of]) / degree
        smoothed = reach * around + (1 - reach) * scores
    return smoothed


def _minimise(loss: Callable[[], Tensor], *parameters: Tensor) -> None:
    optimizer = torch.optim.LBFGS(parameters, max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(closure)
