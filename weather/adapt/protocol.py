"""The second paper's stages: source models, their teachers, and a saved model for every method."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch

from weather.adapt.domains import Domains
from weather.adapt.embedding import embed_domains
from weather.adapt.loop import run_method
from weather.adapt.problem import Images, NewMethod, Problem
from weather.adapt.selection import select_run
from weather.adapt.sources import Candidate, Source, model_name, trained_source
from weather.adapt.stages import splitter_for
from weather.adapt.teacher import teach
from weather.adapt.vision_language import VisionLanguageModel
from weather.config import AUTO_CANDIDATES, SOURCE_RECIPE, AdaptConfig, Preprocessing
from weather.data.labels import involves_time
from weather.errors import InputError
from weather.models.checkpoint import CHECKPOINT
from weather.models.inference import to_probabilities
from weather.models.model import Model
from weather.models.runtime import Runtime
from weather.models.training import fit
from weather.models.weights import PretrainedWeights
from weather.records.adapt import Predictions, Teaching
from weather.records.checkpoint import Adaptation
from weather.runs.files import digest
from weather.runs.formats import array_format
from weather.runs.store import Store, Unit, complete

REVISION = 5
TABLES = ("split.csv", "predictions.csv", "test_predictions.csv", "pictures.npz")
FREE_TO_CHANGE = ("backbones", "methods", "seeds", "classes", "weights", "demo_frames", "teacher")

logger = logging.getLogger(__name__)

Teachers = Mapping[Source, Unit[Teaching]]
Adapted = Mapping[Source, Mapping[str, Unit[Candidate]]]  # by method


def source_jitter(domains: Domains) -> float:
    return 0.0 if involves_time(domains.classes) else SOURCE_RECIPE.jitter  # it would alter the label


def shared_settings(domains: Domains, config: AdaptConfig) -> dict[str, object]:
    """Those that all of a folder's runs have in common."""
    settings = {name: value for name, value in asdict(config).items() if name not in FREE_TO_CHANGE}
    return settings | {"jitter": source_jitter(domains)}


def freeze_domains(folder: Path, domains: Domains, config: AdaptConfig, model: Model | None = None) -> Store:
    """From here on, the folder takes only work on the same images and settings, and on the same given model."""
    conditions = domains.split.conditions() if domains.split else {"data": "no --source"}
    conditions |= model.conditions() if model else {"weights": "trained here"}
    conditions |= {"target": digest(domains.target.ids)} | shared_settings(domains, config)
    if config.select == "oracle":
        if (domains.target_labels < 0).all():
            raise InputError("--select oracle needs target labels, and no target image has one of the classes.")
        conditions["target labels"] = digest(domains.target_labels.tolist())
    store = Store(folder, REVISION, conditions, TABLES)
    if domains.split:
        store.publish("split.csv", domains.split.as_csv())
    return store


def teacher_name(source: Source) -> str:
    return f"teachers/{source.arch}-seed{source.seed}.npz"


def epochs_name(model: Unit) -> str:
    """Of the sample's predictions after each epoch of the run that gave this model."""
    return f"epochs/{model.path.stem}.npz"


def train_sources(
    store: Store, domains: Domains, starts: Sequence[PretrainedWeights], config: AdaptConfig, runtime: Runtime
) -> list[Source]:
    for start in starts:
        store.require(start.conditions())
    recipe = replace(SOURCE_RECIPE, epochs=config.epochs, batch=config.batch, jitter=source_jitter(domains))
    split, steps, work = domains.source, Preprocessing(config.size), {}
    for start in starts:
        for seed in config.seeds:
            unit = store.unit(model_name(start.arch, seed, "source-only"), CHECKPOINT, start.conditions())
            work[unit] = partial(fit, start, seed, recipe, split, split.data.pixels, steps, runtime, unit)
    complete(work, "Source models", "fit")
    return [trained_source(unit, domains, runtime) for unit in work]


def label_target(
    store: Store, domains: Domains, sources: Sequence[Source], vision_language: VisionLanguageModel | None
) -> Teachers:
    """Pseudo-labels for each unadapted model, if the run needs a teacher."""
    if vision_language is None:
        return {}
    inputs = {"teacher": vision_language.digest}
    store.require(inputs)
    embedded = embed_domains(vision_language, domains)

    def teach_one(source: Source) -> Teaching:
        logits = source.open().logits(domains.target, np.arange(len(embedded.target)))
        to_probabilities(logits)  # refuses NaN before anything is saved
        return teach(embedded, logits.numpy())

    teachers = {one: store.unit(teacher_name(one), array_format(Teaching), inputs, [one.unit]) for one in sources}
    complete({unit: partial(teach_one, source) for source, unit in teachers.items()}, "Teachers", "model")
    return teachers


def load_problem(domains: Domains, model: Model, teaching: Teaching | None, rule: str) -> Problem:
    """Without labels, only the images that the teacher saw can judge an epoch."""
    no_labels = torch.zeros(0, dtype=torch.long)
    pseudo_labels = torch.from_numpy(teaching.labels) if teaching else no_labels
    target = Images(partial(model.inputs.read, domains.target), len(domains.target), pseudo_labels)
    source = replace(target, count=0, labels=no_labels)
    if domains.split:
        data, train = domains.split.data, domains.split["train"]
        labels = torch.from_numpy(data.labels_in(domains.classes)[train])
        source = Images(lambda numbers: model.inputs.read(data, train[numbers]), len(train), labels)
    return Problem(
        network=model.network.to(model.runtime.device),
        split=splitter_for(model),
        inputs=model.inputs,
        runtime=model.runtime,
        source=source,
        target=target,
        may_jitter=source_jitter(domains) > 0,
        sample=target.everyone if rule == "oracle" else np.arange(len(pseudo_labels)),
        teacher_keeps=bool(teaching and teaching.keeps),
    )


def adapt(
    store: Store,
    domains: Domains,
    sources: Sequence[Source],
    teachers: Teachers,
    methods: Mapping[str, NewMethod],
    config: AdaptConfig,
) -> Adapted:
    """A copy of each unadapted model for each method that was asked for, or that `auto` chooses among."""
    oracle_labels = domains.target_labels if config.select == "oracle" else None

    @lru_cache(1)
    def problem(source: Source, is_taught: bool) -> Problem:
        return load_problem(domains, source.open(), teachers[source].load() if is_taught else None, config.select)

    def run(source: Source, method: str, model: Unit[Candidate]) -> Predictions:
        outcome = run_method(
            methods[method], problem(source, config.is_taught(method)), source.seed, oracle_labels, model
        )
        adaptation = Adaptation(method=method, select=config.select, epoch=outcome.epoch, history=outcome.history)
        model.save(Candidate(outcome.network, adaptation))
        logger.info("%s: epoch %d of %d is selected", model.path.stem, outcome.epoch, len(outcome.history) - 1)
        return Predictions(predictions=outcome.predictions)

    adapted: dict[Source, dict[str, Unit[Candidate]]] = {source: {} for source in sources}
    work: dict[Unit[Predictions], Callable[[], Predictions]] = {}
    for source in sources:
        for method in config.trained_methods:
            beneath = [source.unit, teachers[source]] if config.is_taught(method) else [source.unit]
            model = store.unit(model_name(source.arch, source.seed, method, config.select), source.format, {}, beneath)
            epochs = store.unit(epochs_name(model), array_format(Predictions), {}, [model, *beneath])
            adapted[source][method], work[epochs] = model, partial(run, source, method, model)
    complete(work, "Adapting", "run")
    return adapted


def choose_auto(store: Store, adapted: Adapted, config: AdaptConfig) -> None:
    """Among fixed candidates, so that the choice does not depend on which other methods were asked for."""

    def choose(source: Source, units: Sequence[Unit[Candidate]]) -> Candidate:
        candidates = [unit.load() for unit in units]
        best = select_run([candidate.adaptation for candidate in candidates], config.select)
        if best is None:
            network, chosen, epoch = source.open().network, "source-only", 0
        else:
            network, run = candidates[best]
            chosen, epoch = run.method, run.epoch
        return Candidate(network, Adaptation(method="auto", select=config.select, epoch=epoch, chosen=chosen))

    work = {}
    for source, by_method in adapted.items():
        units = [by_method[method] for method in AUTO_CANDIDATES]
        name = model_name(source.arch, source.seed, "auto", config.select)
        work[store.unit(name, source.format, {}, [source.unit, *units])] = partial(choose, source, units)
    complete(work, "Choosing", "model")
