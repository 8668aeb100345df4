"""Convolution on weights in oneDNN's own layout, with the bias, a residual sum and an activation in the same pass.

PyTorch's own convolution copies the weights into that layout at every call.
"""

import logging
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

ACTIVATIONS: dict[str, Any] = {"none": lambda y: y, "relu": F.relu_, "swish": F.silu, "hardswish": F.hardswish}
MAX_LAYOUTS = 2  # kept for one layer: those of a full batch, and of a last one

logger = logging.getLogger(__name__)


class Geometry(NamedTuple):
    padding: tuple[int, ...] = (0, 0)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    @classmethod
    def of(cls, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> "Geometry | None":
        """From the arguments of `conv2d`. None if it pads one side more than the other."""
        stride, dilation = _pair(stride), _pair(dilation)
        if padding == "same":
            spans = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
            if any(span % 2 for span in spans):
                return None
            padding = [span // 2 for span in spans]
        return cls(_pair(0 if padding == "valid" else padding), stride, dilation, groups)


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def plain_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, residual: Tensor | None, activation: str
) -> Tensor:
    y = F.conv2d(x, weight, bias, geometry.stride, geometry.padding, geometry.dilation, geometry.groups)
    return ACTIVATIONS[activation](y if residual is None else y + residual)


class PackedConv:
    """It takes float32 images on a CPU, returns them channels-last, and records no gradient."""

    def __init__(self, make_weight: Callable[[], Tensor], geometry: Geometry) -> None:
        self.make_weight, self.geometry = make_weight, geometry  # made on demand, so that only packed copies are kept
        self._packed: dict[tuple, Tensor] = {}

    @cached_property
    def _plain_weight(self) -> Tensor:
        return self.make_weight().contiguous(memory_format=torch.channels_last)

    def __call__(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, activation: str = "none"
    ) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        if not torch.backends.mkldnn.enabled or not has_packed_operators():
            return plain_convolution(x, self._plain_weight, bias, self.geometry, residual, activation)
        return self._convolve(x, bias, residual, activation)

    def _convolve(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str) -> Tensor:
        convolve, weight = torch.ops.mkldnn._convolution_pointwise, self._weight_for(x)
        if residual is None:
            return convolve.default(x, weight, bias, *self.geometry, activation, [], "")
        residual = residual.contiguous(memory_format=torch.channels_last)
        if activation == "relu":
            return convolve.binary(x, residual, weight, bias, *self.geometry, "add", None, "relu", [], "")
        y = convolve.binary(x, residual, weight, bias, *self.geometry, "add", None, None, [], "")
        return ACTIVATIONS[activation](y)

    def _weight_for(self, x: Tensor) -> Tensor:
        """The best layout depends on the input's shape, and a wrong one can be a hundred times slower."""
        key = (x.shape, torch.get_num_threads())
        packed = self._packed.pop(key, None)
        if packed is None:
            packed = torch.ops.mkldnn._reorder_convolution_weight(self.make_weight(), *self.geometry, x.shape)
        self._packed = dict([*self._packed.items(), (key, packed)][-MAX_LAYOUTS:])
        return packed


@cache
def has_packed_operators() -> bool:
    """They are private to PyTorch, so a release may drop them or change their arguments."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    one = torch.ones(1, 1, 1, 1, dtype=torch.float32, device="cpu")
    try:
        for residual in (None, one):
            PackedConv(lambda: one, Geometry())._convolve(one, None, residual, "relu")
    except (AttributeError, NotImplementedError, RuntimeError, TypeError) as error:
        logger.debug("oneDNN's packed convolution is not usable, so the plain one takes its place: %s", error)
        return False
    return True
