"""What is asked for, what comes back, and the checks that are the same for every library."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from PIL import Image
from torch import Tensor, nn

from weather.config import Preprocessing
from weather.errors import InputError
from weather.models.logits import check_classes
from weather.models.states import State, own_keys


@dataclass(frozen=True)
class ForeignModel:
    network: nn.Module  # in eval mode, on the CPU, float32; its output may have any form
    name: str  # for the report, such as "timm:vit_small_patch16_224"
    classes: list[str]  # in the order of the outputs
    preprocessing: Preprocessing | Callable[[Image.Image], Tensor]  # [C, H, W]; deterministic and thread-safe
    preprocessing_words: str  # the size, resize and normalisation that were assumed
    constructor: Callable[[], nn.Module] | None  # for `sanity.reset_copy`


@dataclass(frozen=True)
class ModelOptions:
    """What a model's file may not say about it. None leaves a value to the model or its library."""

    arch: str | None = None
    class_names: Sequence[str] | None = None
    size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    transform_input: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Request(ModelOptions):
    """The options, with the model that they are for."""

    source: str

    def __post_init__(self) -> None:
        if self.class_names is not None:
            check_classes(self.class_names)
        check_preprocessing(self.size, self.mean, self.std)

    def classes(self, outputs: int, own: Sequence[str] = ()) -> list[str]:
        """The classes of a model with so many outputs, which may name its `own`."""
        if len(own) != outputs or outputs == 1 or all(re.fullmatch(r"LABEL_\d+", name) for name in own):
            own = ()
        if self.class_names is None:
            if not own:
                raise InputError(
                    f"{self.source} does not name the classes of its {outputs} outputs. "
                    "Give them, in that order, with --class-names."
                )
            check_classes(own)
            return list(own)
        given = list(self.class_names)
        if len(given) != outputs and (outputs, len(given)) != (1, 2):
            raise InputError(f"{self.source} has {outputs} outputs, but --class-names gives {len(given)} classes.")
        lowered = [name.lower() for name in own]
        if any(name.lower() in lowered and name.lower() != lowered[i] for i, name in enumerate(given)):
            raise InputError(
                f"{self.source} has its classes in the order {', '.join(own)}, not {', '.join(given)}. "
                "Leave out --class-names."
            )
        return given


def check_preprocessing(size: int | None, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
    """A mean or std for pixels from 0 to 255 would make every image look the same to the model."""
    if size is not None and size < 1:
        raise InputError(f"--size must be positive, not {size}.")
    for option, values, limit in (("--mean", mean, 1), ("--std", std, 10)):
        if values is None:
            continue
        if len(values) not in (1, 3) or not all(math.isfinite(value) for value in values):
            raise InputError(f"{option} needs three numbers, for red, green and blue, not {_numbers(values)}.")
        if max(values) > limit:
            raise InputError(
                f"{option} {_numbers(values)} is for pixels from 0 to 255, but here they run from 0 to 1. Divide both "
                f"the mean and the std by 255: {option} {_numbers([value / 255 for value in values])}."
            )
    if std is not None and min(std) <= 0:
        raise InputError(f"--std must be positive, not {_numbers(std)}. For no normalisation, give 1 1 1.")


def saved_outputs(model: nn.Module, state: State, classes: int) -> int:
    """How many outputs `state` has, by the last weight that has a row for each of the `classes` in `model`."""
    saved = own_keys(model, state)
    heads = [key for key, weight in model.named_parameters() if weight.ndim > 1 and len(weight) == classes]
    return len(saved[heads[-1]]) if heads and heads[-1] in saved else classes


def describe(steps: Preprocessing) -> str:
    return f"a {steps.resize} resize to {steps.size} x {steps.size}, {normalisation_words(steps.mean, steps.std)}"


def normalisation_words(mean: Sequence[float], std: Sequence[float]) -> str:
    return f"mean {_numbers(mean)}, std {_numbers(std)}"


def _numbers(values: Sequence[float]) -> str:
    return " ".join(f"{value:.4g}" for value in values)


def import_library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f"This model needs {name}, which cannot be imported ({error}): pip install {name}") from error


def first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line}"
