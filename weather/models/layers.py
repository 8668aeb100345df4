"""The layers of a model that the audit needs, found by watching it run."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torchvision import models

from weather.attribution import exact_eval
from weather.errors import InputError
from weather.models.grids import measure_grid, possible_grids
from weather.models.wrappers import unwrapped

Reshape = Callable[[Tensor], Tensor]

_CHANNELS_FIRST = (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d)  # by PyTorch's definition
_GLOBAL_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)


@dataclass(frozen=True)
class Layers:
    cam: str  # Grad-CAM's layer, a name for `get_submodule`
    reshape: Reshape | None  # for `grad_cam`
    classifier: str  # what the classifier reset redraws
    stages: list[str]  # for a cascading reset: from the classifier down to the input, in the order of execution
    other_heads: list[str] = field(default_factory=list)  # whose logits join the classifier's, as in a distilled DeiT


@dataclass
class _Call:
    """One run of one submodule."""

    name: str
    module: nn.Module
    output: Tensor | None  # None for anything but a floating-point tensor
    is_channels_first: bool = False  # evidently so, with no need to measure
    gradient: Tensor | None = None  # of the logits; None if they do not depend on the output


class _CannotServe(Exception):
    """Why a layer gives no Grad-CAM map."""


def find_layers(network: nn.Module, x: Tensor, cam: str = "", classifier: str = "") -> Layers:
    """The layers of a network from `as_logits`, on the CPU, for one real input x [1, C, H, W].

    Grad-CAM's layer is by default the last that runs once and whose positions still reach the logits, an enclosing
    module before its parts. In a ResNet that is the last stage. In a transformer that classifies by its class token
    it is the norm before the last attention, since no patch is read after that.
    """
    cam, classifier = name_of(network, cam or None, "layer"), name_of(network, classifier or None, "classifier")
    x = x.to(next(network.parameters()).dtype)
    with exact_eval(network, x.device):
        calls, logits = _trace(network, x)
        cam, reshape = _named_cam(network, x, calls, cam) if cam else _default_cam(network, x, calls)
    if classifier:
        if not list(network.get_submodule(classifier).parameters()):
            raise InputError(f"The classifier {classifier!r} has no weights to redraw. Name the model's head.")
        return Layers(cam, reshape, classifier, _stages(network, calls))
    classifier, *other_heads = _heads(network, calls, logits)
    return Layers(cam, reshape, classifier, _stages(network, calls), other_heads)


def name_of(model: nn.Module, part: nn.Module | str | None, role: str) -> str:
    """The name, in the copy that `as_logits` makes, of a part of the user's own module. Empty for None."""
    if part is None:
        return ""
    wanted = dict(model.named_modules()).get(part) if isinstance(part, str) else part
    for name, module in _plain_names(unwrapped(model), ""):
        if name == part or (isinstance(wanted, nn.Module) and module is unwrapped(wanted)):
            return name
    shown = repr(part) if isinstance(part, str) else f"a {type(part).__name__}"
    parts = ", ".join(name for name, _ in unwrapped(model).named_children())
    raise InputError(f"{role} is {shown}, which is no part of the model. Its parts: {parts}.")


def _plain_names(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield prefix + name, unwrapped(child)
        yield from _plain_names(unwrapped(child), f"{prefix}{name}.")


def _trace(network: nn.Module, x: Tensor) -> tuple[list[_Call], Tensor]:
    """Every call of a submodule in one pass, in the order in which they return; and the logits."""
    calls: list[_Call] = []
    sides: set[torch.Size] = set()  # of the feature maps so far

    def record(name: str, module: nn.Module, _inputs: object, output: object) -> Tensor | None:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            calls.append(_Call(name, module, None))
            return None
        if isinstance(module, _CHANNELS_FIRST) and output.ndim == 4:
            sides.add(output.shape[2:])
        is_evident = isinstance(module, _CHANNELS_FIRST) or output.shape[1:3] not in sides
        calls.append(_Call(name, module, output, is_evident and output.shape[2:] in sides and len(output) == 1))
        return output.clone()  # an in-place operation that follows must not change what was recorded

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        try:
            logits = network(x.detach().clone().requires_grad_().clone())
            _add_gradients(calls, logits)
        except RuntimeError as error:
            raise InputError(
                f"No gradient can be taken through the model ({error}). Explanations need one: take any "
                "torch.no_grad(), detach() or NumPy step out of its forward pass."
            ) from error
    return calls, logits


def _add_gradients(calls: list[_Call], logits: Tensor) -> None:
    tracked = [(call, call.output) for call in calls if call.output is not None and call.output.requires_grad]
    mixture = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))  # a plain sum could cancel
    outputs = [output for _, output in tracked]
    gradients = torch.autograd.grad((logits * mixture).sum(), outputs, allow_unused=True)
    for (call, _), gradient in zip(tracked, gradients, strict=True):
        call.gradient = gradient


def _default_cam(network: nn.Module, x: Tensor, calls: list[_Call]) -> tuple[str, Reshape | None]:
    runs = Counter(call.name for call in calls)
    # Keys and values each carry only a part of what attention reads from the patches.
    projections = tuple(f"{call.name}." for call in calls if hasattr(call.module, "in_features"))
    for call in reversed(calls):
        is_one_cell = call.output is not None and call.output.shape[2:] == (1, 1)
        if runs[call.name] > 1 or is_one_cell or f"{call.name}.".startswith(projections):
            continue
        try:
            return call.name, _reshape_for(network, x, call)
        except _CannotServe:
            continue
    raise InputError(
        "Grad-CAM needs a layer that runs once and gives feature maps, or tokens on a grid of patches, on which the "
        f"logits depend. For an input of {x.shape[-2]} x {x.shape[-1]} this model has none. Check that its weights "
        "are loaded, or try a larger size."
    )


def _named_cam(network: nn.Module, x: Tensor, calls: list[_Call], name: str) -> tuple[str, Reshape | None]:
    runs = [call for call in calls if call.name == name]
    try:
        if len(runs) != 1:
            raise _CannotServe(f"it must run once in a forward pass, and it ran {len(runs)} times")
        return name, _reshape_for(network, x, runs[0])
    except _CannotServe as reason:
        default, _ = _default_cam(network, x, calls)
        raise InputError(
            f"The layer {name!r} gives no Grad-CAM map: {reason}. Name another, or none to use {default!r}."
        ) from None


def _reshape_for(network: nn.Module, x: Tensor, call: _Call) -> Reshape | None:
    if call.output is None:
        raise _CannotServe("its output is not one tensor")
    if call.gradient is None:
        raise _CannotServe("the logits do not depend on its output")
    if isinstance(call.module, _GLOBAL_POOLS):
        raise _CannotServe("it pools the feature maps")
    if call.is_channels_first:
        return None
    shape = list(call.output.shape)
    grids = possible_grids(call.output.shape, x.shape)
    if not grids:
        raise _CannotServe(f"its output {shape} is neither feature maps nor the tokens of one whole image")
    # Measuring takes a dozen passes, so first rule out a layer of which only a class token or two is read.
    if not any(_is_read(grid(call.gradient)) for grid in grids):
        raise _CannotServe("its patches no longer reach the logits")
    grid = measure_grid(partial(_output_of, network, call.module), x, grids)
    if grid is None:
        raise _CannotServe(f"its output {shape} does not follow the image's rows and columns")
    if not _is_read(grid(call.gradient)):
        raise _CannotServe("its patches no longer reach the logits")
    return None if call.output.ndim == 4 and grid.channel_axis == 1 else grid


def _is_read(gradient: Tensor) -> bool:
    """Whether a gradient [1, C, h, w] reaches more positions than a class and a distillation token could explain."""
    return int(gradient[0].any(dim=0).sum()) > 2


def _output_of(network: nn.Module, layer: nn.Module, x: Tensor) -> Tensor:
    outputs: list[Tensor] = []
    with torch.no_grad(), layer.register_forward_hook(lambda _module, _inputs, output: outputs.append(output.clone())):
        network(x.clone())
    return outputs[0]


def _heads(network: nn.Module, calls: list[_Call], logits: Tensor) -> list[str]:
    """The classifier, and then any other layer whose logits are added to its own."""
    weighted = [call for call in calls if _has_matrix(call.module) and call.gradient is not None]
    if not weighted:
        raise InputError("The model has no layer with weights that could be its classifier. Name one as `classifier`.")
    last = weighted[-1]
    head = _whole_head(network, last.name, weighted)
    others = [
        call.name
        for call in weighted
        if not f"{call.name}.".startswith(f"{head}.") and _is_twin(call, last) and call.output.shape == logits.shape
    ]
    return [head, *others]


def _has_matrix(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Conv2d) or any(p.ndim > 1 for p in module.parameters(recurse=False))


def _is_twin(call: _Call, last: _Call) -> bool:
    """Outputs that are averaged or added have one gradient."""
    return call.gradient is not None and last.gradient is not None and call.gradient.equal(last.gradient)


def _whole_head(network: nn.Module, last: str, weighted: list[_Call]) -> str:
    """The last layer; or the largest module around it that holds more layers, all of which work on pooled features."""
    head, count, name = last, 1, last
    while "." in name:
        name = name.rpartition(".")[0]
        inside = [call for call in weighted if call.name.startswith(f"{name}.")]
        if any(call.output is None or call.output.squeeze().ndim > 1 for call in inside):
            break
        if len(inside) > count:
            head, count = name, len(inside)
    # The hidden layers in these classifiers come pretrained, and fine-tuning replaces only the last.
    is_stock = isinstance(network, models.VGG | models.AlexNet | models.MobileNetV3)
    if is_stock and any(isinstance(part, nn.Dropout) for part in network.get_submodule(head).modules()):
        return last
    return head


def _stages(network: nn.Module, calls: list[_Call]) -> list[str]:
    def weighted_parts(name: str) -> list[str]:
        children = network.get_submodule(name).named_children()
        return [f"{name}.{part}".lstrip(".") for part, child in children if list(child.parameters())]

    def last_run(name: str) -> int:
        return max((i for i, call in enumerate(calls) if f"{call.name}.".startswith(f"{name}.")), default=-1)

    names = weighted_parts("")
    if len(names) <= 2:  # a trunk and a head: the trunk's own parts are the stages
        names = [part for name in names for part in weighted_parts(name) or [name]]
    return sorted((name for name in names if last_run(name) >= 0), key=last_run, reverse=True)
