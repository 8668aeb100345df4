"""Where in the image each value of a layer's output lies, by measurement.

Shapes alone do not tell: [1, 8, 8, 8] may be channels-first or channels-last, 21 tokens may be 4 x 4 patches after
five others or 4 x 5 after one, and tokens may run window by window. So the image is disturbed, and the layout is the
one whose rows and columns respond to the image's own. Deep in a trained transformer every token responds to the whole
image, so the tokens are first followed back to the earliest layer that has them in the same order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_DRAWS = 4  # of the disturbance
_STRENGTH = 0.001  # of the disturbance, relative to the input: small enough for a linear response
_EVIDENT = 0.75  # the least correlation of places with rows and columns, and the least share of tokens recognised
_NEARLY = 0.95  # a larger grid wins if it explains this share of what the best one does


@dataclass(frozen=True)
class Grid:
    """A layout of a layer's output. Called on that output, it gives feature maps [N, C, height, width]."""

    batch_axis: int
    channel_axis: int
    height: int
    width: int
    first_patch: int = 0  # the number of class, distillation and register tokens before it
    window: int = 1  # the side of the squares through which the tokens run, one square after another

    def __call__(self, output: Tensor) -> Tensor:
        return self.patches(self.positions(output))

    def positions(self, output: Tensor) -> Tensor:
        """[N, C, positions], with any other tokens still among them."""
        return output.movedim((self.batch_axis, self.channel_axis), (0, 1)).flatten(2)

    def patches(self, positions: Tensor) -> Tensor:
        side = self.window
        patches = positions[..., self.first_patch : self.first_patch + self.height * self.width]
        windows = patches.unflatten(-1, (self.height // side, self.width // side, side, side))
        return windows.transpose(-3, -2).reshape(*positions.shape[:-1], self.height, self.width)


class Activation(NamedTuple):
    """A layer's output for one image x, and the function that gives it for any other."""

    value: Tensor
    recompute: Callable[[Tensor], Tensor]


def possible_grids(shape: torch.Size, image: torch.Size) -> list[Grid]:
    """Every layout that a layer's output for one image could have."""
    grids: list[Grid] = []
    if len(shape) == 4 and shape[0] == 1:
        grids = [Grid(0, 3, shape[1], shape[2]), Grid(0, 1, shape[2], shape[3])]
    if len(shape) == 3:
        for batch_axis, token_axis, channel_axis in ((0, 1, 2), (1, 0, 2), (0, 2, 1)):
            if shape[batch_axis] == 1 and shape[channel_axis] > 1:
                grids += [Grid(batch_axis, channel_axis, *layout) for layout in _token_layouts(shape[token_axis])]
    return [grid for grid in grids if _has_proportions(grid, image)]


def _token_layouts(tokens: int) -> Iterator[tuple[int, int, int, int]]:
    """Height, width, first patch and window, where a third of the tokens or more are patches, the rest at one end."""
    for height in range(2, tokens // 2 + 1):
        for width in range(math.ceil(tokens / 3 / height), tokens // height + 1):
            others = tokens - height * width
            if others:
                yield height, width, others, 1
                yield height, width, 0, 1
            else:
                sides = [side for side in range(1, width) if height % side == 0 and width % side == 0]
                yield from ((height, width, 0, side) for side in sides)


def _has_proportions(grid: Grid, image: torch.Size) -> bool:
    """Those of the image, to within a cell each way; or square, since a model may resize its input."""
    ratio = image[-1] / image[-2]
    is_similar = (grid.height - 1) * ratio < grid.width + 1 and grid.width - 1 < (grid.height + 1) * ratio
    return min(grid.height, grid.width) > 1 and (is_similar or grid.height == grid.width)


def find_grid(layer: Activation, earlier: Sequence[Activation], x: Tensor) -> Grid | None:
    """The layout of `layer`, which runs after all of `earlier`; or None if its values lie in no rows and columns."""
    by_axes: dict[tuple[int, int], list[Grid]] = {}
    for grid in possible_grids(layer.value.shape, x.shape):
        by_axes.setdefault((grid.batch_axis, grid.channel_axis), []).append(grid)
    for rivals in by_axes.values():
        axes = rivals[0]
        origin, added = _origin(layer, earlier, axes)
        places = _places(origin, x, axes)
        places = F.pad(places, (added, axes.positions(layer.value).shape[2] - places.shape[1] - added))
        fits = {grid: _fit(grid, places) for grid in rivals}
        # A part of the true grid correlates as well as the whole does, so go by what each explains.
        enough = _NEARLY * max(fit.explained for fit in fits.values())
        contenders = [grid for grid in rivals if fits[grid].explained >= enough]
        winner = max(contenders, key=lambda grid: (grid.height * grid.width, fits[grid].explained), default=axes)
        if fits[winner].correlation >= _EVIDENT:
            return winner
    return None


def _origin(layer: Activation, earlier: Sequence[Activation], axes: Grid) -> tuple[Activation, int]:
    """The earliest layer with the same positions in the same order, and how many tokens were put before them since."""
    origin, added = layer, 0
    followed = [_signatures(layer.value, axes)]  # all are kept, since the earliest may be a side branch
    for other in reversed(earlier):
        if not _may_precede(other.value.shape, origin.value.shape, axes):
            continue
        before = _signatures(other.value, axes)
        count = len(before)
        for start in sorted({0, len(followed[0]) - count}):
            aligned = [after[start : start + count] for after in followed]
            likeness = torch.stack([after.flatten() @ before.flatten() for after in aligned])
            if _same_order(before, aligned[int(likeness.argmax())]):
                origin, added, followed = other, added + start, [*aligned, before]
                break
    return origin, added


def _may_precede(before: torch.Size, after: torch.Size, axes: Grid) -> bool:
    """Whether two shapes differ by no more than tokens that were added, such as CaiT's late class token."""
    if len(before) != 3 or len(after) != 3:
        return before == after
    token_axis = 3 - axes.batch_axis - axes.channel_axis
    is_alike = before[axes.batch_axis] == 1 and before[axes.channel_axis] == after[axes.channel_axis]
    return is_alike and after[token_axis] / 2 < before[token_axis] <= after[token_axis]


def _signatures(output: Tensor, axes: Grid) -> Tensor:
    """A unit vector for each position: [positions, C]. Channels are standardised, since a few may dwarf the rest."""
    values = axes.positions(output)[0].T.contiguous()
    standardised = F.normalize(values - values.mean(dim=0), dim=0, eps=1e-30)
    return F.normalize(standardised, dim=1)


def _same_order(before: Tensor, after: Tensor) -> bool:
    """Whether most signatures of `after` are most like the one at the same position of `before`."""
    most_like = (after @ before.T).argmax(dim=1)
    return (most_like == torch.arange(len(most_like))).float().mean().item() >= _EVIDENT


def _places(layer: Activation, x: Tensor, axes: Grid) -> Tensor:
    """The row and the column of the image, from -1 to 1, that each position responds to: [2, positions].

    A position that sees only row r changes r times as much under noise times the row as under the noise itself.
    """
    generator = torch.Generator().manual_seed(0)
    ramps = torch.linspace(-1, 1, x.shape[-2])[:, None], torch.linspace(-1, 1, x.shape[-1])
    undisturbed = layer.recompute(x)

    def response(noise: Tensor) -> Tensor:
        return axes.positions(layer.recompute(x + noise) - undisturbed)[0].double()  # [C, positions]

    ratios = []
    for _ in range(_DRAWS):
        noise = _STRENGTH * (x.abs().max().item() or 1) * torch.randn(x.shape, generator=generator)
        plain = response(noise)
        ratios.append(torch.stack([(response(noise * ramp) * plain).sum(dim=0) for ramp in ramps]))
        ratios[-1] /= plain.square().sum(dim=0)
    return torch.stack(ratios).clamp(-1, 1).nanmean(dim=0).nan_to_num(0)


class _Fit(NamedTuple):
    correlation: float  # of the places with the grid's rows, or with its columns: whichever is lower
    explained: float  # the spread of the places that rows and columns account for


def _fit(grid: Grid, places: Tensor) -> _Fit:
    """The correlation counts the tokens that the grid leaves out too: those must not have places of their own."""
    rows, columns = torch.meshgrid(torch.arange(grid.height), torch.arange(grid.width), indexing="ij")
    expected = torch.stack([rows, columns]).flatten(1).double()
    expected = F.normalize(expected - expected.mean(dim=1, keepdim=True), dim=1)
    explained = (grid.patches(places).flatten(1) * expected).sum(dim=1)
    spread = (places - places.mean(dim=1, keepdim=True)).norm(dim=1)
    return _Fit((explained / spread).nan_to_num(0).min().item(), explained.sum().item())
