import math

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from weather import adversarial

LOGITS = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))


def test_the_discriminator_has_the_papers_shape_and_sees_the_prediction():
    torch.manual_seed(0)
    judge, z = adversarial.ConditionedDiscriminator(8, 5), torch.ones(6, 8)
    assert [tuple(p.shape) for p in judge.parameters() if p.ndim == 2] == [(1024, 13), (512, 1024), (1, 512)]
    assert len(judge(z, LOGITS[0]).unique()) == 6
    plain = adversarial.ConditionedDiscriminator(8, 0)
    assert plain(z, LOGITS[0]).equal(plain(z, LOGITS[1]))


def test_domain_losses_use_smoothed_and_inverted_labels():
    three_to_one = torch.tensor([math.log(3)])
    as_source = -0.9 * math.log(0.75) - 0.1 * math.log(0.25)
    assert adversarial.encoder_loss(three_to_one).item() == pytest.approx(as_source)
    assert adversarial.domain_loss(-three_to_one, adversarial.TARGET).item() == pytest.approx(as_source)


def test_entropy_and_consistency_are_torchs_and_the_weak_view_is_held_fixed():
    weak, strong = (logits.clone().requires_grad_() for logits in LOGITS)
    torch.testing.assert_close(adversarial.entropy(weak), Categorical(logits=weak).entropy())
    loss = adversarial.consistency(weak, strong)
    torch.testing.assert_close(loss, kl_divergence(Categorical(logits=weak), Categorical(logits=strong)))
    loss.sum().backward()
    assert weak.grad is None and strong.grad.any()


def test_the_gate_keeps_confident_images():
    assert adversarial.confident(torch.tensor([[0.81, 0.19], [0.21, 0.79]]).log()).tolist() == [True, False]
