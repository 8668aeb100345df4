"""The models and images that the benchmarks share."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import models, transforms

from weather import demo
from weather.config import BACKBONES, IMAGENET_MEAN, IMAGENET_STD
from weather.models.runtime import choose_runtime
from weather.models.weights import SECOND_PAPER, pretrained
from weather.runs import ranks

RUNTIME = choose_runtime()
DEVICE = RUNTIME.device
CLASSES = sorted({frame.path.split("/")[1] for frame in demo.domains(5)})
LAYOUTS = (torch.contiguous_format, torch.channels_last)

_SCRATCH = tempfile.TemporaryDirectory()


def scratch() -> Path:
    return Path(tempfile.mkdtemp(dir=_SCRATCH.name))


def network(arch: str, head: str = "linear") -> nn.Module:
    """ImageNet weights under a new head. A few start at random instead, which changes no timing."""
    torch.manual_seed(0)
    if arch.startswith("timm:"):
        model = timm.create_model(arch.removeprefix("timm:"), pretrained="resnet" in arch, num_classes=len(CLASSES))
    elif arch in BACKBONES:
        [start] = pretrained([arch], ["vgg16_bn=none"], SECOND_PAPER)
        model = start.new_model(len(CLASSES), head, seed=0)
    else:
        model = models.get_model(arch, num_classes=len(CLASSES))
    return model.eval().to(DEVICE)


def plain_transform(size: int, *augmentation: object) -> transforms.Compose:
    normalise = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)
    return transforms.Compose([transforms.Resize((size, size)), *augmentation, transforms.ToTensor(), normalise])


def photograph(frame: demo.Frame, width: int, height: int) -> Image.Image:
    """A demo scene with sensor noise, so that it compresses, and decodes, as a real frame does."""
    scene = demo.render(frame, min(width, 480), min(height, 270))[0].resize((width, height))
    noise = np.random.default_rng(0).integers(-2, 3, (height, width, 3), dtype=np.int16)
    return Image.fromarray((np.asarray(scene) + noise).clip(0, 255).astype(np.uint8))


def one_input(size: int) -> Tensor:
    return plain_transform(size)(photograph(demo.domains(5)[2], 480, 270))[None].to(DEVICE)


@cache
def image_folder(count: int, width: int, height: int, suffix: str) -> Path:
    """A `<class>/` tree. PNGs are opaque RGBA, as CARLA writes them."""
    root = scratch()

    def write(frame: demo.Frame) -> None:
        path = (root / frame.path.partition("/")[2]).with_suffix(suffix)
        path.parent.mkdir(exist_ok=True)
        photograph(frame, width, height).convert("RGBA" if suffix == ".png" else "RGB").save(path, compress_level=1)

    with ranks.threads() as pool:
        list(pool.map(write, demo.domains(max(count, 5))[:count]))
    return root


def close(ours: Tensor | np.ndarray, peer: Tensor | np.ndarray, tolerance: float) -> bool:
    a, b = (torch.as_tensor(values).detach().cpu().double() for values in (ours, peer))
    return bool((a - b).norm() <= tolerance * b.norm())
