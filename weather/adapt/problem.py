"""What every method is given: one source model, and the images and features that it adapts with."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from weather.adapt.stages import split_stages
from weather.config import Preprocessing
from weather.masking import blurred
from weather.models.augmentation import crop, flip, jitter
from weather.models.epochs import Stateful
from weather.models.inference import batches, evaluate, evaluation_batch
from weather.models.preprocessing import Images, normalise, reader, to_rgb
from weather.models.runtime import Runtime

SOURCE_VIEWS = 2  # the source encoder is frozen, so that its features for a few views serve every epoch
SMALLEST_CROP = 0.8  # of each side
STRONG_JITTER = 0.4
TRUNK_BYTES = 2**30  # the most memory spent on keeping the frozen trunk's output for the plain target


@dataclass
class Problem:
    """It holds no target label."""

    network: nn.Module  # never changed
    arch: str
    preprocessing: Preprocessing
    runtime: Runtime
    source: Images
    source_indices: np.ndarray
    source_labels: Tensor  # for those indices, as are the source features
    source_features: Tensor
    target: Images
    target_features: Tensor  # the source encoder's
    pseudo_labels: Tensor
    may_jitter: bool

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @cached_property
    def everyone(self) -> np.ndarray:
        return np.arange(len(self.target_features))

    @cached_property
    def trunk(self) -> nn.Module:
        return self.runtime.frozen(split_stages(self.network, self.arch).trunk)

    def shuffled(self, batch: int) -> list[np.ndarray]:
        return batches(torch.randperm(len(self.everyone)).numpy(), batch)

    def plain(self, indices: np.ndarray) -> Tensor:
        return reader(self.target, self.preprocessing, self.device)(indices)

    def view(self, images: Images, indices: np.ndarray, strong: bool = False) -> Tensor:
        """Weak: a random crop and flip. Strong: also colour jitter and blur."""
        rgb = flip(crop(to_rgb(images[indices], self.device), SMALLEST_CROP))
        if strong:
            sigma = 0.1 + 1.4 * torch.rand(()).item()
            rgb = blurred(jitter(rgb, STRONG_JITTER if self.may_jitter else 0), cells=rgb.shape[-1] / (2 * sigma))
        return normalise(rgb, self.preprocessing).contiguous(memory_format=torch.channels_last)

    def through_trunk(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([self.trunk(part) for part in x.split(evaluation_batch(x))])

    @cached_property
    def after_trunk(self) -> Callable[[np.ndarray], Tensor]:
        """The frozen trunk's output for plain target images, which is kept in memory if it fits."""
        if self.through_trunk(self.plain(self.everyone[:1])).nbytes * len(self.everyone) > TRUNK_BYTES:
            return lambda indices: self.through_trunk(self.plain(indices))
        outputs = evaluate(self.trunk, self.plain, self.everyone)
        return lambda indices: outputs[indices].to(self.device)

    @cached_property
    def source_views(self) -> Tensor:
        """[views, N, d], under seeds of their own, so that it does not matter which method asks first."""
        encoder = nn.Sequential(self.trunk, self.runtime.frozen(split_stages(self.network, self.arch).tail))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            features = evaluate(encoder, partial(self.view, self.source), np.tile(self.source_indices, SOURCE_VIEWS))
        return features.unflatten(0, (SOURCE_VIEWS, -1))


class Method:
    """A way to adapt, on its own copy of the source model in eval mode. This one leaves the model as it is."""

    epochs = 0

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.network = copy.deepcopy(problem.network).eval().requires_grad_(False)
        self.stages = split_stages(self.network, problem.arch)
        self.parts: dict[str, Stateful] = {"network": self.network}  # what a resumed run needs

    def train_epoch(self) -> None:
        """The unadapted model has no epochs."""

    def target_logits(self) -> Tensor:
        """As long as the encoder is the source's, its saved features serve."""
        return self.stages.head(self.problem.target_features.to(self.problem.device)).cpu()


NewMethod = Callable[[Problem, Tensor], Method]  # from the problem, and each target image's weight in the losses


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
