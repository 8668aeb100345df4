"""Large tensors on huge pages.

Fresh memory costs a page fault for each 4 KB, which takes longer than most of the work done on it. NumPy asks Linux
for 2 MB pages for its large arrays; torch does not.
"""

import numpy as np
import torch
from torch import Tensor


def empty(*shape: int) -> Tensor:
    """Uninitialised float32 on the CPU."""
    return torch.from_numpy(np.empty(shape, dtype=np.float32))
