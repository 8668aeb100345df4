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

MARGIN = 0.2  # how far above the null a correlation may lie before the explanation counts as insensitive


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
    layer's own `reset_parameters`; a bare parameter is drawn from N(0, 0.02^2). The model and the global RNG are
    untouched.
    """
    device = next(model.parameters()).device
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        reset = copy.deepcopy(model).cpu().eval()  # drawn on the CPU, so that every device gets the same values
        torch.default_generator.manual_seed(seed)
        drawn = constructor().state_dict() if constructor else {}
        for part in parts:
            root = reset.get_submodule(part)
            for parameter in root.parameters():
                parameter.normal_(std=0.02)
            for module in reversed(list(root.modules())):  # children first, as constructors run
                initialise = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
                if initialise:
                    initialise()
            for name, tensor in root.state_dict(prefix=f"{part}." if part else "").items():
                if name in drawn and drawn[name].shape == tensor.shape:
                    tensor.copy_(drawn[name])
        return reset.to(device)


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
    """Judge the interval of the mean excess, correlation after a full reset minus the null's, against `MARGIN`."""
    if low is not None and low > MARGIN:
        return "insensitive"
    if high is not None and high < MARGIN:
        return "sensitive"
    return "undecided"
