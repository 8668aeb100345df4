"""A 3 x 3 convolution whose weights never change, so that they can be transformed once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weather.accelerate.packing import PackedWinogradConv
from weather.accelerate.winograd import WinogradConv, best_tile


def suits_winograd(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.weight.is_cpu
        and (layer.kernel_size, layer.stride, layer.dilation, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and layer.padding in ((1, 1), "same")
        and layer.padding_mode == "zeros"
    )


def is_plain_cpu_batch(x: Tensor) -> bool:
    """Whether `x` is float32 images on a CPU, with nothing active that needs to see ordinary operators."""
    return (
        type(x) is Tensor
        and (x.device.type, x.dtype, x.dim()) == ("cpu", torch.float32, 4)
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and not torch.jit.is_tracing()
        and not torch.compiler.is_compiling()
        and not _may_be_in_function_transform()
    )


def _may_be_in_function_transform() -> bool:
    """PyTorch tells only through a private function. Without that, the ordinary operators are the safe choice."""
    is_active = getattr(torch._C, "_are_functorch_transforms_active", None)
    return is_active is None or is_active()


class FrozenConv(nn.Module):
    """Stands in for a convolution that `suits_winograd`, and picks the faster method for each input."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        # Built on first use. Threads that race build the same kernel twice, which is harmless.
        self._kernels: dict[tuple[int, bool], WinogradConv] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kernels": {}}  # packed weights can be neither copied nor saved

    def forward(self, x: Tensor) -> Tensor:
        fits = is_plain_cpu_batch(x) and (x.dtype, x.shape[1]) == (self.weight.dtype, self.weight.shape[1])
        tile = best_tile(x, len(self.weight)) if fits and self.weight.is_cpu and not self.weight.requires_grad else None
        if tile is None:
            return F.conv2d(x, self.weight, self.bias, padding=1)
        return _Convolve.apply(x, self, tile)

    def kernel(self, tile: int, transposed: bool) -> WinogradConv:
        if (tile, transposed) not in self._kernels:
            weight = self.weight.transpose(0, 1).flip(2, 3) if transposed else self.weight
            self._kernels[tile, transposed] = PackedWinogradConv(weight, tile)
        return self._kernels[tile, transposed]


class _Convolve(torch.autograd.Function):
    """The input gradient is the same kind of convolution with the kernel transposed, so nothing needs saving."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: FrozenConv, tile: int) -> Tensor:
        ctx.conv, ctx.tile = conv, tile
        # Detached because autograd forbids in-place changes, such as a ReLU's, to an output that is a view.
        return conv.kernel(tile, transposed=False)(x, conv.bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Grad mode is on here only when the caller wants second derivatives.
        if torch.is_grad_enabled() or not is_plain_cpu_batch(grad):
            return F.conv_transpose2d(grad, ctx.conv.weight, padding=1), None, None
        return ctx.conv.kernel(ctx.tile, transposed=True)(grad), None, None
