"""Where and how a model runs."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from weather.accelerate import accelerate
from weather.accelerate.training import fast_training
from weather.errors import InputError
from weather.runs import ranks

EXACT_PRECISION = "float32"  # of testing and explaining, with TF32 off

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    accelerated: bool = True  # if not, everything runs on plain PyTorch

    @property
    def mixed_precision(self) -> bool:
        """Whether training and its validation use it, as in the first paper."""
        return self.device.type == "cuda"

    @property
    def training_precision(self) -> str:
        return "mixed float16" if self.mixed_precision else EXACT_PRECISION

    def frozen(self, network: nn.Module) -> nn.Module:
        """Move the network to the device, and give one that computes the same, for inference and input gradients."""
        network.to(self.device)
        return accelerate(network) if self.accelerated else network

    def training_step(self, network: nn.Module) -> AbstractContextManager:
        """Holds the forward passes of one step."""
        return fast_training(network) if self.accelerated else nullcontext()


def choose_runtime(device: str = "auto", accelerated: bool = True) -> Runtime:
    runtime = Runtime(_device(device), accelerated)
    logger.info(
        "Device: %s. Training uses %s; testing and explaining use %s.",
        runtime.device,
        runtime.training_precision,
        EXACT_PRECISION,
    )
    return runtime


def _device(name: str) -> torch.device:
    """`auto` is this rank's CUDA GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise InputError(f"--device {name}: choose auto, cpu, mps, cuda or cuda:N.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps: PyTorch finds no Apple GPU on this machine.")
    if kind != "cuda":
        return torch.device(kind)
    device = torch.device("cuda", int(index) if index else ranks.local_rank())
    if device.index >= torch.cuda.device_count():
        raise InputError(f"--device {name}: there is no {device}; this machine has {torch.cuda.device_count()} GPUs.")
    torch.cuda.set_device(device)
    return device
