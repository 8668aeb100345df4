"""Fitting and testing on one split (section 3.3 of the first paper)."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from weather.classify.baselines import GRIDS, fit_baseline
from weather.config import BASELINE_SEED, ClassifyConfig, Preprocessing
from weather.data.splits import Split
from weather.models.checkpoint import CHECKPOINT, Checkpoint
from weather.models.inference import evaluate, to_probabilities
from weather.models.preprocessing import Images, reader
from weather.models.runtime import Runtime
from weather.models.states import state_digest
from weather.models.training import fit
from weather.models.weights import PretrainedWeights
from weather.records.checkpoint import Training
from weather.records.classify import BaselineSetting, Probabilities
from weather.runs.formats import array_format
from weather.runs.store import Store, Unit, complete

REVISION = 2
TABLES = ("split.csv", "predictions.csv", "pictures.npz")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tested:
    """A fitted model's probabilities [test images, classes]."""

    model: str
    seed: int
    probabilities: np.ndarray
    setting: BaselineSetting | None = None  # of a colour baseline
    training: Training | None = None  # of a network
    weights_digest: str | None = None


def freeze_split(folder: Path, split: Split, config: ClassifyConfig) -> Store:
    """From here on, the folder takes only work on the same split and under the same recipe."""
    store = Store(folder, REVISION, split.conditions() | {"size": config.size} | asdict(config.recipe), TABLES)
    store.publish("split.csv", split.as_csv())
    logger.info(split.describe())
    return store


def checkpoint_name(arch: str, seed: int, resize: str = "square") -> str:
    return f"models/{_model_name(arch, resize)}-seed{seed}.safetensors"


def _model_name(arch: str, resize: str) -> str:
    return arch if resize == "square" else f"{arch}-{resize}"


def fit_networks(
    store: Store, split: Split, starts: Sequence[PretrainedWeights], config: ClassifyConfig, runtime: Runtime
) -> list[Unit[Checkpoint]]:
    """Each architecture and seed; with `--resize pad`, each again with the aspect ratio kept.

    Returns every network that the folder holds, from earlier commands too.
    """
    for start in starts:
        store.require(start.conditions())
    work = {}
    for resize in dict.fromkeys(["square", config.resize]):
        steps = Preprocessing(config.size, resize)
        images = _images(split, steps)
        for start in starts:
            for seed in config.seeds:
                unit = store.unit(checkpoint_name(start.arch, seed, resize), CHECKPOINT, start.conditions())
                work[unit] = partial(fit, start, seed, config.recipe, split, images, steps, runtime, unit)
    complete(work, "Networks", "fit")
    return store.saved("models/*.safetensors", CHECKPOINT)


def score_networks(store: Store, networks: Sequence[Unit[Checkpoint]], split: Split, runtime: Runtime) -> list[Tested]:
    """The test split, in FP32."""
    images = cache(partial(_images, split))

    def score(saved: Unit[Checkpoint]) -> Probabilities:
        network, info = saved.load()
        read = reader(images(info.preprocessing), info.preprocessing, runtime.device)
        return Probabilities(probabilities=to_probabilities(evaluate(runtime.frozen(network), read, split["test"])))

    units, described = {}, {}
    for saved in networks:
        network, info = saved.load()
        images(info.preprocessing)  # here, since the ranks decode together
        units[saved] = store.unit(f"scores/{saved.path.stem}.npz", array_format(Probabilities), built_on=[saved])
        described[saved] = partial(
            Tested,
            model=_model_name(info.arch, info.preprocessing.resize),
            seed=info.training.seed,
            training=info.training,
            weights_digest=state_digest(network.state_dict()),
        )
    complete({unit: partial(score, saved) for saved, unit in units.items()}, "Testing", "model")
    return [described[saved](probabilities=unit.load().probabilities) for saved, unit in units.items()]


def fit_and_score_baselines(store: Store, split: Split) -> list[Tested]:
    problem = split.data.facts.colour, split.data.labels, split["train"], split["val"], split["test"]
    units = {name: store.unit(f"scores/{name}.npz", array_format(Probabilities)) for name in GRIDS}
    complete({unit: partial(fit_baseline, name, *problem) for name, unit in units.items()}, "Colour baselines", "fit")
    tested = []
    for name, unit in units.items():
        saved = unit.load()
        tested.append(Tested(name, BASELINE_SEED, saved.probabilities, setting=GRIDS[name][saved.setting]))
    return tested


def _images(split: Split, steps: Preprocessing) -> Images:
    return split.data.pixels if steps.resize == "square" else split.data.resized(steps.size, steps.resize)
