"""Rewrites that make a network faster without changing the function it computes.

structure.py    which modules are recognised, and how each is rebuilt
folding.py      batch norm folded into the convolution before it
convolution.py  the layer that picks a method for each input, and its input gradient
winograd.py     3 x 3 convolution with a quarter of the multiplications
packing.py      its products, on weights that are packed once
paths.py        Integrated Gradients' sum, with the first layer run once a path
training.py     the same convolution for weights that are being trained
"""

import copy
import sys
from types import ModuleType

import torch
from torch import nn

from weather.accelerate.paths import Chain, preferred_chunk
from weather.accelerate.structure import is_unmodified, rewrite

__all__ = ["accelerate"]


def accelerate(model: nn.Module) -> nn.Module:
    """Return a frozen, eval-mode copy of `model` that is faster at inference and at gradients of its input.

    Recognised are torchvision's ResNets, DenseNets, EfficientNets and VGGs, and any `nn.Sequential` of those and of
    standard layers. Anything else, or anything with a hook, is copied as it is. A recognised network comes back as an
    `nn.Sequential` that starts with its first `nn.Conv2d`, and that lets Integrated Gradients run that layer once a
    path. Layer names change and weights are cached in other forms: use the original for Grad-CAM, training,
    randomising and saving.

    Results differ from the original's by rounding only. The fast kernels serve float32 on a CPU; elsewhere the gain
    is that of folding batch norms.
    """
    # Tensors made in inference mode could not take part in a later gradient.
    with torch.inference_mode(False), torch.no_grad():
        fast = rewrite(copy_model(model).eval())
    if type(fast) is nn.Sequential and is_unmodified(fast):
        fast = Chain(*fast)
    vars(fast)["preferred_chunk"] = preferred_chunk  # of use to any model, recognised or not
    return fast.eval().requires_grad_(False)


def copy_model(model: nn.Module) -> nn.Module:
    # Pruning and weight norm keep computed weights as attributes, which deepcopy refuses unless they are detached.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)


class _CallablePackage(ModuleType):
    """`weather.accelerate` names both this folder and its function."""

    __call__ = staticmethod(accelerate)


sys.modules[__name__].__class__ = _CallablePackage
