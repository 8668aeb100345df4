"""Remove and retrain (Hooker et al., 2019): mask every image by its explanation, then fit and test a new model."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from weather.attribution import integrated_gradients
from weather.audit.case import grid_of
from weather.audit.protocol import Audit
from weather.config import CELLS, PANEL_SEED
from weather.data.splits import Split
from weather.masking import mask_cells, random_rankings, rank_cells
from weather.models.checkpoint import CHECKPOINT
from weather.models.inference import evaluate
from weather.models.preprocessing import Images, reader
from weather.models.training import fit
from weather.models.weights import PretrainedWeights
from weather.records.audit import Rankings, Retrained
from weather.records.checkpoint import CheckpointInfo
from weather.runs.files import seed_from
from weather.runs.formats import array_format, json_format
from weather.runs.store import Unit, complete
from weather.stats import paired_difference, share

REMOVED_CELLS = (10, 25)
CHUNK = 32  # images ranked in one unit of work


@dataclass(frozen=True)
class MaskedImages:
    images: Images
    rankings: np.ndarray  # [N, cells * cells]
    cells: int
    colour: list[int]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(self.images[indices]).permute(0, 3, 1, 2)
        masked = mask_cells(x, torch.from_numpy(self.rankings[indices]), self.cells, self.colour)
        return masked.permute(0, 2, 3, 1).contiguous().numpy()


def remove_and_retrain(audit: Audit, split: Split, start: PretrainedWeights, info: CheckpointInfo) -> None:
    """Repeat the audited model's start, seed and recipe, on images with their top cells in the mean colour."""
    store, runtime, data, test = audit.work.store, audit.work.audited.model.runtime, split.data, split["test"]
    seed, recipe, steps = info.training.seed, info.training.recipe, info.preprocessing
    colour = [round(255 * value) for value in info.channel_means]
    images, models, fits = {}, {}, {}
    for method in ("random", *audit.config.roar):
        rankings, built_on = _rank_all(audit, method)
        for cells in REMOVED_CELLS:
            images[method, cells] = MaskedImages(data.pixels, rankings, cells, colour)
            unit = models[method, cells] = store.unit(f"roar/{method}-{cells}.safetensors", CHECKPOINT, {}, built_on)
            fits[unit] = partial(fit, start, seed, recipe, split, images[method, cells], steps, runtime, unit)
    complete(fits, "Retraining", "fit")

    def hits(method: str, cells: int) -> np.ndarray:
        network = runtime.frozen(models[method, cells].load().network)
        logits = evaluate(network, reader(images[method, cells], steps, runtime.device), test)
        return logits.argmax(dim=1).numpy() == data.labels[test]

    def score(method: str, cells: int) -> Retrained:
        targeted, random, groups = hits(method, cells), hits("random", cells), data.groups[test]
        return Retrained(
            method=method,
            cells=cells,
            accuracy=share(targeted, groups),
            random_accuracy=float(random.mean()),
            excess_loss=paired_difference(random, targeted, groups),
        )

    tests = {}
    for method in audit.config.roar:
        for cells in REMOVED_CELLS:
            compared = [models[method, cells], models["random", cells]]
            name = f"roar/{method}-{cells}.json"
            tests[store.unit(name, json_format(Retrained), {}, compared)] = partial(score, method, cells)
    complete(tests, "Testing", "model")


def _rank_all(audit: Audit, method: str) -> tuple[np.ndarray, list[Unit]]:
    """Each image's ranking for its predicted class, never its label, which the mask's shape could give away."""
    work, audited, model = audit.work, audit.work.audited, audit.work.audited.model
    seeds = [seed_from(PANEL_SEED, pixels) for pixels in work.data.ids]
    if method == "random":
        return np.concatenate([random_rankings(1, CELLS, seed + 1).numpy() for seed in seeds]), []

    def rank(indices: range) -> Rankings:
        rankings = []
        for i in indices:
            x = model.inputs.read(work.data, [i])
            if method == "grad-cam":
                raw = audited.grad_cam(x, None)
            else:
                reference = audited.references[method.removeprefix("ig-")]
                raw = integrated_gradients(model.fast, x, reference, nodes=audit.config.nodes).attribution
            rankings.append(rank_cells(grid_of(raw[0].cpu().numpy(), x.shape[2:]), seeds[i]))
        return Rankings(rankings=torch.cat(rankings).numpy())

    jobs = {}
    for first in range(0, len(seeds), CHUNK):
        unit = work.store.unit(f"roar/rankings/{method}-{first}.npz", array_format(Rankings), {}, [work.behaviour])
        jobs[unit] = partial(rank, range(first, min(first + CHUNK, len(seeds))))
    complete(jobs, f"Ranking every image by {method}", "chunk")
    return np.concatenate([unit.load().rankings for unit in jobs]), list(jobs)
