"""Predicting a folder, loading the checkpoint included, against a plain torchvision loop."""

import csv
import subprocess
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import torch

import weather
from benchmarks import plain_predict
from benchmarks.harness import Row, fastest
from benchmarks.inputs import CLASSES, close, image_folder, network, scratch
from weather.runs import ranks

JPEG, PNG = (640, 360, ".jpg"), (1920, 1080, ".png")


def prepare(arch: str, count: int, kind: tuple) -> tuple[Path, Path, tuple]:
    """The weights, the images, and the peer's best batch size, workers and layout."""
    weights, trial = scratch() / "model.pt", image_folder(min(count, 32 if arch == "resnet18" else 8), *kind)
    torch.save(network(arch).state_dict(), weights)
    loading = [(8, 0), (8, ranks.cores()), (16, ranks.cores())] if arch == "resnet18" else [(8, 0)]
    settings = [(*loader, layout) for loader, layout in product(loading, (0, 1))]
    best = fastest(settings, lambda setting: plain_predict.probabilities(weights, arch, len(CLASSES), trial, *setting))
    return weights, image_folder(count, *kind), best


def describe(arch: str, count: int, kind: tuple) -> str:
    return f"{arch}, {count:,} {kind[2][1:].upper()} of {kind[0]} x {kind[1]}"


def command_row(count: int) -> Row:
    weights, folder, best = prepare("resnet18", count, JPEG)

    def output(*arguments: object) -> str:
        return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True).stdout

    def same(ours: str, peer: str) -> bool:
        found = [float(row["probability"]) for row in csv.DictReader(ours.splitlines())]
        return close(np.array(found), np.array(peer.split(), dtype=float), 1e-4)

    return Row(
        f"`weather predict`, {describe('resnet18', count, JPEG)}",
        "torchvision script" + ", channels-last" * best[2],
        lambda: output("-m", "weather", "predict", weights, folder, "--arch", "resnet18", "--class-names", *CLASSES),
        lambda: output(plain_predict.__file__, weights, "resnet18", len(CLASSES), folder, *best),
        same,
        1 if count > 1 else 3,
        in_process=False,
    )


def library_row(arch: str, count: int, kind: tuple) -> Row:
    weights, folder, best = prepare(arch, count, kind)
    return Row(
        f"`load` and `predict`, {describe(arch, count, kind)}",
        "torchvision loop" + ", channels-last" * best[2],
        lambda: weather.load(weights, arch, CLASSES).predict(sorted(folder.glob("*/*"))),
        lambda: plain_predict.probabilities(weights, arch, len(CLASSES), folder, *best),
        lambda ours, peer: close(np.array([[*found.probabilities.values()] for found in ours]), peer, 1e-4),
        2 if count > 1 else 5,
    )


def rows() -> Iterator[Row]:
    yield command_row(2000)
    yield command_row(1)
    yield library_row("resnet18", 80, PNG)
    yield library_row("resnet18", 1, JPEG)
    yield library_row("resnet50", 32, JPEG)
    yield library_row("efficientnet_b0", 300, JPEG)
