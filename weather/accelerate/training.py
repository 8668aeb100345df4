"""Winograd convolution for weights that are being trained, and so are transformed at every step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from weather.accelerate.convolution import is_cpu_float_batch
from weather.accelerate.onednn import Geometry
from weather.accelerate.winograd import WinogradConv, best_tile, suits_winograd

_MIN_PIXELS = 800  # in a batch; fewer do not pay for transforming the weights and their gradient


@contextmanager
def fast_training(model: nn.Module) -> Iterator[None]:
    """Within the block, the model's 3 x 3 convolutions use Winograd's method on a CPU, wherever that is quicker.

    The block holds one step's forward passes: they share the transformed weights.
    """
    layers: list[Any] = [layer for layer in model.modules() if _suits(layer)]
    for layer in layers:
        layer.forward = partial(_forward, layer, cache(partial(WinogradConv, layer.weight)))
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _suits(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or "forward" in vars(layer):
        return False
    geometry = Geometry.of(layer.weight, layer.stride, layer.padding, layer.dilation, layer.groups)
    return suits_winograd(layer.weight, geometry)


def _forward(layer: Any, kernel: Callable[[int], WinogradConv], x: Tensor) -> Tensor:
    pays = is_cpu_float_batch(x) and x[:, 0].numel() >= _MIN_PIXELS
    tile = best_tile(x, layer.out_channels) if pays else None
    return nn.Conv2d.forward(layer, x) if tile is None else _Convolve.apply(x, layer.weight, layer.bias, kernel(tile))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kernel: WinogradConv) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kernel, ctx.has_bias = kernel, bias is not None
        return ctx.kernel(x, bias).detach()  # autograd forbids in-place changes to an output that is a view

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        of_x, of_weight = ctx.kernel.gradients(*ctx.saved_tensors, grad)
        del ctx.kernel  # or it would live as long as the loss does
        return of_x, of_weight, grad.sum(dim=(0, 2, 3)) if ctx.has_bias else None, None
