"""How much work to give a network at once, and how much it takes to repay rewriting it."""

import math

from torch import Tensor

IMAGE = 3 * 224 * 224  # values
REPAYING_IMAGES = 128  # tracing a network and packing its weights take about as long as they save on this many


def batch_size(x: Tensor) -> int:
    """How many inputs like these to run at once: a power of two, and on a CPU few enough to stay in its caches."""
    fitting = (8 if x.is_cpu else 64) * IMAGE / x[0].numel()
    return 2 ** min(8, max(0, round(math.log2(fitting))))


def repays_rewriting(images: int, size: tuple[int, int]) -> bool:
    return images * 3 * math.prod(size) >= REPAYING_IMAGES * IMAGE
