"""Layers whose weights never change, so that they can be transformed once. Each picks the best method for its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weather.accelerate.onednn import ACTIVATIONS, Geometry, PackedConv, plain_convolution
from weather.accelerate.winograd import FrozenWinogradConv, best_tile, suits_winograd

MIN_TOKENS = 64  # below which a linear layer is left to PyTorch


def is_cpu_float_batch(x: Tensor) -> bool:
    is_float = (x.device.type, x.dtype, x.dim()) == ("cpu", torch.float32, 4) and not torch.is_autocast_enabled("cpu")
    return is_float and x.numel() > 0


class FrozenConv(nn.Module):
    """`activation(conv2d(x) + residual)`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        super().__init__()
        self.weight, self.geometry, self.activation = weight.detach(), geometry, "none"
        self.bias = None if bias is None else bias.detach()
        # Built on first use. Threads that race build the same kernel twice, which is harmless.
        self._kernels: dict[tuple[int | None, bool], Callable[..., Tensor]] = {}

    @property
    def is_pointwise(self) -> bool:
        return self.weight.shape[2:] == (1, 1) and self.geometry == Geometry()

    def scale_output(self, scale: Tensor, shift: Tensor) -> None:
        self.weight = self.weight * scale.view(-1, 1, 1, 1)
        self.bias = shift if self.bias is None else self.bias * scale + shift

    def forward(self, x: Tensor, residual: Any = None) -> Tensor:
        if not is_cpu_float_batch(x):
            return plain_convolution(x, self.weight, self.bias, self.geometry, residual, self.activation)
        activate = ACTIVATIONS[self.activation]
        if residual is not None and not self._can_add(x, residual):
            return activate(_Convolve.apply(x, None, self, "none") + residual)
        if not (torch.is_grad_enabled() and (x.requires_grad or (residual is not None and residual.requires_grad))):
            return self.kernel(x)(x, self.bias, residual, self.activation)
        if self.activation == "relu":  # the only one whose gradient follows from its output
            return _Convolve.apply(x, residual, self, "relu")
        return activate(_Convolve.apply(x, residual, self, "none"))

    def _can_add(self, x: Tensor, residual: Any) -> bool:
        """Whether it has the output's type and shape, so that the sum does not broadcast."""
        along_axes = zip(x.shape[2:], self.weight.shape[2:], *self.geometry[:3], strict=True)
        sides = [(side + 2 * pad - gap * (taps - 1) - 1) // step + 1 for side, taps, pad, step, gap in along_axes]
        is_float = isinstance(residual, Tensor) and residual.dtype == x.dtype
        return is_float and residual.shape == (len(x), len(self.weight), *sides)

    def kernel(self, x: Tensor, transposed: bool = False) -> Callable[..., Tensor]:
        """Transposed, it takes the gradient of the output to that of the input, if the stride is 1."""
        out_channels = self.weight.shape[1 if transposed else 0]
        tile = best_tile(x, out_channels) if suits_winograd(self.weight, self.geometry) else None
        if (tile, transposed) not in self._kernels:
            weight, geometry = self._transposed() if transposed else (self.weight, self.geometry)
            kernel = FrozenWinogradConv(weight, tile) if tile else PackedConv(lambda: weight, geometry)
            self._kernels[tile, transposed] = kernel
        return self._kernels[tile, transposed]

    def _transposed(self) -> tuple[Tensor, Geometry]:
        weight = self.weight.unflatten(0, (self.geometry.groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
        along_axes = zip(self.weight.shape[2:], self.geometry.padding, self.geometry.dilation, strict=True)
        return weight, self.geometry._replace(padding=tuple(gap * (taps - 1) - pad for taps, pad, gap in along_axes))

    def input_gradient(self, shape: torch.Size, grad: Tensor) -> Tensor:
        padding, stride, dilation, groups = self.geometry
        has_twin = stride == (1, 1) and all(2 * p < k for p, k in zip(padding, self.weight.shape[2:], strict=True))
        # Grad mode is on here only when the caller wants second derivatives.
        if has_twin and not torch.is_grad_enabled() and is_cpu_float_batch(grad):
            return self.kernel(grad, transposed=True)(grad)
        like = torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=torch.channels_last)
        return torch.ops.aten.convolution_backward(
            grad, like, self.weight, None, stride, padding, dilation, False, (0, 0), groups, (True, False, False)
        )[0]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, conv: FrozenConv, activation: str) -> Tensor:
        # Detached because autograd forbids in-place changes to an output that is a view.
        y = conv.kernel(x)(x, conv.bias, residual, activation).detach()
        ctx.conv, ctx.shape = conv, x.shape
        if activation == "relu":
            ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        if ctx.saved_tensors:
            grad = torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0)
        of_x = ctx.conv.input_gradient(ctx.shape, grad) if ctx.needs_input_grad[0] else None
        return of_x, grad if ctx.needs_input_grad[1] else None, None, None


class FrozenLinear(nn.Module):
    """On many tokens it is a 1 x 1 convolution, which has packed weights where PyTorch's matrix product has not."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.conv = FrozenConv(weight[..., None, None], bias, Geometry())

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.dim() < 3 or x.numel() < MIN_TOKENS * x.shape[-1]:
            return F.linear(x, self.weight, self.bias)
        tokens = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
        return self.conv(tokens).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class ScaledRelu(nn.Module):
    """`relu(scale * x + shift)`, channel by channel."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale, self.shift = scale, shift

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = (values.to(x.dtype).view(-1, *[1] * (x.dim() - 2)) for values in (self.scale, self.shift))
        return _ScaleAndClip.apply(x, scale, shift)


class _ScaleAndClip(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        y = torch.addcmul(shift, x, scale).relu_()
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        y, scale = ctx.saved_tensors
        return torch.ops.aten.threshold_backward(grad, y, 0).mul_(scale), None, None
