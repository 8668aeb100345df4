"""Rewrites that make a network faster without changing the function it computes.

network.py      the accelerated model, which uses a rewrite only if a probe shows that it computes the same
tracing.py      from a module to the graph of what it computes
rewrites.py     the changes to that graph
convolution.py  the layers that they put in, and their input gradients
onednn.py       convolution on weights that are packed once
winograd.py     3 x 3 convolution with a quarter of the multiplications
paths.py        Integrated Gradients' sum, with the first layer run once a path
training.py     Winograd's convolution for weights that are being trained
"""

import sys
from types import ModuleType

import torch
from torch import nn

from weather.accelerate.network import Accelerated, copy_model

__all__ = ["accelerate"]


def accelerate(model: nn.Module) -> nn.Module:
    """Return a frozen, eval-mode copy of `model` that is faster at inference and at gradients of its input.

    What the model computes is traced and rewritten at the first call. Parts that cannot be traced, or that have hooks,
    run as they are, and so does the whole model if the rewrite differs from it on a probe input. Results differ from
    the original's by rounding only. Use the original for Grad-CAM, training, randomising and saving.

    The fast kernels serve float32 on a CPU; elsewhere the gain is that of folding batch norms.
    """
    with torch.inference_mode(False):  # tensors made in inference mode could not take part in a later gradient
        return Accelerated(copy_model(model)).eval().requires_grad_(False)


class _CallablePackage(ModuleType):
    """`weather.accelerate` names both this folder and its function."""

    __call__ = staticmethod(accelerate)


sys.modules[__name__].__class__ = _CallablePackage
