"""Image classifiers of transformers, from a folder or the hub, with their own image processor."""

import copy
import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor, nn

from weather.errors import InputError
from weather.models.libraries.common import ForeignModel, Request, first_line, import_library, normalisation_words


def open_pretrained(request: Request) -> ForeignModel:
    network = _load_network(request.source)
    config = network.config
    if config.problem_type == "multi_label_classification" and config.num_labels > 1:
        raise InputError(
            f"{request.source} is a multi-label model, so it gives no probabilities of one class among others. "
            "If each image has one class, remove problem_type from its config.json, and its logits are audited."
        )
    classes = request.classes(config.num_labels, [str(config.id2label[i]) for i in sorted(config.id2label)])
    processor = _load_processor(request)
    transform = _Transform(processor, "L" if getattr(config, "num_channels", 3) == 1 else "RGB")
    height, width = _input_size(transform, request.source)
    built_for = getattr(getattr(config, "vision_config", config), "image_size", None)
    can_interpolate = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
    if can_interpolate and isinstance(built_for, int) and (height, width) != (built_for, built_for):
        network.forward = partial(network.forward, interpolate_pos_encoding=True)
    words = f"its {type(processor).__name__} to {height} x {width}{_steps_in_words(processor)}"
    # transformers draws convolutions so small that with fresh batch norms the signal underflows. PyTorch's draws serve.
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
    constructor = None if has_batch_norm else partial(_build, type(network), config)
    return ForeignModel(network, f"transformers:{type(network).__name__}", classes, transform, words, constructor)


def _load_network(source: str) -> Any:
    auto = import_library("transformers").AutoModelForImageClassification
    try:
        network, loading = auto.from_pretrained(
            source, trust_remote_code=False, use_kernels=False, weights_only=True, output_loading_info=True
        )
    except Exception as error:  # transformers raises its own errors, the hub's and those of each architecture
        raise InputError(
            f"transformers cannot open {source} as an image classifier ({first_line(error)}). Code that comes with a "
            "model is never run: if it needs any, load it yourself and give it to weather.audit_model."
        ) from error
    missing = sorted(loading["missing_keys"])
    if missing:  # transformers has filled these with random values
        raise InputError(
            f"{source} has no weights for {', '.join(missing[:3])}. If it is a backbone, fine-tune a classifier on it "
            "first, and give the folder from save_pretrained."
        )
    return network


def _build(kind: type[nn.Module], config: object) -> nn.Module:
    return kind(copy.deepcopy(config))


def _load_processor(request: Request) -> Any:
    transformers = import_library("transformers")
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(request.source, trust_remote_code=False)
    except Exception as error:
        if request.size is None or request.mean is None or request.std is None:
            raise InputError(
                f"{request.source} has no image processor that can be opened ({first_line(error)}). Save the one from "
                "training there, with processor.save_pretrained, or give --size, --mean and --std for a square resize."
            ) from error
        processor = transformers.ViTImageProcessor()
    if hasattr(processor, "data_config") and (request.size, request.mean, request.std) != (None, None, None):
        raise InputError(
            f"{request.source} wraps a timm model, whose preprocessing is in its config.json. "
            "Change it there, and leave out --size, --mean and --std."
        )
    if request.size:
        _resize(processor, request.size)
    if request.mean is not None or request.std is not None:
        _normalise(processor, request)
    return processor


def _resize(processor: Any, size: int) -> None:
    """A resize before a crop is scaled with it, so that the same part of the picture is kept."""
    sides = {name: side for name, side in dict(processor.size).items() if side}
    if getattr(processor, "do_center_crop", False):
        scale = size / processor.crop_size["height"]
        processor.size = type(processor.size)(**{name: round(side * scale) for name, side in sides.items()})
        processor.crop_size = type(processor.crop_size)(height=size, width=size)
    else:
        processor.size = type(processor.size)(**dict.fromkeys(sides, size))
    processor.do_resize = True


def _normalise(processor: Any, request: Request) -> None:
    if not getattr(processor, "do_normalize", False):
        raise InputError(f"The image processor of {request.source} does not normalise. Leave out --mean and --std.")
    if request.mean is not None:
        processor.image_mean = tuple(request.mean)
    if request.std is not None:
        processor.image_std = tuple(request.std)


@dataclass(frozen=True)
class _Transform:
    processor: Any
    mode: str  # Pillow's

    def __call__(self, image: Image.Image) -> Tensor:
        return self.processor(image.convert(self.mode), return_tensors="pt")["pixel_values"][0].float()


def _input_size(transform: _Transform, source: str) -> tuple[int, int]:
    try:
        wide, tall = (transform(Image.new("RGB", size)).shape for size in ((64, 48), (48, 64)))
    except Exception as error:
        raise InputError(f"The image processor of {source} fails ({first_line(error)}).") from error
    if wide != tall or len(wide) != 3:
        raise InputError(
            f"The image processor of {source} does not give every image one shape [C, H, W]. "
            "Give it a fixed height and width, or a crop, in preprocessor_config.json."
        )
    return wide[1], wide[2]


def _steps_in_words(processor: Any) -> str:
    if hasattr(processor, "data_config"):  # a timm model that transformers wraps
        return f", {normalisation_words(processor.data_config['mean'], processor.data_config['std'])}"
    crops = getattr(processor, "do_center_crop", False) or getattr(processor, "crop_pct", None)
    words = ", with its centre crop" if crops else ""
    if getattr(processor, "do_flip_channel_order", False):
        words += ", in BGR order"
    if not getattr(processor, "do_normalize", False):
        return f"{words}, with no normalisation"
    mean, std = ([v] if isinstance(v, float) else v for v in (processor.image_mean, processor.image_std))
    return f"{words}, {normalisation_words(mean, std)}"
