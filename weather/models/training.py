"""The one supervised loop, for both papers."""

import logging
import math
import time
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from weather.config import Preprocessing, Recipe
from weather.data.splits import Split
from weather.data.unseen import remember
from weather.errors import InputError
from weather.models.augmentation import flip, jitter
from weather.models.checkpoint import Checkpoint
from weather.models.epochs import History, Stateful, resumable_epochs
from weather.models.inference import batches, evaluate
from weather.models.preprocessing import Images, normalise, reader, to_rgb
from weather.models.runtime import Runtime
from weather.models.weights import PretrainedWeights
from weather.records.checkpoint import CheckpointInfo, Epoch, Training
from weather.runs.progress import progress
from weather.runs.store import Unit
from weather.stats import class_weights, scores

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    images: Images
    labels: np.ndarray  # for every image
    train: np.ndarray  # indices
    val: np.ndarray
    preprocessing: Preprocessing


def fit(
    start: PretrainedWeights,
    seed: int,
    recipe: Recipe,
    split: Split,
    images: Images,
    preprocessing: Preprocessing,
    runtime: Runtime,
    result: Unit,
) -> Checkpoint:
    """One network, from its start to a checkpoint that remembers which images it has seen."""
    data = split.data
    network = start.new_model(len(data.classes), recipe.head, seed)
    task = Task(images, data.labels, split["train"], split["val"], preprocessing)
    history = train(network, task, recipe, seed, runtime, result)
    info = CheckpointInfo(
        arch=start.arch,
        head=recipe.head,
        classes=data.classes,
        preprocessing=preprocessing,
        channel_means=data.channel_means(task.train),
        data_digest=data.digest,
        test_images=[data.ids[i] for i in split["test"]],
        seen_images=remember(data.facts.take(np.concatenate([task.train, task.val]))),
        training=Training(
            start=start.source, recipe=recipe, seed=seed, history=history, selected_epoch=selected_epoch(history)
        ),
    )
    return Checkpoint(network, info)


def train(
    network: nn.Module, task: Task, recipe: Recipe, seed: int, runtime: Runtime, result: Unit | None = None
) -> list[Epoch]:
    """Fit every parameter, and leave the network at the selected epoch. Given `result`, the run can be resumed."""
    name, device = result.path.stem if result else "Training", runtime.device
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = _optimizer(network, recipe)
    scaler = runtime.gradient_scaler()
    weights = torch.from_numpy(class_weights(task.labels[task.train])).to(device) if recipe.balance_classes else None
    history = History(Epoch)
    parts: dict[str, Stateful] = {"network": network, "optimizer": optimizer, "scaler": scaler, "history": history}

    for epoch in resumable_epochs(recipe.epochs, seed, parts, result):
        started, title = time.monotonic(), f"{name}, epoch {epoch} of {recipe.epochs}"
        anneal = (1 + math.cos(math.pi * (epoch - 1) / recipe.epochs)) / 2 if recipe.cosine else 1
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * anneal
        network.train()
        total = torch.zeros((), device=device)
        with progress(title, len(task.train), "image") as bar:
            for batch in batches(task.train[torch.randperm(len(task.train)).numpy()], recipe.batch):
                x = normalise(jitter(flip(to_rgb(task.images[batch], device)), recipe.jitter), task.preprocessing)
                with runtime.training_step(network):
                    loss = F.cross_entropy(network(x), torch.from_numpy(task.labels[batch]).to(device), weights)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                total += loss.detach() * len(batch)
                bar.update(len(batch))

        network.eval()
        logits = evaluate(runtime.autocast(network)(network), reader(task.images, task.preprocessing, device), task.val)
        if not (total.isfinite() and logits.isfinite().all()):
            raise InputError(f"{name}: the loss is not finite in epoch {epoch}, so no model is saved. Check --weights.")
        record = Epoch(
            epoch=epoch,
            loss=total.item() / len(task.train),
            val_macro_f1=scores(task.labels[task.val], logits.argmax(dim=1).numpy()).macro_f1,
            device=device.type,
            precision=runtime.training_precision(network),
        )
        history.epochs.append(record)
        if selected_epoch(history.epochs) == epoch:
            history.keep_weights(network)
        left = timedelta(seconds=round((time.monotonic() - started) * (recipe.epochs - epoch)))
        to_go = f", about {left} to go" if epoch < recipe.epochs else ""
        logger.info("%s: loss %.3f, validation macro-F1 %.3f%s", title, record.loss, record.val_macro_f1, to_go)

    network.load_state_dict(history.best_weights)
    network.zero_grad()
    network.eval()
    return history.epochs


def selected_epoch(history: list[Epoch]) -> int:
    """The earliest with the highest validation macro-F1."""
    return max(history, key=lambda epoch: epoch.val_macro_f1).epoch


def _optimizer(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    parameters, rate, decay = network.parameters(), recipe.learning_rate, recipe.weight_decay
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=decay)
    return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True)
