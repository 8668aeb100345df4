"""Random changes to a batch of pictures [N, 3, H, W] from 0 to 1. The numbers are drawn on the CPU for any device."""

import torch
from torch import Tensor
from torch.nn import functional as F

LUMA = (0.2126, 0.7152, 0.0722)


def luma(rgb: Tensor) -> Tensor:
    return (rgb * rgb.new_tensor(LUMA)[:, None, None]).sum(dim=-3, keepdim=True)


def flip(rgb: Tensor) -> Tensor:
    """Mirror each image with probability 0.5."""
    return torch.where(torch.rand(len(rgb), 1, 1, 1).to(rgb.device) < 0.5, rgb.flip(-1), rgb)


def jitter(rgb: Tensor, strength: float) -> Tensor:
    """Scale each image's brightness, contrast and saturation by factors within 1 ± strength."""
    if not strength:
        return rgb
    brightness, contrast, saturation = 1 + strength * (2 * torch.rand(3, len(rgb), 1, 1, 1).to(rgb.device) - 1)
    rgb = (rgb * brightness).clamp(0, 1)
    rgb = torch.lerp(luma(rgb).mean(dim=(2, 3), keepdim=True), rgb, contrast).clamp(0, 1)
    return torch.lerp(luma(rgb), rgb, saturation).clamp(0, 1)


def crop(rgb: Tensor, smallest: float) -> Tensor:
    """Enlarge a part of each image that spans at least this share of each side."""
    sides = smallest + (1 - smallest) * torch.rand(len(rgb), 2)
    centres = (1 - sides) * (2 * torch.rand(len(rgb), 2) - 1)
    crops = torch.cat([sides.diag_embed(), centres[:, :, None]], dim=2).to(rgb.device)
    grid = F.affine_grid(crops, list(rgb.shape), align_corners=False)
    return F.grid_sample(rgb, grid, padding_mode="border", align_corners=False)
