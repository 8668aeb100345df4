"""The work done for one image x [1, C, H, W] and its fixed target class."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from weather.attribution import exact_eval, grad_cam, integrated_gradients
from weather.audit.subject import Subject
from weather.config import CELLS, MASKED_CELLS, RANDOM_TRIALS
from weather.masking import (
    Fill,
    blurred,
    cam_grid,
    inpaint,
    mask_cells,
    pool_cells,
    positive_grid,
    random_rankings,
    rank_cells,
    reaches_tie,
)
from weather.models.inputs import evaluation_batch, luma
from weather.runs.files import Arrays, Row
from weather.sanity import model_free_attribution, spearman

METHODS = ("grad-cam", "ig-black", "ig-mean")
FILLS = ("black", "mean", "blur", "inpaint")


def explain(
    subject: Subject, x: Tensor, target: int | None, nodes: Sequence[int], methods: Sequence[str] = METHODS
) -> Arrays:
    """The raw map of each method, and how each integration went."""
    maps = {}
    if "grad-cam" in methods:
        maps["grad-cam"] = grad_cam(subject.model, x, subject.model.get_submodule(subject.layer), target)
    for name, reference in subject.references.items():
        if (method := f"ig-{name}") in methods:
            found = integrated_gradients(subject.fast, x, reference, target, nodes=nodes)._asdict()
            maps[method] = found.pop("attribution")
            maps |= {f"{method}-{key}": value for key, value in found.items()}
    return {name: values[0].cpu().numpy() for name, values in maps.items()}


def null_maps(subject: Subject, x: Tensor, seed: int) -> Arrays:
    """What stands in for each IG map when there is no model."""
    return {f"ig-{name}": model_free_attribution(x, b, seed)[0].cpu().numpy() for name, b in subject.references.items()}


def representations(raw: np.ndarray, size: Sequence[int]) -> dict[str, Tensor]:
    """The views of a raw map, Grad-CAM's [h, w] or IG's [C, H, W]. The positive grid is the one that ranks cells."""
    values = torch.from_numpy(raw)[None].double()
    if raw.ndim == 2:
        return {"map": values, "positive-grid": cam_grid(values, size, CELLS)}
    signed = values.sum(dim=1)
    return {
        "signed": signed,
        "absolute": values.abs().sum(dim=1),
        "clipped": signed.clamp(min=0),
        "signed-grid": pool_cells(signed, CELLS),
        "positive-grid": positive_grid(values, CELLS),
    }


def correlate(maps: Arrays, others: Arrays, size: Sequence[int]) -> list[Row]:
    """Spearman's correlation of each representation, for each method that `others` has."""
    return [
        {"method": method, "representation": name, "spearman": spearman(view, other_views[name])}
        for method in METHODS
        if method in others and (other_views := representations(others[method], size))
        for name, view in representations(maps[method], size).items()
    ]


def mask(subject: Subject, x: Tensor, target: int, maps: Arrays, seed: int, fills: Sequence[str] = FILLS) -> list[Row]:
    """For each fill, area and method: what masking its top cells does, against random and model-free rankings."""
    grids = {method: representations(maps[method], x.shape[2:])["positive-grid"] for method in METHODS}
    for method, null in null_maps(subject, x, seed).items():
        grids[f"null {method}"] = representations(null, x.shape[2:])["positive-grid"]
    row_of = {name: i for i, name in enumerate(grids)}
    # The same random rankings serve every method, fill and area. Their seed is not the one that breaks ties.
    rankings = torch.cat(
        [rank_cells(torch.cat([*grids.values()]), seed), random_rankings(RANDOM_TRIALS, CELLS, seed + 1)]
    )
    fill_of: dict[str, Fill] = {**subject.references, "blur": blurred(x, CELLS), "inpaint": inpaint}

    def measure(inputs: Tensor) -> Tensor:
        """[n, 3]: the target's logit, its probability, and the picture's brightness."""
        logits = torch.cat([subject.fast(part) for part in inputs.split(2 * evaluation_batch(max(x.shape), x.device))])
        brightness = luma(subject.rgb(inputs)).mean(dim=(1, 2, 3))
        return torch.stack([logits[:, target], logits.softmax(dim=1)[:, target], brightness], dim=1).double().cpu()

    rows = []
    with exact_eval(subject.fast, x.device), torch.no_grad():
        before = measure(x.clone())[0]
        for fill in fills:
            for cells in MASKED_CELLS:
                drops = (before - measure(mask_cells(x, rankings, cells, fill_of[fill]))).numpy()
                random = drops[len(grids) :].mean(axis=0)
                for method in METHODS:
                    own = drops[row_of[method]]
                    null_drop = drops[row_of[f"null {method}"], 0] if method != "grad-cam" else np.nan
                    rows.append(
                        {
                            "method": method,
                            "fill": fill,
                            "cells": cells,
                            "excess_logit_drop": own[0] - random[0],
                            "logit": before[0].item(),
                            "logit_drop": own[0],
                            "random_logit_drop": random[0],
                            "probability": before[1].item(),
                            "probability_drop": own[1],
                            "random_probability_drop": random[1],
                            "excess_probability_drop": own[1] - random[1],
                            "null_logit_drop": null_drop,
                            "excess_over_null": own[0] - null_drop,
                            "brightness_change": -own[2],
                            "random_brightness_change": -random[2],
                            "tied": bool(reaches_tie(grids[method], cells)),
                        }
                    )
    return rows


def node_change(subject: Subject, x: Tensor, target: int, nodes: Sequence[int]) -> list[Row]:
    """How far each IG map moves, pixel by pixel, from one node count to the next."""
    maps = {count: explain(subject, x, target, [count], METHODS[1:]) for count in nodes}
    return [
        {
            "method": method,
            "from": coarse,
            "to": fine,
            "relative_change": _ratio(
                *map(np.linalg.norm, (maps[fine][method] - maps[coarse][method], maps[fine][method]))
            ),
            "grid_spearman": spearman(
                *(positive_grid(torch.from_numpy(maps[n][method])[None]) for n in (coarse, fine))
            ),
        }
        for coarse, fine in pairwise(nodes)
        for method in METHODS[1:]
    ]


def region_shares(maps: Arrays, regions: Mapping[str, Tensor]) -> list[Row]:
    """Each region's share of the area and of each method's positive attribution. Regions are weights [H, W]."""
    size = next(iter(regions.values())).shape
    rows = []
    for method in METHODS:
        views = representations(maps[method], size)
        pixels = views["clipped"] if "clipped" in views else F.interpolate(views["map"][None], size, mode="bilinear")
        rows += [
            {"method": method, "region": name, "area": region.mean().item()}
            | {"attribution": _ratio((pixels * region).sum().item(), pixels.sum().item())}
            for name, region in regions.items()
        ]
    return rows


def _ratio(part: float | np.floating, whole: float | np.floating) -> float:
    return float(part / whole) if whole else np.nan
