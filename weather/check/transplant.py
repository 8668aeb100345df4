"""Paste one part of the picture from a class's images into others, and see whether the model follows it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from weather.check.evidence import Trial
from weather.check.marks import MARK, Edges, carriers, has_mark, mean_edges, outline_mark
from weather.check.parts import PARTS, Part
from weather.masking import inpaint
from weather.records.check import Shortcut
from weather.records.common import Estimate
from weather.stats import share

DONORS, HOSTS = 30, 4  # in a proof, each donor goes into this many hosts
# The share of decisions that a part must surely change. Weather itself, pasted between honest images, turns up to
# about a third of them; a mark's outline holds little weather.
SURE_SHARE, SURE_SHARE_OF_A_MARK = 0.35, 0.15
LOCAL = 2  # how many times the effect of the best part elsewhere


class Sides(NamedTuple):
    """Images of one class, and correctly predicted images of the others."""

    label: int
    donors: np.ndarray
    hosts: np.ndarray


class Suggestion(NamedTuple):
    label: int
    part: Part
    elsewhere: Part  # the most persuasive that lies away from it
    lead: float  # of the first over the second, in logits
    mark: Edges | None  # if the part is a mark's


class Proof(NamedTuple):
    shortcut: Shortcut
    part: Part
    donors: np.ndarray
    pairs: list[tuple[int, int]]  # donor and host
    turned: np.ndarray  # for each pair


def pasted(trial: Trial, part: Part, donor: int, host: int) -> Tensor:
    x = trial.input(host)
    return torch.where(part.mask(*x.shape[2:]).to(x.device), trial.input(donor), x)


def erased(trial: Trial, part: Part, image: int) -> Tensor:
    x = trial.input(image)
    return inpaint(x, part.mask(*x.shape[2:]).to(x.device)[None, None])


def transplant(trial: Trial, jobs: Sequence[tuple[Part, int, int]]) -> np.ndarray:
    """The logits for each part of a donor, pasted into a host."""
    return trial.logits("transplant", jobs, lambda job: pasted(trial, *job), jobs)


def search(trial: Trial, sides: Sides, others: Sides, pairs: int) -> list[Suggestion]:
    """The most persuasive part of the grid on a few pairs, and the class's mark if it has one.

    A part is judged by the class's lead over the next logit, which never saturates. The `others` are kept for the
    proof: the model is not run on them, and their pixels only sharpen the outline of a mark found without them.
    """
    edges = mean_edges(trial, sides.donors, sides.hosts)
    mark = None
    if has_mark(edges):
        mark = outline_mark(mean_edges(trial, np.r_[sides.donors, others.donors], np.r_[sides.hosts, others.hosts]))
    parts = [*PARTS, mark] if mark and mark not in PARTS else PARTS
    paired = zip(np.resize(sides.donors, pairs), np.resize(sides.hosts, pairs), strict=True)
    logits = transplant(trial, [(part, donor, host) for donor, host in paired for part in parts])
    leads = (
        (logits[:, sides.label] - np.delete(logits, sides.label, axis=1).max(axis=1)).reshape(pairs, -1).mean(axis=0)
    )
    gain = dict(zip(parts, (leads - np.median(leads)).tolist(), strict=True))

    def suggest(part: Part, its_mark: Edges | None) -> Suggestion:
        inner = [other for other in PARTS if other.is_inner]
        elsewhere = max(inner, key=lambda other: (not other.overlaps(part), gain[other]))
        return Suggestion(sides.label, part, elsewhere, gain[part] - gain[elsewhere], its_mark)

    # A block names the place more exactly than a strip, so it is preferred if it does nearly as much.
    best = max(PARTS, key=lambda part: gain[part] * (1 if part.is_block else 0.9))
    return [suggest(mark, edges), suggest(best, None)] if mark else [suggest(best, None)]


def prove(trial: Trial, sides: Sides, suggestion: Suggestion, recognised: np.ndarray) -> Proof:
    """On other images than those that suggested the part. `recognised` are the images that the model gets right."""
    part, groups = suggestion.part, trial.data.groups
    donors = carriers(trial, sides.donors, suggestion.mark, part) if suggestion.mark else sides.donors
    given = donors[:DONORS].repeat(HOSTS)
    pairs = list(zip(given.tolist(), np.resize(sides.hosts, len(given)).tolist(), strict=True))
    recognised = np.intersect1d(donors, recognised)

    def turned_by(part: Part) -> np.ndarray:
        return transplant(trial, [(part, donor, host) for donor, host in pairs]).argmax(axis=1) == sides.label

    def lost_without(part: Part) -> Estimate:
        if not len(recognised):
            return share(np.zeros(0), [])
        logits = trial.logits("erase", recognised, lambda image: erased(trial, part, image), [part, recognised])
        return share(logits.argmax(axis=1) != sides.label, groups[recognised])

    turned = turned_by(part)
    shortcut = Shortcut(
        label=trial.model.classes[sides.label],
        place=part.describe(),
        box=[part.left, part.top, part.right, part.bottom],
        turned=share(turned, groups[given]),
        turned_elsewhere=share(turned_by(suggestion.elsewhere), groups[given]),
        lost=lost_without(part),
        lost_elsewhere=lost_without(suggestion.elsewhere),
        is_mark=suggestion.mark is not None and mean_edges(trial, sides.donors, sides.hosts).pattern(part) >= MARK,
        proven=False,
    )
    shortcut.proven = any(effect.is_above(level) for effect, level in local_effects(shortcut))
    return Proof(shortcut, part, donors, pairs, turned)


def local_effects(shortcut: Shortcut) -> list[tuple[Estimate, float]]:
    """The effects that no part elsewhere comes near, each with the level above which it proves a shortcut."""
    effects = [(shortcut.turned, shortcut.turned_elsewhere)]
    if shortcut.is_mark:
        effects.append((shortcut.lost, shortcut.lost_elsewhere))
    level = SURE_SHARE_OF_A_MARK if shortcut.is_mark else SURE_SHARE
    return [(here, level) for here, elsewhere in effects if (here.mean or 0) > LOCAL * (elsewhere.mean or 0)]
