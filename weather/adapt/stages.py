"""A backbone in three parts: the trunk that stays frozen, the tail that adaptation trains, and the head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision import models

from weather.config import BACKBONES
from weather.models.architectures import head_name


class Stages(NamedTuple):
    """Views of one model: they share its weights, and `head(tail(trunk(x)))` is its forward pass."""

    trunk: nn.Sequential
    tail: nn.Sequential  # ends in pooled features [N, d]
    head: nn.Module

    @property
    def encoder(self) -> nn.Sequential:
        return nn.Sequential(*self.trunk, *self.tail)


def split_stages(model: nn.Module, arch: str) -> Stages:
    parent, _, first = BACKBONES[arch].rpartition(".")
    layers = {
        name: layer for name, layer in model.get_submodule(parent).named_children() if name not in ("avgpool", "fc")
    }
    cut, body = list(layers).index(first), list(layers.values())
    if isinstance(model, models.DenseNet):
        body.append(nn.ReLU())  # which its `forward` applies as a function
    tail = nn.Sequential(*body[cut:], nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Stages(nn.Sequential(*body[:cut]), tail, model.get_submodule(head_name(model)))


def describe(stages: Stages, x: Tensor) -> Tensor:
    """[N, early + d]: each channel's mean and SD at each of the trunk's resolutions from 1/4 down, then the features.

    Such early statistics describe texture and light more than objects.
    """
    quarter, early = -(-x.shape[-1] // 4), {}
    for layer in stages.trunk:
        x = layer(x)
        if x.shape[-1] <= quarter:
            mean = x.mean(dim=(2, 3))
            early[x.shape[-1]] = torch.cat([mean, (x.square().mean(dim=(2, 3)) - mean**2).clamp(min=0).sqrt()], dim=1)
    return torch.cat([*early.values(), stages.tail(x)], dim=1)
