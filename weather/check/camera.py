"""What does another camera cost? Each change is made to the picture that the model sees, from 0 to 1."""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from weather.check.evidence import Evidence, Outcome, Picture, level_status, lowest, skipped
from weather.check.words import points
from weather.data.labels import involves_time
from weather.masking import blurred
from weather.records.check import Check, Figure
from weather.stats import paired_difference, share

MAX_IMAGES = 400
WEAK_COST = 0.1

Change = Callable[[Tensor], Tensor]  # of a picture [1, 3, H, W] on the CPU


def _gains(red: float, green: float, blue: float) -> Change:
    return lambda rgb: rgb * torch.tensor([red, green, blue])[:, None, None]


def _noise(rgb: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(int((255 * rgb).round().sum()))  # each image gets its own
    return rgb + 8 / 255 * torch.randn(rgb.shape, generator=generator)


def _jpeg(rgb: Tensor) -> Tensor:
    file = io.BytesIO()
    Image.fromarray((255 * rgb[0].permute(1, 2, 0)).round().byte().numpy()).save(file, "JPEG", quality=50)
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)[None] / 255


def _crop(rgb: Tensor) -> Tensor:
    height, width = rgb.shape[2:]
    top, left = round(0.05 * height), round(0.05 * width)
    return F.interpolate(rgb[:, :, top : height - top, left : width - left], (height, width), mode="bicubic")


# These would turn noon into dusk, or dusk into night.
LIGHT: dict[str, Change] = {
    "0.4 times the exposure": _gains(0.4, 0.4, 0.4),
    "1.6 times the exposure": _gains(1.6, 1.6, 1.6),
    "a warm white balance": _gains(1.06, 1, 0.94),
    "a cool white balance": _gains(0.94, 1, 1.06),
}
DETAIL: dict[str, Change] = {
    "noise": _noise,
    "blur": partial(blurred, cells=112),  # a sigma of one pixel at 224
    "JPEG compression": _jpeg,
    "a crop to 90%": _crop,
}


def check_camera(evidence: Evidence, beats_chance: bool) -> Outcome:
    trial, inputs = evidence.trial, evidence.trial.model.inputs
    rows = np.arange(len(evidence.indices))[:MAX_IMAGES]  # in digest order, so a fair sample
    images, labels, groups, hits = (
        evidence.indices[rows],
        evidence.labels[rows],
        evidence.groups[rows],
        evidence.hits[rows],
    )

    def changed(change: Change, image: int) -> Tensor:
        x = trial.input(image)
        return inputs.from_picture(change(inputs.to_picture(x).float().cpu()).clamp(0, 1).to(x))

    first = trial.input(images[0])
    if not (changed(lambda rgb: rgb, images[0]) - first).abs().mean() <= 0.02 * first.std():
        return skipped(
            "camera", "Its preprocessing does more than scale the colours, so they cannot be changed under it."
        )

    changes = DETAIL if involves_time(evidence.classes) else LIGHT | DETAIL
    hits_under = {}
    for name, change in changes.items():
        logits = trial.logits("camera", images, partial(changed, change), [name, images])
        hits_under[name] = logits.argmax(axis=1) == labels
    worst = min(changes, key=lambda name: hits_under[name].mean())
    cost, lost = paired_difference(hits, hits_under[worst], groups), hits & ~hits_under[worst]
    is_weak = cost.is_above(0) and (cost.mean or 0) >= WEAK_COST

    summary = f"Accuracy stays at {hits.mean():.0%} or above under all {len(changes)} changes of camera"
    pictures = []
    if (cost.mean or 0) > 0:
        payer = max(np.unique(labels), key=lambda label: lost[labels == label].mean())
        before, after = hits[labels == payer].mean(), hits_under[worst][labels == payer].mean()
        summary = (
            f"The costliest change of camera is {worst}: accuracy falls from {hits.mean():.0%} to "
            f"{hits_under[worst].mean():.0%}, by {points(cost)}, and that of {evidence.classes[payer]} from "
            f"{before:.0%} to {after:.0%}"
        )
        shown = images[np.flatnonzero(lost & (labels == payer))[0]]
        for name, change in {"as it is": lambda rgb: rgb, **changes}.items():
            heading = f"An image of {evidence.classes[payer]} that is lost under {worst}"
            pictures.append(Picture(heading, name, trial.picture(changed(change, shown))))
    if changes is DETAIL:
        summary += "; exposure and white balance were left out, as they would alter the time of day"

    figures = [
        Figure(name=name, estimate=share(under, groups), reference=hits.mean()) for name, under in hits_under.items()
    ]
    check = Check(
        name="camera",
        status=level_status(beats_chance and (cost.mean or 0) < WEAK_COST),
        summary=f"{summary}.",
        weak=is_weak,
        axis="accuracy, against that of the unchanged images",
        figures=figures,
        measures={"camera": lowest([figure.estimate for figure in figures])},
    )
    return Outcome(check, pictures)
