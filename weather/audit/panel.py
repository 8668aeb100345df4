"""Which images are audited (section 3.4 of the first paper)."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from weather.config import PANEL_SEED, RANDOMIZATION_CASES, AuditConfig
from weather.runs.files import digest, seed_from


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

    def describe(self) -> str:
        errors = sum(not case.correct for case in self.cases)
        counts = f"{len(self.cases) - errors} correct predictions and {errors} errors"
        return " ".join([f"Panel: {counts}, of which {len(self.randomized)} are randomised.", *self.cuts])


def select_panel(candidates: Sequence[Case], config: AuditConfig) -> Panel:
    """The errors and some correct predictions of each class, in the order of a seeded hash of their pixels.

    A group gives one case. Only where a class would fall short does it take a group that is in under another label,
    as one street may be in several weathers.
    """
    ordered = sorted(candidates, key=lambda case: case.seed)
    labels = sorted({case.label for case in ordered})
    labels_in: defaultdict[str, set[str]] = defaultdict(set)  # under which labels each group is in the panel

    def take(cases: list[Case], most: int) -> list[Case]:
        chosen: list[Case] = []
        for may_share_a_group in (False, True):
            for case in cases:
                is_new = case.label not in labels_in[case.group] if may_share_a_group else not labels_in[case.group]
                if is_new and len(chosen) < most:
                    chosen.append(case)
                    labels_in[case.group].add(case.label)
        return chosen

    all_errors = [case for case in ordered if not case.correct]
    errors = take(all_errors, config.max_errors)
    correct = {
        label: take([case for case in ordered if case.correct and case.label == label], config.per_class)
        for label in labels
    }

    cuts = []
    short = [f"{label} ({len(cases)})" for label, cases in correct.items() if len(cases) < config.per_class]
    if short:
        cuts.append(f"Too few correctly predicted scenes to take {config.per_class} a class: {', '.join(short)}.")
    if len(errors) < len(all_errors):
        cuts.append(f"The panel keeps {len(errors)} of {len(all_errors):,} errors: one a scene, up to the cap.")
    cases = [case for label in labels for case in correct[label]] + errors
    return Panel(cases, _take_turns(cases, max(RANDOMIZATION_CASES, len(labels))), cuts)


def _take_turns(cases: list[Case], count: int) -> list[Case]:
    """The first case of each class, then the second of each, and so on; in their own order."""
    so_far: Counter[str] = Counter()
    turn = {}
    for case in cases:
        turn[case] = so_far[case.label]
        so_far[case.label] += 1
    chosen = set(sorted(cases, key=turn.__getitem__)[:count])
    return [case for case in cases if case in chosen]
