"""timm's models, from a state dict, a folder or the hub, with timm's own preprocessing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor, nn

from weather.errors import InputError
from weather.models.libraries.common import (
    ForeignModel,
    Request,
    first_line,
    import_library,
    normalisation_words,
    saved_outputs,
)
from weather.models.states import State, load_exactly, own_keys


def open_state(request: Request, state: State, arch: str) -> ForeignModel:
    timm = import_library("timm")
    if not timm.is_model(arch):
        similar = ", ".join(timm.list_models(f"{arch[:8]}*")[:5])
        raise InputError(f"{arch!r} is not one of timm's models. See timm.list_models(). {similar}".strip())
    named = len(request.class_names or ())
    constructor = partial(_create, arch, num_classes=named)
    network: Any = constructor()
    outputs = saved_outputs(network, state, named)
    classes = request.classes(outputs)

    changes = {} if outputs == named else {"num_classes": outputs}
    size = _size_of_weights(network, state) or request.size
    if size and network.pretrained_cfg.get("fixed_input_size") and size != network.pretrained_cfg["input_size"][-1]:
        changes["img_size"] = size
    if changes:
        constructor = partial(constructor, **changes)
        network = constructor()
    load_exactly(
        network,
        state,
        f"{request.source} does not fit timm's {arch} with {len(classes)} classes. If it was built for another size, "
        "give --size; if with other options, save it with timm.models.save_for_hf and give that folder",
    )
    if request.size and request.size != size and hasattr(network, "set_input_size"):
        network.set_input_size(img_size=(request.size, request.size))  # resamples as `dynamic_img_size` does
    transform, words = _preprocessing(network, request, request.size or size)
    return ForeignModel(network, f"timm:{arch}", classes, transform, words, constructor)


def open_pretrained(request: Request, name: str) -> ForeignModel:
    """`name` is local-dir:FOLDER or hf-hub:ID."""
    network: Any = _create(name, pretrained=True)
    config = network.pretrained_cfg
    if not network.num_classes:
        raise InputError(f"{request.source} is a backbone with no classifier. Fine-tune a head on it first.")
    constructor = partial(_create, name)
    if request.size and config.get("fixed_input_size") and (request.size,) * 2 != tuple(config["input_size"][1:]):
        constructor = partial(constructor, img_size=request.size)
        network = constructor(pretrained=True)
    labels = config.get("label_names") or []
    if isinstance(labels, dict):
        labels = [labels[key] for key in sorted(labels, key=int)]
    classes = request.classes(network.num_classes, [str(label) for label in labels])
    transform, words = _preprocessing(network, request, request.size)
    return ForeignModel(network, f"timm:{config['architecture']}", classes, transform, words, constructor)


def _create(name: str, **options: object) -> nn.Module:
    timm = import_library("timm")
    try:
        return timm.create_model(name, **options)
    except Exception as error:  # timm raises its own errors, the hub's and those of each architecture
        raise InputError(f"timm cannot build {name} ({first_line(error)}).") from error


def _size_of_weights(network: Any, state: State) -> int | None:
    """The input size that a ViT's position embedding was made for. DINOv2's is often not the 518 of its name."""
    saved = own_keys(network, state).get("pos_embed")
    embedding = getattr(network, "patch_embed", None)
    if saved is None or saved.ndim != 3 or not getattr(embedding, "grid_size", None):
        return None
    assert embedding is not None
    patches = embedding.num_patches + saved.shape[1] - network.pos_embed.shape[1]
    return math.isqrt(max(patches, 0)) * embedding.img_size[0] // embedding.grid_size[0]


@dataclass(frozen=True)
class _Transform:
    mode: str  # Pillow's
    steps: Callable[[Image.Image], Tensor]

    def __call__(self, image: Image.Image) -> Tensor:
        return self.steps(image.convert(self.mode))


def _preprocessing(network: nn.Module, request: Request, size: int | None) -> tuple[_Transform, str]:
    data = import_library("timm.data")
    config = data.resolve_model_data_config(network)
    channels, height, width = config["input_size"]
    if size:
        height, width = size, size
    config["input_size"] = (channels, height, width)
    for key, given in (("mean", request.mean), ("std", request.std)):
        config[key] = tuple(config[key] if given is None else given)[:channels]
    words = (
        f"timm's {config['interpolation']} resize and {config['crop_mode']} crop of {config['crop_pct']:.1%} "
        f"to {height} x {width}, {normalisation_words(config['mean'], config['std'])}"
    )
    return _Transform("L" if channels == 1 else "RGB", data.create_transform(**config, is_training=False)), words
