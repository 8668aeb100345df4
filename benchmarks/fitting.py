"""Training against plain PyTorch, channels-last and in the same precision: single steps, and a whole fit from files."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from benchmarks.harness import Row
from benchmarks.inputs import CLASSES, DEVICE, RUNTIME, image_folder, network, photograph, plain_transform, scratch
from weather import demo
from weather.config import Preprocessing, Recipe
from weather.data.cache import decode
from weather.models.augmentation import flip
from weather.models.preprocessing import reader
from weather.models.training import Task, train
from weather.runs import ranks

STEPS = 6


def step_row(arch: str) -> Row:
    """Through `train`, as one epoch of a few steps. Both sides validate on one image and keep the weights."""
    recipe, start = Recipe(epochs=1, batch=32), network(arch)
    count = STEPS * recipe.batch
    pixels = np.array([photograph(frame, 224, 224) for frame in demo.domains(count)[:count]])
    task = Task(pixels, np.arange(count) % len(CLASSES), np.arange(count), np.arange(1), Preprocessing())
    read = reader(pixels, task.preprocessing, DEVICE)

    def peer() -> float:
        model = copy.deepcopy(start).train().to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), recipe.learning_rate, fused=True)
        scaler, losses = RUNTIME.gradient_scaler(), []
        for batch in torch.randperm(count).view(STEPS, -1).numpy():
            with RUNTIME.autocast(model):
                loss = F.cross_entropy(model(flip(read(batch))), torch.from_numpy(task.labels[batch]).to(DEVICE))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
        with torch.no_grad(), RUNTIME.autocast(model):
            model.eval()(read(task.val))
        copy.deepcopy(model.state_dict())
        return float(np.mean(losses))

    return Row(
        f"{STEPS} training steps of {recipe.batch} images, {arch}, 224 px",
        f"Plain loop, {RUNTIME.training_precision(start)}",
        lambda: train(copy.deepcopy(start), task, recipe, 0, RUNTIME)[0].loss,
        peer,
        lambda ours, plain: abs(ours - plain) < 0.1 * plain,
    )


def rows() -> Iterator[Row]:
    for arch in ("resnet18", "resnet50", "densenet121"):
        yield step_row(arch)
    yield fit_row()


def fit_row() -> Row:
    count, on_cuda = (2000, True) if DEVICE.type == "cuda" else (78, False)
    root, recipe = image_folder(max(count, 80), 1920, 1080, ".png"), Recipe()
    folders = [
        datasets.ImageFolder(root, plain_transform(224, *flip)) for flip in ([transforms.RandomHorizontalFlip()], [])
    ]
    chosen = np.random.default_rng(0).permutation(len(folders[0]))[:count]
    parts = np.split(chosen, [round(count * 70 / 85)])

    def ours() -> float:
        decoded = decode([root / folders[0].samples[i][0] for i in chosen], scratch(), 224)
        labels, places = np.array(folders[0].targets)[chosen][decoded.readable], np.argsort(decoded.readable)
        task = Task(decoded.pixels, labels, *np.split(places, [len(parts[0])]), Preprocessing())
        return train(network("resnet18"), task, recipe, 0, RUNTIME)[-1].loss

    def peer() -> float:
        model = network("resnet18").to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(
            model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
        )
        schedule, scaler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10), RUNTIME.gradient_scaler()
        workers = {"num_workers": ranks.cores(), "persistent_workers": True, "pin_memory": on_cuda}
        # Small batches, joined afterwards, keep every worker busy however few batches an epoch has.
        loaders = [
            DataLoader(Subset(f, part), 8, shuffle=True, **workers) for f, part in zip(folders, parts, strict=True)
        ]
        for _ in range(recipe.epochs):
            for training, loader in zip((True, False), loaders, strict=True):
                model.train(training)
                pieces = iter(loader)
                while batch := [piece for _, piece in zip(range(8), pieces, strict=False)]:
                    x, y = (torch.cat(column).to(DEVICE) for column in zip(*batch, strict=True))
                    with torch.set_grad_enabled(training), RUNTIME.autocast(model):
                        loss = F.cross_entropy(model(x.contiguous(memory_format=torch.channels_last)), y)
                    if training:
                        optimizer.zero_grad()
                        scaler.scale(loss).backward()
                        scaler.step(optimizer)
                        scaler.update()
                        last = loss.item()
            schedule.step()
        return last

    name = f"Ten epochs of resnet18 at 224 px on {count} Full-HD PNGs, cache included"
    return Row(
        name, f"ImageFolder, DataLoader, {RUNTIME.training_precision()}", ours, peer, lambda a, b: abs(a - b) < 0.05, 1
    )
