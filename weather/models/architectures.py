"""torchvision's classifiers, with either paper's head."""

import torch
from torch import nn
from torchvision import models

from weather.config import BACKBONES
from weather.errors import InputError

HIDDEN = 512


def build(arch: str, classes: int, head: str = "linear") -> nn.Module:
    """A randomly initialised model. "linear" is torchvision's own; "mlp" has the second paper's head."""
    if arch not in models.list_models(models):
        raise InputError(f"{arch!r} is not one of torchvision's classifiers, such as {', '.join(BACKBONES)}.")
    model = models.get_model(arch, weights=None, num_classes=classes)
    if head == "mlp":
        old = model.get_submodule(head_name(model))
        features = next(layer for layer in old.modules() if isinstance(layer, nn.Linear)).in_features
        if isinstance(model, models.VGG):
            model.avgpool, features = nn.AdaptiveAvgPool2d(1), features // 49
        layers = nn.Linear(features, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, classes)
        setattr(model, head_name(model), nn.Sequential(*layers))
    return model


def head_name(model: nn.Module) -> str:
    return "fc" if hasattr(model, "fc") else "classifier"


def recognise(model: nn.Module) -> str | None:
    """The torchvision architecture whose weights this model has, apart from its heads, if any."""

    def trunk(net: nn.Module) -> dict[str, torch.Size]:
        heads = ("fc.", "classifier.", "head", "AuxLogits.", "aux")
        return {name: weight.shape for name, weight in net.named_parameters() if not name.startswith(heads)}

    for arch in models.list_models(models):
        if models.get_model_builder(arch).__module__ == type(model).__module__:
            with torch.random.fork_rng([]), torch.device("cpu" if arch.startswith("regnet") else "meta"):
                if trunk(models.get_model(arch)) == trunk(model):
                    return arch
    return None
