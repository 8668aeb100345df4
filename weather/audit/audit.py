"""The audit in its run folder: each step does the work that is missing and saves it, one file a case."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from torch import Tensor

from weather.audit import case as work
from weather.audit.panel import Case, Pool, match_classes, select_panel
from weather.audit.subject import Subject
from weather.config import Checks
from weather.data.collection import Collection
from weather.data.images import read_image
from weather.data.regions import Regions
from weather.errors import InputError
from weather.models.inputs import Preprocessing, evaluate, to_probabilities
from weather.models.states import state_digest
from weather.runs import ranks
from weather.runs.files import Arrays, Row, digest, read_arrays, read_json, write_arrays, write_json
from weather.runs.folder import claim, complete


class Audit:
    """Opening one scores the pool and fixes the panel."""

    def __init__(self, folder: Path, subject: Subject, data: Collection, pool: Pool, checks: Checks) -> None:
        self.folder, self.subject, self.data, self.pool, self.checks = folder, subject, data, pool, checks
        self.size = subject.black.shape[2:]
        class_of = match_classes(data.classes, subject.classes)
        self.unknown_classes = sorted(set(data.classes) - set(class_of))
        indices = np.array([i for i in pool.indices if data.samples[i].label in class_of], dtype=int)
        if not len(indices):
            raise InputError(f"No image of the model's classes is in {pool.description}.")
        self.digests = {"data": data.digest, "weights": state_digest(subject.model.state_dict())}
        self.digests["split"] = digest([data.ids[i] for i in indices])
        self.claim(data.identity() | self.digests | self._conditions(indices[0]))

        def score(path: Path) -> None:
            logits = evaluate(subject.fast, partial(subject.inputs, data), indices, max(self.size), subject.device)
            if logits.shape[1:] != (len(subject.classes),):
                raise InputError(f"The model has {logits.shape[1]} outputs, but the classes are {subject.classes}.")
            write_arrays(path, {"probabilities": to_probabilities(logits)})

        complete({folder / "scores.npz": score}, "Scoring", "model")
        targets = read_arrays(folder / "scores.npz")["probabilities"].argmax(axis=1).tolist()
        self.candidates = [
            Case(i, data.ids[i], s.path, data.ids[data.groups[i]], class_of[s.label], subject.classes[c], c)
            for i, c in zip(indices.tolist(), targets, strict=True)
            if (s := data.samples[i])
        ]
        self.panel = select_panel(self.candidates, checks)
        self.claim({"panel": self.panel.digest})
        errors = sum(not case.correct for case in self.panel.cases)
        ranks.say(
            f"Panel from {pool.description}: {len(self.panel.cases) - errors} correct predictions and {errors} errors; "
            f"{len(self.panel.randomized)} are randomised. {' '.join(self.cuts())}"
        )

    def cuts(self) -> list[str]:
        unknown = f"The model has no class for {', '.join(self.unknown_classes)}, whose images are left out."
        return self.panel.cuts + [unknown] * bool(self.unknown_classes)

    def claim(self, facts: Row) -> None:
        claim(self.folder / "conditions.json", facts)

    def _conditions(self, probe: int) -> Row:
        subject, checks = self.subject, self.checks
        if isinstance(subject.preprocessing, Preprocessing):
            steps = asdict(subject.preprocessing)
        else:  # a function is known by what it does
            x = subject.inputs(self.data, [probe])
            if not x.equal(subject.inputs(self.data, [probe])):
                raise InputError("preprocess is random. Give the transform for evaluation, without augmentation.")
            steps = {"preprocess": state_digest({"x": x})}
        return (
            steps
            | {"class_names": subject.classes, "layer": subject.layer, "classifier": subject.classifier}
            | {"channel_means": subject.channel_means}
            | {"nodes": checks.nodes, "per_class": checks.per_class, "max_errors": checks.max_errors}
        )

    def explain(self) -> None:
        """Grad-CAM, and IG from both references, for every case."""
        self._explain("trained", lambda: self.subject, self.panel.cases)

    def mask(self) -> None:
        def rows(case: Case, x: Tensor) -> list[Row]:
            return work.mask(self.subject, x, case.target, self.maps(case), case.seed)

        self._save_rows("masking", self.panel.cases, rows)

    def randomize(self, reset: str, parts: Sequence[str]) -> None:
        """Explain the same target again with these parts redrawn, and correlate the two."""
        self._explain(reset, lru_cache(lambda: self.subject.reset(parts)), self.panel.randomized)
        self._correlate(reset, lambda case, _: self.maps(case, reset))

    def controls(self, regions: Regions | None) -> None:
        """The model-free null; regions, given label images; and the controls that were asked for."""
        self._correlate("model-free", lambda case, x: work.null_maps(self.subject, x, case.seed))
        if regions:
            self._regions(regions)
        if self.checks.cascade:
            for reset, parts in self.cascade_resets().items():
                self.randomize(reset, parts)
        if self.checks.node_change:
            self._node_change()

    def cascade_resets(self) -> dict[str, list[str]]:
        """Resets from the classifier down, a stage more each time. The two ends are the paper's own resets."""
        stages = self.subject.stages()
        return {f"down-to-{stages[i]}": stages[: i + 1] for i in range(1, len(stages) - 1)}

    def _node_change(self) -> None:
        def rows(case: Case, x: Tensor) -> list[Row]:
            return work.node_change(self.subject, x, case.target, self.checks.nodes)

        self._save_rows("node-change", self.panel.randomized, rows)

    def _regions(self, regions: Regions) -> None:
        """Masks go through the model's own preprocessing, so that they are resized and cropped as its input is."""

        def rows(case: Case, _: Tensor) -> list[Row]:
            sample = self.data.samples[case.index]
            if sample.path not in regions.files:
                return []
            size = read_image(sample.file).size
            masks = {name: self.subject.input(mask.resize(size)) for name, mask in regions.masks(sample).items()}
            weights = {name: self.subject.rgb(mask)[0, 0].cpu() for name, mask in masks.items()}
            return work.region_shares(self.maps(case), weights)

        samples = [self.data.samples[case.index] for case in self.panel.cases if case.path in regions.files]
        if not samples:
            ranks.say("No image of the panel has a label image, so regions are not measured.")
            return
        self.claim({"label images": regions.digest(samples), "region ids": regions.ids})
        self._save_rows("regions", self.panel.cases, rows)

    def input(self, case: Case) -> Tensor:
        return self.subject.inputs(self.data, [case.index])

    def maps(self, case: Case, weights: str = "trained") -> Arrays:
        return read_arrays(self.folder / "maps" / f"{case.id}-{weights}.npz")

    def saved_rows(self, kind: str, cases: Sequence[Case]) -> list[Row]:
        """What a step saved, under each case's name and outcome. Nothing, unless the step was finished."""
        paths = [self.folder / "cases" / f"{case.id}-{kind}.json" for case in cases]
        if not all(path.exists() for path in paths):
            return []
        return [
            {"path": case.path, "correct": case.correct} | row | {"group": case.group}
            for case, path in zip(cases, paths, strict=True)
            for row in read_json(path)["rows"]
        ]

    def _explain(self, weights: str, subject: Callable[[], Subject], cases: Sequence[Case]) -> None:
        def save(case: Case, path: Path) -> None:
            write_arrays(path, work.explain(subject(), self.input(case), case.target, self.checks.nodes))

        units = {self.folder / "maps" / f"{case.id}-{weights}.npz": partial(save, case) for case in cases}
        complete(units, "Explaining" if weights == "trained" else f"Explaining after reset: {weights}", "case")

    def _correlate(self, reset: str, other: Callable[[Case, Tensor], Arrays]) -> None:
        def rows(case: Case, x: Tensor) -> list[Row]:
            return [row | {"reset": reset} for row in work.correlate(self.maps(case), other(case, x), self.size)]

        self._save_rows(f"reset-{reset}", self.panel.randomized, rows)

    def _save_rows(self, kind: str, cases: Sequence[Case], rows: Callable[[Case, Tensor], list[Row]]) -> None:
        def save(case: Case, path: Path) -> None:
            write_json(path, {"rows": rows(case, self.input(case))})

        units = {self.folder / "cases" / f"{case.id}-{kind}.json": partial(save, case) for case in cases}
        complete(units, kind.capitalize(), "case")
