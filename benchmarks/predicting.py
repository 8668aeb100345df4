"""What `weather predict` does for a folder, loading the checkpoint included, against a plain torchvision loop."""

from collections.abc import Iterator

import numpy as np
import torch
import torchvision
from torch.utils.data import DataLoader, Subset

import weather
from benchmarks.harness import Row, fastest
from benchmarks.inputs import CLASSES, DEVICE, close, image_folder, network, plain_transform, scratch
from weather import ranks
from weather.attribution import exact_eval


def row(arch: str, count: int, width: int, height: int, suffix: str, target: float) -> Row:
    folder = torchvision.datasets.ImageFolder(image_folder(max(count, 80), width, height, suffix), plain_transform(224))
    files, path = [file for file, _ in folder.samples[:count]], scratch() / "model.pt"
    torch.save(network(arch).state_dict(), path)

    def ours() -> np.ndarray:
        return np.array([list(p.probabilities.values()) for p in weather.load(path, arch, CLASSES).predict(files)])

    def peer(setting: tuple[int, int], count: int = count) -> torch.Tensor:
        model = torchvision.models.get_model(arch, num_classes=len(CLASSES)).to(DEVICE)
        model.load_state_dict(torch.load(path))
        loader = DataLoader(Subset(folder, range(count)), setting[0], num_workers=setting[1])
        with exact_eval(model, DEVICE), torch.inference_mode():
            return torch.cat([model(x.to(DEVICE)).softmax(dim=1) for x, _ in loader])

    settings = [(8, 0), (8, ranks.cores()), (32, ranks.cores())] if count >= 80 else [(8, 0)]
    best = fastest(settings, lambda setting: peer(setting, min(count, 32)))
    name = f"Predict, {arch}, {count:,} {suffix[1:].upper()} of {width} x {height}"
    return Row(
        name,
        "torchvision loop",
        target,
        ours,
        lambda: peer(best),
        lambda a, b: close(a, b, 1e-4),
        1 if count > 1 else 3,
    )


def rows() -> Iterator[Row]:
    yield row("resnet18", 1000, 640, 360, ".jpg", 2)
    yield row("resnet18", 80, 1920, 1080, ".png", 1)
    yield row("resnet18", 1, 640, 360, ".jpg", 1)
    for arch in ("resnet50", "densenet121", "efficientnet_b0", "vgg16_bn"):
        yield row(arch, 24, 640, 360, ".jpg", 1)
