"""The one supervised loop, for both papers."""

import math
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weather.accelerate.training import fast_training
from weather.classify.metrics import macro_f1
from weather.config import Recipe
from weather.errors import InputError
from weather.models.epochs import resumable_epochs
from weather.models.inputs import Images, Preprocessing, batches, flip, jitter, outputs, to_rgb
from weather.runs import ranks
from weather.runs.files import Row


@dataclass(frozen=True)
class Task:
    images: Images
    labels: np.ndarray  # for every image
    train: np.ndarray  # indices
    val: np.ndarray
    preprocessing: Preprocessing


def class_weights(labels: np.ndarray) -> Tensor:
    """Weights under which every class adds the same to a loss."""
    counts = np.bincount(labels)
    return torch.tensor(len(labels) / (np.count_nonzero(counts) * counts.clip(min=1)), dtype=torch.float32)


def train(
    model: nn.Module,
    task: Task,
    recipe: Recipe,
    seed: int,
    device: torch.device,
    name: str = "Training",
    progress: Path | None = None,
) -> Row:
    """Fit every parameter, and leave the model at the earliest epoch of highest validation macro-F1.

    Returns that epoch and the history. On CUDA, training and validation use mixed precision.
    """
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = _optimizer(model, recipe)
    mixed = torch.autocast(device.type, enabled=device.type == "cuda")
    scaler = torch.amp.GradScaler(enabled=device.type == "cuda")
    weights = class_weights(task.labels[task.train]).to(device) if recipe.balance_classes else None
    kept: dict[str, Any] = {"history": [], "best": {}, "selected_epoch": 0}
    parts = {"model": model, "optimizer": optimizer, "scaler": scaler}

    for epoch in resumable_epochs(recipe.epochs, seed, parts, kept, progress):
        started = time.monotonic()
        anneal = (1 + math.cos(math.pi * (epoch - 1) / recipe.epochs)) / 2 if recipe.cosine else 1
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * anneal
        model.train()
        total = torch.zeros((), device=device)
        with ranks.progress(f"{name}, epoch {epoch} of {recipe.epochs}", len(task.train), "image") as bar:
            for batch in batches(task.train[torch.randperm(len(task.train)).numpy()], recipe.batch):
                x = task.preprocessing.normalise(jitter(flip(to_rgb(task.images[batch], device)), recipe.jitter))
                with mixed, fast_training(model):
                    loss = F.cross_entropy(model(x), torch.from_numpy(task.labels[batch]).to(device), weights)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                total += loss.detach() * len(batch)
                bar.update(len(batch))
        model.eval()
        logits = outputs(mixed(model), task.preprocessing, task.images, task.val, device)
        if not (total.isfinite() and logits.isfinite().all()):
            raise InputError(f"{name}: the loss is not finite in epoch {epoch}, so no model is saved. Check --weights.")
        score = macro_f1(task.labels[task.val], logits.argmax(dim=1).numpy())
        if all(score > earlier["val_macro_f1"] for earlier in kept["history"]):
            kept["selected_epoch"] = epoch
            kept["best"] = {key: value.to("cpu", copy=True) for key, value in model.state_dict().items()}
        kept["history"].append({"epoch": epoch, "loss": total.item() / len(task.train), "val_macro_f1": score})
        left = timedelta(seconds=round((time.monotonic() - started) * (recipe.epochs - epoch)))
        ranks.say(
            f"{name}, epoch {epoch} of {recipe.epochs}: loss {kept['history'][-1]['loss']:.3f}, "
            f"validation macro-F1 {score:.3f}{f', about {left} to go' if epoch < recipe.epochs else ''}"
        )
    model.load_state_dict(kept.pop("best"))
    model.zero_grad()
    model.eval()
    return kept


def _optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), recipe.learning_rate, momentum=0.9, weight_decay=recipe.weight_decay)
    return torch.optim.AdamW(model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)
