from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from weather.accelerate.training import fast_training
from weather.config import SOURCE_RECIPE, Preprocessing, Recipe
from weather.errors import InputError
from weather.models import training
from weather.models.architectures import build, recognise
from weather.models.augmentation import jitter
from weather.models.checkpoint import CHECKPOINT, read_checkpoint
from weather.models.inference import batches
from weather.models.preprocessing import reader
from weather.models.runtime import Runtime
from weather.models.states import state_digest
from weather.models.training import Task, selected_epoch, train
from weather.models.weights import pretrained
from weather.runs.store import Store
from weather.stats import class_weights

CPU = Runtime(torch.device("cpu"))
PLAIN = Runtime(torch.device("cpu"), accelerated=False)


@pytest.fixture
def result(tmp_path):
    return Store(tmp_path, 1, {}).unit("model.safetensors", CHECKPOINT)


def script_validation(monkeypatch, next_score):
    monkeypatch.setattr(training, "scores", lambda *_: SimpleNamespace(macro_f1=next_score()))


def inputs_of(data):
    return reader(data.images, data.preprocessing, CPU.device)(data.train)


def task(count=65, symmetric=False):
    labels = np.arange(count) % 2
    images = (
        np.random.default_rng(0).integers(0, 99, (count, 8, 1 if symmetric else 8, 3))
        + 99 * labels[:, None, None, None]
    )
    images = np.broadcast_to(images, (count, 8, 8, 3)).astype(np.uint8)
    return Task(images, labels, np.arange(count), np.arange(count), Preprocessing(8))


def net(dropout=0.2):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(192, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 2)
    )


@pytest.mark.parametrize("count", [65, 10])
def test_odd_batches_train_and_every_image_is_scored(count):
    history = train(net(), task(count), Recipe(epochs=4, learning_rate=0.01), 0, CPU)
    assert history[-1].val_macro_f1 == 1
    assert np.concatenate(batches(np.arange(count), 64)).tolist() == list(range(count))


def test_the_recipe_is_adamw_under_torchs_cosine_schedule(monkeypatch):
    script_validation(monkeypatch, iter(range(9)).__next__)
    data, ours, plain = task(32, symmetric=True), net(0), net(0)
    train(ours, data, Recipe(epochs=3), 0, PLAIN)
    optimizer = torch.optim.AdamW(plain.parameters(), 3e-4, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(plain(inputs_of(data)), torch.from_numpy(data.labels)).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(ours[1].weight, plain[1].weight, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("shape", "out"), [((70, 64, 17, 12), 96), ((64, 256, 4, 4), 128), ((9, 128, 9, 10), 128)])
def test_fast_training_has_the_gradients_of_torchs_convolution(shape, out):
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Conv2d(shape[1], out, 3, padding=1), nn.SiLU(True)),
        torch.randn(shape, requires_grad=True),
    )

    def gradients():
        return torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])

    with fast_training(model):
        found = gradients()
    assert "forward" not in vars(model[0])
    assert all(0 < (ours - exact).norm() < 2e-5 * exact.norm() for ours, exact in zip(found, gradients(), strict=True))


@pytest.mark.parametrize(
    ("native", "runtime", "groups", "dtype"),
    [(True, CPU, 1, "bfloat16"), (True, CPU, 3, "float32"), (True, PLAIN, 1, "float32"), (False, CPU, 1, "float32")],
)
def test_a_cpu_trains_in_bfloat16_where_that_is_quicker_and_records_it(monkeypatch, native, runtime, groups, dtype):
    monkeypatch.setattr("weather.models.runtime.has_native_bfloat16", lambda: native)
    model, used = nn.Sequential(nn.Conv2d(3, 3, 1, groups=groups), net()), set()
    model[0].register_forward_hook(lambda _layer, _inputs, output: used.add(output.dtype))
    history = train(model, task(), Recipe(epochs=6, learning_rate=0.03), 0, runtime)
    assert used == {getattr(torch, dtype)} and {epoch.precision.removeprefix("mixed ") for epoch in history} == {dtype}
    assert max(epoch.val_macro_f1 for epoch in history) == 1
    assert all(weight.dtype == torch.float32 for weight in model.parameters())


def test_the_earliest_best_epoch_is_kept(monkeypatch):
    script_validation(monkeypatch, iter([0.1, 0.9, 0.9, 0.5, 0.1, 0.9]).__next__)
    long, short = net(), net()
    assert selected_epoch(train(long, task(), replace(SOURCE_RECIPE, epochs=4), 0, CPU)) == 2
    train(short, task(), replace(SOURCE_RECIPE, epochs=2), 0, CPU)
    assert state_digest(long.state_dict()) == state_digest(short.state_dict())


def test_two_epochs_a_kill_and_two_more_are_bit_identical_to_four(tmp_path, result, monkeypatch):
    whole, resumed, calls = net(), net(), []

    def rising_then_killed(*_):
        calls.append(1)
        if len(calls) == 7:
            raise KeyboardInterrupt
        return len(calls)

    script_validation(monkeypatch, rising_then_killed)
    recipe = Recipe(epochs=4, batch=16, jitter=0.1)
    train(whole, task(), recipe, 3, CPU)
    with pytest.raises(KeyboardInterrupt):
        train(net(), task(), recipe, 3, CPU, result)
    train(resumed, task(), recipe, 3, CPU, result)
    assert len(calls) == 9 and state_digest(resumed.state_dict()) == state_digest(whole.state_dict())
    (tmp_path / "model.progress").write_bytes((tmp_path / "model.progress").read_bytes()[:-99])
    with pytest.raises(InputError, match="damaged"):
        train(net(), task(), recipe, 3, CPU, result)


def test_a_non_finite_loss_stops_training(tmp_path, result):
    with pytest.raises(InputError, match="not finite in epoch 1"):
        train(net(), task(), Recipe(learning_rate=1e38, batch=8), 0, CPU, result)
    assert not (tmp_path / "model.progress").exists()


def test_class_weights_equalise_the_classes():
    assert class_weights(np.array([0, 0, 0, 1])).tolist() == pytest.approx([2 / 3, 2])


def test_jitter_stays_within_its_strength():
    torch.manual_seed(0)
    levels = jitter(torch.full((500, 3, 2, 2), 0.5), 0.1)
    assert (levels.min().item(), levels.max().item()) == pytest.approx((0.45, 0.55), abs=0.002)


def test_one_flipped_bit_in_a_checkpoint_is_noticed(tmp_path, checkpoint):
    content = bytearray(checkpoint.read_bytes())
    content[-5000] ^= 1
    (tmp_path / "m.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_checkpoint(tmp_path / "m.safetensors")


@pytest.mark.parametrize("balanced", [True, False])
def test_the_loss_is_cross_entropy_and_weighs_the_training_splits_classes_if_asked(balanced):
    data = replace(task(40, symmetric=True), train=np.r_[0:30:2, 1, 3, 5])
    ours, plain = net(0), net(0)
    [epoch] = train(ours, data, replace(SOURCE_RECIPE, epochs=1, jitter=0, balance_classes=balanced), 0, PLAIN)
    labels = torch.from_numpy(data.labels[data.train])
    each = -plain(inputs_of(data)).log_softmax(dim=1)[range(18), labels]
    loss = (each[labels == 0].mean() + each[labels == 1].mean()) / 2 if balanced else each.mean()
    loss.backward()
    assert epoch.loss == pytest.approx(loss.item(), rel=1e-5)
    weight = plain[4].weight
    torch.testing.assert_close(ours[4].weight, weight - 1e-3 * (weight.grad + 1e-4 * weight), atol=1e-6, rtol=0)


def test_validation_images_select_by_macro_f1_and_are_never_trained_on():
    data = replace(task(40), train=np.arange(30), val=np.arange(30, 40))
    mislabelled = replace(data, labels=np.r_[data.labels[:30], np.zeros(10, dtype=int)])
    recipe = Recipe(epochs=3, batch=8, learning_rate=0.01)
    right, wrong = (train(net(), each, recipe, 0, CPU) for each in (data, mislabelled))
    assert [epoch.loss for epoch in right] == [epoch.loss for epoch in wrong]
    assert (right[-1].val_macro_f1, wrong[-1].val_macro_f1) == pytest.approx((1, 2 / 3))


def test_each_epoch_shuffles_and_mirrors_anew():
    data, network, seen = task(32), net(), []
    network.register_forward_pre_hook(lambda module, x: seen.append(x[0]) if module.training else None)
    train(network, data, Recipe(epochs=2), 0, CPU)
    views = torch.cat([inputs_of(data), inputs_of(data).flip(-1)]).flatten(1)
    first, second = (torch.cdist(x.flatten(1), views).argmin(dim=1) for x in seen)
    assert sorted((first % 32).tolist()) == list(range(32)) and not (first % 32).equal(second % 32)
    assert 8 <= (first >= 32).sum() <= 24


def test_efficientnets_new_head_has_a_linear_layers_own_start():
    [start] = pretrained(["efficientnet_b0"], ["none"])
    head = start.new_model(4, "linear", seed=0).classifier[-1]
    assert head.weight.abs().max().item() == pytest.approx(head.in_features**-0.5, rel=0.01)


@pytest.mark.parametrize("arch", ["resnet18", "squeezenet1_1"])
def test_architectures_are_recognised(arch):
    assert recognise(build(arch, 1000)) == arch


def test_starting_weights_are_loaded_but_for_the_head_and_must_fit(state_dict):
    [start], state = pretrained(["resnet18"], [str(state_dict)]), torch.load(state_dict)
    model = start.new_model(3, "linear", seed=1)
    assert model.conv1.weight.equal(state["conv1.weight"]) and not model.fc.weight.equal(state["fc.weight"])
    with pytest.raises(InputError, match="does not fit resnet50"):
        pretrained(["resnet50"], [str(state_dict)])
