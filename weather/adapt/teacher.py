"""Pseudo-labels for the target.

A model cannot be judged by its own confidence. The teacher adds two opinions from the backbone as it was before source
training, and lets each target image's nearest neighbours vote.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from weather.stats import class_weights

NO_SHIFT, LARGE_SHIFT = 0.1, 0.5  # in units of the source's within-class radius
NEARLY_PERFECT, CLEAR_LEAD = 0.85, 0.08  # the modularity that the bold labels need: a share of the most, and a lead


class Teacher(NamedTuple):
    labels: Tensor  # [N]
    shift: float
    regime: str


def teach(source: Tensor, labels: Tensor, target: Tensor, features: Tensor, logits: Tensor) -> Teacher:
    """From both domains' descriptions [N, early + d], and the source model's target features [N, d] and logits."""
    early, shares = source.shape[1] - features.shape[1], balanced(labels)
    on_source_scale = _standardiser(source[:, :early], shares)
    near_source, near_target = on_source_scale(source[:, :early]), on_source_scale(target[:, :early])
    distance = shift(near_source, labels, near_target)
    if distance < NO_SHIFT:
        return Teacher(logits.argmax(dim=1), distance, "none")

    rescaled = _probe(_standardiser(source, shares)(source), labels, _standardiser(target)(target))
    if distance < LARGE_SHIFT:
        texture = _probe(near_source, labels, near_target)
        regime, blend = "moderate", 0.5 * _unit_scale(logits) + _unit_scale(texture) + 0.5 * _unit_scale(rescaled)
    else:  # far from the source, the probes can name whole clusters wrongly, so the source model leads
        regime, blend = "large", 0.8 * _unit_scale(logits) + 0.2 * _unit_scale(rescaled)
    neighbours = round(math.log2(len(target)))
    cautious = _vote(blend, _edges(torch.cat([target, features], dim=1), neighbours), reach=0.7, balance=0.5)
    if regime == "large":
        # The rescaled probe alone assumes a balanced target. Where that is false, its labels cut through clusters.
        edges = _edges(target, min(neighbours, 5))
        bold = _vote(rescaled, edges, reach=0.9, balance=1.0)
        perfect = 1 - 1 / logits.shape[1]
        if modularity(bold, edges) >= max(NEARLY_PERFECT * perfect, modularity(cautious, edges) + CLEAR_LEAD):
            return Teacher(bold, distance, "severe")
    return Teacher(cautious, distance, regime)


def modularity(labels: Tensor, edges: Tensor) -> float:
    """The share of edges that stay within a class, less the share that would by chance (Newman and Girvan, 2004)."""
    ends = labels[edges]
    return ((ends[0] == ends[1]).float().mean() - (ends.flatten().bincount() / ends.numel()).square().sum()).item()


def balanced(labels: Tensor) -> Tensor:
    """Weights [N] that sum to 1 and give each class the same."""
    return torch.from_numpy(class_weights(labels.numpy()))[labels] / len(labels)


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


def _unit_scale(logits: Tensor) -> Tensor:
    """So that an opinion's weight does not grow with its confidence, and thereby with the length of training."""
    centred = logits - logits.mean(dim=1, keepdim=True)
    return centred / centred.square().mean().sqrt().clamp(min=1e-12)


def _edges(descriptions: Tensor, neighbours: int) -> Tensor:
    """[2, edges]: from each image to its nearest neighbours by cosine, and back."""
    z = F.normalize(_standardiser(descriptions)(descriptions))
    count = min(neighbours, len(z) - 1)
    nearest = torch.cat([(block @ z.T).topk(count + 1).indices[:, 1:] for block in z.split(512)]).flatten()
    edges = torch.stack([torch.arange(len(z)).repeat_interleave(count), nearest])
    return torch.cat([edges, edges.flip(0)], dim=1)


def _vote(logits: Tensor, edges: Tensor, reach: float, balance: float) -> Tensor:
    """Propagate probabilities along the edges, and divide each class's by its total to the power of `balance`."""
    (into, out_of), own = edges, logits.softmax(dim=1)
    degree, votes = into.bincount()[:, None], own
    for _ in range(20):
        votes = reach * torch.zeros_like(own).index_add_(0, into, votes[out_of]) / degree + (1 - reach) * own
    return (votes / votes.sum(dim=0) ** balance).argmax(dim=1)


def _minimise(loss: Callable[[], Tensor], *parameters: Tensor) -> None:
    optimizer = torch.optim.LBFGS(parameters, max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(closure)
