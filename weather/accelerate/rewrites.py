"""The changes to a traced graph. Each keeps its function, unless the model changes a tensor that it uses elsewhere in
place, which the probe in network.py finds."""

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from weather.accelerate.convolution import FrozenConv, FrozenLinear, ScaledRelu
from weather.accelerate.onednn import Geometry
from weather.accelerate.paths import AffineFirst
from weather.accelerate.tracing import is_one_tensor, trace

# The spellings of one operation: functions, and the names of methods.
ADD = (operator.add, torch.add, "add", "add_")
RELU = (F.relu, F.relu_, torch.relu, "relu", "relu_")
ACTIVATIONS = {"relu": RELU, "swish": (F.silu,), "hardswish": (F.hardswish,)}  # by oneDNN's names


def rewrite(model: nn.Module) -> nn.Module:
    """A module that should compute the same. `model` is used up, except for its tensors, which never change."""
    traced = trace(model)
    if traced is None:
        _rewrite_children(model)
        return model
    _simplify(traced)
    first, pool = _take_first_layers(traced)
    _fuse(traced)
    return AffineFirst(first, pool, traced) if first else traced


def _rewrite_children(module: nn.Module) -> None:
    """They keep their types and attributes, which their parent's `forward` may ask for."""
    for child in module.children():
        if len(inspect.signature(child.forward).parameters) != 1:  # its parent may give it more than a graph takes
            _rewrite_children(child)
            continue
        rewritten = rewrite(child)
        if rewritten is not child and any(isinstance(part, FrozenConv) for part in rewritten.modules()):
            vars(child)["forward"] = partial(_either, rewritten, child.forward)


def _either(rewritten: nn.Module, original: Callable, *arguments: Any, **keywords: Any) -> Any:
    return (rewritten if is_one_tensor(arguments, keywords) else original)(*arguments, **keywords)


def _simplify(traced: fx.GraphModule) -> None:
    for opaque in list(traced.children()):
        _rewrite_children(opaque)
    for node in _calls(traced, "view"):
        node.target = "reshape"  # images are now channels-last
    _freeze_layers(traced)
    _fold_batch_norms(traced)
    _pool_early(traced)
    _extend_concatenations(traced)
    _sum_before_dividing(traced)


def _freeze_layers(traced: fx.GraphModule) -> None:
    def convolution(
        weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> nn.Module | None:
        geometry = Geometry.of(weight, stride, padding, dilation, groups)
        return FrozenConv(weight, bias, geometry) if geometry else None

    for function, build in ((torch.conv2d, convolution), (F.linear, FrozenLinear)):
        for node in _calls(traced, function):
            if (layer := _with_constants(build, node)) is not None:
                _replace(node, layer)


def _fold_batch_norms(traced: fx.GraphModule) -> None:
    """In eval mode it is a scale and a shift a channel, for the convolution before it or else the ReLU after it."""
    for node in _calls(traced, F.batch_norm):
        conv, affine = _convolution(node.args[0]), _with_constants(_scale_and_shift, node)
        if affine and conv and _only_user(node.args[0]) is node:
            conv.scale_output(*affine)
            _skip(node)
        elif affine and _is(_only_user(node), *RELU):
            _skip(_only_user(node))
            _replace(node, ScaledRelu(*affine))


def _scale_and_shift(
    running_mean: Any, running_var: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor] | None:
    if training:
        return None
    scale = torch.rsqrt(running_var + eps) * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - running_mean * scale


def _pool_early(traced: fx.GraphModule) -> None:
    """Pooling goes before a layer that it commutes with, which then has a quarter of the pixels to work on."""
    for pool in _calls(traced, F.max_pool2d):
        if _is(pool.args[0], *RELU) and _only_user(pool.args[0]) is pool:
            _swap(pool.args[0], pool)
    for pool in _calls(traced, F.avg_pool2d):
        conv = _convolution(pool.args[0])
        if conv and conv.is_pointwise and _only_user(pool.args[0]) is pool and _with_constants(_is_plain_mean, pool):
            _swap(pool.args[0], pool)


def _is_plain_mean(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> bool:
    return padding == 0 and divisor_override is None  # either would scale the bias


def _extend_concatenations(traced: fx.GraphModule) -> None:
    """DenseNet joins ever longer lists. Each starts from the last one instead, so its gradient has two parts."""
    joined: dict[tuple, fx.Node] = {}
    for node in _calls(traced, torch.cat):
        if isinstance(node.args[0], list | tuple) and node.args[1:] == (1,):
            parts = tuple(node.args[0])
            joined[parts] = node
            if parts[:-1] in joined:
                node.update_arg(0, [joined[parts[:-1]], parts[-1]])


def _sum_before_dividing(traced: fx.GraphModule) -> None:
    for node in _calls(traced, F.adaptive_avg_pool2d):
        if node.args[1:] in ((1,), ((1, 1),)):
            node.target, node.args = _global_mean, node.args[:1]


def _global_mean(maps: Tensor) -> Tensor:
    """The gradient of a sum is a view, where that of a mean fills a tensor the size of the maps."""
    return maps.sum(dim=(-2, -1), keepdim=True) / maps.shape[-2:].numel()


def _take_first_layers(traced: fx.GraphModule) -> tuple[FrozenConv | None, Callable[[Tensor], Tensor] | None]:
    """Out of the graph: a convolution that alone reads the input, and any max pooling that alone reads that."""
    [x] = traced.graph.find_nodes(op="placeholder")
    node = _only_user(x)
    first, pool = _convolution(node), None
    if first:
        _skip(node)
        node = _only_user(x)
        if _is(node, F.max_pool2d) and node.all_input_nodes == [x]:
            arguments, keywords = node.args[1:], node.kwargs
            pool = lambda maps: F.max_pool2d(maps, *arguments, **keywords)  # noqa: E731
            _skip(node)
    return first, pool


def _fuse(traced: fx.GraphModule) -> None:
    """A convolution takes on the residual sum and the activation that follow it, while its output is in cache."""
    for node in list(traced.graph.nodes):
        conv = _convolution(node)
        if not conv:
            continue
        user = _only_user(node)
        if _is(user, *ADD) and len(user.all_input_nodes) == len(user.args) == 2 and not user.kwargs:
            [residual] = [other for other in user.args if other is not node]
            if not (_convolution(residual) and residual > node):  # of two convolutions, the later takes the sum
                user.prepend(node)
                node.args = (*node.args, residual)
                user.replace_all_uses_with(node)
                traced.graph.erase_node(user)
                user = _only_user(node)
        for name, spellings in ACTIVATIONS.items():
            if _is(user, *spellings):
                conv.activation = name
                _skip(user)
    for node in traced.graph.find_nodes(op="get_attr"):
        if not node.users:
            traced.graph.erase_node(node)
    traced.recompile()


def _calls(traced: fx.GraphModule, *targets: object) -> Iterator[Any]:
    return (node for node in list(traced.graph.nodes) if _is(node, *targets))


def _is(node: Any, *targets: object) -> bool:
    """Whether it is a call of one of these, with its input given by position."""
    is_call = isinstance(node, fx.Node) and node.op in ("call_function", "call_method")
    return is_call and node.target in targets and bool(node.args)


def _only_user(node: Any) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _convolution(node: Any) -> FrozenConv | None:
    if not isinstance(node, fx.Node) or node.op != "call_module":
        return None
    layer = getattr(node.graph.owning_module, str(node.target))
    return layer if isinstance(layer, FrozenConv) else None


def _with_constants(function: Callable, node: Any) -> Any:
    """`function` of the node's arguments after the first, or None if one of them depends on the model's input."""
    others: list[fx.Node] = []
    fx.map_arg((node.args[1:], node.kwargs), others.append)
    if any(other.op != "get_attr" for other in others):
        return None
    value = partial(getattr, node.graph.owning_module)
    arguments, keywords = fx.map_arg((node.args[1:], node.kwargs), lambda constant: value(constant.target))
    return function(*arguments, **keywords)


def _replace(node: Any, layer: nn.Module) -> None:
    node.graph.owning_module.add_module(f"frozen_{node.name}", layer)
    node.op, node.target, node.args, node.kwargs = "call_module", f"frozen_{node.name}", node.args[:1], {}


def _skip(node: Any) -> None:
    node.replace_all_uses_with(node.args[0])
    node.graph.erase_node(node)


def _swap(first: Any, second: Any) -> None:
    second.replace_all_uses_with(first)
    second.update_arg(0, first.args[0])
    first.update_arg(0, second)
    second.append(first)
