"""Rank the cells of a grid by attribution and mask the top ones. This file works when copied alone.

Pixel i of a side of L pixels lies in cell floor(i * cells / L), for scoring and masking alike. Cells are numbered
row by row.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

Fill = float | Sequence[float] | Tensor | Callable[[Tensor, Tensor], Tensor]


def pool_cells(maps: Tensor, cells: int = 7) -> Tensor:
    """The mean of each cell: [N, H, W] -> [N, cells, cells]."""
    exact = maps.cpu().double()  # so that equal cells tie; on the CPU, since not every GPU has float64
    rows, columns = (F.one_hot(_cell_of(side, cells, exact.device)).double() for side in maps.shape[-2:])
    means = rows.T @ exact @ columns / torch.outer(rows.sum(dim=0), columns.sum(dim=0))
    return means.to(maps.dtype if maps.is_floating_point() else torch.float32).to(maps.device)


def positive_grid(attribution: Tensor, cells: int = 7) -> Tensor:
    """Sum the channels, clip negative pixels, then average each cell: [N, C, H, W] -> [N, cells, cells]."""
    if attribution.ndim != 4:
        raise ValueError(f"attribution must be [N, C, H, W], not {list(attribution.shape)}")
    return pool_cells(attribution.sum(dim=1).clamp(min=0), cells)


def cam_grid(cam: Tensor, size: Sequence[int], cells: int = 7) -> Tensor:
    """Grad-CAM's raw map [N, h, w] on the grid: as it is when it fits, else upsampled to `size` and averaged."""
    if cam.shape[-2:] == (cells, cells):
        return cam
    return pool_cells(F.interpolate(cam[:, None], tuple(size), mode="bilinear")[:, 0], cells)


def rank_cells(grid: Tensor, seed: int = 0) -> Tensor:
    """Cell numbers from the highest score down: [N, cells, cells] -> [N, cells * cells].

    Ties fall in a seeded random order, since row order would always mask the sky first.
    """
    scores = grid.flatten(1)
    shuffle = random_rankings(1, grid.shape[-1], seed)[0].to(grid.device)
    return shuffle[scores[:, shuffle].argsort(dim=1, descending=True, stable=True)]


def reaches_tie(grid: Tensor, count: int) -> Tensor:
    """Whether chance decided any of the top `count` cells, the last one masked tying with the next: [N]."""
    scores = F.pad(grid.flatten(1).sort(dim=1, descending=True).values, (1, 1), value=math.nan)
    return scores[:, count] == scores[:, count + 1]


def random_rankings(trials: int, cells: int = 7, seed: int = 0) -> Tensor:
    """Seeded permutations [trials, cells * cells]. Their prefixes are nested, matched-area controls."""
    generator = torch.Generator().manual_seed(seed)
    return torch.stack([torch.randperm(cells * cells, generator=generator) for _ in range(trials)])


def mask_cells(x: Tensor, ranking: Tensor, count: int, fill: Fill) -> Tensor:
    """A copy of x [N, C, H, W] with its `count` top-ranked cells filled.

    `ranking` lists cell numbers, best first, as [N, cells * cells] or [cells * cells]; or it is a grid of scores
    [N, cells, cells], which `rank_cells` ranks. One image may go with many rankings, and the reverse. `fill` is in
    x's units: a number, a value for each channel, an image, or a function of x and the mask such as `inpaint`.
    """
    ranking = torch.as_tensor(ranking, device=x.device)
    ranking = torch.atleast_2d(rank_cells(ranking) if ranking.ndim == 3 else ranking)
    cells = math.isqrt(ranking.shape[1])
    order, place = ranking.sort(dim=1)  # place[n, cell] is that cell's rank
    if cells**2 != ranking.shape[1] or (order != torch.arange(cells**2, device=x.device)).any():
        raise ValueError("ranking must list each cell of a square grid once, or be scores [N, cells, cells]")
    if not 0 <= count <= cells**2:
        raise ValueError(f"count must be from 0 to {cells**2}, not {count}")
    rows, columns = (_cell_of(side, cells, x.device) for side in x.shape[-2:])
    mask = (place < count).view(-1, 1, cells, cells)[:, :, rows][:, :, :, columns]  # [N, 1, H, W]
    values = fill(x, mask) if callable(fill) else torch.as_tensor(fill, dtype=x.dtype, device=x.device)
    return torch.where(mask, values[:, None, None] if values.ndim == 1 else values, x)


def blurred(x: Tensor, cells: float = 7) -> Tensor:
    """A fill that keeps colour and removes texture: x under a Gaussian whose sigma is half a cell."""

    def gaussian(side: int) -> Tensor:
        pixels = torch.arange(side, dtype=x.dtype, device=x.device)
        weights = torch.exp(-0.5 * ((pixels[:, None] - pixels) / (side / cells / 2)) ** 2)
        weights[weights < 1e-12] = 0  # subnormal floats slow the product down
        return weights / weights.sum(dim=1, keepdim=True)  # rows sum to 1, so that borders do not darken

    return gaussian(x.shape[-2]) @ x @ gaussian(x.shape[-1]).T


def inpaint(x: Tensor, mask: Tensor) -> Tensor:
    """A fill interpolated smoothly from the unmasked pixels alone, through a push-pull pyramid."""

    def push_pull(weighted: Tensor, known: Tensor) -> Tensor:
        if known.shape[-2:] == (1, 1):
            return weighted / known.clamp(min=1e-12)
        half = [(side + 1) // 2 for side in known.shape[-2:]]
        coarse_weighted, coarse_known = (F.interpolate(level, half, mode="area") for level in (weighted, known))
        # A coarse pixel that is a quarter known counts as known, so that the nearest pixels decide.
        gain = 1 / coarse_known.clamp(min=0.25)
        coarse = push_pull(coarse_weighted * gain, coarse_known * gain)
        return weighted + (1 - known) * F.interpolate(coarse, known.shape[-2:], mode="bilinear")

    known = (~mask).to(x.dtype)
    return push_pull(x * known, known)


def _cell_of(side: int, cells: int, device: torch.device) -> Tensor:
    if not 1 <= cells <= side:
        raise ValueError(f"a side of {side} pixels cannot hold {cells} cells")
    return torch.arange(side, device=device) * cells // side
