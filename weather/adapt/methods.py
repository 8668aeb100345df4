"""One epoch of each adaptation method. Each works on its own copy of the source model, in eval mode."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from weather import adversarial
from weather.accelerate import accelerate
from weather.accelerate.training import fast_training
from weather.adapt.problem import Problem
from weather.adapt.stages import split_stages
from weather.adapt.teacher import balanced
from weather.config import ADVERSARIAL, Adaptation, Switches
from weather.models.training import class_weights

# With Adam's usual momentum and one step each, the encoder outruns the discriminator: the features' norm explodes,
# and the model collapses within an epoch.
BETAS, DISCRIMINATOR_STEPS = (0.0, 0.999), 5
HEAD_STEPS, HEAD_RATE = 50, 1e-3  # of self-training, in each epoch


class Method:
    """The unadapted model, and what the others have in common."""

    epochs = 0

    def __init__(self, problem: Problem, settings: Adaptation) -> None:
        self.problem, self.settings = problem, settings
        self.model = copy.deepcopy(problem.model).eval().requires_grad_(False)
        self.stages = split_stages(self.model, problem.arch)
        self.parts: dict[str, Any] = {"model": self.model}  # what a resumed run needs

    def train_epoch(self) -> None:
        """The unadapted model has no epochs."""

    def target_logits(self) -> Tensor:
        """As long as the encoder is the source's, its saved features serve."""
        return self.stages.head(self.problem.target_features.to(self.problem.device)).cpu()


class Adversarial(Method):
    """ADDA, and with its switches WA-ADDA: the tail learns to fool a discriminator. Batch norm stays in eval mode."""

    def __init__(self, problem: Problem, settings: Adaptation, switches: Switches, target_weights: Tensor) -> None:
        super().__init__(problem, settings)
        self.epochs, self.switches, self.target_weights = settings.adapt_epochs, switches, target_weights
        self.source_weights = class_weights(problem.source_labels.numpy())[problem.source_labels]
        classes = int(problem.source_labels.max()) + 1 if switches.conditioning else 0
        self.discriminator = adversarial.ConditionedDiscriminator(problem.source_features.shape[1], classes)
        self.stages.tail.requires_grad_(True).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizers = [
            torch.optim.Adam(part.parameters(), settings.adapt_rate, BETAS, fused=True)
            for part in (self.discriminator.to(problem.device), self.stages.tail)
        ]
        self.parts |= {
            "discriminator": self.discriminator,
            "its optimizer": self.optimizers[0],
            "optimizer": self.optimizers[1],
        }

    def train_epoch(self) -> None:
        for batch in self.problem.shuffled(self.settings.batch):
            with fast_training(self.stages.tail):
                self._step(batch)

    def _step(self, batch: np.ndarray) -> None:
        problem, settings, (_, tail, head) = self.problem, self.settings, self.stages
        z = tail(problem.through_trunk(problem.view(problem.target, batch)))
        logits, w = head(z), self.target_weights[batch].to(problem.device)
        for _ in range(DISCRIMINATOR_STEPS):
            self._train_discriminator(z.detach(), logits, w)

        gate = adversarial.confident(logits, settings.confidence)
        if not gate.any():
            return
        loss = settings.adversarial_weight * adversarial.encoder_loss(self._judge(z[gate], logits[gate]))
        if self.switches.entropy:
            loss = loss + settings.entropy_weight * adversarial.entropy(logits[gate])
        if self.switches.consistency:
            strong = problem.view(problem.target, batch[gate.cpu().numpy()], strong=True)
            strong_logits = head(tail(problem.through_trunk(strong)))
            loss = loss + settings.consistency_weight * adversarial.consistency(logits[gate], strong_logits)
        _descend(self.optimizers[1], (w[gate] * loss).mean())

    def _train_discriminator(self, z: Tensor, logits: Tensor, w: Tensor) -> None:
        views, device = self.problem.source_views, self.problem.device
        view, drawn = (torch.randint(count, (len(z),)) for count in views.shape[:2])
        z_source, w_source = views[view, drawn].to(device), self.source_weights[drawn].to(device)
        on_source = adversarial.domain_loss(self._judge(z_source, self.stages.head(z_source)), adversarial.SOURCE)
        on_target = adversarial.domain_loss(self._judge(z, logits), adversarial.TARGET)
        _descend(self.optimizers[0], (w_source * on_source + w * on_target).mean())

    def _judge(self, z: Tensor, logits: Tensor) -> Tensor:
        """The prediction is a condition, not a way to fool the discriminator: no gradient flows through it."""
        condition = logits.softmax(dim=1) if self.settings.condition_on == "probabilities" else logits
        return self.discriminator(z, condition.detach())

    def target_logits(self) -> Tensor:
        return self.problem.on_target(nn.Sequential(accelerate(self.stages.tail), self.stages.head), after_trunk=True)


class AdaBN(Method):
    """The encoder's batch-norm statistics, measured again on the target (Li et al., 2016). Nothing is trained."""

    epochs = 1

    def train_epoch(self) -> None:
        encoder = self.stages.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        norms = [layer for layer in encoder.modules() if isinstance(layer, nn.BatchNorm2d)]
        seen = 0
        for batch in self.problem.shuffled(self.settings.batch):
            seen += len(batch)
            for norm in norms:
                norm.train().momentum = len(batch) / seen  # a plain mean, in which the source's values have no part
            encoder(self.problem.plain(batch))
        encoder.eval()

    def target_logits(self) -> Tensor:
        return self.problem.on_target(accelerate(self.model))


class SelfTraining(Method):
    """The head, fitted again to the source's labels and the teacher's, with every class of each drawn equally."""

    def __init__(self, problem: Problem, settings: Adaptation) -> None:
        super().__init__(problem, settings)
        self.epochs = settings.adapt_epochs
        self.parts["optimizer"] = torch.optim.Adam(self.stages.head.requires_grad_(True).parameters(), HEAD_RATE)

    def train_epoch(self) -> None:
        problem = self.problem
        features = torch.cat([problem.source_features, problem.target_features]).to(problem.device)
        labels = torch.cat([problem.source_labels, problem.pseudo_labels]).to(problem.device)
        chances = torch.cat([balanced(problem.source_labels), balanced(problem.pseudo_labels)])
        for drawn in torch.multinomial(chances, HEAD_STEPS * 128, replacement=True).split(128):
            _descend(self.parts["optimizer"], F.cross_entropy(self.stages.head(features[drawn]), labels[drawn]))


def new_method(name: str, problem: Problem, settings: Adaptation, target_weights: Tensor) -> Method:
    if name in ADVERSARIAL:
        return Adversarial(problem, settings, ADVERSARIAL[name], target_weights)
    return {"source-only": Method, "adabn": AdaBN, "self-training": SelfTraining}[name](problem, settings)


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
