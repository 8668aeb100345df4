"""Savings for tests whose subject is neither the network nor the page.

`python tests/shortcuts.py SCRIPT ...` runs a script under all of them.
"""

import functools
import runpy
import sys

import pytest
import torchvision
from torch import nn
from torchvision.models import _api

from weather.classify import baselines
from weather.report import page


@functools.wraps(torchvision.models.resnet18)
def narrow_resnet(weights=None, num_classes=1000):
    """torchvision's ResNet with one block a stage and 16 channels: 100 kB in place of 45 MB.

    With 8, PyTorch 2.14 can crash in the backward pass of a strided 1 x 1 convolution.
    """
    model = torchvision.models.ResNet.__new__(torchvision.models.ResNet)
    nn.Module.__init__(model)
    model.conv1, model.bn1 = nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16)
    model.relu, model.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for stage, stride in enumerate([1, 2, 1, 1], 1):
        skip = nn.Sequential(nn.Conv2d(16, 16, 1, stride, bias=False), nn.BatchNorm2d(16))
        block = torchvision.models.resnet.BasicBlock(16, 16, stride, skip)
        setattr(model, f"layer{stage}", nn.Sequential(block))
    model.avgpool, model.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(16, num_classes)
    return model


def take_shortcuts(patch):
    """`resnet18` is a narrow one, the page has its findings but no chapters, and the baselines are small."""
    patch.setitem(_api.BUILTIN_MODELS, "resnet18", narrow_resnet)
    patch.setattr(page, "_chapters", lambda *_: [])
    patch.setattr(baselines, "TREES", 10)
    for name, grid in baselines.GRIDS.items():
        patch.setitem(baselines.GRIDS, name, grid[:1])


if __name__ == "__main__":
    take_shortcuts(pytest.MonkeyPatch())
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
