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
    def uses_bfloat16(self) -> bool:
        return self.accelerated and self.device.type == "cpu" and has_native_bfloat16()

    def mixed_dtype(self, network: nn.Module | None = None) -> torch.dtype | None:
        """The lower precision in which this network trains and validates, as in the first paper, if there is one."""
        if self.device.type == "cuda":
            return torch.float16
        if self.uses_bfloat16 and not (network is not None and _suffers_in_bfloat16(network)):
            return torch.bfloat16
        return None

    def training_precision(self, network: nn.Module | None = None) -> str:
        dtype = self.mixed_dtype(network)
        return f"mixed {str(dtype).removeprefix('torch.')}" if dtype else EXACT_PRECISION

    def autocast(self, network: nn.Module) -> torch.autocast:
        dtype = self.mixed_dtype(network)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def gradient_scaler(self) -> torch.amp.GradScaler:
        """Only float16 has so few exponents that small gradients vanish."""
        return torch.amp.GradScaler(enabled=self.device.type == "cuda")

    def training_step(self, network: nn.Module) -> AbstractContextManager:
        """Holds the forward passes of one step."""
        if self.mixed_dtype(network):
            return self.autocast(network)
        return fast_training(network) if self.accelerated else nullcontext()

    def frozen(self, network: nn.Module) -> nn.Module:
        """Move the network to the device, and give one that computes the same, for inference and input gradients."""
        network.to(self.device)
        return accelerate(network) if self.accelerated else network


def has_native_bfloat16() -> bool:
    """Other CPUs emulate it, which is far slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _suffers_in_bfloat16(network: nn.Module) -> bool:
    """On a CPU, depthwise convolutions such as EfficientNet's train more slowly in it."""
    return any(isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1 for layer in network.modules())


def choose_runtime(device: str = "auto", accelerated: bool = True) -> Runtime:
    runtime = Runtime(_device(device), accelerated)
    logger.info(
        "Device: %s. Training uses %s; testing and explaining use %s.",
        runtime.device,
        runtime.training_precision() + (" where that is quicker" if runtime.uses_bfloat16 else ""),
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
