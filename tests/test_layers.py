"""Layers and layouts on networks whose truth is known by construction."""

import pytest
import timm
import torch
import torchvision
from torch import nn

from weather.attribution import grad_cam
from weather.errors import InputError
from weather.models.layers import find_layers


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def tokens(maps, before=0, after=0):
    others = torch.linspace(-1, 1, (before + after) * maps.shape[1]).view(1, -1, maps.shape[1])
    others = others.expand(len(maps), -1, -1)
    return torch.cat([others[:, :before], maps.flatten(2).mT, others[:, before:]], dim=1)


def windows(maps):
    """[N, windows, 2 x 2, C]"""
    return maps.unfold(2, 2, 2).unfold(3, 2, 2).flatten(4).flatten(2, 3).permute(0, 2, 3, 1)


def arranged(arrange):
    """Layer 1 rearranges the feature maps of layer 0, and every value of it reaches the logits."""
    flatten = Apply(lambda z: z.sin().reshape(1, -1))
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), Apply(arrange), flatten, nn.LazyLinear(3))


def ready(net, x):
    net(x)
    return net.eval()


LAYOUTS = {
    "channels first, 8 x 8 x 8": (lambda maps: maps, (32, 32)),
    "channels last, 8 x 8 x 8": (lambda maps: maps.permute(0, 2, 3, 1), (32, 32)),
    "channels last, wide": (lambda maps: maps.permute(0, 2, 3, 1), (16, 32)),
    "4 x 4 after five tokens": (lambda maps: tokens(maps, 5), (16, 16)),
    "4 x 5 after one token": (lambda maps: tokens(maps, 1), (16, 20)),
    "5 x 4 after one token": (lambda maps: tokens(maps, 1), (20, 16)),
    "a class token last": (lambda maps: tokens(maps, 0, 1), (16, 24)),
    "as many tokens as channels": (tokens, (8, 16)),
    "tokens by window": (lambda maps: windows(maps).flatten(1, 2), (16, 24)),
    "sequence first": (lambda maps: tokens(maps, 1).transpose(0, 1), (16, 24)),
    "channels before tokens": (lambda maps: maps.flatten(2), (16, 24)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_reshape_gives_back_the_feature_maps(name):
    arrange, size = LAYOUTS[name]
    x = torch.randn(1, 3, *size)
    net = ready(arranged(arrange), x)
    reshape = find_layers(net, x, "1").reshape or nn.Identity()
    maps = net[0](torch.randn(2, 3, *size))
    assert reshape(arrange(maps)).equal(maps)


@pytest.mark.parametrize("size", [(16, 16), (16, 24), (32, 32)])
@pytest.mark.parametrize(
    "arrange",
    [
        windows,
        lambda maps: windows(maps).flatten(0, 1),
        lambda maps: tokens(maps.mT),
        lambda maps: tokens(maps.roll((1, 1), (2, 3))),
        lambda maps: tokens(maps).unflatten(2, (2, 4)).transpose(1, 2),
    ],
    ids=["windows", "windows as a batch", "tokens by column", "shifted", "heads"],
)
def test_other_orders_are_not_taken_for_a_grid(arrange, size):
    x = torch.randn(1, 3, *size)
    net = ready(arranged(arrange), x)
    with pytest.raises(InputError, match="none to use '0'"):
        find_layers(net, x, "1")


class Mixing(nn.Module):
    """Keeps each token recognisable, but makes it respond to the whole image far more than to its own patch."""

    def forward(self, z):
        return z + 0.05 * (300 * z.sum(dim=1, keepdim=True) + torch.arange(z[0].numel()).view(z.shape[1:]) ** 2).sin()


def test_tokens_that_respond_to_the_whole_image_are_followed_back():
    x = torch.randn(1, 3, 16, 24)
    layers = nn.Conv2d(3, 16, 4, 4), Apply(tokens), Mixing(), Mixing(), Apply(lambda z: torch.cat([z[:, :1] * 0, z], 1))
    found = find_layers(ready(nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3)), x), x)
    assert (found.cam, found.reshape.first_patch, found.reshape.height, found.reshape.width) == ("4", 1, 4, 6)


def test_channels_last_maps_with_the_sides_of_earlier_ones():
    merge = Apply(lambda maps: maps[:, :, ::2, ::2].permute(0, 2, 3, 1))  # [N, 8, 4, 8] -> [N, 2, 4, 8]
    x = torch.randn(1, 3, 16, 32)
    assert find_layers(ready(arranged(merge), x), x).reshape.channel_axis == 3


def vit(**options):
    return timm.models.VisionTransformer((24, 40), 8, num_classes=2, embed_dim=24, depth=2, num_heads=2, **options)


@pytest.mark.parametrize("corner", [(0, 0), (0, 4), (2, 0), (2, 4)])
def test_a_transformer_decided_by_one_corner_has_its_peak_there(corner):
    """Built by hand: the last attention averages the patches' colours into the class token, and the head reads that."""
    model = vit(reg_tokens=2).eval().requires_grad_(False)
    embedding, attention = model.patch_embed.proj, model.blocks[-1].attn
    for parameter in (embedding.weight, model.pos_embed, *model.blocks[0].parameters()):
        parameter.zero_()
    embedding.weight[0, 0] = embedding.weight[1, 1] = 1 / 64
    embedding.bias[:4] = torch.tensor([0, 0, 3, -3])
    attention.qkv.weight[48:] = attention.proj.weight[:] = torch.eye(24)
    model.head.weight[:] = torch.eye(2, 24)

    row, column = corner
    x = 0.3 * torch.randn(2, 3, 24, 40)
    x[[0, 1], [0, 1], 8 * row : 8 * row + 8, 8 * column : 8 * column + 8] += 2
    assert model(x).argmax(dim=1).tolist() == [0, 1]
    layers = find_layers(model, x[:1])
    cam = grad_cam(model, x, model.get_submodule(layers.cam), reshape=layers.reshape)
    assert layers.cam == "blocks.1.norm1"
    assert cam.shape == (2, 3, 5) and cam.flatten(1).argmax(dim=1).tolist() == [5 * row + column] * 2


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ("blocks.1", "no longer reach"),
        ("head", "neither"),
        ("blocks.1.attn.q_norm", "no Grad-CAM map"),
        ("x", "no part"),
    ],
)
def test_a_layer_that_cannot_serve_is_refused(layer, words):
    with pytest.raises(InputError, match=words):
        find_layers(vit().eval(), torch.randn(1, 3, 24, 40), layer)


def test_a_model_without_gradients_is_refused():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), Apply(torch.Tensor.detach), nn.Conv2d(4, 3, 3), nn.Flatten())
    with pytest.raises(InputError, match="No gradient"):
        find_layers(net, torch.randn(1, 3, 8, 8))
    assert all(parameter.requires_grad for parameter in net.parameters())


def test_the_defaults_of_a_resnet():
    net = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 3).eval()
    large, small = (find_layers(net, torch.randn(1, 3, side, side)) for side in (64, 32))
    assert (large.cam, small.cam, large.reshape, large.classifier) == ("layer4", "layer3", None, "fc")
    assert large.stages == ["fc", "layer4", "layer3", "layer2", "layer1", "bn1", "conv1"]
    net.fc = nn.Sequential(nn.Linear(512, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))
    assert find_layers(net, torch.randn(1, 3, 64, 64)).classifier == "fc"


def test_a_pretrained_hidden_layer_is_not_the_classifier():
    net = torchvision.models.mobilenet_v3_small(num_classes=3).eval()
    assert find_layers(net, torch.randn(1, 3, 64, 64)).classifier == "classifier.3"


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.twin, self.auxiliary = nn.Linear(4, 3), nn.Linear(4, 3), nn.Conv2d(4, 3, 1)
        self.late, self.early, self.unused = nn.Conv2d(4, 4, 3), nn.Conv2d(3, 4, 3), nn.Linear(4, 3)

    def forward(self, x):
        maps = self.late(self.early(x))
        logits = self.twin(maps.mean(dim=(2, 3))) + self.head(maps.mean(dim=(2, 3)))
        self.auxiliary(maps)
        return logits


def test_layers_go_by_execution_and_not_by_definition():
    layers = find_layers(HeadFirst(), torch.randn(1, 3, 9, 9))
    assert (layers.cam, layers.classifier, layers.other_heads) == ("late", "head", ["twin"])
    assert layers.stages == ["head", "twin", "late", "early"]
