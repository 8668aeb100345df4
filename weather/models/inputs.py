"""From cached pixels to a network's input and on to its probabilities."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from weather.attribution import exact_eval
from weather.config import IMAGENET_MEAN, IMAGENET_STD
from weather.errors import InputError
from weather.runs import ranks

LUMA = (0.2126, 0.7152, 0.0722)


class Images(Protocol):
    def __getitem__(self, indices: Any, /) -> np.ndarray: ...  # uint8 [n, size, size, 3]


@dataclass(frozen=True)
class Preprocessing:
    size: int = 224
    resize: str = "square"
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD

    def normalise(self, rgb: Tensor) -> Tensor:
        """[..., 3, H, W] from 0 to 1 -> the network's units."""
        return (rgb - rgb.new_tensor(self.mean)[:, None, None]) / rgb.new_tensor(self.std)[:, None, None]

    def __call__(self, pixels: np.ndarray, device: torch.device) -> Tensor:
        return self.normalise(to_rgb(pixels, device))


def to_rgb(pixels: np.ndarray, device: torch.device) -> Tensor:
    """uint8 [N, H, W, 3] -> [N, 3, H, W] from 0 to 1, channels-last in memory."""
    return torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 255


def luma(rgb: Tensor) -> Tensor:
    return (rgb * rgb.new_tensor(LUMA)[:, None, None]).sum(dim=-3, keepdim=True)


def flip(rgb: Tensor) -> Tensor:
    """Mirror each image with probability 0.5."""
    return torch.where(torch.rand(len(rgb), 1, 1, 1).to(rgb.device) < 0.5, rgb.flip(-1), rgb)


def jitter(rgb: Tensor, strength: float) -> Tensor:
    """Scale each image's brightness, contrast and saturation by factors within 1 ± strength."""
    if not strength:
        return rgb
    brightness, contrast, saturation = 1 + strength * (2 * torch.rand(3, len(rgb), 1, 1, 1).to(rgb.device) - 1)
    rgb = (rgb * brightness).clamp(0, 1)
    rgb = torch.lerp(luma(rgb).mean(dim=(2, 3), keepdim=True), rgb, contrast).clamp(0, 1)
    return torch.lerp(luma(rgb), rgb, saturation).clamp(0, 1)


def batches(indices: np.ndarray, size: int) -> list[np.ndarray]:
    """Consecutive batches. A last batch of one joins the one before it, since batch norm cannot train on one."""
    return np.split(indices, range(size, len(indices) - 1, size))


def evaluation_batch(size: int, device: torch.device) -> int:
    """How many images of this size to run at once: a power of two, and on a CPU few enough to stay in its caches."""
    return 2 ** min(8, max(0, round(math.log2((128 if device.type == "cuda" else 8) * 224**2 / size**2))))


def evaluate(
    model: Callable[[Tensor], Tensor],
    inputs: Callable[[np.ndarray], Tensor],
    indices: np.ndarray,
    size: int,
    device: torch.device,
) -> Tensor:
    """The model's output for `inputs(indices)`, batch by batch, in eval mode with TF32 off."""
    results = []
    with exact_eval(model, device), torch.no_grad(), ranks.progress("Scoring", len(indices), "image") as bar:
        for batch in batches(indices, evaluation_batch(size, device)):
            results.append(model(inputs(batch)).cpu())
            bar.update(len(batch))
    return torch.cat(results)


def outputs(
    model: Callable[[Tensor], Tensor], steps: Preprocessing, images: Images, indices: np.ndarray, device: torch.device
) -> Tensor:
    return evaluate(model, lambda batch: steps(images[batch], device), indices, steps.size, device)


def to_probabilities(logits: Tensor) -> np.ndarray:
    if not logits.isfinite().all():
        raise InputError("The model's output is not finite: its weights hold NaN or infinity, or have diverged.")
    return logits.double().softmax(dim=1).numpy()


def pick_device(name: str) -> torch.device:
    """`auto` is this rank's GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise InputError(f"--device {name}: choose auto, cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", int(index) if index else ranks.local_rank())
    if device.index >= torch.cuda.device_count():
        raise InputError(f"--device {name}: there is no {device}; this machine has {torch.cuda.device_count()} GPUs.")
    torch.cuda.set_device(device)
    return device
