"""torchvision's classifiers, with either paper's head, and the layers of a model that the audit needs."""

import torch
from torch import Tensor, nn
from torchvision import models

from weather.attribution import exact_eval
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
    """The torchvision architecture whose convolutions this model has, if any."""

    def convolutions(net: nn.Module) -> dict[str, torch.Size]:
        return {name: weight.shape for name, weight in net.named_parameters() if weight.ndim == 4}

    for arch in models.list_models(models):
        if models.get_model_builder(arch).__module__ == type(model).__module__:
            with torch.random.fork_rng([]), torch.device("cpu" if arch.startswith("regnet") else "meta"):
                if convolutions(models.get_model(arch)) == convolutions(model):
                    return arch
    return None


def find_layers(model: nn.Module, x: Tensor) -> tuple[str, str]:
    """From one pass over x [1, C, H, W], the names of Grad-CAM's layer and of the classifier.

    The layer is the last module that runs once and gives feature maps, an enclosing module before its parts: for a
    ResNet that is the output of the final residual block. The classifier is the last module with weights.
    """
    calls: list[tuple[str, nn.Module, object]] = []  # in the order in which they return

    def watch(name: str, module: nn.Module) -> torch.utils.hooks.RemovableHandle:
        return module.register_forward_hook(lambda _module, _inputs, output: calls.append((name, module, output)))

    hooks = [watch(name, module) for name, module in model.named_modules() if name]
    try:
        with exact_eval(model, x.device), torch.no_grad():
            model(x)
    finally:
        for hook in hooks:
            hook.remove()
    names = [name for name, _, _ in calls]
    maps = [
        name
        for name, module, output in calls
        if isinstance(output, Tensor) and output.ndim == 4 and names.count(name) == 1
        if not isinstance(module, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d)
    ]
    pooled = {name for name, _, output in calls if isinstance(output, Tensor) and output.shape[2:] == (1, 1)}
    weighted = [name for name, module, _ in calls if any(True for _ in module.parameters(recurse=False))]
    if not weighted:
        raise InputError("The model has no layer with weights that runs in its forward pass.")
    spatial = [name for name in maps if name not in pooled]
    return (spatial or maps or [""])[-1], weighted[-1]
