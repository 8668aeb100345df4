"""Forward passes on a CPU against OpenVINO in float32, under the best of its hints and batch sizes."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import weather
from benchmarks.harness import Row, fastest
from benchmarks.inputs import close, network, one_input
from weather.models.inference import evaluate

IMAGES = 256


@cache
def openvino_and_core() -> tuple[ModuleType, Any]:
    """One core for the process: once several have been freed, the next signal crashes it."""
    os.environ["CI"] = "true"  # or importing OpenVINO sends usage statistics
    import openvino

    return openvino, openvino.Core()


def openvino_runner(model: nn.Module, x: Tensor, hint: str, batch: int) -> Callable[[np.ndarray], np.ndarray]:
    openvino, core = openvino_and_core()
    with warnings.catch_warnings(action="ignore"):  # of the TorchScript that it converts through
        converted = openvino.convert_model(model, example_input=x[:batch], input=[batch, *x.shape[1:]])
    settings = {"PERFORMANCE_HINT": hint, "INFERENCE_PRECISION_HINT": "f32"}
    queue = openvino.AsyncInferQueue(core.compile_model(converted, "CPU", settings))

    def run(images: np.ndarray) -> np.ndarray:
        outputs = {}
        queue.set_callback(lambda request, start: outputs.update({start: request.get_output_tensor().data.copy()}))
        for start in range(0, len(images), batch):
            queue.start_async(images[start : start + batch], start, share_inputs=True)
        queue.wait_all()
        return np.concatenate([outputs[start] for start in sorted(outputs)])

    return run


def forward_row(arch: str) -> Row:
    model = network(arch).cpu()
    x = one_input(224).cpu() * torch.linspace(0.5, 1, IMAGES).view(-1, 1, 1, 1)
    runners = {key: openvino_runner(model, x, *key) for key in product(("LATENCY", "THROUGHPUT"), (1, 4))}
    hint, batch = fastest(runners, lambda key: runners[key](x[:16].numpy()))
    fast, channels_last = weather.accelerate(model), x.contiguous(memory_format=torch.channels_last)

    def ours(count: int = IMAGES) -> Tensor:
        return evaluate(fast, lambda batch: channels_last[batch[0] : batch[-1] + 1], np.arange(count))

    ours(16)  # as the peer has been compiled
    name, peer = f"{IMAGES} forward passes, {arch}, 224 px", runners[hint, batch]
    peer_name = f"OpenVINO, {hint.lower()}, batch {batch}"
    return Row(name, peer_name, ours, lambda: peer(x.numpy()), lambda a, b: close(a, b, 1e-4), 5)


def rows() -> Iterator[Row]:
    for arch in ("resnet18", "resnet50", "densenet121", "efficientnet_b0"):
        yield forward_row(arch)
