"""State dicts of torchvision's classifiers."""

import math
from functools import partial

import torch
from torch import nn
from torchvision import models

from weather.config import BACKBONES, IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from weather.errors import InputError
from weather.models.libraries.common import ForeignModel, Request, describe, first_line, saved_outputs
from weather.models.states import State, load_exactly, own_keys

MAY_TRANSFORM_INPUT = ("inception_v3", "googlenet")


def open_state(request: Request, state: State, arch: str) -> ForeignModel:
    if arch not in models.list_models(models):
        raise InputError(
            f"{arch!r} is not one of torchvision's classifiers, such as {', '.join(BACKBONES)}. "
            f"For a model of timm's, give --arch timm:{arch}."
        )
    size = request.size or _own_size(arch, state)
    options: dict[str, object] = {}
    if arch in MAY_TRANSFORM_INPUT:
        if request.transform_input is None:
            raise InputError(
                f"A state dict does not record whether {arch} had transform_input on. Give --transform-input if the "
                "model was built with pretrained weights, which turns it on, and --no-transform-input if without."
            )
        # The auxiliary heads run only in training, and fine-tuning often leaves them with ImageNet's classes.
        options = {"transform_input": request.transform_input, "aux_logits": False, "init_weights": True}
        state = {key: value for key, value in state.items() if not {"AuxLogits", "aux1", "aux2"} & set(key.split("."))}
    elif arch.startswith("vit_"):
        options = {"image_size": size}
    elif arch.startswith("maxvit_"):
        options = {"input_size": (size, size)}

    named = len(request.class_names or ())
    outline = _outline(arch, named, options, one_layer_head=False)
    one_layer_head = _has_one_layer_head(outline, state)
    if one_layer_head:
        outline = _outline(arch, named, options, one_layer_head)
    outputs = saved_outputs(outline, state, named)
    classes = request.classes(outputs)
    network = outline if outputs == named else _outline(arch, outputs, options, one_layer_head)
    load_exactly(
        network,
        state,
        f"{request.source} does not fit a {arch} with {len(classes)} classes. If the model is timm's, give --arch "
        "timm:NAME; if you changed its layers, build it in Python and give it to weather.audit_model",
    )

    mean = IMAGENET_MEAN if request.mean is None else tuple(request.mean)
    std = IMAGENET_STD if request.std is None else tuple(request.std)
    steps = Preprocessing(size, "square", mean, std)
    words = describe(steps)
    if request.transform_input is not None:
        words += f", transform_input {'on' if request.transform_input else 'off'}"
    constructor = partial(_build, arch, outputs, options, one_layer_head)
    return ForeignModel(network, arch, classes, steps, words, constructor)


def _own_size(arch: str, state: State) -> int:
    """A ViT's position embedding tells its size. For the others it is that of torchvision's first weights."""
    for key, value in state.items():
        if arch.startswith("vit_") and key.endswith("encoder.pos_embedding"):
            return math.isqrt(value.shape[1] - 1) * int(arch.rpartition("_")[2])
    return next(iter(models.get_model_weights(arch))).transforms().crop_size[0]


def _has_one_layer_head(model: nn.Module, state: State) -> bool:
    """Whether a classifier of several layers, such as VGG's, was replaced by one with a single linear layer."""

    def layers(weights: State) -> int:
        return sum(key.startswith("classifier.") and value.ndim == 2 for key, value in weights.items())

    return layers(model.state_dict()) > 1 and layers(own_keys(model, state)) == 1


def _outline(arch: str, outputs: int, options: dict[str, object], one_layer_head: bool) -> nn.Module:
    """A model to load into. Drawing weights is most of the time of loading, but some architectures need real ones."""
    try:
        with torch.device("meta" if arch in BACKBONES else "cpu"):
            return _build(arch, outputs, options, one_layer_head)
    except (AssertionError, ValueError) as error:
        raise InputError(f"{arch} cannot be built at this --size ({first_line(error)}).") from error


def _build(arch: str, outputs: int, options: dict[str, object], one_layer_head: bool) -> nn.Module:
    model = models.get_model(arch, weights=None, num_classes=outputs, **options)
    if one_layer_head and isinstance(model, models.VGG | models.AlexNet | models.MobileNetV3):
        features = next(layer for layer in model.classifier if isinstance(layer, nn.Linear)).in_features
        model.classifier = nn.Sequential(nn.Dropout(), nn.Linear(features, outputs))
    return model
