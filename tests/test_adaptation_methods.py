"""Each loss moves the model the way that it should, and each rule selects what it should."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from conftest import scene
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional as F

from weather.adapt import ours
from weather.adapt.adda import adversarial_methods
from weather.adapt.loop import run_method
from weather.adapt.ours import our_methods
from weather.adapt.problem import Images, Method, Problem
from weather.adapt.selection import agreement, has_collapsed, select, select_run
from weather.adapt.stages import split_backbone
from weather.config import ADVERSARIAL, BACKBONES, SOURCE_RECIPE, AdaptConfig, Preprocessing
from weather.models.architectures import build
from weather.models.preprocessing import Standard, reader
from weather.models.runtime import Runtime
from weather.models.states import state_digest
from weather.models.training import Task, train
from weather.records.checkpoint import Adaptation, AdaptedEpoch

CPU = Runtime(torch.device("cpu"), accelerated=False)  # in float32, as the oracles are
CONFIG = AdaptConfig(adapt_epochs=1, confidence=0.0)
NO_LOSS = replace(CONFIG, adversarial_weight=0, entropy_weight=0, consistency_weight=0, adapt_rate=1e-6)
EVERYONE = np.arange(12)


class FixedViews(Problem):
    """So that a loss can be measured on the very views that a step was taken on."""

    def view(self, images, indices, strong=False):
        return images.read(indices) / (2 if strong else 1)


def make_problem(arch, epochs):
    """A source model from the one supervised loop, and a darker target."""
    torch.manual_seed(0)
    labels, steps = EVERYONE % 3, Preprocessing(32)
    source = np.array([scene(i, label, (32, 32)) for i, label in enumerate(labels)])
    target, network = (source * 0.9).astype(np.uint8), build(arch, 3, "mlp")
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0  # so few steps would leave the running statistics far off
    train(network, Task(source, labels, EVERYONE, EVERYONE, steps), replace(SOURCE_RECIPE, epochs=epochs), 0, CPU)
    domains = (Images(reader(pixels, steps, CPU.device), 12, torch.from_numpy(labels)) for pixels in (source, target))
    inputs = Standard(steps, CPU.device, torch.float32)
    return Problem(network, partial(split_backbone, arch=arch), inputs, CPU, *domains, may_jitter=True, sample=EVERYONE)


@pytest.fixture(scope="module")
def problem():
    return make_problem("resnet18", 4)


@pytest.fixture(scope="module")
def fixed(problem):
    return FixedViews(**vars(replace(problem)))


def methods(config):
    return adversarial_methods(config) | our_methods(config)


def new(name, problem, config=CONFIG, weights=None):
    torch.manual_seed(0)
    return methods(config)[name](problem, torch.ones(12) if weights is None else weights)


def changed(method):
    before = method.problem.network.state_dict()
    return {key for key, value in method.network.state_dict().items() if not value.equal(before[key])}


def after_one_epoch(name, problem, config=CONFIG, weights=None):
    method = new(name, problem, config, weights)
    assert not changed(method)  # at step 0 the target encoder is the source encoder
    method.train_epoch()
    return method


@torch.no_grad()
def outputs(method, strong=False):
    z = method.stages.encoder(method.problem.view(method.problem.target, EVERYONE, strong))
    return z, method.stages.head(z)


@pytest.mark.parametrize("arch", BACKBONES)
def test_every_backbone_goes_through_both_phases_and_only_its_last_stage_moves(arch):
    problem = make_problem(arch, 1)
    source = state_digest(problem.network.state_dict())
    method = after_one_epoch("wa-adda", problem)
    torch.testing.assert_close(
        method.sample_logits(), method.network(problem.target.read(EVERYONE)), rtol=1e-2, atol=1e-2
    )
    trained = [name for name, _ in problem.network.named_parameters() if not name.startswith(("fc", "classifier"))]
    tail = trained[next(i for i, name in enumerate(trained) if name.startswith(f"{BACKBONES[arch]}.")) :]
    assert {tail[0], tail[-1]} <= changed(method) <= set(tail)
    assert state_digest(problem.network.state_dict()) == source


def test_each_switch_has_an_effect_of_its_own(problem):
    networks = [after_one_epoch(name, problem).network for name in ADVERSARIAL]
    networks.append(after_one_epoch("wa-adda", problem, replace(CONFIG, condition_on="logits")).network)
    assert len({state_digest(network.state_dict()) for network in networks}) == len(networks)


def test_the_discriminator_learns_to_tell_the_source_from_the_target(fixed):
    negative = replace(fixed.target, read=lambda indices: -fixed.target.read(indices))
    method = new("adda", replace(fixed, target=negative), replace(CONFIG, confidence=1.1))
    for _ in range(8):
        method.train_epoch()
    z_source = fixed.source_views[0]
    on_source = method.judge(z_source, method.stages.head(z_source))
    assert on_source.sigmoid().mean() > 0.6 and method.judge(*outputs(method)).sigmoid().mean() < 0.4


def test_the_adversarial_loss_makes_the_target_pass_for_the_source(fixed):
    method = after_one_epoch("wa-adda", fixed, replace(NO_LOSS, adversarial_weight=1))
    assert method.judge(*outputs(method)).mean() > method.judge(*outputs(Method(fixed))).mean()


def test_the_entropy_loss_makes_the_model_surer(fixed):
    method = after_one_epoch("wa-adda", fixed, replace(NO_LOSS, entropy_weight=1))
    before, after = (Categorical(logits=outputs(one)[1]).entropy().mean() for one in (Method(fixed), method))
    assert after < before


def test_the_consistency_loss_draws_the_strong_view_to_the_weak_one(fixed):
    method = after_one_epoch("wa-adda", fixed, replace(NO_LOSS, consistency_weight=1))
    weak = Categorical(logits=outputs(Method(fixed))[1])
    before, after = (Categorical(logits=outputs(one, strong=True)[1]) for one in (Method(fixed), method))
    assert kl_divergence(weak, after).mean() < kl_divergence(weak, before).mean()


def entropy_gradient(problem, weights):
    """Of the weighted sum of the images' entropies, at the last weight of the encoder."""
    method = Method(problem)
    weight = method.network.layer4[1].conv2.weight.requires_grad_()
    entropies = Categorical(logits=method.network(problem.target.read(EVERYONE))).entropy()
    return torch.autograd.grad(weights @ entropies, weight)[0].flatten()


def points_along(method, gradient):
    return F.cosine_similarity(method.network.layer4[1].conv2.weight.grad.flatten(), gradient, dim=0) > 0.999


def test_only_confident_images_train_the_encoder(fixed):
    confidence = outputs(Method(fixed))[1].softmax(dim=1).amax(dim=1)
    threshold = confidence.quantile(0.5).item()
    method = after_one_epoch("wa-adda", fixed, replace(NO_LOSS, entropy_weight=1, confidence=threshold))
    assert points_along(method, entropy_gradient(fixed, (confidence > threshold).float()))
    assert not changed(after_one_epoch("wa-adda", fixed, replace(CONFIG, confidence=1.1)))


def test_the_targets_class_weights_weight_the_encoders_loss(fixed):
    weights = torch.tensor([5.0] * 2 + [0.2] * 10)
    method = after_one_epoch("wa-adda", fixed, replace(NO_LOSS, entropy_weight=1), weights)
    assert points_along(method, entropy_gradient(fixed, weights))


def test_each_class_of_each_domain_counts_the_same_for_the_discriminator(fixed):
    """This discriminator errs only on the images of one rare class, which must then make half of a domain's loss."""
    rare = (torch.arange(12) < 2).long()
    method = new("adda", replace(fixed, source=replace(fixed.source, labels=rare)))
    method.problem.source_views = rare[None, :, None].expand(1, 12, 512).float()
    method.judge = lambda z, _logits: 100 * z[:, 0]
    on_common, on_rare = np.log(2), {"source": 10, "target": 90}
    z = rare.repeat(500)[:, None].expand(-1, 512).float()
    loss = method.discriminator_loss(z, None, torch.tensor([0.6, 3.0])[rare].repeat(500))
    assert loss.item() == pytest.approx(on_common + (on_rare["source"] + on_rare["target"]) / 2, abs=0.5)


def test_target_labels_weight_the_classes_under_the_oracle_protocol_alone(problem):
    given = []

    def unadapted(problem, weights):
        given.append(weights.tolist())
        return Method(problem)

    run_method(unadapted, problem, 0)
    run_method(unadapted, problem, 0, np.array([0] * 8 + [1] * 2 + [-1] * 2))
    assert given == [[1] * 12, [0.625] * 8 + [2.5] * 2 + [1] * 2]


def test_adabn_measures_the_targets_statistics(problem):
    adabn = after_one_epoch("adabn", problem)
    expected = problem.network.conv1(problem.target.read(EVERYONE)).mean(dim=(0, 2, 3))
    torch.testing.assert_close(adabn.network.bn1.running_mean, expected)
    assert not changed(adabn) & set(dict(problem.network.named_parameters()))


def test_self_training_learns_labels_that_the_source_model_did_not_give(fixed):
    other = replace(fixed.target, labels=(fixed.target.labels + 1) % 3)
    problem = replace(fixed, target=other, source=replace(other, count=0))
    assert (Method(problem).sample_logits().argmax(dim=1) == other.labels).float().mean() < 0.3
    method = after_one_epoch("self-training", problem, replace(CONFIG, batch=24))
    assert method.sample_logits().argmax(dim=1).equal(other.labels)
    assert {key.partition(".")[0] for key in changed(method)} == {"layer4", "fc"}


def test_self_training_draws_the_classes_evenly_and_rehearses_the_source(fixed, monkeypatch):
    skewed = Images(lambda indices: torch.zeros(len(indices), 1), 1000, (torch.arange(1000) < 100).long())
    assert 0.4 < new("self-training", fixed).draw(skewed, 2000)[1].float().mean() < 0.6
    monkeypatch.setattr(ours, "LEAST_DRAWS", 1)
    mislabelled = replace(fixed, source=replace(fixed.source, labels=(fixed.source.labels + 1) % 3))
    assert (
        len({state_digest(after_one_epoch("self-training", one).network.state_dict()) for one in (fixed, mislabelled)})
        == 2
    )


def test_the_optimisers_settings_are_those_that_were_asked_for(fixed):
    method = after_one_epoch("adda", fixed, replace(CONFIG, adapt_momentum=0.9, discriminator_steps=3))
    for optimizer, steps in {method.discriminator_optimizer: 3, method.encoder_optimizer: 1}.items():
        assert optimizer.defaults["betas"] == (0.9, 0.999) and next(iter(optimizer.state.values()))["step"] == steps


@pytest.mark.parametrize("oracle", [None, np.zeros(12, dtype=int)])
def test_a_collapsed_model_is_never_selected(problem, oracle):
    adapted = run_method(methods(replace(CONFIG, adapt_epochs=2, adapt_rate=1.0))["wa-adda"], problem, 0, oracle)
    assert [epoch.collapsed for epoch in adapted.history] == [False, True, True] and adapted.epoch == 0
    assert state_digest(adapted.network.state_dict()) == state_digest(problem.network.state_dict())


def candidates(agreements, accuracies=None, collapsed=()):
    return [
        AdaptedEpoch(epoch=i, label_free_score=value, score=(accuracies or agreements)[i], collapsed=i in collapsed)
        for i, value in enumerate(agreements)
    ]


def test_without_labels_the_unadapted_model_must_be_clearly_beaten():
    assert select(candidates([0.5, 0.51, 0.4]), "label-free") == 0
    assert select(candidates([0.5, 0.53, 0.6, 0.6, 0.55]), "label-free") == 2


def test_runs_are_compared_at_their_selected_epochs():
    def runs(*agreements):
        return [Adaptation(method="", select="", epoch=1, history=candidates([0.5, one, 0])) for one in agreements]

    assert select_run(runs(0.6, 0.8, 0.7), "label-free") == 1
    assert select_run(runs(0.51, 0.4), "label-free") is None


def test_the_oracle_takes_the_best_accuracy_with_no_margin():
    assert select(candidates([0.5, 0.9, 0.1], [0.5, 0.4, 0.501]), "oracle") == 2


@pytest.mark.parametrize("rule", ["label-free", "oracle"])
def test_a_collapsed_epoch_cannot_win_but_a_collapsed_source_model_can_be_kept(rule):
    assert select(candidates([0.5, 0.9, 0.6], collapsed=[1]), rule) == 2
    assert select(candidates([0.5, 0.4], collapsed=[0]), rule) == 0


def test_collapse_is_99_percent_in_one_class():
    assert has_collapsed(np.repeat([0, 1], [1, 99])) and not has_collapsed(np.repeat([0, 1], [2, 98]))


def test_agreement_rewards_no_class_balance():
    skewed = np.repeat([0, 1], [95, 5])
    assert agreement(skewed, skewed) == 1
    assert agreement(0 * skewed, skewed) == pytest.approx(0.95 / (0.95 + 0.5))


@pytest.mark.parametrize("method", ["wa-adda", "self-training"])
def test_adaptation_steps_in_mixed_precision_and_records_it(problem, monkeypatch, method):
    monkeypatch.setattr("weather.models.runtime.has_native_bfloat16", lambda: True)
    mixed, used = replace(problem, network=copy.deepcopy(problem.network), runtime=Runtime(CPU.device)), set()
    mixed.network.layer4.register_forward_hook(lambda _layer, _inputs, y: used.add((y.requires_grad, y.dtype)))
    outcome = run_method((adversarial_methods(CONFIG) | our_methods(CONFIG))[method], mixed, seed=0)
    assert used == {(True, torch.bfloat16), (False, torch.float32)}
    assert [epoch.precision for epoch in outcome.history] == [None, "mixed bfloat16"]
