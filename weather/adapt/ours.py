"""The methods that `auto` chooses among. They are not the paper's."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weather.adapt.problem import Method, NewMethod, Problem, descend
from weather.adapt.teacher import balanced
from weather.config import AdaptConfig
from weather.models.inference import evaluate

HEAD_STEPS, HEAD_BATCH, HEAD_RATE = 50, 128, 1e-3  # of self-training, in each epoch


def our_methods(config: AdaptConfig) -> dict[str, NewMethod]:
    return {
        "adabn": lambda problem, _weights: AdaBN(problem, config.batch),
        "self-training": lambda problem, _weights: SelfTraining(problem, config.adapt_epochs),
    }


class AdaBN(Method):
    """The encoder's batch-norm statistics, measured again on the target (Li et al., 2016). Nothing is trained."""

    epochs = 1

    def __init__(self, problem: Problem, batch: int) -> None:
        super().__init__(problem)
        self.batch = batch

    def train_epoch(self) -> None:
        encoder = self.stages.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        norms = [layer for layer in encoder.modules() if isinstance(layer, nn.BatchNorm2d)]
        seen = 0
        for batch in self.problem.shuffled(self.batch):
            seen += len(batch)
            for norm in norms:
                norm.train().momentum = len(batch) / seen  # a plain mean, in which the source's values have no part
            encoder(self.problem.plain(batch))
        encoder.eval()

    def target_logits(self) -> Tensor:
        return evaluate(self.problem.runtime.frozen(self.network), self.problem.plain, self.problem.everyone)


class SelfTraining(Method):
    """The head, fitted again to the source's labels and the teacher's, with every class of each drawn equally."""

    def __init__(self, problem: Problem, epochs: int) -> None:
        super().__init__(problem)
        self.epochs = epochs
        self.optimizer = torch.optim.Adam(self.stages.head.requires_grad_(True).parameters(), HEAD_RATE)
        self.parts["optimizer"] = self.optimizer

    def train_epoch(self) -> None:
        problem = self.problem
        features = torch.cat([problem.source_features, problem.target_features]).to(problem.device)
        labels = torch.cat([problem.source_labels, problem.pseudo_labels]).to(problem.device)
        chances = torch.cat([balanced(problem.source_labels), balanced(problem.pseudo_labels)])
        for drawn in torch.multinomial(chances, HEAD_STEPS * HEAD_BATCH, replacement=True).split(HEAD_BATCH):
            descend(self.optimizer, F.cross_entropy(self.stages.head(features[drawn]), labels[drawn]))
