"""Which images are audited (section 3.4 of the first paper)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weather.config import PANEL_SEED, RANDOMIZATION_CASES, Checks
from weather.data.collection import Collection
from weather.data.labels import PRESETS, canonical
from weather.data.splits import given_split
from weather.errors import InputError
from weather.runs.files import digest, seed_from


@dataclass(frozen=True)
class Pool:
    """The images that a panel is drawn from."""

    indices: np.ndarray
    description: str


@dataclass(frozen=True)
class Case:
    index: int  # in the collection
    id: str
    path: str
    group: str
    label: str
    predicted: str
    target: int  # the predicted class, which every diagnostic holds fixed

    @property
    def correct(self) -> bool:
        return self.label == self.predicted

    @property
    def seed(self) -> int:
        return seed_from(PANEL_SEED, self.id)


@dataclass(frozen=True)
class Panel:
    cases: list[Case]
    randomized: list[Case]
    cuts: list[str]  # where it holds fewer cases than the protocol asks for

    @property
    def digest(self) -> str:
        return digest([[(case.id, case.target) for case in cases] for cases in (self.cases, self.randomized)])


def choose_pool(data: Collection, data_digest: str = "", test_images: Sequence[str] = ()) -> Pool:
    """The model's own test split if it was trained on this data; else the user's test split; else every image."""
    usable = data.left_out == ""
    if test_images and data_digest == data.digest:
        return Pool(np.flatnonzero(np.isin(data.ids, test_images) & usable), "the model's own test split")
    if (given := given_split(data) == "test").any():
        return Pool(np.flatnonzero(given), "the data's own test split")
    return Pool(np.flatnonzero(usable), "all of the data, which may include images that the model was trained on")


def match_classes(labels: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """The model's class for each of the data's labels: the same name, or failing that an alias of it."""
    aliases = {canonical(PRESETS.get(name, name)): name for name in classes}
    matched = {
        label: name for label in labels if (name := label if label in classes else aliases.get(canonical(label)))
    }
    if (unknown := sorted(set(labels) - set(matched))) and (unused := sorted(set(classes) - set(matched.values()))):
        raise InputError(
            f"The data has classes that the model lacks ({', '.join(unknown)}), and the model has classes that the "
            f"data lacks ({', '.join(unused)}). Rename them to match, or map them with `weather transfer`."
        )
    return matched


def select_panel(candidates: Sequence[Case], checks: Checks) -> Panel:
    """Some correct predictions of each class and the errors, in the order of a seeded hash of their pixels."""
    ordered = sorted(candidates, key=lambda case: case.seed)
    labels = sorted({case.label for case in ordered})
    correct = {label: [case for case in ordered if case.correct and case.label == label] for label in labels}
    errors = [case for case in ordered if not case.correct]
    cases = [case for label in labels for case in correct[label][: checks.per_class]] + errors[: checks.max_errors]

    cuts = []
    if short := [f"{label} ({len(found)})" for label, found in correct.items() if len(found) < checks.per_class]:
        cuts.append(f"Too few correct predictions to take {checks.per_class} a class: {', '.join(short)}.")
    if len(errors) > checks.max_errors:
        cuts.append(f"The cap on errors keeps {checks.max_errors} of {len(errors):,}.")

    # The classes take turns. A case from a group that is already in waits until the end, as it adds little.
    turns: Counter[tuple[bool, str]] = Counter()
    groups, keys = set(), []
    for case in cases:
        repeat = case.group in groups
        keys.append((repeat and turns[False, case.label] > 0, turns[repeat, case.label]))
        turns[repeat, case.label] += 1
        groups.add(case.group)
    chosen = sorted(range(len(cases)), key=keys.__getitem__)[: max(RANDOMIZATION_CASES, len(labels))]
    return Panel(cases, [cases[i] for i in sorted(chosen)], cuts)
