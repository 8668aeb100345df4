"""Epochs of WA-ADDA, with a score on the target after each, against a plain loop over both encoders."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Row
from benchmarks.inputs import CLASSES, DEVICE, RUNTIME, close, network
from weather import adversarial, demo
from weather.adapt.adda import adversarial_methods
from weather.adapt.loop import run_method
from weather.adapt.problem import Images, Problem, shuffled
from weather.adapt.stages import Stages, split_backbone
from weather.config import AdaptConfig, Preprocessing
from weather.models.preprocessing import Standard, reader

SIZE, COUNT = 128, 2048 if DEVICE.type == "cuda" else 256
SETTINGS = AdaptConfig(adapt_epochs=4)
WA_ADDA = adversarial_methods(SETTINGS)["wa-adda"]


def plain_loop(problem: Problem, epochs: int) -> nn.Module:
    models = [copy.deepcopy(problem.network).requires_grad_(False).to(memory_format=torch.channels_last) for _ in "st"]
    source, target = (problem.split(model) for model in models)
    judge = adversarial.ConditionedDiscriminator(512, len(CLASSES)).to(DEVICE)
    trained = (judge, target.tail.requires_grad_())
    betas = (SETTINGS.adapt_momentum, 0.999)
    optimizers = [torch.optim.Adam(part.parameters(), SETTINGS.adapt_rate, betas, fused=True) for part in trained]

    def encode(stages: Stages, x: Tensor) -> Tensor:
        with problem.runtime.autocast(problem.network):
            return stages.encoder(x).float()

    def descend(optimizer: torch.optim.Optimizer, losses: Tensor) -> None:
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()

    for _ in range(epochs):
        for batch in shuffled(problem.target.count, SETTINGS.batch):
            z_source = encode(source, problem.view(problem.source, batch))
            z = encode(target, problem.view(problem.target, batch))
            logits = target.head(z)
            p_source, p = source.head(z_source).softmax(dim=1), logits.softmax(dim=1).detach()
            for _ in range(SETTINGS.discriminator_steps):
                on_source = adversarial.domain_loss(judge(z_source, p_source), adversarial.SOURCE)
                descend(optimizers[0], on_source + adversarial.domain_loss(judge(z.detach(), p), adversarial.TARGET))
            strong = target.head(encode(target, problem.view(problem.target, batch, strong=True)))
            losses = SETTINGS.adversarial_weight * adversarial.encoder_loss(judge(z, p))
            losses += SETTINGS.entropy_weight * adversarial.entropy(logits)
            descend(optimizers[1], losses + SETTINGS.consistency_weight * adversarial.consistency(logits, strong))
        with torch.no_grad():
            for part in np.split(problem.target.everyone, range(32, problem.target.count, 32)):
                models[1](problem.target.read(part)).argmax(dim=1)
    return models[1]


class FixedViews(Problem):
    def view(self, images: Images, indices: np.ndarray, strong: bool = False) -> Tensor:
        return images.read(indices) / (2 if strong else 1)


def take_the_same_step(problem: Problem) -> bool:
    """The two draw other views and source images, so their updates are compared with fixed views of one."""
    labels = torch.arange(len(CLASSES)).repeat(SETTINGS.batch)
    one_image = Images(lambda indices: problem.source.read(0 * indices), len(labels), labels)
    one_batch = replace(problem.target, count=SETTINGS.batch)
    exact = replace(RUNTIME, accelerated=False)  # Adam's first step is the gradient's sign, which bfloat16 flips
    fixed = FixedViews(**vars(replace(problem, source=one_image, target=one_batch, runtime=exact)))
    torch.manual_seed(0)
    ours = WA_ADDA(fixed, torch.ones(SETTINGS.batch))
    ours.train_epoch()
    torch.manual_seed(0)
    before, *after = (model.layer4[1].conv1.weight for model in (problem.network, ours.network, plain_loop(fixed, 1)))
    return close(after[0] - before, after[1] - before, 0.1)


def rows() -> Iterator[Row]:
    source, target = np.split(np.array([demo.render(frame, SIZE, SIZE)[0] for frame in demo.domains(COUNT)]), 2)
    model, steps, labels = network("resnet18", "mlp"), Preprocessing(SIZE), torch.arange(COUNT) % len(CLASSES)
    domains = (Images(reader(pixels, steps, DEVICE), COUNT, labels) for pixels in (source, target))
    split, inputs = partial(split_backbone, arch="resnet18"), Standard(steps, DEVICE, torch.float32)
    problem = Problem(model, split, inputs, RUNTIME, *domains, may_jitter=True, sample=np.arange(COUNT))
    yield Row(
        f"Four WA-ADDA epochs, resnet18, {SIZE} px, {COUNT} images",
        f"Plain loop over both encoders, {RUNTIME.training_precision()}",
        lambda: run_method(WA_ADDA, replace(problem), seed=0),
        lambda: plain_loop(problem, SETTINGS.adapt_epochs),
        lambda *_: take_the_same_step(problem),
        1,
    )
