"""The one way to open a model, for every command and for the library."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from weather.config import BACKBONES, Preprocessing
from weather.errors import InputError
from weather.models.architectures import build, recognise
from weather.models.checkpoint import Checkpoint, is_checkpoint, read_checkpoint
from weather.models.foreign import open_foreign
from weather.models.libraries.common import ModelOptions, check_preprocessing, describe
from weather.models.logits import as_logits
from weather.models.model import Model
from weather.models.preprocessing import Transform, noise_image, preprocessor, refuse_random
from weather.models.runtime import Runtime
from weather.runs.formats import plain

logger = logging.getLogger(__name__)


def open_model(source: str | os.PathLike, options: ModelOptions, runtime: Runtime) -> Model:
    """A checkpoint of ours, a state dict, or a Hugging Face or timm folder or hub id."""
    if is_checkpoint(Path(source)):
        checkpoint = read_checkpoint(Path(source))
        _refuse_contradictions(checkpoint, options, source)
        model, preprocessing_words = from_checkpoint(checkpoint, runtime), describe(checkpoint.info.preprocessing)
    else:
        foreign = open_foreign(os.fspath(source), options)
        network = foreign.network
        # Our own backbones give logits, so predicting need not wait for a probe. Two classes may share one output.
        if foreign.name not in BACKBONES or len(foreign.classes) == 2:
            network = _giving_logits(network, foreign.classes, foreign.preprocessing)
        model = Model(network, foreign.name, foreign.classes, foreign.preprocessing, runtime, foreign.constructor)
        preprocessing_words = foreign.preprocessing_words
    _announce(model, preprocessing_words)
    return model


def from_checkpoint(checkpoint: Checkpoint, runtime: Runtime) -> Model:
    network, info = checkpoint
    constructor = partial(build, info.arch, len(info.classes), info.head)
    return Model(network, info.arch, info.classes, info.preprocessing, runtime, constructor, info)


def from_module(
    module: nn.Module, classes: Sequence[str], preprocessing: Preprocessing | Transform, runtime: Runtime
) -> Model:
    """A copy of a user's module."""
    if isinstance(preprocessing, Preprocessing):
        check_preprocessing(preprocessing.size, preprocessing.mean, preprocessing.std)
    else:
        refuse_random(preprocessing)
    network = _giving_logits(module, classes, preprocessing)
    arch = recognise(network)
    constructor = partial(build, arch, len(classes)) if arch else None
    model = Model(network, arch or type(network).__name__, list(classes), preprocessing, runtime, constructor)
    _announce(model, describe(preprocessing) if isinstance(preprocessing, Preprocessing) else "its own preprocessing")
    return model


def _giving_logits(module: nn.Module, classes: Sequence[str], preprocessing: Preprocessing | Transform) -> nn.Module:
    probe = preprocessor(preprocessing, torch.device("cpu")).of(noise_image(0), noise_image(1))
    return as_logits(module, probe, classes)


def _announce(model: Model, preprocessing_words: str) -> None:
    logger.info(
        "Model: %s, with %s.\n  outputs, in order: %s", model.name, preprocessing_words, ", ".join(model.classes)
    )


def _refuse_contradictions(checkpoint: Checkpoint, options: ModelOptions, source: object) -> None:
    info, steps = checkpoint.info, checkpoint.info.preprocessing
    stored = ModelOptions(info.arch, info.classes, steps.size, steps.mean, steps.std)
    for name, given in vars(options).items():
        if given is not None and plain(given) != plain(getattr(stored, name)):
            option = f"--{name.replace('_', '-')}"
            raise InputError(
                f"{source} was trained with {name} {getattr(stored, name)}, not {given}. Leave out {option}."
            )
