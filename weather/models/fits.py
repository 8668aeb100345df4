"""One network, from its start to a checkpoint in the run folder."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import nn

from weather.accelerate import accelerate
from weather.config import Recipe
from weather.data.splits import Split
from weather.models.checkpoint import Card, save_checkpoint
from weather.models.epochs import progress_path
from weather.models.inputs import Images, Preprocessing, outputs, to_probabilities
from weather.models.training import Task, train
from weather.models.weights import Start


def fit(
    path: Path,
    start: Start,
    seed: int,
    recipe: Recipe,
    split: Split,
    images: Images,
    preprocessing: Preprocessing,
    device: torch.device,
) -> None:
    data = split.data
    model = start.new_model(len(data.classes), recipe.head, seed)
    task = Task(images, data.labels, split["train"], split["val"], preprocessing)
    outcome = train(model, task, recipe, seed, device, path.stem, progress_path(path))
    card = Card(
        start.arch,
        data.classes,
        preprocessing,
        recipe.head,
        channel_means=data.channel_means(split["train"]),
        data_digest=data.digest,
        test_images=[data.ids[i] for i in split["test"]],
        training={"start": start.source, "recipe": asdict(recipe), "seed": seed, **outcome},
    )
    save_checkpoint(path, model, card)
    progress_path(path).unlink(missing_ok=True)


def predict(
    model: nn.Module, preprocessing: Preprocessing, images: Images, indices: np.ndarray, device: torch.device
) -> np.ndarray:
    """Class probabilities [len(indices), classes], in FP32 with TF32 off."""
    return to_probabilities(outputs(accelerate(model.to(device)), preprocessing, images, indices, device))
