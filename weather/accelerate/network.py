"""The accelerated model. It runs a rewrite of the original only on inputs for which a probe has found them equal."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from weather.accelerate.batches import batch_size
from weather.accelerate.paths import AffineFirst
from weather.accelerate.rewrites import rewrite
from weather.accelerate.tracing import TRACING, has_hooks, is_one_tensor
from weather.attribution import exact_eval, path_gradient

OUTPUT_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 0.1  # rounding flips some ReLUs and maxima, which a deep network magnifies
LARGE = 2**24  # weights

logger = logging.getLogger(__name__)


class Accelerated(nn.Module):
    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original
        self._forget()

    def _forget(self) -> None:
        self._rewritten: list[nn.Module] = []  # in a list, so that it is no submodule
        self._agrees: dict[tuple, bool] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_rewritten": [], "_agrees": {}}  # packed weights cannot be copied or saved

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        self._forget()  # the weights are about to change type or device
        return super()._apply(*arguments, **keywords)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if not is_one_tensor(arguments, keywords):
            return self.original(*arguments, **keywords)
        [x] = arguments
        network = self._network_for(x, with_gradient=x.requires_grad and torch.is_grad_enabled())
        return self.original(x) if network is self.original else network(x).contiguous()

    def preferred_chunk(self, x: Tensor) -> int:
        """A larger network has larger maps, and less need of a batch to spread the cost of each call."""
        is_large = x.is_cpu and sum(weight.numel() for weight in self.parameters()) > LARGE
        return max(1, batch_size(x) // 2) if is_large else batch_size(x)

    def path_gradient(self, x: Tensor, b: Tensor, c: int, t: Tensor, w: Tensor, chunk: int) -> Tensor:
        """What `attribution.path_gradient` gives for this model."""
        network = self._network_for(x[None], with_gradient=True)
        if isinstance(network, AffineFirst) and not has_hooks(self):
            return network.path_gradient(x, b, c, t, w, chunk)
        return path_gradient(self, x, b, c, t, w, chunk)

    def _network_for(self, x: Tensor, with_gradient: bool) -> nn.Module:
        if needs_plain_operators(x) or not x.is_floating_point() or x.dim() < 2:
            return self.original
        kind = (x.shape[1:], x.dtype, x.device, with_gradient)
        if kind not in self._agrees:
            with TRACING, exact_eval(self.original, x.device):
                if not self._rewritten:
                    shared = [*self.original.parameters(), *self.original.buffers()]
                    self._rewritten.append(rewrite(copy_model(self.original, shared)))
                self._agrees[kind] = _agree(self._rewritten[0], self.original, x, with_gradient)
        return self._rewritten[0] if self._agrees[kind] else self.original


def needs_plain_operators(x: Tensor) -> bool:
    """Whether something is watching the operators, as a compiler or `torch.func.grad` does."""
    # PyTorch tells of function transforms only in private. Without that, the plain operators are the safe choice.
    in_transform = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
    return type(x) is not Tensor or torch.jit.is_tracing() or torch.compiler.is_compiling() or in_transform()


def _agree(rewritten: nn.Module, original: nn.Module, like: Tensor, with_gradient: bool) -> bool:
    """On seeded noise, so that the answer does not depend on which image comes first."""
    probe = _noise((2, *like.shape[1:])).to(like)  # two, since one image fits any layout

    def run(network: Callable[[Tensor], Tensor]) -> list[Tensor]:
        x = probe.clone().requires_grad_(with_gradient)
        y = network(x.clone())
        return [y, *torch.autograd.grad(y, x, _noise(y.shape).to(y))] if with_gradient else [y]

    try:
        expected = run(original)
        rewritten(probe.clone())  # a graph that has frozen some state may be right at its first call only
        tolerances = (OUTPUT_TOLERANCE, GRADIENT_TOLERANCE)
        for found, wanted, tolerance in zip(run(rewritten), expected, tolerances, strict=False):
            if found.shape != wanted.shape or not (found - wanted).norm() <= tolerance * wanted.norm():
                logger.debug("The rewritten model differs on inputs of %s, so the original runs.", list(like.shape))
                return False
    except Exception as error:  # the model's own code may raise anything, and will again if the input is at fault
        logger.debug("The rewritten model cannot be compared (%s), so the original runs.", error)
        return False
    return True


def _noise(shape: Sequence[int]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def copy_model(model: nn.Module, shared: Sequence[Tensor] = ()) -> nn.Module:
    """A deep copy, but for the `shared` tensors."""
    # Pruning and weight norm keep computed weights as attributes, which deepcopy refuses unless they are detached.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed | {id(tensor): tensor for tensor in shared})
