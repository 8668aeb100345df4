"""Swap one part of the picture between a class's images and others, and see whether the model follows it."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from weather.check.evidence import Trial
from weather.check.parts import PARTS, Part
from weather.masking import blurred, inpaint
from weather.records.check import Shortcut
from weather.records.common import Estimate
from weather.stats import share

DONORS, HOSTS = 30, 4  # in a proof, each donor goes into this many hosts
# The share of decisions that a part must surely change: by pasting alone, or either way if it holds a fixed mark.
# Weather itself, pasted between honest images, turns up to about a third of them.
SURE_SHARE, SURE_SHARE_OF_A_MARK = 0.35, 0.2
MARK = 0.4  # the least `pattern` of a mark; in photos without one it stays below 0.2
LOCAL = 2  # how many times the effect of the best part elsewhere


class Sides(NamedTuple):
    """Images of one class, and correctly predicted images of the others."""

    label: int
    donors: np.ndarray
    hosts: np.ndarray


class Suggestion(NamedTuple):
    part: Part
    elsewhere: Part  # the most persuasive that lies away from it
    has_mark: bool
    lead: float  # of the first over the second, in logits


def pasted(trial: Trial, part: Part, donor: int, host: int) -> Tensor:
    x = trial.input(host)
    return torch.where(part.mask(*x.shape[2:]).to(x.device), trial.input(donor), x)


def erased(trial: Trial, part: Part, image: int) -> Tensor:
    x = trial.input(image)
    return inpaint(x, part.mask(*x.shape[2:]).to(x.device)[None, None])


def transplant(trial: Trial, jobs: Sequence[tuple[Part, int, int]]) -> np.ndarray:
    """The logits for each part of a donor, pasted into a host."""
    return trial.logits("transplant", jobs, lambda job: pasted(trial, *job), jobs)


def search(trial: Trial, sides: Sides, pairs: int) -> Suggestion:
    """Try every part on a few pairs. It is judged by the class's lead over the next logit, which never saturates."""
    paired = zip(np.resize(sides.donors, pairs), np.resize(sides.hosts, pairs), strict=True)
    logits = transplant(trial, [(part, donor, host) for donor, host in paired for part in PARTS])
    leads = logits[:, sides.label] - np.delete(logits, sides.label, axis=1).max(axis=1)
    lead_of = dict(zip(PARTS, leads.reshape(pairs, -1).mean(axis=0).tolist(), strict=True))
    pattern_of = patterns(trial, sides)
    marked = [part for part in PARTS if pattern_of[part] >= max(MARK, 0.8 * max(pattern_of.values()))]
    best = _most_persuasive(PARTS, lead_of)
    # A mark that counts only a little may be outdone by the weather elsewhere. It yields to a part that decides.
    if marked and (lead_of[best] < 0 or any(best.overlaps(part) for part in marked)):
        best = _most_persuasive(marked, lead_of)
    elsewhere = max((part for part in PARTS if part.is_inner and not part.overlaps(best)), key=lead_of.__getitem__)
    return Suggestion(best, elsewhere, best in marked, lead_of[best] - lead_of[elsewhere])


def _most_persuasive(parts: Sequence[Part], lead_of: Mapping[Part, float]) -> Part:
    """A block names the place more exactly than a strip, so it is preferred if it does nearly as much."""
    usual = np.median(list(lead_of.values()))
    return max(parts, key=lambda part: (lead_of[part] - usual) * (1 if part.is_block else 0.9))


def pairs_of(sides: Sides) -> list[tuple[int, int]]:
    donors = sides.donors[:DONORS].repeat(HOSTS)
    return list(zip(donors.tolist(), np.resize(sides.hosts, len(donors)).tolist(), strict=True))


def turns(trial: Trial, sides: Sides, part: Part) -> np.ndarray:
    """For each pair, whether the donor's part makes the host the donor's class."""
    return transplant(trial, [(part, donor, host) for donor, host in pairs_of(sides)]).argmax(axis=1) == sides.label


def prove(trial: Trial, sides: Sides, suggestion: Suggestion, recognised: np.ndarray) -> Shortcut:
    """On other images than those that suggested the part. `recognised` are the donors that the model gets right."""
    part, groups = suggestion.part, trial.data.groups

    def turned_by(part: Part) -> Estimate:
        return share(turns(trial, sides, part), groups[[donor for donor, _ in pairs_of(sides)]])

    def lost_without(part: Part) -> Estimate:
        if not len(recognised):
            return share(np.zeros(0), [])
        logits = trial.logits("erase", recognised, lambda image: erased(trial, part, image), [part, recognised])
        return share(logits.argmax(axis=1) != sides.label, groups[recognised])

    shortcut = Shortcut(
        label=trial.model.classes[sides.label],
        place=part.describe(),
        box=[part.left, part.top, part.right, part.bottom],
        turned=turned_by(part),
        turned_elsewhere=turned_by(suggestion.elsewhere),
        lost=lost_without(part),
        lost_elsewhere=lost_without(suggestion.elsewhere),
        pattern=patterns(trial, sides)[part],
        proven=False,
    )
    shortcut.proven = any(effect.is_above(level) for effect, level in local_effects(shortcut))
    return shortcut


def local_effects(shortcut: Shortcut) -> list[tuple[Estimate, float]]:
    """The effects that no part elsewhere comes near, each with the level above which it proves a shortcut."""
    effects = [(shortcut.turned, shortcut.turned_elsewhere, SURE_SHARE)]
    if shortcut.pattern >= MARK:
        effects = [
            (shortcut.turned, shortcut.turned_elsewhere, SURE_SHARE_OF_A_MARK),
            (shortcut.lost, shortcut.lost_elsewhere, SURE_SHARE_OF_A_MARK),
        ]
    return [(here, level) for here, elsewhere, level in effects if (here.mean or 0) > LOCAL * (elsewhere.mean or 0)]


def mean_input(trial: Trial, images: np.ndarray) -> Tensor:
    return reduce(torch.add, map(trial.input, images)) / len(images)


def patterns(trial: Trial, sides: Sides) -> dict[Part, float]:
    """In each part, how well the mean edges of half the donors correlate with those that set the others apart.

    Scenery averages out. What remains is the same from image to image, and is missing from the hosts.
    """
    if len(sides.donors) < 2:
        return dict.fromkeys(PARTS, 0.0)
    own = mean_input(trial, sides.donors[::2]).cpu()
    apart = (mean_input(trial, sides.donors[1::2]) - mean_input(trial, sides.hosts[: 2 * DONORS])).cpu()
    edges = torch.stack([x - blurred(x, cells=28) for x in (own, apart)])
    inside = {part: edges[..., part.mask(*own.shape[2:])].flatten(1) for part in PARTS}
    return {part: torch.cosine_similarity(first, second, dim=0).item() for part, (first, second) in inside.items()}
