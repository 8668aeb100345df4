"""`accelerate` against the unmodified model, and its kernels against torch's own."""

import copy
import io
import types
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torchvision import models
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.resnet import BasicBlock, Bottleneck
from transformers import ResNetConfig, ResNetForImageClassification

from weather.accelerate import accelerate
from weather.accelerate.convolution import FrozenConv
from weather.accelerate.onednn import Geometry, has_packed_operators
from weather.accelerate.winograd import FrozenWinogradConv, WinogradConv, best_tile


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def trained(model):
    """Give every batch norm statistics and an affine map that are far from the identity."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for scale, shift in ((norm.running_var, norm.running_mean), (norm.weight, norm.bias)):
                if scale is not None:
                    nn.init.uniform_(scale, 0.5, 1.5)
                    nn.init.normal_(shift, std=0.2)
    return model.eval()


def conv(channels=64, out_channels=64, **options):
    return nn.Conv2d(channels, out_channels, 3, **{"padding": 1, **options})


def small_net(*middle):
    stem = [conv(3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return trained(nn.Sequential(*stem, *middle, BasicBlock(64, 64), nn.AdaptiveAvgPool2d(2), nn.Flatten()))


def output_and_gradient(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y.detach(), torch.autograd.grad(y.sin().sum(), x)[0]


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return (actual - expected).norm() / expected.norm()


def assert_same_function(fast, model, x):
    (y, gradient), (expected, expected_gradient) = output_and_gradient(fast, x), output_and_gradient(model, x)
    assert error(y, expected) < 1e-5
    assert error(gradient, expected_gradient) < 5e-3  # a ReLU or a maximum may flip at rounding level
    with torch.no_grad():
        assert error(fast(x), expected) < 1e-5


def calls(model, x):
    """The names of the functions that a call runs, once the model has met such an input."""
    names = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), keywords=None):
            names.append(function.__name__)
            return function(*arguments, **keywords or {})

    model(x)
    with Watch():
        model(x)
    return names


def is_rewritten(fast, x):
    """For a model that has a batch norm after a convolution."""
    x = x.clone().requires_grad_()
    return calls(fast, x).count("batch_norm") < calls(fast.original, x).count("batch_norm")


class HuggingFace(nn.Module):
    def __init__(self):
        super().__init__()
        config = ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=5)
        self.model = ResNetForImageClassification(config)

    def forward(self, x):
        return self.model(pixel_values=x).logits


def small_vgg():
    model = models.VGG(models.vgg.make_layers([64, 64, "M", 64, "M"], batch_norm=True), 5, init_weights=False)
    model.classifier = nn.Sequential(nn.Dropout(), nn.Linear(64 * 49, 5))
    return model


BACKBONES = {
    "resnet": lambda: models.ResNet(BasicBlock, [1, 1, 1, 1], 5),
    "bottleneck": lambda: models.ResNet(Bottleneck, [2, 1, 1, 1], 5, width_per_group=32),
    "densenet": lambda: models.DenseNet(32, (2, 2), num_classes=5),
    "efficientnet": lambda: models.EfficientNet([MBConvConfig(4, 3, 2, 16, 24, 2)], 0.2, num_classes=5),
    "vgg": small_vgg,
    "timm resnet": lambda: timm.create_model("resnet10t", num_classes=5, zero_init_last=False),
    "timm regnet": lambda: timm.create_model("regnety_002", num_classes=5),
    "timm mobilenet": lambda: timm.create_model("mobilenetv3_small_050", num_classes=5),
    "hugging face": HuggingFace,
}


@pytest.mark.parametrize("name", BACKBONES)
def test_backbones_are_rewritten_and_keep_their_function(name):
    model = trained(BACKBONES[name]())
    fast = accelerate(model)
    for shape in ((3, 3, 61, 45), (1, 3, 9, 12)):
        assert_same_function(fast, model, torch.randn(shape))
        assert is_rewritten(fast, torch.randn(shape))


def test_the_parts_of_a_model_that_cannot_be_traced_are_rewritten():
    model, x = HuggingFace().model.eval(), torch.randn(2, 3, 32, 32)
    model.forward = types.MethodType(lambda self, x: type(self).forward(self, x).logits[: len(x)], model)
    fast = accelerate(model)
    assert_same_function(fast, model, x)
    assert "batch_norm" in calls(model, x) and "batch_norm" not in calls(fast, x)


def test_a_transformers_linear_layers_are_rewritten():
    model = timm.create_model("vit_tiny_patch16_224", depth=2, img_size=96, num_classes=5).eval()
    fast, x = accelerate(model), torch.randn(3, 3, 96, 96)
    assert_same_function(fast, model, x)
    assert calls(fast, x).count("linear") == 1 < calls(model, x).count("linear")


@given(
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.tuples(st.integers(0, 3), st.integers(0, 3)),
    st.sampled_from([(1, 1), (2, 2), (1, 2)]),
    st.sampled_from([(1, 1), (2, 1)]),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([("none", nn.Identity()), ("relu", F.relu), ("swish", F.silu), ("hardswish", F.hardswish)]),
    st.sampled_from(["none", "whole", "broadcast"]),
)
def test_any_frozen_convolution_is_torchs(kernel, padding, stride, dilation, groups, activation, residual):
    layer = nn.Conv2d(8, 16, kernel, stride, padding, dilation, groups).requires_grad_(False)
    frozen, x = (
        FrozenConv(layer.weight, layer.bias, Geometry(padding, stride, dilation, groups)),
        torch.randn(2, 8, 9, 8),
    )
    frozen.activation, activate = activation
    summand = {"none": lambda _: None, "whole": lambda x: layer(x.flip(0)), "broadcast": torch.mean}[residual]
    expected = lambda x: activate(layer(x) + (0 if residual == "none" else summand(x)))  # noqa: E731
    assert_same_function(lambda x: frozen(x, summand(x)), expected, x)


@pytest.mark.parametrize("tile", [3, 4, 5])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 9), (3, 7, 7), (2, 14, 5), (4, 15, 13), (7, 90, 83)])
@pytest.mark.parametrize("kernel", [WinogradConv, FrozenWinogradConv])
def test_winograd_matches_conv2d(kernel, tile, shape):
    x, weight, bias = torch.randn(shape[0], 5, *shape[1:]), torch.randn(11, 5, 3, 3), torch.randn(11)
    expected, residual = F.conv2d(x, weight, bias, padding=1), torch.randn(shape[0], 11, *shape[1:])
    assert error(kernel(weight, tile)(x, bias), expected) < 1e-5
    assert error(kernel(weight, tile)(x, bias, residual, "relu"), F.relu(expected + residual)) < 1e-5


def test_frozen_convolution_has_exact_first_and_second_derivatives():
    layer, x = conv(64, 48).requires_grad_(False), torch.randn(4, 64, 15, 16, requires_grad=True)
    assert best_tile(x, 48) is not None

    def derivatives(f):
        (first,) = torch.autograd.grad(f(x).pow(3).sum(), x, create_graph=True)
        return output_and_gradient(f, x.detach())[1], first, torch.autograd.grad(first.square().sum(), x)[0]

    frozen = FrozenConv(layer.weight, layer.bias, Geometry(padding=(1, 1)))
    for actual, expected in zip(derivatives(frozen), derivatives(layer), strict=True):
        assert error(actual, expected) < 1e-5


def test_the_model_and_the_random_state_are_untouched():
    model = small_net().train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fast = accelerate(model)
    assert torch.equal(random_state, torch.get_rng_state())
    assert not any(m.training for m in fast.modules()) and not any(p.requires_grad for p in fast.parameters())
    for parameter in fast.parameters():
        parameter.zero_()
    assert all(m.training for m in model.modules()) and all(p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class DoubledConv(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).flip(1).view(x.shape) if x.sum() != 0 else x


def hooked(module):
    module.register_forward_hook(lambda _module, _inputs, output: output + 1)
    return module


def patched(module):
    module.forward = torch.tanh
    return module


def shared():
    layer = conv()
    return [layer, nn.BatchNorm2d(64), layer, nn.BatchNorm2d(64), layer]


class Computing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.a, self.b, self.norm = function, conv(), conv(), nn.BatchNorm2d(64)

    def forward(self, x):
        return self.function(self, x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return 1 * x

    @staticmethod
    def backward(_, grad):
        return -grad


def without_gradient(m, x):
    with torch.no_grad():
        side = m.a(x)
    return x + side / 30


def used_twice(m, x):
    y = m.a(x)
    return m.norm(y) + F.relu(y) + y


UNUSUAL = {
    "own gradient": lambda: [Computing(lambda m, x: x + Reversed.apply(m.a(x)) / 30)],
    "no gradient": lambda: [Computing(without_gradient)],
    "used twice": lambda: [Computing(used_twice)],
    "two branches": lambda: [Computing(lambda m, x: F.relu(m.a(x) + m.b(x)))],
    "scaled sum": lambda: [Computing(lambda m, x: torch.add(m.a(x), x, alpha=2))],
    "broadcast sum": lambda: [Computing(lambda m, x: (m.a(x) + x.mean((2, 3), keepdim=True)).relu())],
    "weights from the input": lambda: [Computing(lambda m, x: F.conv2d(x, m.a.weight * x.mean(), padding=1))],
    "traced view": lambda: [Computing(lambda m, x: m.a(x).view(x.size(0), -1).flip(1).view(x.shape))],
    "norm before": lambda: [nn.BatchNorm2d(64), nn.ReLU(inplace=True), conv()],
    "subclass": lambda: [DoubledConv(64, 64, 3, padding=1), nn.BatchNorm2d(64)],
    "calls view": lambda: [Viewing()],
    "hooked convolution": lambda: [hooked(conv()), nn.BatchNorm2d(64)],
    "hooked norm": lambda: [conv(), hooked(nn.BatchNorm2d(64))],
    "hooked chain": lambda: [hooked(nn.Sequential(conv(), nn.BatchNorm2d(64)))],
    "patched": lambda: [patched(conv()), nn.BatchNorm2d(64)],
    "pruned": lambda: [prune.l1_unstructured(conv(), "weight", 0.5), nn.BatchNorm2d(64)],
    "weight norm": lambda: [nn.utils.parametrizations.weight_norm(conv()), nn.BatchNorm2d(64)],
    "shared": shared,
    "reflected": lambda: [conv(padding_mode="reflect"), nn.BatchNorm2d(64)],
    "geometry": lambda: [conv(padding="same"), conv(dilation=2), conv(groups=2), conv(padding=(0, 1))],
    "batch statistics": lambda: [conv(), nn.BatchNorm2d(64, track_running_stats=False)],
    "no affine map": lambda: [conv(bias=False), nn.BatchNorm2d(64, affine=False)],
    "in place after pooling": lambda: [nn.LeakyReLU(inplace=True)],
    "average": lambda: [nn.Conv2d(64, 64, 1), nn.AvgPool2d(2, ceil_mode=True)],
    "padded average": lambda: [nn.Conv2d(64, 64, 1), nn.AvgPool2d(3, 1, 1)],
    "other pooling": lambda: [conv(), nn.ReLU(), nn.MaxPool2d((3, 2), (2, 1), (1, 0), ceil_mode=True)],
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_layers_keep_their_function_and_the_rest_is_rewritten(name):
    model, x = small_net(*UNUSUAL[name]()), torch.randn(3, 3, 31, 26)
    fast = accelerate(model)
    assert_same_function(fast, model, x)
    assert is_rewritten(fast, x) or name in ("calls view", "in place after pooling")


def changes_an_alias(m, x):
    y = alias = m.a(x)
    y += x
    return y * alias


def adds_to_a_new_tensor(m, x):
    return torch.zeros(1, 64, 1, 1).add_(m.a(x).mean((0, 2, 3), keepdim=True)) + x


def asks_for_a_tensor(m, x):
    return m.a(x) if isinstance(x, torch.Tensor) else x


def loses_its_gradient(m, x):
    return x if isinstance(x, torch.Tensor) else x.detach() + 0 * x


def merges_images_and_channels(m, x):
    return m.a(x).view(len(x) * 64, -1).view(x.shape)


@pytest.mark.parametrize(
    "function",
    [changes_an_alias, adds_to_a_new_tensor, asks_for_a_tensor, loses_its_gradient, merges_images_and_channels],
)
def test_the_probe_finds_a_graph_that_computes_something_else(function):
    model, x = small_net(Computing(function)), torch.randn(3, 3, 31, 26)
    fast = accelerate(model)
    assert_same_function(fast, model, x)
    assert not is_rewritten(fast, x)


def test_other_arguments_and_outputs_are_the_originals():
    class Pair(nn.Module):
        def forward(self, x, scale=2):
            return x * scale, "text"

    fast, x = accelerate(Pair()), torch.ones(1, 2)
    assert (fast(x)[0].sum(), fast(x, scale=3)[0].sum(), fast(x)[1]) == (4, 6, "text")


def test_float64_before_or_after():
    model, x = small_net().double(), torch.randn(2, 3, 32, 32, dtype=torch.float64)
    for actual, expected in zip(output_and_gradient(accelerate(model), x), output_and_gradient(model, x), strict=True):
        assert error(actual, expected) < 1e-12
    fast = accelerate(copy.deepcopy(model).float())
    fast(x.float())
    assert_same_function(fast.double(), model, x)


def test_gradients_work_after_inference_mode():
    model, x = small_net(), torch.randn(2, 3, 38, 34)
    with torch.inference_mode():
        fast = accelerate(model)
        assert error(fast(x), model(x)) < 1e-5
    assert_same_function(fast, model, x)
    assert_same_function(copy.deepcopy(fast), model, x)


def test_moving_a_used_copy_or_turning_onednn_off_changes_nothing():
    model, x = small_net(), torch.randn(4, 3, 32, 32)
    fast, buffer = accelerate(model), io.BytesIO()
    assert_same_function(fast, model, x)
    torch.save(fast, buffer)
    assert_same_function(torch.load(io.BytesIO(buffer.getvalue()), weights_only=False), model, x)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_same_function(fast, model, x)


@pytest.mark.parametrize("name", ["_convolution_pointwise", "_reorder_convolution_weight"])
def test_a_missing_private_operator_changes_nothing(monkeypatch, request, name):
    others = {"_convolution_pointwise", "_reorder_convolution_weight"} - {name}
    remaining = SimpleNamespace(**{other: getattr(torch.ops.mkldnn, other) for other in others})
    monkeypatch.setattr(torch.ops, "mkldnn", remaining)
    has_packed_operators.cache_clear()
    request.addfinalizer(has_packed_operators.cache_clear)
    model, x = small_net(), torch.randn(4, 3, 32, 32)
    fast = accelerate(model)
    assert_same_function(fast, model, x)
    assert is_rewritten(fast, x)


def test_empty_batches_and_function_transforms():
    model, x = small_net(), torch.randn(2, 3, 32, 32)
    fast = accelerate(model)
    assert fast(x[:0]).shape == model(x[:0]).shape
    assert error(torch.func.grad(lambda x: fast(x).sin().sum())(x), output_and_gradient(model, x)[1]) < 5e-3


def test_threads_share_one_copy():
    model = small_net()
    fast, inputs = accelerate(model), [torch.randn(2, 3, 30 + i % 2, 40) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: assert_same_function(fast, model, x), inputs))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda():
    model = small_net().double().cuda()  # float64 keeps TF32 out of the comparison
    assert_same_function(accelerate(model), model, torch.randn(2, 3, 32, 32).double().cuda())
