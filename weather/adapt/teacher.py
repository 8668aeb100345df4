"""Pseudo-labels for the target, from a frozen vision-language model's embeddings. This is ours, not the paper's.

Each image is scored against the class names, as far as the source's labels bear them out, and otherwise against the
source's images; the unadapted model adds its opinion, and the nearest neighbours vote. The target's mean is removed
only as far as its spread between the classes shows that it holds several. The unadapted model is kept if the target
may be one class and the teacher would not name it more often, or if that model's classes already follow the neighbours
nearly as well as the teacher's do.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from weather.records.adapt import Teaching
from weather.stats import scores

ONE_CLASS, SEVERAL_CLASSES = 5, 15  # the spreads at which centring begins, and is complete
MODEL_WEIGHT = 0.3  # of the unadapted model's opinion, beside 1 for the vision-language model's
SHARPNESS = 3  # the standard deviation that opinions are given, as logits
NEIGHBOURS, REACH = 10, 0.7  # how many vote, and their part of an image's probabilities
EVENING = 3 / 2  # the most by which a class's votes are raised or lowered: it may be absent, or truly common
LEAD = 0.1  # in modularity, which the teacher needs since the neighbours come from its own embeddings
SHRINKAGE = 0.9  # of the source's covariance, which few images estimate


class Embedded(NamedTuple):
    """Unit vectors in the vision-language model's space."""

    names: np.ndarray  # [classes, d]
    are_conditions: bool  # whether every name is a word for weather or light that we know
    source: np.ndarray  # [n, d]; there may be none
    source_labels: np.ndarray
    target: np.ndarray  # [N, d]


def teach(embedded: Embedded, own_logits: np.ndarray) -> Teaching:
    """`own_logits` [N, classes] are the unadapted model's."""
    target, own = embedded.target, own_logits.argmax(axis=1)
    trust = trust_in_names(embedded, own_logits)
    names, (probe, bias) = _unit(embedded.names - embedded.names.mean(axis=0)), _probe(embedded)
    # A probe's directions come from images, so that any images vary about twice as much along them.
    between_classes = trust * spread(target, names) + (1 - trust) * spread(target, probe) / 2
    if not len(embedded.source):
        between_classes = spread(target, names)
    centring = float(np.clip((between_classes - ONE_CLASS) / (SEVERAL_CLASSES - ONE_CLASS), 0, 1))

    def keep(reason: str) -> Teaching:
        return Teaching(labels=own, names=trust, centring=centring, keeps=reason)

    if not len(embedded.source) and trust < 1 / 2:
        return keep("there is no --source, and the class names do not tell it what the classes look like")
    if centring == 0:
        return keep("the target looks like one class")
    if centring < 1 and trust < 1 / 2:
        return keep("the target may lack classes, and the class names do not tell it what the classes look like")

    image_by_image = trust * target @ names.T + (1 - trust) ** 2 * (target @ probe.T + bias)
    opinion = _scaled(image_by_image, centring) + MODEL_WEIGHT * _scaled(own_logits, centring)
    neighbours = nearest_neighbours(target)
    votes = _vote(softmax(SHARPNESS * opinion / (1 + MODEL_WEIGHT), axis=1), neighbours)
    shares = (votes.mean(axis=0) * len(names)).clip(1 / EVENING, EVENING)  # 1 for a class with an even share
    labels = (votes / shares**centring).argmax(axis=1)

    commonest = [np.bincount(named).argmax() for named in (image_by_image.argmax(axis=1), labels)]
    if centring < 1 and any(np.sum(own == label) >= np.sum(labels == label) for label in commonest):
        return keep("the target may be of one class, which the model names more often than the teacher would")
    if modularity(own, neighbours) + LEAD >= modularity(_scaled(image_by_image, 1).argmax(axis=1), neighbours):
        return keep("the model already gives similar images one class nearly as consistently as the teacher does")
    return Teaching(labels=labels, names=trust, centring=centring, keeps="")


def trust_in_names(embedded: Embedded, own_logits: np.ndarray) -> float:
    """The names' macro accuracy on the source, from 0 at chance to 1.

    Without a source, known words are trusted, and others as far as they agree with the unadapted model.
    """
    images, labels = embedded.source, embedded.source_labels
    if not len(images):
        if embedded.are_conditions:
            return 1.0
        images, labels = embedded.target, (own_logits - own_logits.mean(axis=0)).argmax(axis=1)
    named = ((images - images.mean(axis=0)) @ embedded.names.T).argmax(axis=1)
    chance = 1 / len(embedded.names)
    return max(0.0, (scores(labels, named).macro_recall - chance) / (1 - chance))


def _probe(embedded: Embedded) -> tuple[np.ndarray, np.ndarray]:
    """Weights [classes, d] and biases of a linear discriminant of the source's classes. Without a source, zeros."""
    source, labels, classes = embedded.source, embedded.source_labels, len(embedded.names)
    if not len(source):
        return np.zeros_like(embedded.names), np.zeros(classes)
    means = np.stack([source[labels == label].mean(axis=0) for label in range(classes)])
    covariance, centre = np.cov(source - means[labels], rowvar=False), means.mean(axis=0)
    sphere = (covariance.diagonal().mean() + 1e-12) * np.eye(len(covariance))
    weights = _unit(np.linalg.solve((1 - SHRINKAGE) * covariance + SHRINKAGE * sphere, (means - centre).T).T)
    return weights, -(weights * (means + centre) / 2).sum(axis=1)


def _unit(weights: np.ndarray) -> np.ndarray:
    return weights / max(float(np.linalg.norm(weights)), 1e-12)


def spread(images: np.ndarray, directions: np.ndarray) -> float:
    """The images' variance along the directions that tell the classes apart, over that along an average direction."""
    along = (images @ directions.T).var(axis=0).sum()
    average = images.var(axis=0).mean() * np.square(directions).sum()
    return float(along / average) if average > 0 else 0.0


def _scaled(logits: np.ndarray, centring: float) -> np.ndarray:
    """Less a part of their mean over the target, and on one scale, so that confidence adds no weight."""
    logits = logits - logits.mean(axis=1, keepdims=True)
    logits = logits - centring * logits.mean(axis=0)
    return logits / max(logits.std(), 1e-12)


def nearest_neighbours(images: np.ndarray) -> np.ndarray:
    """[N, k], by cosine about the mean. A small target has fewer, or they would span its classes."""
    centred = images - images.mean(axis=0)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-12)
    similarity = centred @ centred.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argsort(-similarity, axis=1, kind="stable")[:, : np.clip(len(images) // 25, 1, NEIGHBOURS)]


def _vote(probabilities: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    votes = probabilities
    for _ in range(10):
        votes = (1 - REACH) * probabilities + REACH * votes[neighbours].mean(axis=1)
    return votes


def modularity(labels: np.ndarray, neighbours: np.ndarray) -> float:
    """The share of neighbours that have an image's class, less the share that would by chance (Newman and Girvan)."""
    shares = np.bincount(labels) / len(labels)
    return float(np.mean(labels[neighbours] == labels[:, None]) - np.square(shares).sum())
