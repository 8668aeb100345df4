"""What the owner of a model gets back: a decision, the frames that would settle it, and the weights to use."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weather.adapt.decision import action, frames_to_label, gain_from_sample
from weather.adapt.domains import Domains, TargetTest
from weather.adapt.scoring import Fitted, predict
from weather.adapt.selection import select_run
from weather.adapt.sources import UNADAPTED, Candidate
from weather.data.collection import Collection
from weather.data.images import read_image, resized
from weather.data.manifest import read_table
from weather.errors import InputError
from weather.models.saving import in_own_form
from weather.records.adapt import Change, ChangedFrame, Decision
from weather.records.common import Estimate
from weather.runs import ranks, receipts
from weather.runs.files import DamagedFile
from weather.runs.formats import encode_csv
from weather.runs.store import Store
from weather.stats import confusion, paired_difference

TO_LABEL_FILE, ADAPTED = "to_label.csv", "adapted"
THUMBNAIL = 128


@dataclass(frozen=True)
class Decided:
    decision: Decision
    recommended: Fitted
    to_label: np.ndarray  # indices into the target


def check_free(store: Store) -> None:
    """Stop before the long work if a file of the user's lies where one of these will go."""

    def check() -> None:
        _is_filled_in(store.folder / TO_LABEL_FILE)
        for path in [*store.folder.glob(f"{ADAPTED}.*"), *store.folder.glob(f"{ADAPTED}/[!.]*")]:
            receipts.verify(path)

    ranks.on_first(check)


def decide(store: Store, domains: Domains, models: Sequence[Fitted], rule: str) -> Decided:
    """Between the unadapted model, which comes first, and the copy that the selection rule puts highest."""
    unadapted, runs = models[0], [model for model in models if model.adaptation.history]
    best = select_run([model.adaptation for model in runs], rule)
    adapted = unadapted if best is None else runs[best]
    before, after = unadapted.on_target, adapted.on_target
    asked = frames_to_label(before, after, domains.target.ids)

    evidence, gain, unlabelled = None, None, len(asked)
    if domains.test and best is not None:
        answered, labels = _answers(domains.test, domains, asked)
        unlabelled -= len(answered)
        if (domains.test.labels >= 0).any():
            evidence, gain = "unseen", _gain_on_unseen(store, domains.test, unadapted, adapted)
        if len(answered) and action(gain, unlabelled=1) == "label":
            evidence, gain = "sample", gain_from_sample(before, after, answered, labels)
        if gain is None:
            raise InputError(
                "Every labelled image of --target-test is one that the model was trained or adapted on. Give images "
                f"that it has not seen, or {store.folder / TO_LABEL_FILE} as this run writes it, with labels filled in."
            )

    classes, chosen = domains.classes, action(gain, unlabelled)
    moved = confusion(before, after, len(classes))
    recommended = unadapted if chosen == "keep" else adapted
    decision = Decision(
        action=chosen,
        method=adapted.adaptation.method,
        changes=[
            Change(before=classes[i], after=classes[j], frames=int(moved[i, j]))
            for i, j in zip(*moved.nonzero(), strict=True)
            if i != j
        ],
        to_label=[
            ChangedFrame(path=domains.target.samples[i].path, before=classes[before[i]], after=classes[after[i]])
            for i in asked
        ],
        unlabelled=unlabelled,
        evidence=evidence,
        gain=gain,
    )
    return Decided(decision, recommended, asked)


def _answers(test: TargetTest, domains: Domains, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The frames that were asked for and have a label, and those labels: -1 for one that is none of the classes.

    A test set counts only if all of it was asked for, since frames that a person picks are no random sample.
    """
    frame_of = {domains.target.ids[frame]: frame for frame in asked.tolist()}
    samples, ids, labels = test.data.samples, test.data.ids, test.data.labels_in(domains.classes)
    picked = {sample.folder for sample, pixels in zip(samples, ids, strict=True) if pixels not in frame_of}
    answers = {frame_of[ids[i]]: labels[i] for i, one in enumerate(samples) if one.label and one.folder not in picked}
    return np.array(list(answers), dtype=int), np.array(list(answers.values()), dtype=int)


def _gain_on_unseen(store: Store, test: TargetTest, unadapted: Fitted, adapted: Fitted) -> Estimate:
    scored = test.labels >= 0
    before, after = (
        (predicted == test.labels)[scored] for predicted in predict(store, [unadapted, adapted], test.data)
    )
    return paired_difference(after, before, test.data.groups[scored])


def write_to_label(store: Store, target: Collection, frames: np.ndarray) -> None:
    """Once the user has written in it, the file is theirs."""
    path, files = store.folder / TO_LABEL_FILE, [str(target.samples[i].file.absolute()) for i in frames]

    def write() -> None:
        if not _is_filled_in(path):
            receipts.write(path, encode_csv([{"path": file} for file in files], ["path", "label"]))
        elif not {Path(row["path"]).name for _, row in read_table(path, ["path"])} <= {Path(f).name for f in files}:
            raise InputError(f"{path} holds your labels for another adapted model. Move it away, and run this again.")

    ranks.on_first(write)


def _is_filled_in(path: Path) -> bool:
    try:
        receipts.verify(path)
    except DamagedFile:
        return True
    return False


def write_recommended(store: Store, recommended: Fitted, given_as: str) -> str:
    """In the form in which the model was given. Returns the name of the file or folder."""

    def write() -> str:
        before, after = recommended.source.open(), recommended.open()
        if before.info:
            adaptation = recommended.adaptation
            if not adaptation.epoch:
                adaptation = before.info.training.adaptation or UNADAPTED
            files = {f"{ADAPTED}.safetensors": recommended.source.format.encode(Candidate(after.network, adaptation))}
        else:
            files = in_own_form(given_as, before.classes, before.network, after.network, ADAPTED)
        for name, content in files.items():
            receipts.write(store.folder / name, content)
        return next(iter(files)).partition("/")[0]

    return ranks.on_first(write)


def thumbnails(target: Collection, frames: np.ndarray) -> np.ndarray:
    """uint8 [frames, side, side, 3]"""
    return np.array([resized(read_image(target.samples[i].file), THUMBNAIL) for i in frames], dtype=np.uint8)
