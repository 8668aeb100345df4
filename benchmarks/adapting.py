"""Epochs of WA-ADDA, with a score on the target after each, against a plain loop over both encoders."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from benchmarks.harness import Row
from benchmarks.inputs import CLASSES, DEVICE, network
from weather import adversarial
from weather.data import demo
from weather.learn.adapt.loop import adapt
from weather.learn.adapt.problem import Problem
from weather.learn.adapt.stages import split_stages
from weather.learn.inputs import Preprocessing
from weather.settings import Adaptation

SIZE, COUNT = 128, 128
SETTINGS = Adaptation(adapt_epochs=8, confidence=0.0)  # every image passes the gate, which is our slowest case


def plain_loop(problem: Problem) -> np.ndarray:
    model = copy.deepcopy(problem.model).requires_grad_(False).to(memory_format=torch.channels_last)
    source, target = (split_stages(each, "resnet18") for each in (model, copy.deepcopy(model)))
    judge = adversarial.ConditionedDiscriminator(512, len(CLASSES)).to(DEVICE)
    optimizers = [
        torch.optim.Adam(part.parameters(), SETTINGS.adapt_rate) for part in (judge, target.tail.requires_grad_())
    ]
    predictions = []
    for _ in range(SETTINGS.adapt_epochs):
        for batch in problem.shuffled(SETTINGS.batch):
            z_source, z = (
                source.encoder(problem.view(problem.source, batch)),
                target.encoder(problem.view(problem.target, batch)),
            )
            logits, strong = (
                target.head(z),
                target.head(target.encoder(problem.view(problem.target, batch, strong=True))),
            )
            p_source, p = source.head(z_source).softmax(dim=1), logits.softmax(dim=1).detach()
            optimizers[0].zero_grad()
            on_source = adversarial.domain_loss(judge(z_source, p_source), adversarial.SOURCE)
            (on_source + adversarial.domain_loss(judge(z.detach(), p), adversarial.TARGET)).mean().backward()
            optimizers[0].step()
            optimizers[1].zero_grad()
            regularisers = SETTINGS.entropy_weight * adversarial.entropy(logits)
            regularisers += SETTINGS.consistency_weight * adversarial.consistency(logits, strong)
            (0.2 * adversarial.encoder_loss(judge(z, p)) + regularisers).mean().backward()
            optimizers[1].step()
        with torch.no_grad():
            parts = np.array_split(problem.everyone, COUNT // 16)
            predictions.append(
                torch.cat([target.head(target.encoder(problem.plain(i))).argmax(dim=1) for i in parts]).cpu()
            )
    return torch.stack(predictions).numpy()


def rows() -> Iterator[Row]:
    source, target = np.split(np.array([demo.render(frame, SIZE, SIZE)[0] for frame in demo.domains(COUNT)]), 2)
    model, steps, labels = network("resnet18", "mlp"), Preprocessing(SIZE), torch.arange(COUNT) % len(CLASSES)
    with torch.no_grad():
        z_source, z_target = (split_stages(model, "resnet18").encoder(steps(x, DEVICE)).cpu() for x in (source, target))
    problem = Problem(
        model, "resnet18", steps, DEVICE, source, np.arange(COUNT), labels, z_source, target, z_target, labels, True
    )
    yield Row(
        f"Eight WA-ADDA epochs, resnet18, {SIZE} px, {COUNT} images",
        "Plain loop over both encoders",
        2,
        lambda: adapt("wa-adda", replace(problem), SETTINGS, seed=0).predictions[1:],
        lambda: plain_loop(problem),
        lambda ours, peer: (ours[0] == peer[0]).mean() > 0.8,  # the two draw other views, and then drift apart
        1,
    )
