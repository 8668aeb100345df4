"""The first paper's checks (section 3.5) for one image x [1, C, H, W] and its fixed target class."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from weather.audit.model import AuditedModel
from weather.config import CELLS, FILLS, MASKED_CELLS, RANDOM_TRIALS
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
from weather.models.augmentation import luma
from weather.models.inference import evaluate
from weather.records.audit import Correlation, MaskingRow
from weather.sanity import model_free_attribution, spearman

RawMaps = Mapping[str, np.ndarray]  # by method: Grad-CAM's [h, w], or IG's [C, H, W]


class Response(NamedTuple):
    """What is measured of an input, or the drop in it."""

    logit: float
    probability: float
    brightness: float


def representations(raw: np.ndarray, size: Sequence[int]) -> dict[str, Tensor]:
    """The views of a raw map. The positive grid is the one that ranks cells."""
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


def grid_of(raw: np.ndarray, size: Sequence[int]) -> Tensor:
    """[1, cells, cells]"""
    return representations(raw, size)["positive-grid"]


def null_maps(audited: AuditedModel, x: Tensor, seed: int) -> RawMaps:
    """What stands in for each IG map when there is no model."""
    return {f"ig-{name}": model_free_attribution(x, b, seed)[0].cpu().numpy() for name, b in audited.references.items()}


def correlate(trained: RawMaps, others: RawMaps, reset: str, size: Sequence[int]) -> list[Correlation]:
    """Spearman's correlation of each representation, for each method that `others` has."""
    rows = []
    for method, other in others.items():
        other_views = representations(other, size)
        for name, view in representations(trained[method], size).items():
            value = spearman(view, other_views[name])
            rows.append(Correlation(method=method, reset=reset, representation=name, spearman=value))
    return rows


def mask(
    audited: AuditedModel, x: Tensor, target: int, maps: RawMaps, seed: int, fills: Sequence[str] = FILLS
) -> list[MaskingRow]:
    """For each fill, area and method: the drop under its top cells, less the mean drop under ten random masks."""
    model, size = audited.model, x.shape[2:]
    grids = {method: grid_of(raw, size) for method, raw in maps.items()}
    null_grids = {method: grid_of(raw, size) for method, raw in null_maps(audited, x, seed).items()}
    ranked = rank_cells(torch.cat([*grids.values(), *null_grids.values()]), seed)
    # The same random rankings serve every method, fill and area. Their seed is not the one that breaks ties.
    rankings = torch.cat([ranked, random_rankings(RANDOM_TRIALS, CELLS, seed + 1)])
    fill_of: dict[str, Fill] = {**audited.references, "blur": blurred(x, CELLS), "inpaint": inpaint}

    def respond(inputs: Tensor) -> np.ndarray:
        """A row of `Response` for each input."""
        brightness = luma(model.inputs.to_picture(inputs)).mean(dim=(1, 2, 3)).cpu()
        logits = evaluate(model.fast, lambda batch: inputs[batch], np.arange(len(inputs)))
        return torch.stack([logits[:, target], logits.softmax(dim=1)[:, target], brightness], dim=1).double().numpy()

    rows = []
    before = Response(*respond(x)[0])
    for fill in fills:
        for cells in MASKED_CELLS:
            drops = np.array(before) - respond(mask_cells(x, rankings, cells, fill_of[fill]))
            of_methods, of_nulls, of_random = np.split(drops, [len(grids), len(ranked)])
            random = Response(*of_random.mean(axis=0))
            null_drops = {method: Response(*drop).logit for method, drop in zip(null_grids, of_nulls, strict=True)}
            for method, drop in zip(grids, of_methods, strict=True):
                targeted, null_drop = Response(*drop), null_drops.get(method)
                row = MaskingRow(
                    method=method,
                    fill=fill,
                    cells=cells,
                    excess_logit_drop=targeted.logit - random.logit,
                    logit=before.logit,
                    logit_drop=targeted.logit,
                    random_logit_drop=random.logit,
                    probability=before.probability,
                    probability_drop=targeted.probability,
                    random_probability_drop=random.probability,
                    excess_probability_drop=targeted.probability - random.probability,
                    null_logit_drop=null_drop,
                    excess_over_null=None if null_drop is None else targeted.logit - null_drop,
                    brightness_change=-targeted.brightness,
                    random_brightness_change=-random.brightness,
                    tied=bool(reaches_tie(grids[method], cells)),
                )
                rows.append(row)
    return rows
