"""A network in three parts: the trunk that stays frozen, the tail that holds its last stage, and the head."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision import models

from weather.config import BACKBONES
from weather.models.architectures import head_name
from weather.models.model import Model
from weather.models.preprocessing import noise_image


class Stages(NamedTuple):
    """Views of one network: they share its weights, and `head(tail(trunk(x)))` is its forward pass."""

    trunk: nn.Sequential
    tail: nn.Module  # ends in features [N, d]
    head: nn.Module
    last_stage: list[nn.Parameter]  # the weights of the tail that adaptation trains

    @property
    def encoder(self) -> nn.Sequential:
        return nn.Sequential(*self.trunk, *(self.tail if isinstance(self.tail, nn.Sequential) else [self.tail]))


Splitter = Callable[[nn.Module], Stages]


def splitter_for(model: Model) -> Splitter:
    """How to split this model's network, or any copy of it."""
    if model.info:
        return partial(split_backbone, arch=model.info.arch)
    network = model.network.to(model.runtime.device)
    return partial(_split_foreign, classifier=_classifier(network, model.inputs.of(noise_image(0), noise_image(1))))


def split_backbone(network: nn.Module, arch: str) -> Stages:
    """One of those that are trained here."""
    parent, _, first = BACKBONES[arch].rpartition(".")
    children = network.get_submodule(parent).named_children()
    layers = {name: layer for name, layer in children if name not in ("avgpool", "fc")}
    cut, body = list(layers).index(first), list(layers.values())
    if isinstance(network, models.DenseNet):
        body.append(nn.ReLU())  # which its `forward` applies as a function
    tail = nn.Sequential(*body[cut:], nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Stages(nn.Sequential(*body[:cut]), tail, network.get_submodule(head_name(network)), [*tail.parameters()])


def _split_foreign(network: nn.Module, classifier: str | None) -> Stages:
    """Its `forward` cannot be cut, so all of it is the tail. The last quarter of its tensors is the last stage."""
    tail, head = network, nn.Identity()
    if classifier is not None:
        tail, head = _InputOf(network, classifier), network.get_submodule(classifier)  # type: ignore[assignment]
    of_head = {id(weight) for weight in head.parameters()}
    weights = [weight for weight in network.parameters() if id(weight) not in of_head and weight.is_floating_point()]
    return Stages(nn.Sequential(), tail, head, weights[len(weights) * 3 // 4 :])


def _classifier(network: nn.Module, x: Tensor) -> str | None:
    """The linear layer whose output is the logits. Where there is none, the logits must serve as the features."""
    linear = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if not linear:
        return None
    outputs: list[Tensor] = []
    layer = network.get_submodule(linear[-1])
    with torch.no_grad(), layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output.clone())):
        logits = network(x)
    return linear[-1] if len(outputs) == 1 and outputs[0].equal(logits) else None


class _InputOf(nn.Module):
    """Runs a network, and returns what one of its layers was given."""

    def __init__(self, network: nn.Module, layer: str) -> None:
        super().__init__()
        self.network, self.layer = network, layer

    def forward(self, x: Tensor) -> Tensor:
        given: list[Tensor] = []
        with self.network.get_submodule(self.layer).register_forward_pre_hook(lambda _, inputs: given.extend(inputs)):
            self.network(x)
        return given[0]
