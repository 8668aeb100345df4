"""A user's module without what was put around it for speed: `DataParallel`, `torch.compile` and half precision."""

import torch
from torch import nn

from weather.accelerate.network import copy_model
from weather.errors import InputError


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    # Known by its child's name, since importing the compiler's own class takes seconds.
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def plain_copy(network: nn.Module) -> nn.Module:
    """An eval-mode copy on the CPU, with no wrapper at any depth, in float32 unless it is float64."""
    if not isinstance(network, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(network).__name__}.")
    if isinstance(unwrapped(network), torch.jit.ScriptModule):
        raise InputError(
            "The model is TorchScript, whose layers cannot be watched or redrawn. "
            "Give the nn.Module that it was traced or scripted from."
        )
    if not any(parameter.is_floating_point() for parameter in network.parameters()):
        raise InputError("The model has no floating-point weights. If it is quantised, give the model from before.")
    try:
        model = copy_model(unwrapped(network)).cpu()
    except Exception as error:  # an attribute of the user's may raise anything
        raise InputError(
            f"The model cannot be copied to the CPU ({type(error).__name__}: {error}). "
            "Load its weights, and remove any attribute that copy.deepcopy refuses."
        ) from error
    _unwrap_parts(model)
    is_double = all(p.dtype == torch.float64 for p in model.parameters() if p.is_floating_point())
    is_single = all(p.dtype == torch.float32 for p in model.parameters() if p.is_floating_point())
    if not is_double and not is_single:
        model.float()
    model.eval()  # an overridden `train` may return nothing
    return model


def _unwrap_parts(module: nn.Module) -> None:
    if hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable"):
        del module.forward  # from `module.forward = torch.compile(module.forward)`
    for name, child in list(module.named_children()):
        if unwrapped(child) is not child:
            setattr(module, name, unwrapped(child))
        _unwrap_parts(unwrapped(child))
