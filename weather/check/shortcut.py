"""Does a small, fixed part of the picture decide a class? Or does the file's size or format?

This is an experiment on the model and no score of it, so the data's training images serve too.
"""

import numpy as np

from weather.check.evidence import Evidence, Outcome, Picture, Trial, one_a_group
from weather.check.giveaway import find_giveaway, turned_by_saving
from weather.check.marks import mean_input
from weather.check.transplant import HOSTS, SURE_SHARE, Proof, Sides, local_effects, pasted, prove, search
from weather.check.words import share_of
from weather.records.check import Check, Figure, Shortcut, Status

MOST_SCENES, FEWEST_SCENES = 80, 15  # of a class; half of them are searched, and the others prove
PROOFS = 3  # of marks, and again of parts of the grid


class Scenes:
    """Some images of each class, from as many groups, with the model's answers."""

    def __init__(self, trial: Trial, usable: np.ndarray) -> None:
        chosen = []
        for label in np.unique(trial.labels[usable]):
            images = usable[trial.labels[usable] == label]
            chosen += one_a_group(images, trial.data.groups)[:MOST_SCENES].tolist()
        self.images = np.random.default_rng(0).permutation(chosen)
        self.labels = trial.labels[self.images]
        self.hits = trial.logits("scenes", self.images, trial.input, self.images).argmax(axis=1) == self.labels
        self.searched = np.unique(trial.data.groups[self.images], return_inverse=True)[1] % 2 == 0

    def sides(self, label: int, searched: bool) -> Sides:
        """Donors that the model recognises come first."""
        among = self.searched == searched
        donors = np.flatnonzero(among & (self.labels == label))
        donors = donors[np.argsort(~self.hits[donors], kind="stable")]
        return Sides(label, self.images[donors], self.images[among & self.hits & (self.labels != label)])

    def can_try(self, label: int) -> bool:
        both = self.sides(label, searched=True), self.sides(label, searched=False)
        return all(len(sides.donors) > 1 and len(sides.hosts) for sides in both)


def check_shortcut(evidence: Evidence) -> Outcome:
    trial, classes = evidence.trial, evidence.classes
    usable = np.flatnonzero((trial.labels >= 0) & (trial.data.left_out == ""))
    scenes = Scenes(trial, usable)
    tried = [label for label in range(len(classes)) if scenes.can_try(label)]
    pairs = 8 if len(tried) <= 6 else 4
    suggestions = []
    for label in tried:
        suggestions += search(trial, scenes.sides(label, searched=True), scenes.sides(label, searched=False), pairs)
    suggestions.sort(key=lambda suggestion: -suggestion.lead)
    marks, others = [one for one in suggestions if one.mark], [one for one in suggestions if not one.mark]

    proofs = []
    for one in marks[:PROOFS] + others[:PROOFS]:
        proofs.append(prove(trial, scenes.sides(one.label, searched=False), one, scenes.images[scenes.hits]))
    # The lack of a mark speaks for the other classes, so the class that carries it comes first.
    proofs.sort(key=lambda p: (not p.shortcut.proven, not p.shortcut.is_mark, -(p.shortcut.turned.mean or 0)))

    shortcuts = [proof.shortcut for proof in proofs]
    few = [name for i, name in enumerate(classes) if i not in tried or (scenes.labels == i).sum() < FEWEST_SCENES]
    status, summary = _conclude(shortcuts, few)
    axis = "share of other images that the pasted part turns into the class, against the best part elsewhere"
    check = Check(name="shortcut", status=status, summary=summary, axis=axis, shortcuts=shortcuts)
    check.weak = any(map(_is_suspicious, shortcuts))
    for shortcut in shortcuts:
        name = f"{shortcut.label}: {shortcut.place}"
        check.figures.append(Figure(name=name, estimate=shortcut.turned, reference=shortcut.turned_elsewhere.mean))
    _add_giveaway(check, trial, scenes, usable)
    return Outcome(check, _pictures(trial, proofs[0]) if proofs else [])


def _conclude(shortcuts: list[Shortcut], few_scenes: list[str]) -> tuple[Status, str]:
    if not shortcuts:
        return "undecided", "It gets too few scenes of different classes right to look for a shortcut."
    first = shortcuts[0]
    if first.proven:
        summary = (
            f"It has learnt a shortcut for {first.label}, in {first.place}: pasting that part into other images turns "
            f"{share_of(first.turned)} of them into {first.label}"
        )
        if first.lost.is_above(0.1):
            summary += f", and erasing it loses {first.lost.mean:.0%} of the {first.label} images"
        others = [f"{one.label} in {one.place}" for one in shortcuts[1:] if one.proven and one.is_mark]
        return "fail", f"{summary}; it has another for {' and '.join(others)}." if others else f"{summary}."
    suspicious = [one for one in shortcuts if _is_suspicious(one)]
    if suspicious:
        one = suspicious[0]
        return "undecided", f"More images would show whether it has a shortcut: {one.place} {_turns(one)}."
    if few_scenes:
        return "undecided", f"There are too few scenes to rule out a shortcut for {', '.join(few_scenes)}."
    if first.is_mark:
        return (
            "pass",
            f"The {first.label} images share a mark that the model does not follow: {first.place} {_turns(first)}.",
        )
    return (
        "pass",
        f"No small, fixed part of the picture decides a class; the strongest, {first.place}, {_turns(first)}.",
    )


def _is_suspicious(shortcut: Shortcut) -> bool:
    return any((effect.mean or 0) > level for effect, level in local_effects(shortcut))


def _turns(shortcut: Shortcut) -> str:
    return (
        f"turns {share_of(shortcut.turned)} of other images into {shortcut.label}, where a part elsewhere turns "
        f"{shortcut.turned_elsewhere.mean:.0%}"
    )


def _add_giveaway(check: Check, trial: Trial, scenes: Scenes, usable: np.ndarray) -> None:
    giveaway = find_giveaway(trial, usable)
    if giveaway is None:
        return
    name = trial.model.classes[giveaway.label]
    words = f"the {giveaway.cue} of the files gives away {giveaway.recognised.mean:.0%} of {name}"
    if check.status == "pass":
        check.status = "undecided"
    check.weak = True
    if scenes.can_try(giveaway.label):
        turned = turned_by_saving(trial, *scenes.sides(giveaway.label, searched=False))
        check.figures.append(Figure(name=f"{name}: its files' size and format", estimate=turned))
        words += f", and saving other images alike turns {share_of(turned)} of them into {name}"
        if turned.is_above(SURE_SHARE):
            check.status = "fail"
    if check.shortcuts and check.shortcuts[0].proven:
        check.summary = f"{check.summary.removesuffix('.')}; also, {words}."
    else:
        check.summary = f"No part of the picture is shown to decide a class, but {words}."


def _pictures(trial: Trial, proof: Proof) -> list[Picture]:
    """The class's mean image, in which a mark stays sharp, and a few transplants, first those that worked."""
    name, heading = proof.shortcut.label, f"{proof.shortcut.label}: {proof.shortcut.place}"
    mean = proof.part.outlined(trial.picture(mean_input(trial, proof.donors)))
    pictures = [Picture(heading, f"The mean image of {name}, with the part outlined", mean)]
    for i in HOSTS * np.argsort(~proof.turned[::HOSTS], kind="stable")[:5]:
        donor, host = proof.pairs[i]
        outcome = f"now predicted {name}" if proof.turned[i] else f"not predicted {name}"
        own = trial.model.classes[trial.labels[host]]
        caption = f"{own}, with that part of {trial.data.samples[donor].path}: {outcome}"
        pictures.append(Picture(heading, caption, trial.picture(pasted(trial, proof.part, donor, host))))
    return pictures
