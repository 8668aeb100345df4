"""Every form of output and wrapper gives the plain network's logits, or a refusal with a remedy."""

import copy
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from weather.errors import InputError
from weather.models.layers import name_of
from weather.models.logits import as_logits

CLASSES = ["fog", "rain", "snow"]
PROBE, X = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(0)).split([3, 5])


def network(outputs=3, scale=1):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Dropout(), nn.Linear(144, outputs))
    net[-1].weight.data *= scale
    return net.eval()


class Ending(nn.Module):
    def __init__(self, end, outputs=3, scale=1):
        super().__init__()
        self.net, self.end = network(outputs, scale), end

    def forward(self, x):
        return self.end(self.net(x))


@dataclasses.dataclass
class Result:
    features: torch.Tensor
    scores: torch.Tensor


ENDINGS = {
    "softmax module": nn.Softmax(1),
    "log-softmax module": nn.LogSoftmax(1),
    "softmax function": lambda z: F.softmax(z, dim=-1),
    "log of softmax": lambda z: z.softmax(1).log(),
    "exp of log-softmax": lambda z: torch.log_softmax(z, 1).exp(),
    "log-softmax by hand": lambda z: z - z.logsumexp(1, keepdim=True),
    "a gate of the same size before": lambda z: (z + 0 * (2 * z).sigmoid()).softmax(1),
    "object": lambda z: types.SimpleNamespace(logits=z, aux=2 * z),
    "dict": lambda z: {"aux": 2 * z, "logits": z},
    "dict of probabilities": lambda z: {"p": z.softmax(1), "label": z.argmax(1)},
    "dataclass": lambda z: Result(z.repeat(1, 2), z),
    "probabilities and logits": lambda z: (z.softmax(1), z),
    "logits and maps": lambda z: (z, z[:, :, None, None].expand(-1, -1, 2, 2)),
    "squeezed": torch.squeeze,
    "one cell": lambda z: z[:, :, None, None],
}


@pytest.mark.parametrize("scale", [1, 300])  # at 300 the probabilities are 0 and 1
@pytest.mark.parametrize("name", ENDINGS)
def test_the_true_logits_are_recovered(name, scale):
    model = copy.deepcopy(as_logits(Ending(ENDINGS[name], scale=scale), PROBE, CLASSES))
    assert list(model.state_dict()) == list(Ending(None).state_dict())
    for x in (X, X[:1]):
        torch.testing.assert_close(model(x), network(scale=scale)(x))
    nn.init.zeros_(model.net[-1].weight)  # the deep copy must compute with its own weights
    torch.testing.assert_close(model(X)[0], model.net[-1].bias)


@pytest.mark.parametrize(
    "end",
    [nn.Identity(), nn.Sigmoid(), nn.LogSigmoid(), lambda z: z[:, 0], lambda z: z.sigmoid_().squeeze()],
)
def test_one_output_gives_two_classes(end):
    logits, z = as_logits(Ending(end, 1), PROBE, ["dry", "wet"])(X), network(1)(X)[:, 0]
    torch.testing.assert_close(logits.softmax(1)[:, 1], z.sigmoid())
    torch.testing.assert_close(logits[:, 0], -logits[:, 1])


def test_an_average_of_softmaxes_keeps_its_probabilities():
    ensemble = Ending(lambda z: (z.softmax(1) + (3 * z).softmax(1)) / 2)
    torch.testing.assert_close(as_logits(ensemble, PROBE[:1], CLASSES)(X).softmax(1), ensemble(X))


def test_a_plain_model_is_a_plain_copy_after_two_passes():
    net, passes = network().train(), []
    with net[0].register_forward_hook(lambda *_: passes.append(1)):
        model = as_logits(net, PROBE, CLASSES)
    assert type(model) is nn.Sequential and "forward" not in vars(model) and len(passes) == 2
    assert net.training and not model.training and model[0].weight is not net[0].weight


def test_wrappers_and_half_precision_are_taken_off():
    inner = network()
    inner[0] = torch.compile(inner[0], backend="eager")
    wrapped = nn.DataParallel(torch.compile(inner, backend="eager"))
    model = as_logits(wrapped, PROBE, CLASSES)
    assert list(model.state_dict()) == list(network().state_dict())
    assert [name_of(wrapped, part, "layer") for part in (None, inner[0], "0", "module._orig_mod.4")] == ["", *"004"]
    with pytest.raises(InputError, match="no part of the model"):
        name_of(wrapped, model[0], "layer")
    torch.testing.assert_close(as_logits(network().half(), PROBE, CLASSES)(X), network()(X), atol=2e-3, rtol=0)
    assert as_logits(network().double(), PROBE, CLASSES)(X.double()).dtype == torch.float64


def test_a_pruned_model_is_copied():
    net = network()
    prune.l1_unstructured(net[0], "weight", 0.5)
    torch.testing.assert_close(copy.deepcopy(as_logits(net, PROBE, CLASSES))(X), net(X))


def closed_over():
    net = network()
    forward = net[0].forward
    net[0].forward = lambda x: 2 * forward(x)
    return net


REFUSED = {
    "TorchScript": (lambda: torch.jit.trace(network(), X), CLASSES),
    "4 outputs": (lambda: network(4), CLASSES),
    "1 outputs": (lambda: network(1), CLASSES),
    "at least two": (lambda: network(1), ["snow"]),
    "twice": (network, ["fog", "fog", "snow"]),
    "fails on a batch": (lambda: nn.Linear(5, 3), CLASSES),
    "several tensors": (lambda: Ending(lambda z: (z, 2 * z)), CLASSES),
    "sigmoid on each": (lambda: Ending(nn.Sigmoid()), CLASSES),
    "tensor of logits": (lambda: Ending(lambda z: z.argmax(1)), CLASSES),
    "not finite": (lambda: Ending(lambda z: z * torch.nan), CLASSES),
    "alone and in a batch": (lambda: Ending(lambda z: z - z.mean(0)), CLASSES),
    "closure": (closed_over, CLASSES),
    "torch.nn.Module": (lambda: network().state_dict(), CLASSES),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_audited_is_refused(words):
    make, classes = REFUSED[words]
    with pytest.raises(InputError, match=words):
        as_logits(make(), PROBE, classes)
