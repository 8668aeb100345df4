"""The one loop that runs a network over many images."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from weather.accelerate.batches import batch_size
from weather.attribution import exact_eval
from weather.errors import InputError
from weather.runs.progress import progress


def evaluate(network: Callable[[Tensor], Tensor], read: Callable[[np.ndarray], Tensor], indices: np.ndarray) -> Tensor:
    """The network's output for `read(indices)`, on the CPU. It runs batch by batch, in eval mode with TF32 off."""
    with torch.random.fork_rng([]):  # `read` may draw random views
        example = read(indices[:1])
    size, results = getattr(network, "preferred_chunk", batch_size)(example), []
    with exact_eval(network, example.device), torch.no_grad(), progress("Scoring", len(indices), "image") as bar:
        for batch in batches(indices, size):
            results.append(network(read(batch)).cpu())
            bar.update(len(batch))
    return torch.cat(results)


def batches(indices: np.ndarray, size: int) -> list[np.ndarray]:
    """Consecutive batches. A last batch of one joins the one before it, since batch norm cannot train on one."""
    return np.split(indices, range(size, len(indices) - 1, size))


def to_probabilities(logits: Tensor | np.ndarray) -> np.ndarray:
    logits = torch.as_tensor(logits)
    if not logits.isfinite().all():
        raise InputError("The model's output is not finite: its weights hold NaN or infinity, or have diverged.")
    return logits.double().softmax(dim=1).numpy()
