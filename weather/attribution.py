"""Grad-CAM and Integrated Gradients in plain PyTorch. This file works when copied alone.

Both explain one logit F_c of each input, by default that of the predicted class. Both run the model in eval mode at
its own precision, and leave its modes, buffers, gradients and hooks, and the global RNG, as they were.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Model = Callable[[Tensor], Tensor]  # [N, ...] -> logits [N, classes]
Target = int | Sequence[int] | Tensor | None

ABSOLUTE_TOLERANCE = 1e-3
RELATIVE_TOLERANCE = 1e-2
CHUNK = 8  # nodes that go through the model at a time


class Integration(NamedTuple):
    attribution: Tensor  # [N, ...], signed, in the input's shape
    nodes: Tensor  # [N], the node count that was kept
    residual: Tensor  # [N], |sum of the attribution - (F_c(x) - F_c(b))|
    converged: Tensor  # [N], whether the residual is within tolerance


def grad_cam(
    model: nn.Module,
    x: Tensor,
    layer: nn.Module,
    target: Target = None,
    reshape: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The raw map [N, h, w] of Selvaraju et al. (2017), neither upsampled nor rescaled:

        relu(sum_k alpha_k A_k),    alpha_k = mean over positions of dF_c / dA_k

    where A [N, k, h, w] is the output of `layer`, or the first of a tuple. If that has another layout, `reshape` must
    rearrange it, and serves for its gradient too. For a class token and 14 x 14 patches, [N, 197, k], it is

        lambda tokens: tokens[:, 1:].mT.unflatten(2, (14, 14))
    """
    as_maps = reshape or nn.Identity()
    outputs: list[Tensor] = []

    def capture(_module: nn.Module, _inputs: object, output: object) -> object:
        first, *others = output if type(output) is tuple else [output]
        if not isinstance(first, Tensor) or as_maps(first).ndim != 4:
            gave = f"shape {list(first.shape)}" if isinstance(first, Tensor) else f"a {type(first).__name__}"
            raise ValueError(f"Grad-CAM needs feature maps [N, C, H, W], or tokens and `reshape`: layer gave {gave}")
        outputs.append(first.detach().requires_grad_())
        clone = outputs[-1].clone()  # an in-place ReLU that follows must not overwrite A
        return (clone, *others) if type(output) is tuple else clone

    with exact_eval(model, x.device), layer.register_forward_hook(capture):
        logits = model(x.detach().clone())
        if len(outputs) != 1:
            how_often = f"ran {len(outputs)} times" if outputs else "never ran"
            raise ValueError(f"Grad-CAM's layer must run once in a forward pass, but it {how_often}")
        score = logits.gather(1, _classes(logits, target)[:, None]).sum()
        gradient = torch.autograd.grad(score, outputs, allow_unused=True)[0] if score.requires_grad else None
        if gradient is None:
            raise ValueError("no gradient reaches Grad-CAM's layer: the logits do not depend on its output")
        alpha = as_maps(gradient).mean(dim=(2, 3), keepdim=True)  # [N, k, 1, 1]
        return (alpha * as_maps(outputs[0].detach())).sum(dim=1).relu()


def integrated_gradients(
    model: Model,
    x: Tensor,
    reference: Tensor | float,
    target: Target = None,
    *,
    nodes: int | Sequence[int] = (256, 512, 1024),
    chunk: int | None = None,
) -> Integration:
    """Integrated Gradients (Sundararajan et al., 2017) from reference b, by Gauss-Legendre quadrature:

        IG(x) = (x - b) * sum_k w_k dF_c/dx (b + t_k (x - b))

    Each input is recomputed at each count in `nodes` until it passes the completeness check

        |sum IG - (F_c(x) - F_c(b))| <= 0.001 + 0.01 |F_c(x) - F_c(b)|.

    One that never passes is kept, at the last count, and flagged. `chunk` nodes go through the model at a time, so
    memory does not depend on `nodes`. A model may offer its own `preferred_chunk(x)` and a quicker `path_gradient`,
    as those from `weather.accelerate` do.
    """
    ladder = [nodes] if isinstance(nodes, int) else list(nodes)
    if not ladder or min(ladder) < 1 or (chunk is not None and chunk < 1):
        raise ValueError(f"node counts and chunk must be positive, not nodes={nodes}, chunk={chunk}")
    if not x.is_floating_point() or len(x) == 0:
        raise ValueError(f"x must be a floating-point batch of at least one input, not {x.dtype} {list(x.shape)}")
    if chunk is None:
        chunk = model.preferred_chunk(x) if hasattr(model, "preferred_chunk") else CHUNK
    gradient_along = getattr(model, "path_gradient", partial(path_gradient, model))

    with exact_eval(model, x.device):
        x = x.detach().clone()
        b = torch.as_tensor(reference, dtype=x.dtype, device=x.device).detach().expand_as(x).clone()
        with torch.no_grad():
            at_x, at_b = torch.cat([model(part.clone()) for part in torch.cat([x, b]).split(chunk)]).chunk(2)
        results = []
        for i, c in enumerate(_classes(at_x, target).tolist()):
            change = at_x[i, c].item() - at_b[i, c].item()
            difference = x[i].cpu().double() - b[i].cpu().double()
            for count in ladder:
                t, w = (torch.tensor(values, dtype=x.dtype).to(x.device) for values in gauss_legendre(count))
                attribution = difference * gradient_along(x[i], b[i], c, t, w, chunk)
                residual = abs(attribution.sum().item() - change)
                converged = residual <= ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * abs(change)
                if converged:
                    break
            results.append((attribution.to(x.dtype).to(x.device), count, residual, converged))
    maps, counts, residuals, passed = zip(*results, strict=True)
    return Integration(
        torch.stack(maps), torch.tensor(counts), torch.tensor(residuals, dtype=torch.float64), torch.tensor(passed)
    )


def path_gradient(model: Model, x: Tensor, b: Tensor, c: int, t: Tensor, w: Tensor, chunk: int) -> Tensor:
    """sum_k w_k dF_c/dx (b + t_k (x - b)) for one input. Chunks add up on the CPU, since not every GPU has float64."""
    total = torch.zeros(x.shape, dtype=torch.float64, device="cpu")
    for t_k, w_k in zip(t.split(chunk), w.split(chunk), strict=True):
        points = (b + t_k.view(-1, *[1] * x.ndim) * (x - b)).requires_grad_()  # [chunk, ...]
        scores = model(points.clone())[:, c]  # a clone, since the model may change its input in place
        (gradients,) = torch.autograd.grad((w_k * scores).sum(), points)
        total += gradients.sum(dim=0).cpu()
    return total


@lru_cache(maxsize=16)
def gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes t and weights w on [0, 1], by Newton's method: NumPy's `leggauss` needs a count x count matrix."""
    roots = -np.cos(np.pi * (np.arange(count) + 0.75) / (count + 0.5))
    for _ in range(6):
        previous, value = np.ones(count), roots  # Legendre polynomials P_0 and P_1
        for n in range(2, count + 1):
            previous, value = value, ((2 * n - 1) * roots * value - (n - 1) * previous) / n
        slope = count * (previous - roots * value) / (1 - roots**2)
        roots = roots - value / slope
    return (roots + 1) / 2, 1 / ((1 - roots**2) * slope**2)


def _classes(logits: Tensor, target: Target) -> Tensor:
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise ValueError("the model must return one tensor of logits [N, classes]")
    if target is None:
        return logits.argmax(dim=1)
    classes = torch.as_tensor(target, device=logits.device).flatten().clone()
    if classes.is_floating_point() or len(classes) not in (1, len(logits)):
        raise ValueError(f"target must be one class index, or one for each of the {len(logits)} inputs")
    if classes.min() < 0 or classes.max() >= logits.shape[1]:
        raise ValueError(f"target class {classes.tolist()} is out of range: the model has {logits.shape[1]} classes")
    return classes.long().expand(len(logits))


@contextmanager
def exact_eval(model: Model, device: torch.device) -> Iterator[None]:
    """Eval mode with gradients on and autocast and TF32 off, whatever the caller had set; all restored on exit."""
    on_cuda = device.type == "cuda"
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, nn.Module) else []
    backends: list = [torch.backends.cuda.matmul, torch.backends.cudnn.conv] if on_cuda else []  # type: ignore[attr-defined]
    precisions = [(backend, backend.fp32_precision) for backend in backends]
    try:
        if isinstance(model, nn.Module):
            model.eval()
        for backend in backends:
            backend.fp32_precision = "ieee"
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng([device] if on_cuda else []),
        ):
            yield
    finally:
        for module, training in modes:
            module.training = training
        for backend, precision in precisions:
            backend.fp32_precision = precision
