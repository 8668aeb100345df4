"""The sum of gradients along a straight path, as Integrated Gradients needs it, in less time.

An affine first layer maps a straight path to a straight path, so it runs once and not at every node.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from weather.accelerate.convolution import FrozenConv

_CACHED_VALUES = 2**15  # larger maps are made and pooled one at a time, so that they stay in a CPU's cache


class AffineFirst(nn.Module):
    """`rest(pool(first(x)))`."""

    def __init__(self, first: FrozenConv, pool: Callable[[Tensor], Tensor] | None, rest: nn.Module) -> None:
        super().__init__()
        self.first, self.pool, self.rest = first, pool or nn.Identity(), rest

    def forward(self, x: Tensor) -> Tensor:
        return self.rest(self.pool(self.first(x)))

    def path_gradient(self, x: Tensor, b: Tensor, c: int, t: Tensor, w: Tensor, chunk: int) -> Tensor:
        """What `attribution.path_gradient` gives for this model."""
        # In float64 where the device has it, since a rounding error in the direction would recur at every node.
        wide = torch.float32 if x.device.type == "mps" else torch.float64
        linear_part = FrozenConv(self.first.weight.to(wide), None, self.first.geometry)
        reference = b[None].clone().requires_grad_()
        start = self.first(reference)
        direction = torch.empty_like(start).copy_(linear_part((x.to(wide) - b.to(wide))[None]))

        together = 1 if start.is_cpu and start.numel() > _CACHED_VALUES else chunk
        total = torch.zeros_like(start, dtype=wide)
        for t_k, w_k in zip(t.view(-1, *[1] * x.ndim).split(chunk), w.split(chunk), strict=True):
            path = torch.cat([self.pool(torch.addcmul(start, part, direction)) for part in t_k.split(together)])
            total += torch.autograd.grad(self.rest(path)[:, c], start, w_k)[0]  # every node moves with the start
        return torch.autograd.grad(start, reference, total.to(start.dtype))[0][0].cpu().double()
