"""Open a classifier that was trained elsewhere: a state dict, or a Hugging Face or timm folder or hub id."""

import json
import re
from pathlib import Path

import torch

from weather.errors import InputError
from weather.models.libraries import for_timm, for_torchvision, for_transformers
from weather.models.libraries.common import ForeignModel, ModelOptions, Request, first_line
from weather.models.states import read_state

_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl", ".onnx", ".h5", ".json", ".zip")


def open_foreign(source: str | Path, options: ModelOptions) -> ForeignModel:
    """A state dict needs `arch`, as NAME (torchvision) or timm:NAME, and `class_names`. The others bring their own.

    No code from `source` is run. Give it as the user typed it: a `Path` forgets the "./" that marks it as no hub id.
    """
    request = Request(**vars(options), source=str(source))
    if request.transform_input is not None and request.arch not in for_torchvision.MAY_TRANSFORM_INPUT:
        archs = " and ".join(for_torchvision.MAY_TRANSFORM_INPUT)
        raise InputError(f"--transform-input and --no-transform-input are only for torchvision's {archs}.")
    with torch.random.fork_rng([]), torch.inference_mode(False):
        model = _open_file(request) if Path(source).is_file() else _open_described(request)
    model.network.float().eval()
    return model


def _open_file(request: Request) -> ForeignModel:
    path, arch = Path(request.source), request.arch
    advice = f" Or give the folder {path.parent}, whose config.json may describe it."
    state = read_state(path)
    if not arch or not request.class_names:
        raise InputError(
            f"{path} is a plain state dict. Give its architecture with --arch NAME (torchvision) or --arch timm:NAME, "
            "and its classes, in the order of its outputs, with --class-names."
            + (advice if path.with_name("config.json").is_file() else "")
        )
    if arch.startswith("timm:"):
        return for_timm.open_state(request, state, arch.removeprefix("timm:"))
    return for_torchvision.open_state(request, state, arch)


def _open_described(request: Request) -> ForeignModel:
    """A folder or a hub id, whose config.json says which library it is for."""
    arch = request.arch
    if Path(request.source).is_dir():
        file, timm_name = Path(request.source) / "config.json", f"local-dir:{request.source}"
        if not file.is_file():
            raise InputError(f"The checkpoint {request.source} is a folder with no config.json. Name a file in it.")
    elif arch or not _may_be_hub_id(request.source):
        raise InputError(f"The checkpoint {request.source} does not exist.")
    else:
        file, timm_name = _download_config(request.source), f"hf-hub:{request.source}"
    try:
        config = dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{file} cannot be read ({first_line(error)}).") from error
    if arch and arch != f"timm:{config.get('architecture')}":
        raise InputError(f"{request.source} names its own architecture. Leave out --arch.")
    if "model_type" in config:
        return for_transformers.open_pretrained(request)
    if "architecture" in config:
        return for_timm.open_pretrained(request, timm_name)
    raise InputError(f"{file} is neither timm's nor transformers'. Name the file of weights, with --arch.")


def _may_be_hub_id(source: str) -> bool:
    """OWNER/NAME, unless that is evidently a mistyped path, which is no business of the hub's."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        return False
    return not source.lower().endswith(_WEIGHT_SUFFIXES) and not Path(source).parent.exists()


def _download_config(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except Exception as error:  # the hub's client raises its HTTP library's errors beside its own
        raise InputError(
            f"The checkpoint {hub_id} does not exist here, and the Hugging Face hub gave no model of that name "
            f"({first_line(error)})."
        ) from error
