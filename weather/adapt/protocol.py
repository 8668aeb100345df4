"""The second paper's stages: source models, their teachers, and an ordinary checkpoint for every method."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from weather.adapt.domains import Domains
from weather.adapt.loop import run_method
from weather.adapt.problem import NewMethod, Problem
from weather.adapt.selection import select
from weather.adapt.stages import describe, split_stages
from weather.adapt.teacher import teach
from weather.config import AUTO_CANDIDATES, SOURCE_RECIPE, AdaptConfig, Preprocessing, Recipe
from weather.data.facts import concatenate
from weather.data.labels import involves_time
from weather.data.unseen import remember
from weather.errors import InputError
from weather.models.checkpoint import CHECKPOINT, Checkpoint
from weather.models.inference import evaluate
from weather.models.preprocessing import reader
from weather.models.runtime import Runtime
from weather.models.training import fit
from weather.models.weights import PretrainedWeights
from weather.records.adapt import Features, Predictions, Teaching
from weather.records.checkpoint import Adaptation
from weather.runs.files import digest
from weather.runs.formats import array_format
from weather.runs.store import Store, Unit, complete

REVISION = 3
TABLES = ("split.csv", "predictions.csv", "test_predictions.csv", "pictures.npz")
FREE_TO_CHANGE = ("backbones", "methods", "seeds", "classes", "weights", "demo_frames")

logger = logging.getLogger(__name__)


class Source(NamedTuple):
    """Names one source model."""

    arch: str
    seed: int


Checkpoints = Mapping[Source, Unit[Checkpoint]]
Teachers = Mapping[Source, Unit[Teaching]]


def source_recipe(domains: Domains, config: AdaptConfig) -> Recipe:
    jitter = 0.0 if involves_time(domains.source.classes) else SOURCE_RECIPE.jitter  # it would alter the label
    return replace(SOURCE_RECIPE, epochs=config.epochs, batch=config.batch, jitter=jitter)


def shared_settings(domains: Domains, config: AdaptConfig) -> dict[str, object]:
    """Those that all of a folder's runs have in common."""
    settings = {name: value for name, value in asdict(config).items() if name not in FREE_TO_CHANGE}
    return settings | {"jitter": source_recipe(domains, config).jitter}


def freeze_domains(folder: Path, domains: Domains, config: AdaptConfig) -> Store:
    """From here on, the folder takes only work on the same images and settings."""
    conditions = domains.split.conditions() | {"target": digest(domains.target.ids)} | shared_settings(domains, config)
    if config.select == "oracle":
        if (domains.target_labels < 0).all():
            raise InputError("--select oracle needs target labels, and no target image has one of the classes.")
        conditions["target labels"] = digest(domains.target_labels.tolist())
    store = Store(folder, REVISION, conditions, TABLES)
    store.publish("split.csv", domains.split.as_csv())
    return store


def checkpoint_name(source: Source, method: str, rule: str = "label-free") -> str:
    marked = "-oracle" if rule == "oracle" and method != "source-only" else ""
    return f"models/{source.arch}-{method}{marked}-seed{source.seed}.safetensors"


def teacher_unit(store: Store, source: Source, built_on: Sequence[Unit] = ()) -> Unit[Teaching]:
    return store.unit(f"teachers/{source.arch}-seed{source.seed}.npz", array_format(Teaching), {}, built_on)


def epochs_unit(model: Unit[Checkpoint]) -> Unit[Predictions]:
    """The target's predictions after each epoch of the run that gave this model."""
    return model.store.unit(f"epochs/{model.path.stem}.npz", array_format(Predictions), {}, [model, *model.built_on])


def train_sources(
    store: Store, domains: Domains, starts: Sequence[PretrainedWeights], config: AdaptConfig, runtime: Runtime
) -> Checkpoints:
    for start in starts:
        store.require(start.conditions())
    recipe, steps = source_recipe(domains, config), Preprocessing(config.size)
    sources, work = {}, {}
    for start in starts:
        for seed in config.seeds:
            source = Source(start.arch, seed)
            unit = sources[source] = store.unit(checkpoint_name(source, "source-only"), CHECKPOINT, start.conditions())
            work[unit] = partial(fit, start, seed, recipe, domains.split, domains.source.pixels, steps, runtime, unit)
    complete(work, "Source models", "fit")
    return sources


def label_target(
    store: Store,
    domains: Domains,
    starts: Sequence[PretrainedWeights],
    sources: Checkpoints,
    config: AdaptConfig,
    runtime: Runtime,
) -> Teachers:
    """Pseudo-labels for each source model, from that model and from its backbone as it was before training."""
    train, steps = domains.split["train"], Preprocessing(config.size)

    def on_source(network: Callable[[Tensor], Tensor]) -> Tensor:
        return evaluate(network, reader(domains.source.pixels, steps, runtime.device), train)

    def on_target(network: Callable[[Tensor], Tensor]) -> Tensor:
        return evaluate(network, reader(domains.target.pixels, steps, runtime.device), np.arange(len(domains.target)))

    def describe_both(start: PretrainedWeights) -> Features:
        network = start.new_model(2, "mlp", seed=0).eval()
        network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        described = partial(describe, split_stages(network, start.arch))
        target = on_target(lambda x: (described(x) + described(x.flip(-1))) / 2)
        return Features(source=on_source(described).numpy(), target=target.numpy())

    def teach_one(source: Source) -> Teaching:
        stages = split_stages(sources[source].load().network, source.arch)
        encoder, pretrained = runtime.frozen(stages.encoder), descriptions[source.arch].load()
        features = on_target(encoder)
        logits, labels = stages.head(features).detach(), torch.from_numpy(domains.source.labels[train])
        teacher = teach(
            torch.from_numpy(pretrained.source), labels, torch.from_numpy(pretrained.target), features, logits
        )
        return Teaching(
            source=on_source(encoder).numpy(),
            target=features.numpy(),
            labels=teacher.labels.numpy(),
            unadapted=logits.argmax(dim=1).numpy(),
            shift=teacher.shift,
            regime=teacher.regime,
        )

    descriptions = {
        start.arch: store.unit(f"teachers/{start.arch}.npz", array_format(Features), start.conditions())
        for start in starts
    }
    complete({descriptions[start.arch]: partial(describe_both, start) for start in starts}, "Describing", "backbone")
    teachers = {key: teacher_unit(store, key, [model, descriptions[key.arch]]) for key, model in sources.items()}
    complete({unit: partial(teach_one, source) for source, unit in teachers.items()}, "Teachers", "model")
    return teachers


def load_problem(domains: Domains, source: Checkpoint, teaching: Teaching, runtime: Runtime) -> Problem:
    return Problem(
        network=source.network.to(runtime.device),
        arch=source.info.arch,
        preprocessing=source.info.preprocessing,
        runtime=runtime,
        source=domains.source.pixels,
        source_indices=domains.split["train"],
        source_labels=torch.from_numpy(domains.source.labels[domains.split["train"]]),
        source_features=torch.from_numpy(teaching.source),
        target=domains.target.pixels,
        target_features=torch.from_numpy(teaching.target),
        pseudo_labels=torch.from_numpy(teaching.labels),
        may_jitter=source.info.training.recipe.jitter > 0,
    )


def adapt(
    store: Store,
    domains: Domains,
    sources: Checkpoints,
    teachers: Teachers,
    methods: Mapping[str, NewMethod],
    config: AdaptConfig,
    runtime: Runtime,
) -> dict[str, Checkpoints]:
    """By method, a copy of each source model. Those run that were asked for, and those that `auto` chooses among."""
    wanted = [*config.methods, *(AUTO_CANDIDATES if "auto" in config.methods else ())]
    oracle_labels = domains.target_labels if config.select == "oracle" else None

    @lru_cache(1)
    def problem(source: Source) -> Problem:
        return load_problem(domains, sources[source].load(), teachers[source].load(), runtime)

    def run(source: Source, method: str, model: Unit[Checkpoint]) -> Predictions:
        adapted = run_method(methods[method], problem(source), source.seed, oracle_labels, model)
        info = sources[source].load().info
        info.training.adaptation = Adaptation(
            method=method, select=config.select, epoch=adapted.epoch, history=adapted.history
        )
        if adapted.epoch > 0:
            trained = np.concatenate([domains.split["train"], domains.split["val"]])
            info.seen_images = remember(concatenate([domains.source.facts.take(trained), domains.target.facts]))
        model.save(Checkpoint(adapted.network, info))
        logger.info("%s: epoch %d of %d is selected", model.path.stem, adapted.epoch, len(adapted.history) - 1)
        return Predictions(predictions=adapted.predictions)

    models: dict[str, dict[Source, Unit[Checkpoint]]] = {method: {} for method in wanted if method in methods}
    work = {}
    for source in sources:
        for method in models:
            name = checkpoint_name(source, method, config.select)
            model = models[method][source] = store.unit(name, CHECKPOINT, {}, [sources[source], teachers[source]])
            work[epochs_unit(model)] = partial(run, source, method, model)
    complete(work, "Adapting", "run")
    return {"source-only": sources, **models}


def choose_auto(store: Store, models: Mapping[str, Checkpoints], config: AdaptConfig) -> None:
    """Among fixed candidates, so that the choice does not depend on which other methods were asked for."""

    def choose(units: list[Unit[Checkpoint]]) -> Checkpoint:
        checkpoints = [unit.load() for unit in units]
        runs = [
            checkpoint.info.training.adaptation for checkpoint in checkpoints if checkpoint.info.training.adaptation
        ]
        candidates = [runs[0].history[0], *(run.history[run.epoch] for run in runs)]
        best = select(candidates, config.select)
        checkpoints[best].info.training.adaptation = Adaptation(
            method="auto", select=config.select, epoch=candidates[best].epoch, chosen=AUTO_CANDIDATES[best]
        )
        return checkpoints[best]

    work = {}
    for source in models["source-only"]:
        candidates = [models[method][source] for method in AUTO_CANDIDATES]
        unit = store.unit(checkpoint_name(source, "auto", config.select), CHECKPOINT, {}, candidates)
        work[unit] = partial(choose, candidates)
    complete(work, "Choosing", "model")
