"""The layers of a model that the audit needs, found by watching it run."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torchvision import models

from weather.attribution import exact_eval
from weather.errors import InputError
from weather.models.grids import Activation, find_grid, possible_grids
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


@dataclass(eq=False)
class _Call:
    """One run of one submodule."""

    name: str
    module: nn.Module
    output: Tensor | None  # or the first of a tuple; None if that is no tensor
    gradient: Tensor | None = None  # of the logits; None if they do not depend on the output


class _CannotServe(Exception):
    """Why a layer gives no Grad-CAM map."""


class _NoGrid(_CannotServe):
    """The layer's shape could hold a grid, but its values lie in none."""


class _Reached(Exception):
    """Ends a forward pass at the layer that was wanted."""


def find_layers(network: nn.Module, x: Tensor, cam: str = "", classifier: str = "") -> Layers:
    """The layers of a network from `as_logits`, on the CPU, for one input x [1, C, H, W].

    Grad-CAM's layer is by default the last that runs once and whose positions still reach the logits, an enclosing
    module before its parts. In a ResNet that is the last stage. In a transformer that classifies by its class token
    it is the norm before the last attention, since no patch is read after that.
    """
    cam, classifier = name_of(network, cam or None, "layer"), name_of(network, classifier or None, "classifier")
    x = x.to(next(network.parameters()).dtype)
    with exact_eval(network, x.device):
        calls = _trace(network, x)
        cam, reshape = _named_cam(network, x, calls, cam) if cam else _default_cam(network, x, calls)
    if classifier:
        if not list(network.get_submodule(classifier).parameters()):
            raise InputError(f"The classifier {classifier!r} has no weights to redraw. Name the model's head.")
        return Layers(cam, reshape, classifier, _stages(network, calls))
    classifier, *other_heads = _heads(network, calls)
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


def _trace(network: nn.Module, x: Tensor) -> list[_Call]:
    """Every call of a submodule in one pass, in the order in which they return."""
    calls: list[_Call] = []

    def record(name: str, module: nn.Module, _inputs: object, output: object) -> object:
        tensor = _first(output)
        if not isinstance(tensor, Tensor):
            calls.append(_Call(name, module, None))
            return output
        calls.append(_Call(name, module, tensor))
        clone = tensor.clone()  # an in-place operation that follows must not change what was recorded
        return (clone, *output[1:]) if type(output) is tuple else clone

    with ExitStack() as undo:
        for parameter in network.parameters():  # so that only what depends on the image requires a gradient
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for name, module in network.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_hook(partial(record, name)))
        try:
            _add_gradients(calls, network(x.detach().clone().requires_grad_().clone()))
        except RuntimeError as error:
            raise InputError(
                f"No gradient can be taken through the model ({error}). Explanations need one: take any "
                "torch.no_grad(), detach() or NumPy step out of its forward pass."
            ) from error
    return calls


def _first(output: object) -> object:
    """What `grad_cam` takes of a layer's output."""
    return output[0] if type(output) is tuple and output else output


def _add_gradients(calls: list[_Call], logits: Tensor) -> None:
    tracked = [(call, call.output) for call in calls if call.output is not None and call.output.requires_grad]
    mixture = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))  # a plain sum could cancel
    outputs = [output for _, output in tracked]
    gradients = torch.autograd.grad((logits * mixture).sum(), [logits, *outputs], allow_unused=True)[1:]
    for (call, _), gradient in zip(tracked, gradients, strict=True):
        call.gradient = gradient


def _default_cam(network: nn.Module, x: Tensor, calls: list[_Call]) -> tuple[str, Reshape | None]:
    runs = Counter(call.name for call in calls)
    # Keys and values each carry only a part of what attention reads from the patches.
    projections = tuple(f"{call.name}." for call in calls if hasattr(call.module, "in_features"))
    candidates = [
        call
        for call in reversed(calls)
        if runs[call.name] == 1 and not f"{call.name}.".startswith(projections)
        if call.output is not None and call.output.shape[2:] != (1, 1)
    ]
    while candidates:
        call = candidates.pop(0)
        try:
            return call.name, _reshape_for(network, x, calls, call)
        except _NoGrid:
            # This block's parts may be side branches, so the layers before it come first.
            if type(call.module) is not nn.Sequential:
                parts = [other for other in candidates if other.name.startswith(f"{call.name}.")]
                candidates = [other for other in candidates if other not in parts] + parts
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
        return name, _reshape_for(network, x, calls, runs[0])
    except _CannotServe as reason:
        default, _ = _default_cam(network, x, calls)
        raise InputError(
            f"The layer {name!r} gives no Grad-CAM map: {reason}. Name another, or none to use {default!r}."
        ) from None


def _reshape_for(network: nn.Module, x: Tensor, calls: list[_Call], call: _Call) -> Reshape | None:
    if call.output is None:
        raise _CannotServe("its output is no tensor")
    if call.gradient is None:
        raise _CannotServe("the logits do not depend on its output")
    if isinstance(call.module, _GLOBAL_POOLS):
        raise _CannotServe("it pools the feature maps")
    shape, so_far = call.output.shape, calls[: calls.index(call) + 1]
    grids = possible_grids(shape, x.shape)
    has_sides_of_maps = len(shape) == 4 and shape[0] == 1 and shape[2:] in _sides_of_maps(so_far)
    if has_sides_of_maps and (isinstance(call.module, _CHANNELS_FIRST) or all(g.channel_axis == 1 for g in grids)):
        return None
    if not grids:
        raise _CannotServe(f"its output {list(shape)} is neither feature maps nor the tokens of one whole image")
    # Measuring takes a dozen passes, so first rule out a layer of which only a class token or two is read.
    if not any(_is_read(grid(call.gradient)) for grid in grids):
        raise _CannotServe("its patches no longer reach the logits")
    *earlier, layer = _activations(network, so_far)
    grid = find_grid(layer, earlier, x)
    if grid is None:
        if has_sides_of_maps:  # nothing speaks against the usual layout; a ReLU may be shut for this image
            return None
        raise _NoGrid(f"its output {list(shape)} does not follow the image's rows and columns")
    if not _is_read(grid(call.gradient)):
        raise _CannotServe("its patches no longer reach the logits")
    return None if len(shape) == 4 and grid.channel_axis == 1 else grid


def _sides_of_maps(calls: list[_Call]) -> set[torch.Size]:
    outputs = [call.output for call in calls if isinstance(call.module, _CHANNELS_FIRST)]
    return {output.shape[2:] for output in outputs if output is not None}


def _is_read(gradient: Tensor) -> bool:
    """Whether a gradient [1, C, h, w] reaches more than a class and a distillation token, along either axis."""
    reached = gradient[0].flatten(1) != 0
    return int(reached.any(dim=0).sum()) > 2 and int(reached.any(dim=1).sum()) >= min(3, len(reached))


def _activations(network: nn.Module, calls: list[_Call]) -> list[Activation]:
    """Those that depend on the image, unlike a position embedding."""
    runs: Counter[str] = Counter()
    activations = []
    for call in calls:
        runs[call.name] += 1
        if call.output is not None and call.output.requires_grad:
            recompute = partial(_output_of, network, call.module, runs[call.name])
            activations.append(Activation(call.output.detach(), recompute))
    return activations


def _output_of(network: nn.Module, layer: nn.Module, run: int, x: Tensor) -> Tensor:
    """What `layer` gives the `run`-th time that it runs. The rest of the network is not computed."""
    outputs: list = []

    def keep(_module: nn.Module, _inputs: object, output: object) -> None:
        outputs.append(_first(output))
        if len(outputs) == run:
            raise _Reached

    with torch.no_grad(), layer.register_forward_hook(keep), suppress(_Reached):
        network(x.clone())
    return outputs[-1]


def _heads(network: nn.Module, calls: list[_Call]) -> list[str]:
    """The classifier, and then any other layer whose logits are added to its own."""
    weighted = [call for call in calls if _has_matrix(call.module) and call.gradient is not None]
    if not weighted:
        raise InputError("The model has no layer with weights that could be its classifier. Name one as `classifier`.")
    last = weighted[-1]
    head = _whole_head(network, last.name, weighted)
    others = [call.name for call in weighted if not f"{call.name}.".startswith(f"{head}.") and _is_twin(call, last)]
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
        return max((i for i, call in enumerate(used) if f"{call.name}.".startswith(f"{name}.")), default=-1)

    used = [call for call in calls if call.gradient is not None]  # unlike an auxiliary head
    names = weighted_parts("")
    if len(names) <= 2:  # a trunk and a head: the trunk's own parts are the stages
        names = [part for name in names for part in weighted_parts(name) or [name]]
    return sorted((name for name in names if last_run(name) >= 0), key=last_run, reverse=True)
