"""A mark is what stays sharp in a class's mean image, as scenery does not, and is missing from the other classes'."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage, spatial
from torch import Tensor

from weather.check.evidence import Trial
from weather.check.parts import PARTS, Part
from weather.masking import blurred

MARK = 0.3  # the least `pattern` of a mark; in photos without one it stays below 0.2
LARGEST = 1 / 4  # of the picture, for a mark's outline
MOST_HOSTS = 60


class Edges(NamedTuple):
    """Two estimates of a mark's edges [1, C, H, W], from different images, so that only a mark makes them agree."""

    own: Tensor  # of half the donors' mean
    apart: Tensor  # of the other half's mean, less the hosts'

    def pattern(self, part: Part) -> float:
        """Their correlation within the part."""
        inside = part.mask(*self.own.shape[2:])
        return torch.cosine_similarity(self.own[..., inside].flatten(), self.apart[..., inside].flatten(), dim=0).item()


def mean_input(trial: Trial, images: np.ndarray) -> Tensor:
    return reduce(torch.add, map(trial.input, images)) / len(images)


def mean_edges(trial: Trial, donors: np.ndarray, hosts: np.ndarray) -> Edges:
    """It needs two donors or more."""
    apart = mean_input(trial, donors[1::2]) - mean_input(trial, hosts[:MOST_HOSTS])
    return Edges(_edges(mean_input(trial, donors[::2])), _edges(apart))


def has_mark(edges: Edges) -> bool:
    return max(map(edges.pattern, PARTS)) >= MARK


def outline_mark(edges: Edges) -> Part:
    """The outline of the clearest mark. A model may not know half a logo, nor one in a square of other scenery."""
    clearest = max(PARTS, key=edges.pattern)
    height, width = edges.own.shape[2:]
    spread = max(height, width) / 100
    agreement = ndimage.gaussian_filter((edges.own * edges.apart).sum(dim=(0, 1)).numpy(), spread)
    inside = np.where(clearest.mask(height, width), agreement, 0)
    # Where there is no mark the agreement is as often negative, so its lowest value shows how high chance goes.
    is_edge = agreement > max(-agreement.min(), inside.max() / 50)
    blobs = ndimage.label(ndimage.maximum_filter(is_edge, round(7 * spread) | 1))[0]
    is_edge &= np.isin(blobs, blobs[is_edge & (inside > inside.max() / 2)])
    if not is_edge.any():
        return clearest

    pixels = np.argwhere(is_edge)[:, ::-1] + 0.5
    corners = np.concatenate([pixels + (1 + spread) * np.array(way) for way in [(-1, -1), (-1, 1), (1, -1), (1, 1)]])
    corners = (corners / [width, height]).clip(0, 1)
    hull = spatial.ConvexHull(corners)
    if hull.volume > LARGEST:  # such as a border, whose outline is the whole picture
        return max(PARTS, key=lambda part: agreement[is_edge & part.mask(height, width).numpy()].sum())
    outline = tuple((x, y) for x, y in corners[hull.vertices].round(3).tolist())
    (left, top), (right, bottom) = np.min(outline, axis=0).tolist(), np.max(outline, axis=0).tolist()
    return Part(left, top, right, bottom, outline=outline)


def carriers(trial: Trial, images: np.ndarray, edges: Edges, mark: Part) -> np.ndarray:
    """Those that show the mark at least half as strongly as most of its carriers do. The model has no say in it."""
    inside = mark.mask(*edges.own.shape[2:])
    template = (edges.own + edges.apart)[..., inside]
    strength = np.array([(_edges(trial.input(i))[..., inside] * template).sum().item() for i in images])
    strong = np.quantile(strength, 0.75)
    return images[strength >= min(strong / 2, strong)]


def _edges(x: Tensor) -> Tensor:
    x = x.float().cpu()
    return x - blurred(x, cells=28)
