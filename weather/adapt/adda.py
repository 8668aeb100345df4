"""The second paper's method: ADDA, and with its three switches WA-ADDA. Each loss is in adversarial.py."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from weather import adversarial
from weather.adapt.problem import Method, NewMethod, Problem, shuffled, unfrozen
from weather.config import ADVERSARIAL, AdaptConfig, Switches
from weather.stats import class_weights


def adversarial_methods(config: AdaptConfig) -> dict[str, NewMethod]:
    return {name: partial(Adda, config, switches) for name, switches in ADVERSARIAL.items()}


class Adda(Method):
    """The encoder's last stage learns to fool a discriminator. Batch norm and the classifier stay frozen."""

    trains = True

    def __init__(self, config: AdaptConfig, switches: Switches, problem: Problem, target_weights: Tensor) -> None:
        super().__init__(problem)
        self.config, self.switches, self.epochs = config, switches, config.adapt_epochs
        labels = problem.source.labels
        self.source_weights = torch.from_numpy(class_weights(labels.numpy()))[labels]
        self.target_weights = target_weights
        classes = int(labels.max()) + 1 if switches.conditioning else 0
        self.discriminator = adversarial.ConditionedDiscriminator(problem.source_views.shape[-1], classes)
        self.discriminator.to(problem.device)
        adam = partial(torch.optim.Adam, lr=config.adapt_rate, betas=(config.adapt_momentum, 0.999), fused=True)
        self.discriminator_optimizer = adam(self.discriminator.parameters())
        self.encoder_optimizer = adam(unfrozen(self.stages.last_stage))
        self.parts["discriminator"] = self.discriminator
        self.parts["discriminator optimizer"] = self.discriminator_optimizer
        self.parts["encoder optimizer"] = self.encoder_optimizer

    def train_epoch(self) -> None:
        for batch in shuffled(self.problem.target.count, self.config.batch):
            self.step(batch)

    def step(self, batch: np.ndarray) -> None:
        z = self.encode(batch)
        logits, weights = self.stages.head(z), self.target_weights[batch].to(z.device)
        for _ in range(self.config.discriminator_steps):
            self.descend(self.discriminator_optimizer, self.discriminator_loss(z.detach(), logits, weights))
        gate = adversarial.confident(logits, self.config.confidence)
        if gate.any():
            losses = self.encoder_losses(batch[gate.cpu().numpy()], z[gate], logits[gate])
            self.descend(self.encoder_optimizer, (weights[gate] * losses).mean())

    def discriminator_loss(self, z: Tensor, logits: Tensor, weights: Tensor) -> Tensor:
        """Tell these target features from as many of the frozen source encoder's."""
        views = self.problem.source_views
        view, drawn = (torch.randint(count, (len(z),)) for count in views.shape[:2])
        z_source, source_weights = views[view, drawn].to(z.device), self.source_weights[drawn].to(z.device)
        on_source = adversarial.domain_loss(self.judge(z_source, self.stages.head(z_source)), adversarial.SOURCE)
        on_target = adversarial.domain_loss(self.judge(z, logits), adversarial.TARGET)
        return (source_weights * on_source + weights * on_target).mean()

    def encoder_losses(self, batch: np.ndarray, z: Tensor, logits: Tensor) -> Tensor:
        """For each target image: pass for the source's; in WA-ADDA also be sure, and agree with a stronger view."""
        losses = self.config.adversarial_weight * adversarial.encoder_loss(self.judge(z, logits))
        if self.switches.entropy:
            losses = losses + self.config.entropy_weight * adversarial.entropy(logits)
        if self.switches.consistency:
            strong_logits = self.stages.head(self.encode(batch, strong=True))
            losses = losses + self.config.consistency_weight * adversarial.consistency(logits, strong_logits)
        return losses

    def encode(self, batch: np.ndarray, strong: bool = False) -> Tensor:
        """z = M_t(x), for a random view of each target image."""
        return self.features(self.problem.view(self.problem.target, batch, strong))

    def judge(self, z: Tensor, logits: Tensor) -> Tensor:
        """D([z, p]). The prediction is a condition, not a way to fool D: no gradient flows through it."""
        condition = logits.softmax(dim=1) if self.config.condition_on == "probabilities" else logits
        return self.discriminator(z, condition.detach())
