"""The methods that `auto` chooses among. They are not the paper's."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weather.adapt.problem import Images, Method, NewMethod, Problem, shuffled, unfrozen
from weather.config import AdaptConfig
from weather.models.inference import evaluate

# Of self-training:
RATE = 3e-4  # Adam's at first; it falls to 0
LEAST_DRAWS = 256  # of target images in an epoch, so that a small target gets enough steps
SMOOTHING = 0.1  # of the labels, some of which are wrong
FEW = 5  # images, below which a class is not drawn as often as the others


def our_methods(config: AdaptConfig) -> dict[str, NewMethod]:
    return {
        "adabn": lambda problem, _weights: AdaBN(problem, config.batch),
        "self-training": lambda problem, _weights: SelfTraining(problem, config.adapt_epochs, config.batch),
    }


class AdaBN(Method):
    """The encoder's batch-norm statistics, measured again on the target (Li et al., 2016). Nothing is trained."""

    epochs = 1

    def __init__(self, problem: Problem, batch: int) -> None:
        super().__init__(problem)
        self.batch = batch

    def train_epoch(self) -> None:
        encoder = self.stages.encoder
        norms = [layer for layer in encoder.modules() if isinstance(layer, nn.BatchNorm2d)]
        seen = 0
        for batch in shuffled(len(self.problem.sample), self.batch):
            seen += len(batch)
            for norm in norms:
                norm.train().momentum = len(batch) / seen  # a plain mean, in which the source's values have no part
            encoder(self.problem.target.read(batch))
        encoder.eval()

    def sample_logits(self) -> Tensor:
        problem = self.problem
        return evaluate(problem.for_sample(self.network), problem.target.read, problem.sample)


class SelfTraining(Method):
    """The last stage and the head learn the teacher's labels, and rehearse the source's if there is one."""

    trains = True

    def __init__(self, problem: Problem, epochs: int, batch: int) -> None:
        super().__init__(problem)
        self.epochs = 0 if problem.teacher_keeps else epochs
        self.target_batch = batch // 2
        self.source_batch = math.ceil(batch / 8) if problem.source.count else 0
        self.steps = math.ceil(max(len(problem.target.labels), LEAST_DRAWS) / self.target_batch)
        weights = unfrozen([*self.stages.last_stage, *self.stages.head.parameters()])
        self.optimizer = torch.optim.Adam(weights, RATE, fused=True)
        self.schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1, 0, epochs * self.steps)
        self.parts |= {"optimizer": self.optimizer, "schedule": self.schedule}

    def train_epoch(self) -> None:
        for _ in range(self.steps):
            x, labels = self.draw(self.problem.target, self.target_batch)
            if self.source_batch:
                x_source, source_labels = self.draw(self.problem.source, self.source_batch)
                x, labels = torch.cat([x, x_source]), torch.cat([labels, source_labels])
            logits = self.stages.head(self.features(x))
            self.descend(self.optimizer, F.cross_entropy(logits, labels.to(x.device), label_smoothing=SMOOTHING))
            self.schedule.step()

    def draw(self, images: Images, count: int) -> tuple[Tensor, Tensor]:
        """Random views of labelled images, and their labels, with about as many of each class."""
        chances = 1 / (images.labels.bincount() + FEW)[images.labels]
        drawn = torch.multinomial(chances, count, replacement=True)
        return self.problem.view(images, drawn.numpy()), images.labels[drawn]
