import contextlib
import copy
import subprocess
import sys
import tracemalloc
import types

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients, LayerGradCam
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from weather import demo
from weather.accelerate import accelerate
from weather.accelerate.convolution import FrozenConv
from weather.attribution import exact_eval, gauss_legendre, grad_cam, integrated_gradients
from weather.config import Preprocessing
from weather.errors import InputError
from weather.models.preprocessing import normalise, to_rgb
from weather.models.weights import pretrained


def toy(w, relu=None):
    layers = [nn.Conv2d(1, 1, 1, bias=False), relu or nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    net = nn.Sequential(*layers, nn.Linear(1, 1, bias=False))
    nn.init.ones_(net[0].weight)
    nn.init.constant_(net[-1].weight, w)
    return net


def small_net(seed=0):
    torch.manual_seed(seed)
    features = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Tanh()]
    return nn.Sequential(*features, nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def both(net, x):
    return grad_cam(net, x, net[3]), integrated_gradients(net, x, 0.0, nodes=(8,)).attribution


X = torch.randn(2, 3, 9, 12, generator=torch.Generator().manual_seed(1))
ONE = torch.ones(1, 1, dtype=torch.float64)


@pytest.mark.parametrize("inplace", [False, True])
def test_grad_cam_reads_the_layer_before_an_in_place_relu(inplace):
    net = toy(-1, nn.ReLU(inplace))
    assert grad_cam(net, torch.tensor([[[[-1.0, 2], [-3, 4]]]]), net[0]).tolist() == [[[0.125, 0], [0.375, 0]]]


@pytest.mark.parametrize(("w", "expected"), [(1, [[0.25, 0.5], [0.75, 1]]), (-1, [[0, 0], [0, 0]])])
def test_grad_cam_is_raw(w, expected):
    net = toy(w)
    assert grad_cam(net, torch.tensor([[[[1.0, 2], [3, 4]]]]), net[0]).tolist() == [expected]


def test_bad_layers_and_classes_are_named():
    net, conv = small_net(), nn.Conv2d(3, 3, 1)
    with pytest.raises(ValueError, match="ran 2 times"):
        grad_cam(nn.Sequential(conv, conv, net), X, conv)
    with pytest.raises(ValueError, match="never ran"):
        grad_cam(net, X, conv)
    tokens = nn.Sequential(nn.Flatten(2), nn.Flatten(1))
    with pytest.raises(ValueError, match="tokens"):
        grad_cam(tokens, X, tokens[0])
    for target in (3, -1, [0, 7]):
        with pytest.raises(ValueError, match="out of range"):
            grad_cam(net, X, net[3], target)
        with pytest.raises(ValueError, match="out of range"):
            integrated_gradients(net, X, 0.0, target)


@pytest.mark.parametrize("raises", [False, True])
def test_the_callers_model_and_rng_are_untouched(raises):
    net = small_net()
    net(X).sum().backward()
    net[4].eval()
    net[0].weight.requires_grad_(False)
    expected = both(copy.deepcopy(net).eval(), X)

    def disturb(*_):
        torch.rand(1)
        if raises:
            raise RuntimeError("forward failed")

    def snapshot():
        tensors = [*net.state_dict().values(), *(p.grad for p in net.parameters()), torch.get_rng_state()]
        flags = (
            [(m.training, len(m._forward_hooks)) for m in net.modules()],
            [p.requires_grad for p in net.parameters()],
        )
        return [tensor.tolist() for tensor in tensors], flags

    net[-1].register_forward_hook(disturb)
    before = snapshot()
    if raises:
        for explain in (lambda: grad_cam(net, X, net[3]), lambda: integrated_gradients(net, X, 0.0)):
            with pytest.raises(RuntimeError, match="forward failed"):
                explain()
    else:
        torch.testing.assert_close(both(net, X), expected, rtol=0, atol=0)
    assert snapshot() == before


@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_frozen_weights_and_the_callers_context_change_nothing(context):
    expected, frozen = both(small_net(), X), small_net().requires_grad_(False)
    with context():
        found = both(frozen, X.clone())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*CUDA")
def test_tf32_is_off_inside_and_restored(monkeypatch):
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: contextlib.nullcontext())
    before = torch.backends.cudnn.conv.fp32_precision
    with exact_eval(torch.relu, torch.device("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"


def test_three_nodes_integrate_a_cubic_exactly():
    assert abs(integrated_gradients(lambda x: x**3, ONE, 0.0, nodes=(3,)).attribution.item() - 1) < 1e-12


@pytest.mark.parametrize(
    ("function", "nodes", "converged"),
    [
        (lambda x: 100 * torch.relu(x - 0.85), 256, True),
        (lambda x: 100 * torch.relu(x - 0.80), 512, True),
        (lambda x: torch.sigmoid(1e7 * (x - 0.3)), 1024, False),
    ],
)
def test_the_ladder_stops_at_the_first_count_that_passes(function, nodes, converged):
    found = integrated_gradients(function, ONE, 0.0)
    assert (found.nodes.item(), found.converged.item()) == (nodes, converged)
    assert found.residual.item() == pytest.approx(abs(found.attribution - function(ONE) + function(0 * ONE)).item())


def test_each_input_climbs_its_own_ladder():
    found = integrated_gradients(lambda x: 100 * torch.relu(x - 0.8), torch.tensor([[1.0], [0.5]]).double(), 0.0)
    assert found.nodes.tolist() == [512, 256]


def test_an_input_equal_to_its_reference_gets_zeros():
    found = integrated_gradients(small_net(), X, X)
    assert not found.attribution.any() and found.converged.all()


@given(st.integers(1, 40), st.integers(0, 9))
def test_neither_chunks_nor_the_affine_shortcut_change_the_result(chunk, seed):
    net, x = small_net(seed).double().eval(), X.double()
    expected = integrated_gradients(lambda x: net(x), x, x.flip(0), nodes=(16,), chunk=16)
    for model in (net, accelerate(net)):
        torch.testing.assert_close(integrated_gradients(model, x, x.flip(0), nodes=(16,), chunk=chunk), expected)


def hook(layer):
    layer.register_forward_hook(lambda module, inputs, output: output**2)


def patch(layer):
    layer.forward = types.MethodType(lambda self, x: nn.Conv2d.forward(self, x) ** 2, layer)


@pytest.mark.parametrize("change", [hook, patch])
def test_a_changed_first_layer_is_honoured(change):
    net, hooked_later = small_net().double().eval(), accelerate(small_net().double())
    change(net[0])
    hook(hooked_later)
    for model in (net, accelerate(net), hooked_later):
        expected = integrated_gradients(model.__call__, X.double(), 0.0, nodes=(8,))
        torch.testing.assert_close(integrated_gradients(model, X.double(), 0.0, nodes=(8,)), expected)


def test_an_accelerated_model_runs_its_first_layer_once_a_path(monkeypatch):
    fast, forward, images = accelerate(small_net()), FrozenConv.forward, []

    def counting(layer, x, *residual):
        if x.shape[1] == 3:
            images.append(len(x))
        return forward(layer, x, *residual)

    monkeypatch.setattr(FrozenConv, "forward", counting)
    integrated_gradients(fast, X[:1], 0.0, nodes=64)
    assert 0 < sum(images) < 16


def test_grad_cam_takes_the_first_of_a_tuple_and_reshapes_it():
    class Tokens(nn.Module):
        def forward(self, maps):
            return maps.flatten(2).mT, maps.shape

    class Maps(nn.Module):
        def forward(self, pair):
            return pair[0].mT.reshape(pair[1])

    net = small_net()
    with_tokens = nn.Sequential(net[:4], Tokens(), Maps(), net[4:])
    cam = grad_cam(with_tokens, X, with_tokens[1], reshape=lambda tokens: tokens.mT.unflatten(2, (5, 8)))
    torch.testing.assert_close(cam, grad_cam(net, X, net[3]))


def test_memory_does_not_grow_with_the_nodes():
    def largest_batch(count):
        sizes = []
        integrated_gradients(lambda x: sizes.append(len(x)) or x**2, ONE, 0.0, nodes=(count,))
        return max(sizes)

    tracemalloc.start()
    assert largest_batch(256) == largest_batch(4096)
    assert tracemalloc.get_traced_memory()[1] < 2**21
    tracemalloc.stop()


@pytest.mark.parametrize("count", [1, 2, 7, 256, 1024])
def test_the_quadrature_is_numpys(count):
    nodes, weights = np.polynomial.legendre.leggauss(count)
    np.testing.assert_allclose(gauss_legendre(count), [(nodes + 1) / 2, weights / 2], atol=1e-13, rtol=0)


def test_captum_agrees_on_a_real_resnet():
    try:
        [start] = pretrained(["resnet18"], [])
    except InputError as error:
        pytest.skip(str(error))
    net, steps = start.new_model(21, "linear", 0).double().eval(), Preprocessing()
    pixels = np.array([demo.render(frame, 96, 64)[0] for frame in demo.collection(69)[:2]])
    # In channels-last layout, rounding breaks max pooling's ties in flat areas, and Captum differs from itself.
    x = normalise(to_rgb(pixels, torch.device("cpu")), steps).double().contiguous()
    black, target = normalise(torch.zeros_like(x), steps), net(x).argmax(dim=1)
    pairs = [
        (
            integrated_gradients(net, x, black, nodes=(12,)).attribution,
            IntegratedGradients(net).attribute(x, black, target, n_steps=12, method="gausslegendre"),
        ),
        (
            grad_cam(net, x, net.layer4[-1]),
            LayerGradCam(net, net.layer4[-1]).attribute(x, target, None, False, True)[:, 0],
        ),
    ]
    for ours, captum in pairs:
        assert (ours - captum).norm() < 1e-6 * captum.norm()


def test_each_math_file_works_when_copied_alone(tmp_path):
    checks = {
        "attribution": "m.integrated_gradients(lambda x: x**2, torch.ones(1, 1), 0.0).converged.all()",
        "masking": "m.mask_cells(torch.ones(1, 1, 7, 7), torch.arange(49), 5, 0.0).sum() == 44",
        "sanity": "m.spearman(torch.arange(3), -torch.arange(3)) == -1 and m.reset_copy(torch.nn.Linear(1, 1))",
        "adversarial": "m.ConditionedDiscriminator(4, 2)(torch.ones(3, 4), torch.ones(3, 2)).shape == (3,)",
    }
    program = "import runpy, sys, types, torch\nsys.modules['weather'] = sys.modules['torchvision'] = None\n"
    for name, check in checks.items():
        (tmp_path / name).write_bytes((ROOT / "weather" / f"{name}.py").read_bytes())
        program += f"m = types.SimpleNamespace(**runpy.run_path('{name}'))\nprint(bool({check}))\n"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split() == ["True"] * 4
