"""The first paper's ten-epoch fit from Full-HD PNGs, against `ImageFolder` and a `DataLoader`."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from benchmarks.harness import Row
from benchmarks.inputs import DEVICE, RUNTIME, image_folder, network, plain_transform, scratch
from weather.config import Preprocessing, Recipe
from weather.data.cache import decode
from weather.models.training import Task, train
from weather.runs import ranks


def rows() -> Iterator[Row]:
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
        optimizer = torch.optim.AdamW(model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay)
        schedule, scaler = (
            torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10),
            torch.amp.GradScaler(enabled=on_cuda),
        )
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
                    with torch.set_grad_enabled(training), torch.autocast(DEVICE.type, enabled=on_cuda):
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
    yield Row(name, "ImageFolder, DataLoader", 5 if on_cuda else 1.5, ours, peer, lambda a, b: abs(a - b) < 0.05, 1)
