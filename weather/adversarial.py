"""The discriminator and losses of weather-aware ADDA. This file works when copied alone.

With features z = M(x) and predictions p = softmax(C(z)), a discriminator D([z, p]) learns to tell source from target,
and the target encoder M_t learns to pass for the source. The source encoder and the classifier C stay frozen.
Every loss is given for each image, so that the caller can weight or gate it before averaging.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SOURCE, TARGET = 0.9, 0.1  # smoothed domain labels


class ConditionedDiscriminator(nn.Module):
    """(features + classes) -> 1024 -> 512 -> 1. With `classes=0` it ignores p, and is plain ADDA's."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.layers = nn.Sequential(
            nn.Linear(features + classes, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 1)
        )

    def forward(self, z: Tensor, p: Tensor) -> Tensor:
        """Features [N, features] and predictions [N, classes] -> the logit [N] that they are the source's."""
        return self.layers(torch.cat([z, p], dim=1) if self.classes else z).squeeze(1)


def domain_loss(logits: Tensor, domain: float) -> Tensor:
    """-d log D - (1 - d) log(1 - D), where D = sigmoid(logits) and d is the domain label: [N].

    The discriminator minimises it with each image's own domain.
    """
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, domain), reduction="none")


def encoder_loss(target_logits: Tensor) -> Tensor:
    """The inverted-label loss, under which target images should pass for the source's: [N]."""
    return domain_loss(target_logits, SOURCE)


def entropy(class_logits: Tensor) -> Tensor:
    """-sum_c p_c log p_c: [N]."""
    return -(class_logits.softmax(dim=1) * class_logits.log_softmax(dim=1)).sum(dim=1)


def consistency(weak_logits: Tensor, strong_logits: Tensor) -> Tensor:
    """KL(p_weak || p_strong) between two views of each image, the weak one held fixed: [N]."""
    weak, strong = weak_logits.detach().log_softmax(dim=1), strong_logits.log_softmax(dim=1)
    return (weak.exp() * (weak - strong)).sum(dim=1)


def confident(class_logits: Tensor, threshold: float = 0.8) -> Tensor:
    """Which images the encoder's terms apply to: [N]."""
    return class_logits.detach().softmax(dim=1).amax(dim=1) >= threshold
