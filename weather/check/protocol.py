"""Score a model on the images that it has not seen, run every check, and give the verdict."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from weather.check.accuracy import check_accuracy
from weather.check.against import check_against
from weather.check.camera import check_camera
from weather.check.colour import check_colour
from weather.check.confidence import check_confidence
from weather.check.evidence import Evidence, Outcome, Trial, skipped
from weather.check.labels import check_labels
from weather.check.leaks import check_leaks
from weather.check.requirements import apply_requirements
from weather.check.shortcut import check_shortcut
from weather.check.slices import check_slices
from weather.config import CheckConfig
from weather.data.collection import Collection
from weather.data.splits import given_split
from weather.data.unseen import LEAKED, NOT_LISTED, NOT_TEST, SEEN, Pool, remembered_images, unseen_images
from weather.models.behaviour import pin_behaviour
from weather.models.inference import to_probabilities
from weather.models.model import Model
from weather.models.scoring import UNKNOWN_CLASS, choose_pool, labels_for, pool_scores, predictions_csv
from weather.records.check import Check, CheckResults, Logits, Requirement, Status
from weather.runs.files import digest
from weather.runs.folder import versions
from weather.runs.formats import array_format, encode_arrays
from weather.runs.store import Store, Unit, complete

REVISION = 1
CHUNK = 2048  # images scored in one unit of work


def check(
    folder: Path, model: Model, data: Collection, train: Collection | None, other: Model | None, config: CheckConfig
) -> CheckResults:
    pool = choose_pool(model, data, train)
    store = Store(folder, REVISION, data.conditions() | model.conditions(), ["predictions.csv", "pictures.npz"])
    evidence = score(store, model, data, pool)
    leaks = leaked_test_images(model, data, pool)
    leaked = score(store, model, data, leaks) if len(leaks.indices) else None
    rival = score_other(store, other, data, pool) if other else None

    scores = pool_scores(data, pool, evidence.labels, evidence.predicted, model.classes)
    accuracy = check_accuracy(evidence, scores)
    beats_chance = accuracy.check.status == "pass"  # a model that guesses has nothing to lose, in any slice or camera
    remembers = model.info is not None and model.info.seen_images is not None
    has_training_split = (given_split(data) == "train").any() and (given_split(data) == "test").any()
    outcomes = [
        accuracy,
        check_slices(evidence, beats_chance),
        check_leaks(evidence, leaked, knows_training=bool(train or remembers or has_training_split)),
        check_shortcut(evidence),
        check_colour(evidence, *training_colours(evidence, train)),
        check_camera(evidence, beats_chance),
        check_confidence(evidence, config.wanted_accuracy),
        check_labels(evidence, beats_chance),
        check_against(evidence, rival) if rival else skipped("against", "No other model was given with --against."),
    ]
    checks = [outcome.check for outcome in outcomes]
    requirements = apply_requirements(config.require, checks, evidence.is_enough)
    status, summary = verdict(checks, requirements)

    digests = {"data": data.digest, "weights": model.weights_digest}
    if train:
        digests["training data"] = train.digest
    if other:
        digests["other model's weights"] = other.weights_digest
    results = CheckResults(
        versions=versions(),
        settings=model.conditions() | {"require": dict(config.require), "wanted_accuracy": config.wanted_accuracy},
        digests={**digests},
        data=data.summary(),
        device=model.runtime.device.type,
        precision=str(model.inputs.dtype).removeprefix("torch."),
        model=model.name,
        classes=model.classes,
        verdict=status,
        summary=summary,
        pool=scores,
        checks=checks,
        requirements=requirements,
    )
    store.publish("predictions.csv", predictions_csv(data, pool, evidence.probabilities, model.classes))
    store.publish("pictures.npz", encode_arrays(_pictures(outcomes)))
    store.publish_results(results)
    return results


def verdict(checks: Sequence[Check], requirements: Sequence[Requirement]) -> tuple[Status, str]:
    if any(check.status == "fail" for check in checks):
        return "fail", "Do not trust this model as it is."
    if any(requirement.status != "pass" for requirement in requirements):
        return "fail", "This model is not shown to meet your requirements."
    if any(check.status == "undecided" for check in checks if check.name in ("accuracy", "shortcut")):
        return "undecided", "These images cannot show whether this model can be trusted."
    if any(check.weak for check in checks):
        return "undecided", "No defect was proven, but the model has weak points that you should weigh."
    return "pass", "No defect was found."


def score(store: Store, model: Model, data: Collection, pool: Pool, role: str = "model") -> Evidence:
    """The first chunk is run on every call, to show that the model still computes what the saved work rests on."""
    first, *others = np.split(pool.indices, range(CHUNK, len(pool.indices), CHUNK))
    key = f"{role}-{digest([model.conditions(), pool.indices.tolist()])[:16]}"
    behaviour = pin_behaviour(store, model, data, first, with_gradient=False, name=f"scores/{key}.npz")

    def run(chunk: np.ndarray) -> Logits:
        return Logits(logits=model.logits(data, chunk).numpy())

    work: dict[Unit[Logits], partial[Logits]] = {}
    for number, chunk in enumerate(others, 1):
        work[store.unit(f"scores/{key}-{number}.npz", array_format(Logits), {}, [behaviour])] = partial(run, chunk)
    complete(work, "Scoring", "chunk")
    logits = np.concatenate([behaviour.load().logits, *(unit.load().logits for unit in work)])
    return Evidence(Trial(store, model, data, behaviour), pool, to_probabilities(logits))


def score_other(store: Store, other: Model, data: Collection, pool: Pool) -> Evidence:
    """On the images that are new to both models, at the other model's own size."""
    unseen = unseen_images(data, other.info).without(labels_for(other, data) < 0, UNKNOWN_CLASS)
    shared = pool.without(unseen.reasons != "", "seen by the other model, or not of its classes")
    resized = copy.copy(data)
    resized.pixels = data.resized(*other.cached_as)
    return score(store, other, resized, shared, "other")


def leaked_test_images(model: Model, data: Collection, pool: Pool) -> Pool:
    """Those that were offered as test images, and are left out as training images or their copies."""
    is_test, is_seen = given_split(data) == "test", pool.reasons == SEEN
    offered = is_test if is_test.any() else np.ones(len(data), dtype=bool)
    # A folder with nearly all of a checkpoint's training images is its data set, which nobody took for a test set.
    if not is_test.any() and model.info and is_seen.sum() >= 0.9 * remembered_images(model.info) > 0:
        offered = ~is_seen
    leaked = offered & np.isin(pool.reasons, [SEEN, LEAKED]) & (labels_for(model, data) >= 0)
    return Pool("the leaked test images", np.where(leaked, "", "not leaked"))


def training_colours(evidence: Evidence, train: Collection | None) -> tuple[np.ndarray, np.ndarray]:
    """The colour statistics and labels of the model's training images, as far as they are known."""
    if train:
        labels = labels_for(evidence.trial.model, train)
        return train.facts.colour[labels >= 0], labels[labels >= 0]
    labels = evidence.trial.labels
    trained_on = np.isin(evidence.pool.reasons, [SEEN, NOT_TEST, NOT_LISTED]) & (labels >= 0)
    return evidence.data.facts.colour[trained_on], labels[trained_on]


def _pictures(outcomes: Sequence[Outcome]) -> dict[str, np.ndarray]:
    return {
        f"{outcome.check.name}/{number}": picture.pixels
        for outcome in outcomes
        for number, picture in enumerate(outcome.pictures)
    }
