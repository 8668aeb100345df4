"""Batch norm in eval mode is a scale and a shift a channel, which the convolution before it can absorb."""

import copy

import torch
from torch import nn


def fold_batch_norms(layers: list[nn.Module]) -> list[nn.Module]:
    """Merge each convolution with the batch norm that follows it. The given layers may be shared, so none changes."""
    folded: list[nn.Module] = []
    for layer in layers:
        previous = folded[-1] if folded else None
        # Without running statistics a batch norm uses the batch's own, even in eval mode.
        if type(previous) is nn.Conv2d and type(layer) is nn.BatchNorm2d and layer.running_var is not None:
            folded[-1] = _fold(previous, layer)
        else:
            folded.append(layer)
    return folded


def _fold(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Conv2d:
    assert norm.running_mean is not None and norm.running_var is not None
    scale = torch.rsqrt(norm.running_var + norm.eps) * (1 if norm.weight is None else norm.weight)  # [out]
    centred = (0 if conv.bias is None else conv.bias) - norm.running_mean  # [out]
    bias = centred * scale + (0 if norm.bias is None else norm.bias)
    dtype = conv.weight.dtype
    return with_weights(conv, weight=(conv.weight * scale.view(-1, 1, 1, 1)).to(dtype), bias=bias.to(dtype))


def with_weights(conv: nn.Conv2d, **weights: torch.Tensor) -> nn.Conv2d:
    twin = copy.copy(conv)
    twin._parameters = conv._parameters | {name: nn.Parameter(value, False) for name, value in weights.items()}
    return twin
