"""Winograd's F(m x m, 3 x 3), after Lavin and Gray, "Fast algorithms for convolutional neural networks" (2016).

An (m + 2) x (m + 2) tile d of the input and a 3 x 3 kernel g give an m x m tile of the output,

    y = A' [(G g G') * (B' d B)] A,

so for m = 4 a pair of channels takes 36 multiplications in place of 144. In channels-last memory a pixel is a row of
a table, and both tile transforms are weighted sums of rows. `embedding_bag` computes those in one pass, so padding,
cutting into tiles and cropping cost no copies.
"""

import functools
from math import ceil
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from weather.accelerate.onednn import ACTIVATIONS, Geometry, PackedConv

# Interpolation points for each tile size m, besides infinity. These round less than the customary 0, ±1, ±2.
_POINTS = {3: (0, 1, -1, 2), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2), 5: (1, -1, 1 / 2, -1 / 2, 2, -2)}
_MAX_PIXELS = 256 * 256  # bounds the memory of the row indices
_WEIGHT_READ = 10  # fetching the weights from memory takes about as long as multiplying this many tiles by them
_CALL_OVERHEAD = 3e6  # the extra Python calls, in multiply-adds
_STEP_ELEMENTS = 1 << 20  # transformed values alive at once, so that they stay in cache


def suits_winograd(weight: Tensor, geometry: Geometry | None) -> bool:
    return weight.shape[2:] == (3, 3) and geometry == Geometry(padding=(1, 1))


def best_tile(x: Tensor, out_channels: int) -> int | None:
    """The fastest tile size for a 3 x 3 convolution of `x`, or None where direct convolution is as fast."""
    images, channels, height, width = x.shape
    if height * width > _MAX_PIXELS:
        return None

    def cost(tile: int) -> float:
        """In multiply-adds of a direct convolution. The factors are measured."""
        points, tiles = (tile + 2) ** 2, images * count_tiles(height, width, tile)
        products = 1.15 * points * (tiles + _WEIGHT_READ) * channels * out_channels
        transforms = 1.5 * points**2 * tiles * (channels + out_channels)
        return products + transforms + _CALL_OVERHEAD

    best = min(_POINTS, key=cost)
    return best if cost(best) < 9 * (images * height * width + _WEIGHT_READ) * channels * out_channels else None


class WinogradConv:
    """A 3 x 3 convolution with stride 1 and padding 1. It returns channels-last images and records no gradient."""

    def __init__(self, weight: Tensor, tile: int) -> None:
        self.taps, self.tile, self.points = weight, tile, (tile + 2) ** 2

    @functools.cached_property
    def weight(self) -> Tensor:
        return evaluate_weight(self.taps, self.tile)

    def __call__(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, activation: str = "none"
    ) -> Tensor:
        step, x = self._step(x), x.detach().permute(0, 2, 3, 1)
        y = x.new_empty(*x.shape[:3], len(self.taps))
        for start in range(0, len(x), step):
            part = slice(start, start + step)
            torch.add(self._convolve(x[part]), 0 if bias is None else bias, out=y[part])
            if residual is not None:
                y[part].add_(residual[part].permute(0, 2, 3, 1))
            if activation == "relu":
                y[part].relu_()
        return ACTIVATIONS["none" if activation == "relu" else activation](y.permute(0, 3, 1, 2))

    def gradients(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the input and of the 3 x 3 weights, given the output's: each step above, transposed."""
        points, channels, out_channels = self.weight.shape
        size, x, grad = self._step(x), x.detach().permute(0, 2, 3, 1), grad.permute(0, 2, 3, 1)
        of_x, of_weight = x.new_empty(x.shape), torch.empty_like(self.weight)
        for step, (source, above, target) in enumerate(zip(*(t.split(size) for t in (x, grad, of_x)), strict=True)):
            geometry = (*source.shape[:3], self.tile)
            (to_tiles, _), (from_tiles, from_pixels) = tile_transforms(*geometry), _transposed_transforms(*geometry)
            transformed = to_tiles(source.contiguous().view(-1, channels)).view(-1, points, channels)
            of_products = from_pixels(above.contiguous().view(-1, out_channels)).view(points, -1, out_channels)
            of_weight.baddbmm_(transformed.permute(1, 2, 0), of_products, beta=0 if step == 0 else 1)
            target.copy_(from_tiles(torch.bmm(of_products, self.weight.mT).view(-1, channels)).view_as(target))
        taps = _both_axes(_evaluation(self.tile, 3)).T @ of_weight.flatten(1)  # [9, in * out]
        return of_x.permute(0, 3, 1, 2), taps.view(3, 3, channels, out_channels).permute(3, 2, 0, 1)

    def _step(self, x: Tensor) -> int:
        """How many images to take at once. Wide layers take more, since each step reads all the weights."""
        tiles, widest = count_tiles(x.shape[2], x.shape[3], self.tile), max(self.taps.shape[:2])
        return max(_STEP_ELEMENTS // (self.points * tiles * widest), widest // 2 // tiles, 1)

    def _convolve(self, x: Tensor) -> Tensor:
        images, height, width, _ = x.shape
        points, channels, out_channels = self.weight.shape
        to_tiles, to_pixels = tile_transforms(images, height, width, self.tile)
        transformed = to_tiles(x.contiguous().view(-1, channels)).view(-1, points, channels)  # [tiles, points, in]
        products = torch.bmm(transformed.transpose(0, 1), self.weight)  # [points, tiles, out]
        return to_pixels(products.view(-1, out_channels)).view(images, height, width, out_channels)


class FrozenWinogradConv(WinogradConv):
    """For weights that never change, the products are one grouped 1 x 1 convolution on packed weights."""

    def __init__(self, weight: Tensor, tile: int) -> None:
        super().__init__(weight, tile)
        self._multiply = PackedConv(
            lambda: evaluate_weight(weight.transpose(0, 1), tile).view(-1, weight.shape[1], 1, 1),
            Geometry(groups=self.points),
        )

    def _step(self, x: Tensor) -> int:
        return 2 ** (super()._step(x).bit_length() - 1)  # so that the steps of a batch have one shape

    def _convolve(self, x: Tensor) -> Tensor:
        images, height, width, channels = x.shape
        to_tiles, to_pixels = tile_transforms(images, height, width, self.tile, by_tile=True)
        transformed = to_tiles(x.contiguous().view(-1, channels)).view(1, -1, 1, self.points * channels)
        products = self._multiply(transformed.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return to_pixels(products.reshape(-1, len(self.taps))).view(images, height, width, -1)


def count_tiles(height: int, width: int, tile: int) -> int:
    return ceil(height / tile) * ceil(width / tile)


def evaluate_weight(weight: Tensor, tile: int) -> Tensor:
    """G g G' for each pair of channels: [out, in, 3, 3] -> [points, in, out]."""
    taps = weight.detach().permute(2, 3, 1, 0).reshape(9, -1)
    return (_both_axes(_evaluation(tile, 3)) @ taps).view(-1, weight.shape[1], len(weight))


def _evaluation(tile: int, terms: int) -> Tensor:
    """The matrix that takes a polynomial's coefficients to its values at the points: G, A or the inverse of B."""
    finite = [[point**power for power in range(terms)] for point in _POINTS[tile]]
    return torch.tensor([*finite, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")  # [tile + 2, terms]


def _both_axes(matrix: Tensor) -> Tensor:
    """The matrix that applies `matrix` along the rows and the columns of a flattened tile."""
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


class _RowSums(NamedTuple):
    """A sparse matrix in compressed-row form, to multiply a table by."""

    rows: Tensor
    offsets: Tensor
    weights: Tensor

    def __call__(self, table: Tensor) -> Tensor:
        return F.embedding_bag(
            self.rows, table, self.offsets, mode="sum", per_sample_weights=self.weights, include_last_offset=True
        )

    def transposed(self, table_rows: int, places: Tensor | None = None) -> "_RowSums":
        """The transposed matrix. It finds the i-th sum in row `places[i]` of its own table."""
        sums, order = torch.repeat_interleave(self.offsets.diff()), self.rows.argsort(stable=True)
        offsets = F.pad(self.rows.bincount(minlength=table_rows).cumsum(0), (1, 0))
        return _RowSums((sums if places is None else places[sums])[order].int(), offsets.int(), self.weights[order])


def _row_sums(rows: Tensor, weights: Tensor, images: int, rows_an_image: int) -> _RowSums:
    """Repeat one image's [sums, terms] for each image, less terms of weight zero or of row -1, the padding."""
    used = (rows >= 0) & (weights.abs() > 1e-12)
    starts = torch.arange(images, dtype=torch.int32, device="cpu").view(-1, 1) * rows_an_image
    offsets = F.pad(used.sum(1).repeat(images).cumsum(0), (1, 0))
    return _RowSums((starts + rows[used]).flatten(), offsets.int(), weights[used].repeat(images))


@functools.lru_cache(maxsize=32)
def tile_transforms(
    images: int, height: int, width: int, tile: int, by_tile: bool = False
) -> tuple[_RowSums, _RowSums]:
    """B' d B, from pixels to rows ordered [tiles, points], and A' p A, back to pixels.

    The second reads rows ordered [points, tiles], or with `by_tile` [tiles, points].
    """
    tiles, span, points = count_tiles(height, width, tile), tile + 2, (tile + 2) ** 2
    pixels = torch.arange(height * width, dtype=torch.int32, device="cpu")
    padded = F.pad(pixels.view(height, width), (1, 1 + -width % tile, 1, 1 + -height % tile), value=-1)
    windows = padded.unfold(0, span, tile).unfold(1, span, tile).reshape(tiles, points)
    spread = _both_axes(_evaluation(tile, span).inverse()).T.repeat(tiles, 1)  # [tiles * points, points]
    to_tiles = _row_sums(windows.repeat_interleave(points, 0), spread, images, height * width)

    y, x = pixels // width, pixels % width
    home = y // tile * ceil(width / tile) + x // tile  # the tile of each pixel
    tile_stride, point_stride = (points, 1) if by_tile else (1, images * tiles)
    products = tile_stride * home.view(-1, 1) + point_stride * pixels.new_tensor(range(points))  # [pixels, points]
    collect = _both_axes(_evaluation(tile, tile)).T[y % tile * tile + x % tile]  # [pixels, points]
    return to_tiles, _row_sums(products, collect, images, tiles * tile_stride)


@functools.lru_cache(maxsize=32)
def _transposed_transforms(images: int, height: int, width: int, tile: int) -> tuple[_RowSums, _RowSums]:
    """Their transposes: from rows ordered [points, tiles] to pixels, and from pixels to such rows."""
    to_tiles, to_pixels = tile_transforms(images, height, width, tile)
    places = torch.arange(len(to_tiles.offsets) - 1, device="cpu").view((tile + 2) ** 2, -1).T.flatten()
    return to_tiles.transposed(images * height * width, places), to_pixels.transposed(len(places))
