"""Weights from files and from the Hugging Face hub. Loading never runs code from a file."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from weather.errors import InputError
from weather.learn.models import build, head_name
from weather.settings import BACKBONES

State = dict[str, Tensor]

FIRST_PAPER = {
    "resnet18": "timm/resnet18.tv_in1k",
    "resnet50": "timm/resnet50.tv2_in1k",
    "densenet121": "timm/densenet121.tv_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
    "vgg16_bn": "timm/vgg16_bn.tv_in1k",
}
SECOND_PAPER = FIRST_PAPER | {"resnet50": "timm/resnet50.tv_in1k"}


@dataclass(frozen=True)
class Start:
    """Where a backbone's training starts. The state is empty for a random start."""

    arch: str
    source: str
    state: State
    digest: str

    def new_model(self, classes: int, head: str, seed: int) -> nn.Module:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            model = build(self.arch, classes, head)
        model.load_state_dict(self.state, strict=False)
        return model


def pretrained(archs: Sequence[str], choices: Sequence[str], defaults: Mapping[str, str] = FIRST_PAPER) -> list[Start]:
    """The start of each backbone, from `--weights [ARCH=]HUB_ID|FILE|none`."""
    chosen = {}
    for choice in choices:
        arch, source = choice.split("=", 1) if "=" in choice and not Path(choice).exists() else ("", choice)
        if arch and arch not in BACKBONES:
            raise InputError(f"--weights {choice}: {arch!r} is not one of {', '.join(BACKBONES)}.")
        chosen[arch] = source
    return [_start(arch, chosen.get(arch) or chosen.get("") or defaults[arch]) for arch in archs]


def _start(arch: str, source: str) -> Start:
    if source.lower() == "none":
        return Start(arch, "none", {}, "none")
    with torch.device("meta"):
        model = build(arch, 1000)
    wanted = {key: value for key, value in model.state_dict().items() if not key.startswith(f"{head_name(model)}.")}
    state = read_state(Path(source) if Path(source).is_file() else _download(arch, source))
    if "conv_stem.weight" in state:
        state = {_torchvision_efficientnet(key): value for key, value in state.items()}
    state = {key: value for key, value in state.items() if not key.startswith(("fc.", "classifier.", *_TIMM_HEADS))}
    _check_keys(wanted, state, f"--weights {source} does not fit {arch}")
    return Start(arch, source, state, state_digest(state))


_TIMM_HEADS = ("head.", "pre_logits.")


def _download(arch: str, hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    remedy = f"Give --weights {arch}=HUB_ID, --weights {arch}=FILE, or --weights none for a random start."
    if not re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", hub_id) or hub_id.endswith((".pt", ".pth", ".safetensors")):
        raise InputError(f"--weights {hub_id} is neither a file nor a hub id such as {FIRST_PAPER[arch]}. {remedy}")
    try:
        return Path(hf_hub_download(hub_id, "model.safetensors"))
    except Exception as error:  # the hub's client raises its HTTP library's errors beside its own
        cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error).strip() else ''}"
        raise InputError(f"Could not download the {arch} weights {hub_id} ({cause})\n{remedy}") from error


def _torchvision_efficientnet(key: str) -> str:
    """torchvision's name for a tensor of timm's EfficientNet-B0."""
    outer = {"conv_stem": "features.0.0", "bn1": "features.0.1", "conv_head": "features.8.0", "bn2": "features.8.1"}
    module, tensor = key.rsplit(".", 1)
    if not (block := re.fullmatch(r"blocks\.(\d)\.(\d+)\.(.+)", module)):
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


def read_state(path: Path) -> State:
    """A state dict from safetensors or `torch.save`, alone or in a training checkpoint, less wrappers' prefixes."""
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # the unpickler raises nearly anything on a file that is not its own
        raise InputError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). A whole pickled model is not "
            "loaded, since that would run code from the file: save it with torch.save(model.state_dict(), ...)."
        ) from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path} holds no state dict, at its top or under state_dict, model_state_dict or model.")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", key): value for key, value in state.items()}


def load_exactly(model: nn.Module, state: State, problem: str) -> None:
    """The model may be on the meta device."""
    _check_keys(wanted := model.state_dict(), state, problem)
    copies = {key: torch.empty_like(wanted[key], device="cpu").copy_(value) for key, value in state.items()}
    model.load_state_dict(copies, strict=False, assign=True)


def _check_keys(wanted: State, state: State, problem: str) -> None:
    faults = {
        "missing": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [
            f"{key} is {list(state[key].shape)}, not {list(wanted[key].shape)}"
            for key in wanted
            if key in state and state[key].shape != wanted[key].shape
        ],
    }
    if found := [f"{len(keys)} {fault} ({'; '.join(keys[:2])})" for fault, keys in faults.items() if keys]:
        raise InputError(f"{problem}. Keys: {', '.join(found)}.")


def state_digest(state: Mapping[str, Tensor]) -> str:
    sha = hashlib.sha256()
    for key in sorted(state):
        sha.update(key.encode())
        sha.update(state[key].detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return sha.hexdigest()
