"""Epochs of WA-ADDA, with a score on the target after each, against a plain loop over both encoders."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Row
from benchmarks.inputs import CLASSES, DEVICE, close, network
from weather import adversarial, demo
from weather.adapt.adda import BETAS, DISCRIMINATOR_STEPS, adversarial_methods
from weather.adapt.loop import run_method
from weather.adapt.problem import Problem
from weather.adapt.stages import split_stages
from weather.config import AdaptConfig, Preprocessing
from weather.models.preprocessing import Images, normalise, reader, to_rgb
from weather.models.runtime import Runtime

SIZE, COUNT = 128, 2048 if DEVICE.type == "cuda" else 256
SETTINGS = AdaptConfig(adapt_epochs=8, confidence=0.0)  # every image passes the gate, which is our slowest case
WA_ADDA = adversarial_methods(SETTINGS)["wa-adda"]


def plain_loop(problem: Problem, epochs: int) -> nn.Module:
    models = [copy.deepcopy(problem.network).requires_grad_(False).to(memory_format=torch.channels_last) for _ in "st"]
    source, target = (split_stages(model, problem.arch) for model in models)
    judge = adversarial.ConditionedDiscriminator(512, len(CLASSES)).to(DEVICE)
    trained = (judge, target.tail.requires_grad_())
    optimizers = [torch.optim.Adam(part.parameters(), SETTINGS.adapt_rate, BETAS, fused=True) for part in trained]

    def descend(optimizer: torch.optim.Optimizer, losses: Tensor) -> None:
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()

    for _ in range(epochs):
        for batch in problem.shuffled(SETTINGS.batch):
            z_source = source.encoder(problem.view(problem.source, problem.source_indices[batch]))
            z = target.encoder(problem.view(problem.target, batch))
            logits = target.head(z)
            p_source, p = source.head(z_source).softmax(dim=1), logits.softmax(dim=1).detach()
            for _ in range(DISCRIMINATOR_STEPS):
                on_source = adversarial.domain_loss(judge(z_source, p_source), adversarial.SOURCE)
                descend(optimizers[0], on_source + adversarial.domain_loss(judge(z.detach(), p), adversarial.TARGET))
            strong = target.head(target.encoder(problem.view(problem.target, batch, strong=True)))
            losses = SETTINGS.adversarial_weight * adversarial.encoder_loss(judge(z, p))
            losses += SETTINGS.entropy_weight * adversarial.entropy(logits)
            descend(optimizers[1], losses + SETTINGS.consistency_weight * adversarial.consistency(logits, strong))
        with torch.no_grad():
            for part in np.split(problem.everyone, range(32, len(problem.everyone), 32)):
                models[1](problem.plain(part)).argmax(dim=1)
    return models[1]


class FixedViews(Problem):
    def view(self, images: Images, indices: np.ndarray, strong: bool = False) -> Tensor:
        return normalise(to_rgb(images[indices] // (2 if strong else 1), self.device), self.preprocessing)


def take_the_same_step(problem: Problem) -> bool:
    """The two draw other views and source images, so their updates are compared with fixed views of one."""
    labels = torch.arange(len(CLASSES)).repeat(SETTINGS.batch)
    one_batch = replace(problem, target_features=problem.target_features[: SETTINGS.batch])
    fixed = FixedViews(**vars(replace(one_batch, source_indices=0 * labels.numpy(), source_labels=labels)))
    torch.manual_seed(0)
    ours = WA_ADDA(fixed, torch.ones(SETTINGS.batch))
    ours.train_epoch()
    torch.manual_seed(0)
    before, *after = (model.layer4[1].conv1.weight for model in (problem.network, ours.network, plain_loop(fixed, 1)))
    return close(after[0] - before, after[1] - before, 0.1)


def rows() -> Iterator[Row]:
    source, target = np.split(np.array([demo.render(frame, SIZE, SIZE)[0] for frame in demo.domains(COUNT)]), 2)
    model, steps, labels = network("resnet18", "mlp"), Preprocessing(SIZE), torch.arange(COUNT) % len(CLASSES)
    with torch.no_grad():
        encoder = split_stages(model, "resnet18").encoder
        z_source, z_target = (encoder(reader(x, steps, DEVICE)(np.arange(COUNT))).cpu() for x in (source, target))
    problem = Problem(
        model,
        "resnet18",
        steps,
        Runtime(DEVICE),
        source,
        np.arange(COUNT),
        labels,
        z_source,
        target,
        z_target,
        labels,
        True,
    )
    yield Row(
        f"Eight WA-ADDA epochs, resnet18, {SIZE} px, {COUNT} images",
        "Plain loop over both encoders",
        2,
        lambda: run_method(WA_ADDA, replace(problem), seed=0),
        lambda: plain_loop(problem, SETTINGS.adapt_epochs),
        lambda *_: take_the_same_step(problem),
        1,
    )
