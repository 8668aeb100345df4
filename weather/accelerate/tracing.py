"""From a module to the graph of what it computes on one tensor, down to functions such as `conv2d`.

Weights are constants, so that whatever is computed from them alone is computed once, here. A submodule that cannot be
traced stays in the graph as one opaque call.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

TRACING = threading.RLock()  # held while tracing, during which fx patches every nn.Module of the process


def trace(module: nn.Module) -> fx.GraphModule | None:
    """None if its own `forward` cannot be traced, or gives no single tensor. Give a copy: its state may change."""
    tracer = _Tracer()
    graph = tracer.trace(nn.Sequential(module))  # in which optional arguments keep their defaults
    [output] = graph.output_node().args
    if not isinstance(output, fx.Node) or any(constant is module for constant in tracer.constants.values()):
        return None
    return fx.GraphModule(tracer.constants, graph)


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def is_one_tensor(arguments: tuple, keywords: dict) -> bool:
    return len(arguments) == 1 and not keywords and isinstance(arguments[0], Tensor)


class _Tracer(fx.Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.constants: dict[str, Any] = {}
        self.thread = threading.get_ident()

    def keep(self, constant: Tensor | nn.Module) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = constant
        return name

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict) -> Any:
        return attr_val

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):
            return self.create_node("get_attr", self.keep(a), (), {})
        return super().create_arg(a)

    def create_node(self, *arguments: Any, **keywords: Any) -> fx.Node:
        if not torch.is_grad_enabled():
            raise fx.proxy.TraceError("a graph would forget `no_grad`, or an autograd.Function's own gradient")
        return super().create_node(*arguments, **keywords)

    def call_module(self, m: Any, forward: Callable, args: tuple, kwargs: dict) -> Any:
        if threading.get_ident() != self.thread:
            return forward(*args, **kwargs)
        if not has_hooks(m):
            if _is_frozen_batch_norm(m):  # whose `forward` asks for the input's rank, which tracing cannot tell
                return F.batch_norm(args[0], m.running_mean, m.running_var, m.weight, m.bias, eps=m.eps)
            nodes_before = len(self.graph.nodes)
            try:
                output = forward(*args, **kwargs)
                self.create_arg(output)  # fails if a graph cannot hold it
                return output
            except Exception:  # the model's own code may raise anything when it is given no real tensor
                for node in reversed(list(self.graph.nodes)[nodes_before:]):
                    self.graph.erase_node(node)
        return self.create_proxy("call_module", self.keep(m), args, kwargs)


def _is_frozen_batch_norm(module: Any) -> bool:
    """Without running statistics it uses the batch's own, even in eval mode."""
    is_batch_norm = getattr(module.forward, "__func__", None) is nn.BatchNorm2d.forward
    return is_batch_norm and module.running_var is not None and not module.training
