"""Winograd's products for weights that never change: one grouped 1 x 1 convolution, on weights in oneDNN's own layout.

That is 10 to 30% quicker than `bmm`, which copies the weights into such a layout at every call.
"""

import logging

import torch
from torch import Tensor

from weather.accelerate.winograd import WinogradConv, count_tiles, evaluate_weight, tile_transforms

logger = logging.getLogger(__name__)

_MIN_TILES = 32  # fewer would not repay the packing
_POINTWISE = ([0, 0], [1, 1], [1, 1])  # padding, stride and dilation


class PackedWinogradConv(WinogradConv):
    def __init__(self, weight: Tensor, tile: int) -> None:
        super().__init__(weight, tile)
        self._packed: dict[tuple[int, int], Tensor] = {}
        self._can_pack = True

    def _step(self, x: Tensor) -> int:
        return 2 ** (super()._step(x).bit_length() - 1)

    def _convolve(self, x: Tensor) -> Tensor:
        # The layout may depend on the input's shape, and a wrong one is a hundred times slower. So each shape has its
        # own, and only powers of two get one, which bounds the memory.
        images, height, width, channels = x.shape
        tiles = images * count_tiles(height, width, self.tile)
        if images.bit_count() > 1 or tiles < _MIN_TILES or not self._can_pack or not _has_onednn():
            return super()._convolve(x)
        to_tiles, to_pixels = tile_transforms(images, height, width, self.tile, by_tile=True)
        transformed = to_tiles(x.contiguous().view(-1, channels)).view(1, tiles, 1, -1).permute(0, 3, 1, 2)
        try:
            products = self._multiply(transformed, channels)
        except (AttributeError, NotImplementedError, RuntimeError, TypeError) as error:
            # The operators are private to PyTorch, so a release may drop them or change their arguments.
            logger.debug("oneDNN's packed convolution is not usable, so bmm takes its place: %s", error)
            self._can_pack = False
            return super()._convolve(x)
        return to_pixels(products.permute(0, 2, 3, 1).reshape(-1, len(self.taps))).view(images, height, width, -1)

    def _multiply(self, transformed: Tensor, channels: int) -> Tensor:
        key = (transformed.shape[2], torch.get_num_threads())
        if key not in self._packed:
            weight = evaluate_weight(self.taps.transpose(0, 1), self.tile).view(-1, channels, 1, 1)
            self._packed[key] = torch.ops.mkldnn._reorder_convolution_weight(
                weight, *_POINTWISE, self.points, transformed.shape
            )
        return torch.ops.mkldnn._convolution_pointwise(
            transformed, self._packed[key], None, *_POINTWISE, self.points, "none", [], ""
        )


def _has_onednn() -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
