import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from weather.masking import (
    blurred,
    cam_grid,
    inpaint,
    mask_cells,
    pool_cells,
    positive_grid,
    random_rankings,
    rank_cells,
    reaches_tie,
)


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@given(st.integers(7, 40), st.integers(7, 40))
def test_every_pixel_is_in_one_cell_for_scoring_and_masking_alike(height, width):
    x = noise(1, 1, height, width)
    rankings = torch.stack([torch.arange(49).roll(-cell) for cell in range(49)])
    masks = mask_cells(torch.zeros_like(x), rankings, 1, 1.0)
    assert masks.sum(dim=0).eq(1).all()
    torch.testing.assert_close(positive_grid(x).flatten(), (masks * x).sum(dim=(1, 2, 3)) / masks.sum(dim=(1, 2, 3)))


def test_channels_are_summed_before_clipping_and_pixels_clipped_before_pooling():
    attribution = torch.zeros(1, 3, 14, 14)
    attribution[0, :, 0, 0] = torch.tensor([3.0, -2, 0])
    attribution[0, 0, 0, 1] = -9
    assert positive_grid(attribution).sum() * 4 == 1


def test_a_cam_is_ranked_as_it_is_only_when_it_fits_the_grid():
    cam = noise(1, 7, 7)
    assert cam_grid(cam, (224, 224)).equal(cam)
    ramp = cam_grid(torch.tensor([[[0.0, 1.0]]]), (28, 28))[0, 0]
    assert ramp[[0, 3, 6]].tolist() == pytest.approx([0, 0.5, 1])


def test_ties_are_broken_by_seed_and_reported():
    grid = torch.zeros(1, 7, 7)
    grid[0, 6, 5:] = torch.tensor([1.0, 2.0])
    assert rank_cells(grid)[0, :2].tolist() == [48, 47]
    assert rank_cells(grid, 3).equal(rank_cells(grid, 3))
    assert np.mean([rank_cells(grid, seed)[0, 2:7].float().mean() for seed in range(50)]) == pytest.approx(23, abs=3)
    assert [reaches_tie(grid, count).item() for count in (0, 2, 3, 49)] == [False, False, True, False]


def test_masks_are_nested_with_exact_areas_and_leave_the_input_alone():
    x, rankings = torch.ones(1, 3, 14, 21), random_rankings(10)
    small, large = (mask_cells(x, rankings, count, 0.0) == 0 for count in (5, 25))
    assert small.sum(dim=(1, 2, 3)).tolist() == [5 * 6 * 3] * 10
    assert large[small].all() and x.eq(1).all()


def test_fills_by_channel_and_rankings_by_score():
    grid = torch.arange(49.0).view(1, 7, 7)
    assert mask_cells(torch.zeros(1, 3, 7, 7), grid, 1, (1, 2, 3))[0, :, 6, 6].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="each cell"):
        mask_cells(torch.zeros(1, 3, 7, 7), noise(1, 49), 1, 0.0)
    with pytest.raises(ValueError, match="cannot hold"):
        pool_cells(torch.zeros(1, 5, 5))


def test_blur_is_scipys_gaussian_away_from_the_border():
    x = noise(1, 1, 70, 70)
    expected = gaussian_filter(x[0, 0].numpy(), 5, truncate=6)
    np.testing.assert_allclose(blurred(x)[0, 0, 30:40, 30:40], expected[30:40, 30:40], atol=1e-6)
    torch.testing.assert_close(blurred(torch.ones_like(x)), torch.ones_like(x))


@given(st.integers(1, 48), st.integers(0, 99))
def test_inpainting_uses_only_unmasked_pixels_and_stays_in_their_range(count, seed):
    x, ranking = 2 + noise(1, 3, 30, 45), random_rankings(1, seed=seed)
    filled = mask_cells(x, ranking, count, inpaint)
    assert filled.equal(mask_cells(mask_cells(x, ranking, count, 99.0), ranking, count, inpaint))
    assert 2 <= filled.min() <= filled.max() <= 3


def test_inpainting_continues_a_ramp():
    ramp = torch.linspace(0, 1, 112).expand(1, 1, 112, 112)
    assert (mask_cells(ramp, torch.arange(49).roll(-23), 1, inpaint) - ramp).abs().max() < 0.04
