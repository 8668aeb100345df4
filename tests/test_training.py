import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from weather.accelerate.training import fast_training
from weather.config import SOURCE_RECIPE, Preprocessing, Recipe, batches, jitter
from weather.errors import InputError
from weather.models import training
from weather.models.architectures import build, find_layers, recognise
from weather.models.checkpoint import load_checkpoint
from weather.models.states import state_digest
from weather.models.training import Task, class_weights, train
from weather.models.weights import pretrained

CPU = torch.device("cpu")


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
    outcome = train(net(), task(count), Recipe(epochs=4, learning_rate=0.01), 0, CPU)
    assert outcome["history"][-1]["val_macro_f1"] == 1
    assert np.concatenate(batches(np.arange(count), 64)).tolist() == list(range(count))


def test_the_recipe_is_adamw_under_torchs_cosine_schedule(monkeypatch):
    rising = iter(range(9))
    monkeypatch.setattr(training, "macro_f1", lambda *_: next(rising))
    data, ours, plain = task(32, symmetric=True), net(0), net(0)
    train(ours, data, Recipe(epochs=3), 0, CPU)
    optimizer = torch.optim.AdamW(plain.parameters(), 3e-4, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(plain(data.preprocessing(data.images, CPU)), torch.from_numpy(data.labels)).backward()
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


def test_the_earliest_best_epoch_is_kept(monkeypatch):
    scripted = iter([0.1, 0.9, 0.9, 0.5, 0.1, 0.9])
    monkeypatch.setattr(training, "macro_f1", lambda *_: next(scripted))
    long, short = net(), net()
    assert train(long, task(), replace(SOURCE_RECIPE, epochs=4), 0, CPU)["selected_epoch"] == 2
    train(short, task(), replace(SOURCE_RECIPE, epochs=2), 0, CPU)
    assert state_digest(long.state_dict()) == state_digest(short.state_dict())


def test_two_epochs_a_kill_and_two_more_are_bit_identical_to_four(tmp_path, monkeypatch):
    whole, resumed, calls = net(), net(), []

    def rising_then_killed(*_):
        calls.append(1)
        if len(calls) == 7:
            raise KeyboardInterrupt
        return len(calls)

    monkeypatch.setattr(training, "macro_f1", rising_then_killed)
    recipe = Recipe(epochs=4, batch=16, jitter=0.1)
    train(whole, task(), recipe, 3, CPU)
    with pytest.raises(KeyboardInterrupt):
        train(net(), task(), recipe, 3, CPU, progress=tmp_path / "p")
    train(resumed, task(), recipe, 3, CPU, progress=tmp_path / "p")
    assert len(calls) == 9 and state_digest(resumed.state_dict()) == state_digest(whole.state_dict())
    (tmp_path / "p").write_bytes((tmp_path / "p").read_bytes()[:-99])
    with pytest.raises(InputError, match="damaged"):
        train(net(), task(), recipe, 3, CPU, progress=tmp_path / "p")


def test_a_non_finite_loss_stops_training(tmp_path):
    with pytest.raises(InputError, match="not finite in epoch 1"):
        train(net(), task(), Recipe(learning_rate=1e38, batch=8), 0, CPU, progress=tmp_path / "p")
    assert not (tmp_path / "p").exists()


def test_class_weights_equalise_the_classes():
    assert class_weights(np.array([0, 0, 0, 1])).tolist() == pytest.approx([2 / 3, 2])


def test_jitter_stays_within_its_strength():
    torch.manual_seed(0)
    levels = jitter(torch.full((500, 3, 2, 2), 0.5), 0.1)
    assert (levels.min().item(), levels.max().item()) == pytest.approx((0.45, 0.55), abs=0.002)


@pytest.mark.parametrize(
    ("arch", "layers"),
    [
        ("resnet18", ("layer4", "fc")),
        ("efficientnet_b0", ("features", "classifier.1")),
        ("squeezenet1_1", ("classifier.2", "classifier.1")),
    ],
)
def test_architectures_and_their_layers_are_recognised(arch, layers):
    model = build(arch, 1000)
    assert (recognise(model), find_layers(model, torch.zeros(1, 3, 64, 64))) == (arch, layers)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_wrappers_prefixes_give_the_same_logits(tmp_path, state_dict, prefix):
    state, expected = torch.load(state_dict), torchvision.models.resnet18(num_classes=3).eval()
    expected.load_state_dict(state)
    torch.save({"epoch": 3, "state_dict": {prefix + key: value for key, value in state.items()}}, tmp_path / "m.pth")
    x = torch.rand(1, 3, 32, 32)
    assert load_checkpoint(tmp_path / "m.pth", "resnet18", ["a", "b", "c"])[0](x).equal(expected(x))


def test_keys_and_shapes_that_do_not_match_are_an_error(tmp_path, state_dict):
    save_file({f"net.{key}": value for key, value in torch.load(state_dict).items()}, tmp_path / "m.safetensors")
    with pytest.raises(InputError, match=r"missing \(conv1.weight.*unexpected \(net\."):
        load_checkpoint(tmp_path / "m.safetensors", "resnet18", ["a", "b", "c"])
    with pytest.raises(InputError, match=r"2 classes.*fc.weight is \[3, 512\]"):
        load_checkpoint(state_dict, "resnet18", ["a", "b"])
    with pytest.raises(InputError, match=r"--arch.*--class-names"):
        load_checkpoint(state_dict)
    with pytest.raises(InputError, match="does not fit resnet50"):
        pretrained(["resnet50"], [str(state_dict)])


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_loading_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "m.pt").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(InputError, match="state_dict"):
        load_checkpoint(tmp_path / "m.pt", "resnet18", ["a", "b"])
    assert not (tmp_path / "ran").exists()


def test_one_flipped_bit_in_a_checkpoint_is_noticed(tmp_path, checkpoint):
    content = bytearray(checkpoint.read_bytes())
    content[-5000] ^= 1
    (tmp_path / "m.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_checkpoint(tmp_path / "m.safetensors")
