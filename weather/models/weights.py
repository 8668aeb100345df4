"""Where training starts: ImageNet weights from the Hugging Face hub or a file, or random ones."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torchvision import models

from weather.config import BACKBONES
from weather.errors import InputError
from weather.models.architectures import build, head_name
from weather.models.states import State, check_keys, read_state, state_digest

FIRST_PAPER = {
    "resnet18": "timm/resnet18.tv_in1k",
    "resnet50": "timm/resnet50.tv2_in1k",
    "densenet121": "timm/densenet121.tv_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
    "vgg16_bn": "timm/vgg16_bn.tv_in1k",
}
SECOND_PAPER = FIRST_PAPER | {"resnet50": "timm/resnet50.tv_in1k"}


@dataclass(frozen=True)
class PretrainedWeights:
    """Where a backbone's training starts. The state is empty for a random start."""

    arch: str
    source: str
    state: State
    digest: str

    def conditions(self) -> dict[str, object]:
        return {f"{self.arch} weights": self.digest}

    def new_model(self, classes: int, head: str, seed: int) -> nn.Module:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            model = build(self.arch, classes, head)
            # torchvision draws this head from ±1/sqrt(classes), which for a few classes is far too large.
            if head == "linear" and isinstance(model, models.EfficientNet):
                model.classifier[-1].reset_parameters()
        model.load_state_dict(self.state, strict=False)
        return model


def pretrained(
    archs: Sequence[str], choices: Sequence[str], defaults: Mapping[str, str] = FIRST_PAPER
) -> list[PretrainedWeights]:
    """The start of each backbone, from `--weights [ARCH=]HUB_ID|FILE|none`."""
    chosen = {}
    for choice in choices:
        arch, source = choice.split("=", 1) if "=" in choice and not Path(choice).exists() else ("", choice)
        if arch and arch not in BACKBONES:
            raise InputError(f"--weights {choice}: {arch!r} is not one of {', '.join(BACKBONES)}.")
        chosen[arch] = source
    return [_start(arch, chosen.get(arch) or chosen.get("") or defaults[arch]) for arch in archs]


def _start(arch: str, source: str) -> PretrainedWeights:
    if source.lower() == "none":
        return PretrainedWeights(arch, "none", {}, "none")
    with torch.device("meta"):
        model = build(arch, 1000)
    wanted = {key: value for key, value in model.state_dict().items() if not key.startswith(f"{head_name(model)}.")}
    state = read_state(Path(source) if Path(source).is_file() else _download(arch, source))
    if "conv_stem.weight" in state:
        state = {_torchvision_efficientnet(key): value for key, value in state.items()}
    heads = ("fc.", "classifier.", "head.", "pre_logits.")  # torchvision's and timm's
    state = {key: value for key, value in state.items() if not key.startswith(heads)}
    check_keys(wanted, state, f"--weights {source} does not fit {arch}")
    return PretrainedWeights(arch, source, state, state_digest(state))


def _download(arch: str, hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    remedy = f"Give --weights {arch}=HUB_ID, --weights {arch}=FILE, or --weights none for a random start."
    if not re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", hub_id) or hub_id.endswith((".pt", ".pth", ".safetensors")):
        raise InputError(f"--weights {hub_id} is neither a file nor a hub id such as {FIRST_PAPER[arch]}. {remedy}")
    try:
        return Path(hf_hub_download(hub_id, "model.safetensors"))
    except Exception as error:  # the hub's client raises its HTTP library's errors beside its own
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(f"Could not download the {arch} weights {hub_id} ({cause})\n{remedy}") from error


def _torchvision_efficientnet(key: str) -> str:
    """torchvision's name for a tensor of timm's EfficientNet-B0."""
    outer = {"conv_stem": "features.0.0", "bn1": "features.0.1", "conv_head": "features.8.0", "bn2": "features.8.1"}
    module, tensor = key.rsplit(".", 1)
    block = re.fullmatch(r"blocks\.(\d)\.(\d+)\.(.+)", module)
    if not block:
        return f"{outer.get(module, module)}.{tensor}"
    squeeze = ["se.conv_reduce", "se.conv_expand"]
    if block[1] == "0":  # the first stage does not expand
        steps = [["conv_dw", "bn1"], squeeze, ["conv_pw", "bn2"]]
    else:
        steps = [["conv_pw", "bn1"], ["conv_dw", "bn2"], squeeze, ["conv_pwl", "bn3"]]
    inner = {
        name: f"{i}.fc{j + 1}" if step is squeeze else f"{i}.{j}"
        for i, step in enumerate(steps)
        for j, name in enumerate(step)
    }
    return f"features.{int(block[1]) + 1}.{block[2]}.block.{inner.get(block[3], block[3])}.{tensor}"
