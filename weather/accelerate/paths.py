"""The sum of gradients along a straight path, as Integrated Gradients needs it, in less time.

An affine first layer maps a straight path to a straight path, so it runs once and not at every node.
"""

import copy
import math

import torch
from torch import Tensor, nn

from weather.accelerate.structure import is_unmodified
from weather.attribution import path_gradient

_CACHED_VALUES = 2**15  # larger maps are made and pooled one at a time, so that they stay in a CPU's cache


def preferred_chunk(x: Tensor) -> int:
    """How many nodes to run at once: a power of two, as large as 8 images of 224 x 224 on a CPU, or 64 on CUDA."""
    fitting = (64 if x.is_cuda else 8) * 3 * 224 * 224 / x[0].numel()
    return 2 ** min(7, max(0, round(math.log2(fitting))))


class Chain(nn.Sequential):
    """A network as one flat sequence of layers."""

    def path_gradient(self, x: Tensor, b: Tensor, c: int, t: Tensor, w: Tensor, chunk: int) -> Tensor:
        """What `attribution.path_gradient` gives for this model."""
        if not self._starts_affine():
            return path_gradient(self, x, b, c, t, w, chunk)
        cut = 2 if type(self[1]) is nn.MaxPool2d and is_unmodified(self[1]) else 1
        layers = list(self)
        first, pool, rest = layers[0], nn.Sequential(*layers[1:cut]), nn.Sequential(*layers[cut:])

        # In float64 where the device has it, since a rounding error in the direction would recur at every node.
        wide = torch.float32 if x.device.type == "mps" else torch.float64
        with torch.no_grad():
            ends = copy.deepcopy(first).to(wide)(torch.stack([b, x]).to(wide))
        reference = b[None].clone().requires_grad_()
        start = first(reference)
        direction = torch.empty_like(start).copy_(ends[1:] - ends[:1])

        together = 1 if start.is_cpu and start.numel() > _CACHED_VALUES else chunk
        total = torch.zeros_like(start, dtype=wide)
        for t_k, w_k in zip(t.view(-1, *[1] * x.ndim).split(chunk), w.split(chunk), strict=True):
            path = torch.cat([pool(torch.addcmul(start, part, direction)) for part in t_k.split(together)])
            total += torch.autograd.grad(rest(path)[:, c], start, w_k)[0]  # every node moves with the start
        return torch.autograd.grad(start, reference, total.to(start.dtype))[0][0].cpu().double()

    def _starts_affine(self) -> bool:
        """Asked at every call, since a hook or a patch may have been added at any time."""
        if len(self) < 2 or type(self[0]) not in (nn.Conv2d, nn.Linear):
            return False
        return is_unmodified(self) and is_unmodified(self[0])
