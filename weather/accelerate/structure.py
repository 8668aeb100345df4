"""Which modules are recognised, and how each is rebuilt.

Types are matched exactly, since a subclass may compute anything. No module is changed in place, since it may be shared.
"""

import copy
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models.efficientnet import FusedMBConv, MBConv
from torchvision.models.resnet import BasicBlock, Bottleneck

from weather.accelerate.convolution import FrozenConv, suits_winograd
from weather.accelerate.folding import fold_batch_norms, with_weights

# These are private to torchvision. Should one go, no module has its type, and DenseNets are left as they are.
_DenseBlock: Any = getattr(models.densenet, "_DenseBlock", None)
_DenseLayer: Any = getattr(models.densenet, "_DenseLayer", None)
_Transition: Any = getattr(models.densenet, "_Transition", None)

_CHAINS = {nn.Sequential, ops.Conv2dNormActivation, _Transition}
_KEEP_THEIR_INPUT = {nn.Conv2d, BasicBlock, Bottleneck, _DenseBlock}  # a ReLU needs its output intact for its gradient
_RECOGNISED = {
    *_CHAINS,
    *(models.ResNet, models.DenseNet, models.EfficientNet, models.VGG),
    *(BasicBlock, Bottleneck, _DenseBlock, _DenseLayer, MBConv, FusedMBConv, ops.SqueezeExcitation),
    *(nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d, nn.Flatten, nn.Identity, nn.Dropout, ops.StochasticDepth),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish, nn.Sigmoid, nn.Tanh),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
}


def rewrite(model: nn.Module) -> nn.Module:
    """Unroll the model into a chain, and rebuild the stretches of it that are recognised."""
    chain = _unroll([model])
    if chain == [model] and not _is_recognised(model):
        return model
    layers: list[nn.Module] = []
    for recognised, group in itertools.groupby(chain, _is_recognised):
        stretch = list(group)
        layers += _rewrite_stretch(stretch, is_first=not layers) if recognised else stretch
    return nn.Sequential(*layers)


def is_unmodified(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    patched = any(callable(getattr(type(module), name, None)) for name in vars(module))
    return not any(hooks) and not patched and not getattr(module, "return_indices", False)


def _is_recognised(module: nn.Module) -> bool:
    return all(type(part) in _RECOGNISED and is_unmodified(part) for part in module.modules())


def _unroll(modules: Iterable[Any]) -> list[nn.Module]:
    """The same computation as one flat chain of layers and blocks."""
    layers: list[nn.Module] = []
    for m in modules:
        if not is_unmodified(m):
            layers.append(m)
        elif type(m) in _CHAINS:
            layers += _unroll(m)
        elif type(m) is models.ResNet:
            stages = (m.layer1, m.layer2, m.layer3, m.layer4)
            layers += _unroll([m.conv1, m.bn1, m.relu, m.maxpool, *stages, m.avgpool, nn.Flatten(), m.fc])
        elif type(m) is models.DenseNet:
            layers += _unroll([m.features, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), m.classifier])
        elif type(m) in (models.EfficientNet, models.VGG):
            layers += _unroll([m.features, m.avgpool, nn.Flatten(), m.classifier])
        else:
            layers.append(m)
    return layers


def _rewrite_stretch(layers: list[nn.Module], is_first: bool) -> list[nn.Module]:
    if not any(type(part) is nn.Conv2d for layer in layers for part in layer.modules()):
        return layers
    layers = fold_batch_norms(layers)
    stem = [_channels_last(layers.pop(0))] if is_first and type(layers[0]) is nn.Conv2d else []
    return [*stem, *_rewrite_layers(layers), Contiguous()]


def _rewrite_layers(layers: list[nn.Module]) -> list[nn.Module]:
    rewritten: list[nn.Module] = []
    for layer, following in itertools.zip_longest(layers, layers[1:]):
        previous = rewritten[-1] if rewritten else None
        if type(layer) is nn.Conv2d:
            rewritten.append(FrozenConv(_channels_last(layer)) if suits_winograd(layer) else _channels_last(layer))
        elif type(layer) is nn.MaxPool2d and type(previous) is nn.ReLU and type(following) in _KEEP_THEIR_INPUT:
            rewritten[-1:] = [layer, nn.ReLU(inplace=True)]  # they commute, and pooling leaves fewer values
        elif _commutes_with_average(previous, layer):
            rewritten.insert(-1, layer)  # DenseNet's transitions then convolve a quarter of the pixels
        else:
            rewritten.append(_rewrite_block(layer))
    return rewritten


def _commutes_with_average(conv: nn.Module | None, pool: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and type(pool) is nn.AvgPool2d
        and (conv.kernel_size, conv.stride, conv.padding) == ((1, 1), (1, 1), (0, 0))
        and (pool.padding, pool.divisor_override) == (0, None)  # either would scale the bias
    )


def _channels_last(conv: Any) -> nn.Module:
    """A convolution with channels-last weights gives channels-last images, which the layers after it keep."""
    return with_weights(conv, weight=conv.weight.to(memory_format=torch.channels_last)) if conv.weight.is_cpu else conv


def _chain(*modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(*_rewrite_layers(fold_batch_norms(_unroll(modules))))


def _rewrite_block(m: Any) -> nn.Module:
    if type(m) in (BasicBlock, Bottleneck):
        third = (m.relu, m.conv3, m.bn3) if type(m) is Bottleneck else ()
        branch = _chain(m.conv1, m.bn1, m.relu, m.conv2, m.bn2, *third)
        return Residual(branch, nn.Identity() if m.downsample is None else _chain(m.downsample), m.relu)
    if type(m) in (MBConv, FusedMBConv):
        return _with_children(m, block=_chain(m.block))
    if type(m) is _DenseBlock:
        return _with_children(m, **{name: _rewrite_block(layer) for name, layer in m.items()})
    if type(m) is _DenseLayer:
        convolutions = _chain(m.conv1, m.norm2, m.relu2, m.conv2)
        return _with_children(m, conv1=convolutions, norm2=nn.Identity(), relu2=nn.Identity(), conv2=nn.Identity())
    return m


def _with_children(module: nn.Module, **children: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    twin._modules = {**module._modules, **children}
    return twin


class Residual(nn.Module):
    """`activation(branch(x) + shortcut(x))`."""

    def __init__(self, branch: nn.Sequential, shortcut: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut, self.activation = branch, shortcut, activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.branch(x).add_(self.shortcut(x)))


class Contiguous(nn.Module):
    """Ends a channels-last stretch, since the code after it may call `view`."""

    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous()
