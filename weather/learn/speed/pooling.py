"""Max pooling whose gradient, the largest tensor of a backward pass, goes on huge pages."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weather.learn.speed import memory
from weather.learn.speed.convolution import is_plain_cpu_batch


class MaxPool(nn.Module):
    def __init__(self, pool: nn.MaxPool2d) -> None:
        super().__init__()
        self.geometry = (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and is_plain_cpu_batch(x) and x.is_contiguous(memory_format=torch.channels_last):
            return _Pool.apply(x, self.geometry)
        return F.max_pool2d(x, *self.geometry)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, geometry: tuple) -> Tensor:
        y, winners = F.max_pool2d_with_indices(x, *geometry)
        ctx.save_for_backward(x, winners)
        ctx.geometry = geometry
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, winners = ctx.saved_tensors
        arguments = (grad, x, *ctx.geometry, winners)
        if torch.is_grad_enabled() or not is_plain_cpu_batch(grad):
            return torch.ops.aten.max_pool2d_with_indices_backward(*arguments), None
        result = memory.empty(*x.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
        return torch.ops.aten.max_pool2d_with_indices_backward(*arguments, grad_input=result), None
