"""Remove and retrain (Hooker et al., 2019): mask every image by its explanation, then fit and test a new model."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weather.audit.audit import Audit
from weather.audit.case import explain, representations
from weather.classify.intervals import accuracy_estimate, estimate
from weather.config import CELLS, PANEL_SEED, Recipe
from weather.data.splits import Split
from weather.masking import mask_cells, random_rankings, rank_cells
from weather.models.checkpoint import Card, load_checkpoint
from weather.models.fits import fit, predict
from weather.models.inputs import Images
from weather.models.weights import Start
from weather.runs.files import read_arrays, seed_from, write_arrays, write_json
from weather.runs.folder import complete

REMOVED_CELLS = (10, 25)
CHUNK = 32  # images ranked in one unit of work


@dataclass(frozen=True)
class MaskedImages:
    images: Images
    rankings: np.ndarray  # [N, cells * cells]
    cells: int
    colour: list[int]

    def __getitem__(self, indices: Any) -> np.ndarray:
        x = torch.from_numpy(self.images[indices]).permute(0, 3, 1, 2)
        masked = mask_cells(x, torch.from_numpy(self.rankings[indices]), self.cells, self.colour)
        return masked.permute(0, 2, 3, 1).contiguous().numpy()


def remove_and_retrain(audit: Audit, split: Split, start: Start, card: Card) -> None:
    """Repeat the audited model's start, seed and recipe, on images with their top cells in the mean colour."""
    folder, data, test, device = audit.folder / "roar", split.data, split["test"], audit.subject.device
    colour = [round(255 * value) for value in audit.subject.channel_means]
    rankings = {method: _rank_all(audit, method, folder) for method in ("random", *audit.checks.roar)}
    images = {
        (method, cells): MaskedImages(data.pixels, ranking, cells, colour)
        for method, ranking in rankings.items()
        for cells in REMOVED_CELLS
    }
    models = {key: folder / f"{key[0]}-{key[1]}.safetensors" for key in images}
    retrain = partial(
        fit, start=start, seed=card.training["seed"], recipe=Recipe(**card.training["recipe"]), split=split,
        preprocessing=card.preprocessing, device=device,
    )  # fmt: skip
    complete({models[key]: partial(retrain, images=images[key]) for key in images}, "Retraining", "fit")

    def hits(method: str, cells: int) -> np.ndarray:
        model = load_checkpoint(models[method, cells])[0]
        return (
            predict(model, card.preprocessing, images[method, cells], test, device).argmax(axis=1) == data.labels[test]
        )

    def score(method: str, cells: int, path: Path) -> None:
        own, random, groups = hits(method, cells), hits("random", cells), data.groups[test]
        record = {"method": method, "cells": cells, "accuracy": accuracy_estimate(own, groups)}
        write_json(
            path, record | {"random_accuracy": random.mean(), "excess_loss": estimate(1.0 * random - own, groups)}
        )

    units = {models[key].with_suffix(".json"): partial(score, *key) for key in images if key[0] != "random"}
    complete(units, "Testing", "model")


def _rank_all(audit: Audit, method: str, folder: Path) -> np.ndarray:
    """Each image's ranking for its predicted class, never its label, which the mask's shape could give away."""
    subject, data = audit.subject, audit.data
    seeds = [seed_from(PANEL_SEED, pixels) for pixels in data.ids]
    if method == "random":
        return np.concatenate([random_rankings(1, CELLS, seed + 1).numpy() for seed in seeds])

    def rank(indices: np.ndarray, path: Path) -> None:
        rankings = []
        for i in indices:
            maps = explain(subject, subject.inputs(data, [i]), None, audit.checks.nodes, [method])
            rankings.append(rank_cells(representations(maps[method], audit.size)["positive-grid"], seeds[i]))
        write_arrays(path, {"rankings": torch.cat(rankings).numpy()})

    chunks = np.split(np.arange(len(data)), range(CHUNK, len(data), CHUNK))
    units = {folder / "rankings" / f"{method}-{chunk[0]}.npz": partial(rank, chunk) for chunk in chunks}
    complete(units, f"Ranking every image by {method}", "chunk")
    return np.concatenate([read_arrays(path)["rankings"] for path in units])
