"""What every method is given: one source model, and the images and features that it adapts with."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weather.accelerate import accelerate
from weather.adapt.stages import split_stages
from weather.masking import blurred
from weather.models.inputs import (
    Images,
    Preprocessing,
    batches,
    evaluate,
    evaluation_batch,
    flip,
    jitter,
    outputs,
    to_rgb,
)

SOURCE_VIEWS = 2  # the source encoder is frozen, so that its features for a few views serve every epoch
SMALLEST_CROP = 0.8  # of each side
STRONG_JITTER = 0.4
TRUNK_BYTES = 2**30  # the most memory spent on keeping the frozen trunk's output for the plain target


@dataclass
class Problem:
    """It holds no target label."""

    model: nn.Module  # never changed
    arch: str
    preprocessing: Preprocessing
    device: torch.device
    source: Images
    source_indices: np.ndarray
    source_labels: Tensor  # for those indices, as are the source features
    source_features: Tensor
    target: Images
    target_features: Tensor  # the source encoder's
    pseudo_labels: Tensor
    may_jitter: bool

    @cached_property
    def everyone(self) -> np.ndarray:
        return np.arange(len(self.target_features))

    @cached_property
    def trunk(self) -> nn.Module:
        return accelerate(split_stages(self.model, self.arch).trunk)

    def shuffled(self, batch: int) -> list[np.ndarray]:
        return batches(torch.randperm(len(self.everyone)).numpy(), batch)

    def plain(self, indices: np.ndarray) -> Tensor:
        return self.preprocessing(self.target[indices], self.device)

    def view(self, images: Images, indices: np.ndarray, strong: bool = False) -> Tensor:
        """Weak: a random crop and flip. Strong: also colour jitter and blur."""
        rgb = to_rgb(images[indices], self.device)
        sides = SMALLEST_CROP + (1 - SMALLEST_CROP) * torch.rand(len(rgb), 2)
        centres = (1 - sides) * (2 * torch.rand(len(rgb), 2) - 1)
        crops = torch.cat([sides.diag_embed(), centres[:, :, None]], dim=2).to(self.device)
        grid = F.affine_grid(crops, list(rgb.shape), align_corners=False)
        rgb = flip(F.grid_sample(rgb, grid, padding_mode="border", align_corners=False))
        if strong:
            sigma = 0.1 + 1.4 * torch.rand(()).item()
            rgb = blurred(jitter(rgb, STRONG_JITTER * self.may_jitter), cells=rgb.shape[-1] / (2 * sigma))
        return self.preprocessing.normalise(rgb).contiguous(memory_format=torch.channels_last)

    def through_trunk(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([self.trunk(part) for part in x.split(evaluation_batch(x.shape[-1], x.device))])

    def on_target(self, module: nn.Module, after_trunk: bool = False) -> Tensor:
        """The module's output for every plain target image, or for the frozen trunk's output."""
        if after_trunk and (kept := self._plain_trunk) is not None:
            return evaluate(
                module, lambda i: kept[i].to(self.device), self.everyone, self.preprocessing.size // 2, self.device
            )
        whole = nn.Sequential(self.trunk, module) if after_trunk else module
        return outputs(whole, self.preprocessing, self.target, self.everyone, self.device)

    @cached_property
    def _plain_trunk(self) -> Tensor | None:
        if self.through_trunk(self.plain(self.everyone[:1])).nbytes * len(self.everyone) > TRUNK_BYTES:
            return None
        return self.on_target(self.trunk)

    @cached_property
    def source_views(self) -> Tensor:
        """[views, N, d], under seeds of their own, so that it does not matter which method asks first."""
        encoder = nn.Sequential(self.trunk, accelerate(split_stages(self.model, self.arch).tail))
        indices = np.tile(self.source_indices, SOURCE_VIEWS)

        def weak(batch: np.ndarray) -> Tensor:
            return self.view(self.source, batch)

        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            features = evaluate(encoder, weak, indices, self.preprocessing.size, self.device)
        return features.unflatten(0, (SOURCE_VIEWS, -1))
