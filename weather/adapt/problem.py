"""What every method is given: one unadapted model, and the images that it adapts with."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from weather.accelerate.batches import batch_size, repays_rewriting
from weather.adapt.stages import Splitter
from weather.masking import blurred
from weather.models.augmentation import crop, flip, jitter
from weather.models.epochs import Stateful
from weather.models.inference import batches, evaluate
from weather.models.preprocessing import Preprocessor
from weather.models.runtime import Runtime

SOURCE_VIEWS = 2  # the source encoder is frozen, so that its features for a few views serve every epoch
SMALLEST_CROP = 0.8  # of each side
STRONG_JITTER = 0.4
TRUNK_BYTES = 2**30  # the most memory spent on keeping the frozen trunk's output for the sample


@dataclass(frozen=True)
class Images:
    read: Callable[[np.ndarray], Tensor]  # from numbers below `count` to the network's input
    count: int
    labels: Tensor  # of the first so many images: the source's own, or the teacher's for the target

    @property
    def everyone(self) -> np.ndarray:
        return np.arange(self.count)


@dataclass
class Problem:
    """It holds no target label."""

    network: nn.Module  # never changed
    split: Splitter
    inputs: Preprocessor
    runtime: Runtime
    source: Images  # there may be none
    target: Images
    may_jitter: bool
    sample: np.ndarray  # the first target images, which judge each epoch
    teacher_keeps: bool = False  # whether the target's labels are just the model's own classes

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @cached_property
    def trunk(self) -> nn.Module:
        return self.runtime.frozen(self.split(self.network).trunk)

    def for_sample(self, network: nn.Module) -> nn.Module:
        """The quickest form of a network for one pass over the sample."""
        return self.runtime.frozen(network) if repays_rewriting(len(self.sample), self.inputs.size) else network

    def view(self, images: Images, indices: np.ndarray, strong: bool = False) -> Tensor:
        """Weak: a random crop and flip. Strong: also colour jitter and blur."""
        x = flip(crop(images.read(indices), SMALLEST_CROP))
        if strong:
            sigma = 0.1 + 1.4 * torch.rand(()).item()
            rgb = jitter(self.inputs.to_picture(x), STRONG_JITTER if self.may_jitter else 0)
            x = self.inputs.from_picture(blurred(rgb, cells=rgb.shape[-1] / (2 * sigma)))
        return x.contiguous(memory_format=torch.channels_last)

    def through_trunk(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([self.trunk(part) for part in x.split(batch_size(x))])

    @cached_property
    def after_trunk(self) -> Callable[[np.ndarray], Tensor]:
        """The frozen trunk's output for the sample's plain images, which is kept in memory if it fits."""
        target = self.target
        if self.through_trunk(target.read(self.sample[:1])).nbytes * len(self.sample) > TRUNK_BYTES:
            return lambda indices: self.through_trunk(target.read(indices))
        outputs = evaluate(self.trunk, target.read, self.sample)
        return lambda indices: outputs[indices].to(self.device)

    @cached_property
    def source_views(self) -> Tensor:
        """[views, N, d], under seeds of their own, so that it does not matter which method asks first."""
        encoder = nn.Sequential(self.trunk, self.runtime.frozen(self.split(self.network).tail))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            features = evaluate(encoder, partial(self.view, self.source), np.tile(self.source.everyone, SOURCE_VIEWS))
        return features.unflatten(0, (SOURCE_VIEWS, -1))


class Method:
    """A way to adapt, on its own copy of the model in eval mode. This one leaves the model as it is."""

    epochs = 0
    trains = False  # whether it takes gradient steps

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.network = copy.deepcopy(problem.network).eval().requires_grad_(False)
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.stages = problem.split(self.network)
        self.scaler = problem.runtime.gradient_scaler()
        self.parts: dict[str, Stateful] = {"network": self.network, "scaler": self.scaler}  # what a resumed run needs

    def train_epoch(self) -> None:
        """The unadapted model has no epochs."""

    def features(self, x: Tensor) -> Tensor:
        """The encoder's, for a training step. Only they are in mixed precision: the head and the losses are cheap."""
        with self.problem.runtime.training_step(self.stages.tail):
            return self.stages.tail(self.problem.through_trunk(x)).to(x.dtype)

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.scaler.scale(loss).backward(inputs=optimizer.param_groups[0]["params"])
        self.scaler.step(optimizer)
        self.scaler.update()

    def sample_logits(self) -> Tensor:
        """As long as the trunk is the source's, its saved outputs serve."""
        problem, rest = self.problem, nn.Sequential(self.stages.tail, self.stages.head)
        return evaluate(problem.for_sample(rest), problem.after_trunk, problem.sample)


NewMethod = Callable[[Problem, Tensor], Method]  # from the problem, and each target image's weight in the losses


def shuffled(count: int, batch: int) -> list[np.ndarray]:
    return batches(torch.randperm(count).numpy(), batch)


def unfrozen(weights: list[nn.Parameter]) -> list[Tensor]:
    return [weight.requires_grad_() for weight in weights]
