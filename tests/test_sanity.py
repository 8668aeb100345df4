import math

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from torch import nn

from weather.models.states import state_digest
from weather.sanity import model_free_attribution, reset_copy, spearman, verdict


def resnet():
    return torchvision.models.resnet18(num_classes=3)


def trained(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor += 1
    return model


@given(st.integers(0, 999), st.integers(2, 50))
def test_spearman_is_scipys_with_ties(seed, levels):
    a, b = np.random.default_rng(seed).integers(levels, size=(2, 7, 7))
    assert spearman(a, b) == pytest.approx(spearmanr(a.ravel(), b.ravel()).statistic, abs=1e-12)


def test_spearman_of_a_constant_map_is_undefined():
    assert math.isnan(spearman(torch.zeros(2, 2), torch.eye(2)))


def test_a_full_reset_is_what_the_constructor_draws():
    model = trained(resnet())
    before, rng = state_digest(model.state_dict()), torch.get_rng_state()
    reset = reset_copy(model, seed=5, constructor=resnet)
    assert state_digest(model.state_dict()) == before and torch.get_rng_state().equal(rng) and model.training
    torch.manual_seed(5)
    assert state_digest(reset.state_dict()) == state_digest(resnet().state_dict())


def test_without_a_constructor_no_value_survives_either():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.MultiheadAttention(4, 1))
    model.token = nn.Parameter(torch.zeros(4))
    reset = reset_copy(trained(model))
    assert not any(value.eq(model.state_dict()[key]).any() for key, value in reset.state_dict().items())
    assert reset[1].running_var.eq(1).all() and not reset[1].running_mean.any() and reset[1].num_batches_tracked == 0


def test_no_branch_starts_shut():
    def constructor():
        model = nn.Sequential(nn.BatchNorm2d(4), nn.Linear(4, 3))
        model.layer_scale = nn.Parameter(torch.full((4, 1, 1), 1e-6))
        for parameter in (model[0].weight, model[1].weight):
            nn.init.zeros_(parameter)
        return model

    reset = reset_copy(constructor(), constructor=constructor)
    assert min(p.std() for p in (reset.layer_scale, reset[0].weight, reset[1].weight)) > 0.1
    assert not reset[0].bias.any()


def test_a_classifier_reset_changes_nothing_else():
    model = trained(resnet())
    reset = reset_copy(model, ["fc"], constructor=resnet).state_dict()
    assert [key for key, value in model.state_dict().items() if not value.equal(reset[key])] == ["fc.weight", "fc.bias"]


def test_the_null_is_unit_noise_times_the_difference():
    null = model_free_attribution(torch.full((1, 3, 99, 99), 5.0), torch.tensor(2.0))
    assert (null.mean().item(), null.std().item()) == pytest.approx((0, 3), abs=0.06)


def test_a_verdict_needs_the_whole_interval():
    found = [verdict(*ends) for ends in [(-0.1, 0.1), (0.3, 0.5), (0.1, 0.3), (None, None)]]
    assert found == ["sensitive", "insensitive", "undecided", "undecided"]
