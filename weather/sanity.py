"""The parameter-randomisation check of Adebayo et al. (2018), with a model-free null. Works when copied alone.

An explanation of a model should change when the model's weights are redrawn. Compare the two explanations by
`spearman`, and compare that with what `model_free_attribution` reaches with no model at all.
"""

import copy
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

# The share of the room between the null and 1 that a correlation may take before the explanation counts as insensitive.
MARGIN = 0.2


def reset_copy(
    model: nn.Module,
    parts: Sequence[str] = ("",),
    *,
    seed: int = 0,
    constructor: Callable[[], nn.Module] | None = None,
) -> nn.Module:
    """An eval-mode copy in which the named submodules have new parameters and fresh batch-norm state.

    The default, "", is the whole model. Values are those that `constructor()` draws under `seed`, which matters where
    an architecture overrides its layers' defaults, as torchvision's do. What it does not supply comes from each
    layer's own `reset_parameters`. A bare parameter is drawn from N(0, 1 / fan-in). So is any but a bias that would
    start at or near zero, such as a layer scale or a zeroed head: it would shut its branch, and leave nothing to
    explain. The model and the global RNG are untouched.
    """
    device = next(model.parameters()).device
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        reset = _copy(model).cpu().eval()  # drawn on the CPU, so that every device gets the same values
        torch.default_generator.manual_seed(seed)
        drawn = constructor().state_dict() if constructor else {}
        for part in parts:
            root = reset.get_submodule(part)
            for parameter in root.parameters():
                _draw(parameter)
            for module in reversed(list(root.modules())):  # children first, as constructors run
                initialise = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
                if initialise:
                    initialise()
            for name, tensor in root.state_dict(prefix=f"{part}." if part else "").items():
                if name in drawn and drawn[name].shape == tensor.shape:
                    tensor.copy_(drawn[name])
            for name, parameter in root.named_parameters():
                if not name.endswith("bias") and _starts_shut(parameter):
                    _draw(parameter)
        return reset.to(device)


def _copy(model: nn.Module) -> nn.Module:
    # Pruning and weight norm keep computed weights as attributes, which deepcopy refuses unless they are detached.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    detached = {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(model, detached)


def _draw(parameter: Tensor) -> None:
    if parameter.is_floating_point():
        parameter.normal_(std=max(1, math.prod(parameter.shape[1:])) ** -0.5)


def _starts_shut(parameter: Tensor) -> bool:
    return parameter.numel() > 0 and bool(parameter.min() == parameter.max() and parameter.max().abs() < 0.01)


def spearman(a: Tensor | np.ndarray, b: Tensor | np.ndarray) -> float:
    """The rank correlation of two maps, ties sharing their mean rank. NaN if either is constant or not finite."""
    first, second = (torch.as_tensor(values).detach().cpu().double().numpy() for values in (a, b))
    if first.shape != second.shape:
        raise ValueError(f"maps must have one shape, not {first.shape} and {second.shape}")
    if any(not np.isfinite(values).all() or values.min() == values.max() for values in (first, second)):
        return math.nan
    u, v = (_centred_ranks(values) for values in (first, second))
    return float((u * v).sum() / math.sqrt((u * u).sum() * (v * v).sum()))


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    _, place, ties = np.unique(values.ravel(), return_inverse=True, return_counts=True)
    return (ties.cumsum() - (ties + values.size) / 2)[place]


def model_free_attribution(x: Tensor, reference: Tensor, seed: int = 0) -> Tensor:
    """(x - reference) * noise: Integrated Gradients with independent Gaussian noise in place of the gradient."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))
    return (x - reference) * noise.to(x)


def verdict(low: float | None, high: float | None) -> str:
    """Judge the interval of the relative excess after a full reset against `MARGIN`:

        mean(correlation - null) / mean(1 - null)

    It is 0 for an explanation that keeps no more than the null does, and 1 for one that does not change at all,
    however high the null is.
    """
    if low is not None and low > MARGIN:
        return "insensitive"
    if high is not None and high < MARGIN:
        return "sensitive"
    return "undecided"
