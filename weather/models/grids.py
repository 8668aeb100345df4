"""Where in the image each value of a layer's output lies, by measurement.

Shapes alone do not tell: [1, 8, 8, 8] may be channels-first or channels-last, 21 tokens may be 4 x 4 patches after
five others or 4 x 5 after one, and tokens may run window by window. So the image is disturbed, and the layout is
the one whose rows and columns respond to the image's own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_DRAWS = 4  # of the disturbance, each of which takes three forward passes
_STRENGTH = 0.01  # of the disturbance, relative to the input: small enough for a linear response
_MIN_CORRELATION = 0.7  # of measured places with rows, and with columns


@dataclass(frozen=True)
class Grid:
    """A layout of a layer's output. Called on that output, it gives feature maps [N, C, height, width]."""

    batch_axis: int
    channel_axis: int
    height: int
    width: int
    first_patch: int = 0  # the number of class, distillation and register tokens before it

    def __call__(self, output: Tensor) -> Tensor:
        return self.patches(self.positions(output))

    def positions(self, output: Tensor) -> Tensor:
        """[N, C, positions], with any other tokens still among them."""
        return output.movedim((self.batch_axis, self.channel_axis), (0, 1)).flatten(2)

    def patches(self, positions: Tensor) -> Tensor:
        last = self.first_patch + self.height * self.width
        return positions[..., self.first_patch : last].unflatten(-1, (self.height, self.width))


def possible_grids(shape: torch.Size, image: torch.Size) -> list[Grid]:
    """Every layout that a layer's output for one image could have."""
    grids: list[Grid] = []
    if len(shape) == 4 and shape[0] == 1:
        grids = [Grid(0, 1, shape[2], shape[3]), Grid(0, 3, shape[1], shape[2])]
    if len(shape) == 3:
        for batch_axis, token_axis, channel_axis in ((0, 1, 2), (0, 2, 1), (1, 0, 2)):
            if shape[batch_axis] == 1 and shape[channel_axis] > 1:
                grids += [Grid(batch_axis, channel_axis, *layout) for layout in _token_layouts(shape[token_axis])]
    return [grid for grid in grids if _has_proportions(grid, image)]


def _token_layouts(tokens: int) -> Iterator[tuple[int, int, int]]:
    """Height, width and first patch, where at least a third of the tokens are patches and the rest are at one end."""
    for height in range(2, tokens // 2 + 1):
        for width in range(math.ceil(tokens / 3 / height), tokens // height + 1):
            for first_patch in sorted({0, tokens - height * width}):
                yield height, width, first_patch


def _has_proportions(grid: Grid, image: torch.Size) -> bool:
    """Those of the image, to within a cell each way; or square, since a model may resize its input."""
    ratio = image[-1] / image[-2]
    is_similar = (grid.height - 1) * ratio < grid.width + 1 and grid.width - 1 < (grid.height + 1) * ratio
    return min(grid.height, grid.width) > 1 and (is_similar or grid.height == grid.width)


def measure_grid(layer: Callable[[Tensor], Tensor], x: Tensor, grids: list[Grid]) -> Grid | None:
    """The one of `grids` that `layer(x)` has, or None if its values lie in no such order."""
    responses = _responses(layer, x)
    best, best_correlation = None, _MIN_CORRELATION
    for axes in sorted({(grid.batch_axis, grid.channel_axis) for grid in grids}):
        rivals = [grid for grid in grids if (grid.batch_axis, grid.channel_axis) == axes]
        places = _places(responses, rivals[0])
        # A part of the true grid correlates as well as the whole does, but explains less.
        winner = max(rivals, key=lambda grid: _fit(grid.patches(places))[1])
        correlation = _fit(winner.patches(places))[0]
        if correlation > best_correlation:
            best, best_correlation = winner, correlation
    return best


def _responses(layer: Callable[[Tensor], Tensor], x: Tensor) -> list[list[Tensor]]:
    """For each draw, the layer's change under noise, and under that noise times each pixel's row and column."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.linspace(-1, 1, x.shape[-2])[:, None]
    columns = torch.linspace(-1, 1, x.shape[-1])
    scale = _STRENGTH * (x.abs().max().item() or 1)
    undisturbed = layer(x)
    noises = [scale * torch.randn(x.shape, generator=generator) for _ in range(_DRAWS)]
    return [[(layer(x + noise * ramp) - undisturbed).double() for ramp in (1, rows, columns)] for noise in noises]


def _places(responses: list[list[Tensor]], grid: Grid) -> Tensor:
    """The row and the column of the image, from -1 to 1, that each position responds to: [2, positions].

    A position that sees only row r changes r times as much under the noise times the row as under the noise itself.
    """
    plain, by_row, by_column = (
        torch.cat([grid.positions(draw[kind])[0] for draw in responses]) for kind in range(3)
    )  # each [draws * C, positions]
    products = torch.stack([(by_row * plain).sum(dim=0), (by_column * plain).sum(dim=0)])
    return (products / plain.square().sum(dim=0)).nan_to_num(0, 0, 0).clamp(-1, 1)


def _fit(places: Tensor) -> tuple[float, float]:
    """For places [2, h, w], the lower of their correlations with row and column, and the spread that those explain."""
    indices = torch.stack(torch.meshgrid(*(torch.arange(side) for side in places.shape[1:]), indexing="ij")).double()
    measured, expected = (values.flatten(1) - values.mean(dim=(1, 2))[:, None] for values in (places, indices))
    explained = (measured * expected).sum(dim=1) / expected.norm(dim=1)
    return (explained / measured.norm(dim=1)).nan_to_num(0).min().item(), explained.sum().item()
