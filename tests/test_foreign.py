"""Small models of three libraries, saved as each library does, against that library and against Captum."""

import json

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from captum.attr import IntegratedGradients, LayerActivation, LayerGradientXActivation
from PIL import Image
from torch import nn
from torchvision import transforms

from weather.attribution import grad_cam, integrated_gradients
from weather.errors import InputError
from weather.models import foreign as opening
from weather.models.layers import find_layers
from weather.models.logits import as_logits
from weather.models.opening import ModelOptions
from weather.sanity import reset_copy

CLASSES = ["snow", "fog", "rain"]
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), dtype=np.uint8)).resize((120, 90))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*arguments, **_):
        pytest.fail(f"The hub was asked for {arguments}")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    torch.manual_seed(1)


def trained(model):
    """No parameter keeps the value that it starts with, and no branch is shut."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (0.02 if parameter.ndim > 1 else 0.2) * torch.randn_like(parameter)
    return model.eval()


def square(size):
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor(), normalise])


def as_function(preprocessing):
    if hasattr(preprocessing, "size"):
        assert (preprocessing.resize, tuple(preprocessing.mean)) == ("square", (0.485, 0.456, 0.406))
        return square(preprocessing.size)
    return preprocessing


def open_foreign(source, *options, **named):
    return opening.open_foreign(source, ModelOptions(*options, **named))


# Each of these saves a model, and returns it, its library's input for PICTURE, and what `open_foreign` makes of it.


def from_torchvision(folder, arch):
    model = trained(torchvision.models.get_model(arch, num_classes=3))
    torch.save(model.state_dict(), folder / "model.pt")
    return model, square(64)(PICTURE), open_foreign(folder / "model.pt", arch, CLASSES, size=64)


def timm_input(model, size):
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, *size)}
    return timm.data.create_transform(**config)(PICTURE)


def from_timm_state(folder, arch, **options):
    model = trained(timm.create_model(arch, num_classes=3, **options))
    torch.save(model.state_dict(), folder / "model.pt")
    return model, timm_input(model, (64, 64)), open_foreign(folder / "model.pt", f"timm:{arch}", CLASSES, size=64)


def from_timm_folder(folder, arch, **options):
    model = trained(timm.create_model(arch, num_classes=3, **options))
    timm.models.save_for_hf(model, folder, model_config={"label_names": CLASSES}, safe_serialization=True)
    return model, timm_input(model, options["img_size"]), open_foreign(folder)


def save_transformer(folder, kind, processor, **options):
    model_class = getattr(transformers, kind)
    model = trained(model_class(model_class.config_class(id2label=dict(enumerate(CLASSES)), **options)))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


def from_transformers(folder, kind, **options):
    crop = {"height": 32, "width": 32}
    processor = transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size=crop, image_mean=[0.3, 0.4, 0.5])
    model = save_transformer(folder, kind, processor, **options)
    return model, processor(PICTURE, return_tensors="pt")["pixel_values"][0], open_foreign(folder)


VIT = {"embed_dim": 24, "depth": 2, "num_heads": 2}
SWIN = {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4}
ENCODER = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
ENCODER |= {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
WIDE = {"img_size": (32, 48)}

# How it is saved, its name and options; then the end of Grad-CAM's layer's name, the layout of that layer (a number
# is that of the tokens before the patches), and the grid.
MATRIX = [
    (from_torchvision, "shufflenet_v2_x0_5", {}, "conv5", "NCHW", (2, 2)),
    (from_torchvision, "mobilenet_v3_small", {}, "features", "NCHW", (2, 2)),
    (from_timm_state, "test_resnet", {}, "layer4", "NCHW", (2, 2)),
    (from_timm_state, "test_convnext", {}, "norm_pre", "NCHW", (2, 2)),
    (from_timm_state, "test_vit", {"img_size": 64}, "blocks.5.norm1", 1, (4, 4)),
    (from_timm_folder, "deit_tiny_distilled_patch16_224", VIT | WIDE, "blocks.1.norm1", 2, (2, 3)),
    (from_timm_folder, "vit_small_patch14_reg4_dinov2", VIT | {"img_size": (42, 70)}, "blocks.1.norm1", 5, (3, 5)),
    (from_timm_folder, "swin_tiny_patch4_window7_224", SWIN | {"img_size": (32, 64)}, "norm", "NHWC", (4, 8)),
    (from_timm_folder, "cait_xxs24_224", VIT | WIDE, "blocks_token_only.1.norm1", 1, (2, 3)),
    (from_timm_folder, "eva02_tiny_patch14_224", VIT | {"img_size": (28, 42)}, "norm", 1, (2, 3)),
    (from_transformers, "ViTForImageClassification", ENCODER, "1.layernorm_before", 1, (4, 4)),
    (from_transformers, "DeiTForImageClassificationWithTeacher", ENCODER, "1.layernorm_before", 2, (4, 4)),
    (from_transformers, "Dinov2WithRegistersForImageClassification", ENCODER, "layernorm", 5, (4, 4)),
    (from_transformers, "SwinForImageClassification", SWIN | {"image_size": 32}, "swin.layernorm", 0, (4, 4)),
    (from_transformers, "ConvNextForImageClassification", STAGES | {"num_stages": 2}, "stages.1", "NCHW", (4, 4)),
]


def captum_cam(logits, layer, x, target, layout, grid):
    activation = LayerActivation(logits, layer).attribute(x)[0]
    gradient = LayerGradientXActivation(logits, layer, multiply_by_inputs=False).attribute(x, target)[0]
    if layout == "NCHW":
        return torch.einsum("chw,c->hw", activation, gradient.mean(dim=(1, 2))).relu()
    if layout == "NHWC":
        return (activation @ gradient.mean(dim=(0, 1))).relu()
    return (activation[layout:] @ gradient[layout:].mean(dim=0)).view(grid).relu()


@pytest.mark.parametrize(("save", "name", "options", "layer", "layout", "grid"), MATRIX, ids=[row[1] for row in MATRIX])
def test_probabilities_maps_and_resets(tmp_path, save, name, options, layer, layout, grid):
    original, own_input, foreign = save(tmp_path, name, **options)

    def logits(x):
        output = original(x)
        return getattr(output, "logits", output)

    x = as_function(foreign.preprocessing)(PICTURE)[None]
    model = as_logits(foreign.network, x, foreign.classes)
    assert foreign.classes == CLASSES and x[0].equal(own_input)
    assert f"{x.shape[2]} x {x.shape[3]}" in foreign.preprocessing_words
    torch.testing.assert_close(model(x).softmax(1), logits(x).softmax(1))

    layers = find_layers(model, x)
    assert layers.cam.endswith(layer)
    cams = grad_cam(model, x.repeat(3, 1, 1, 1), model.get_submodule(layers.cam), range(3), layers.reshape)
    target = cams.sum(dim=(1, 2)).argmax().item()
    expected = captum_cam(logits, original.get_submodule(layers.cam), x, target, layout, grid)
    assert expected.shape == grid and (cams[target] - expected).norm() < 1e-3 * expected.norm()
    expected = IntegratedGradients(logits).attribute(x, 0.1, target, n_steps=4)
    assert (integrated_gradients(model, x, 0.1, target, nodes=4).attribution - expected).norm() < 1e-3 * expected.norm()

    for constructor in (foreign.constructor, None):
        reset = reset_copy(model, constructor=constructor)
        assert not any(new.equal(old) for new, old in zip(reset.parameters(), model.parameters(), strict=True))
        structure = [key for key, _ in model.named_buffers() if key not in model.state_dict()]
        assert all(reset.get_buffer(key).equal(model.get_buffer(key)) for key in structure)
        assert (reset(x) - reset(-x)).abs().max() > 0 and reset(x).isfinite().all()


def test_a_vit_state_dict_tells_its_own_size(tmp_path):
    model = timm.create_model("test_vit2", num_classes=3, img_size=48)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    for size, expected in ((None, 48), (64, 64)):
        foreign = open_foreign(tmp_path / "model.pt", "timm:test_vit2", CLASSES, size=size, mean=(0, 0, 0))
        x = foreign.preprocessing(PICTURE)[None]
        assert x.shape[2:] == (expected, expected) and x.min() >= 0 and foreign.network(x).shape == (1, 3)


@pytest.fixture(scope="module")
def mobilenet(tmp_path_factory):
    """With one output, and a head replaced by dropout and a linear layer."""
    model, path = torchvision.models.mobilenet_v3_small(), tmp_path_factory.mktemp("mobilenet") / "model.pt"
    model.classifier = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(576, 1))
    torch.save(model.state_dict(), path)
    return model.eval(), path


def test_a_replaced_head_with_one_output(mobilenet):
    (model, path), x = mobilenet, torch.randn(2, 3, 32, 32)
    foreign = open_foreign(path, "mobilenet_v3_small", ["dry", "wet"])
    assert foreign.network(x).equal(model(x)) and foreign.preprocessing.size == 224
    with pytest.raises(InputError, match="1 outputs"):
        open_foreign(path, "mobilenet_v3_small", CLASSES)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mean": (123.7, 116.3, 103.5)}, "0.4851"),
        ({"std": (58.4, 57.1, 57.4)}, "255"),
        ({"std": (0.2, 0, 0.2)}, "positive"),
        ({"class_names": ["fog", "fog"]}, "twice"),
        ({"class_names": None}, "--class-names"),
        ({"arch": "vit_small_patch16_224"}, "--arch timm:vit_small"),
        ({"arch": "timm:hf-hub:owner/name"}, "not one of timm's"),
        ({"arch": "resnet18"}, "does not fit"),
        ({"arch": "inception_v3"}, "--no-transform-input"),
        ({"transform_input": True}, "only for"),
    ],
)
def test_bad_options_are_refused(mobilenet, options, words):
    with pytest.raises(InputError, match=words):
        open_foreign(mobilenet[1], **{"arch": "mobilenet_v3_small", "class_names": ["dry", "wet"]} | options)


def test_transform_input_is_obeyed_and_auxiliary_heads_are_ignored(tmp_path):
    model = torchvision.models.googlenet(transform_input=True, init_weights=False).eval()
    model.fc, x = nn.Linear(1024, 3), torch.randn(1, 3, 32, 32)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    foreign = open_foreign(tmp_path / "model.pt", "googlenet", CLASSES, transform_input=True)
    assert foreign.network.transform_input and foreign.network(x).equal(model(x))


@pytest.mark.parametrize("source", ["models/best.pth", "here/typo", "./runs/best", "runs/a/best", "best"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match="does not exist"):
        open_foreign(source)


def test_what_a_transformers_folder_says_can_be_overridden_but_not_contradicted(tmp_path):
    save_transformer(tmp_path, "ViTForImageClassification", transformers.ViTImageProcessor(size=32), **ENCODER)
    foreign = open_foreign(tmp_path, class_names=["a", "b", "c"], size=48, mean=(0, 0, 0), std=(1, 1, 1))
    x = foreign.preprocessing(PICTURE)[None]
    assert x.shape == (1, 3, 48, 48) and 0 <= x.min() < x.max() <= 1
    assert as_logits(foreign.network, x, foreign.classes)(x).shape == (1, 3)
    with pytest.raises(InputError, match="in the order snow, fog, rain"):
        open_foreign(tmp_path, class_names=sorted(CLASSES))
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="no image processor"):
        open_foreign(tmp_path)


def test_a_backbone_is_not_given_a_random_head(tmp_path):
    save_transformer(tmp_path, "ViTModel", transformers.ViTImageProcessor(size=32), **ENCODER)
    with pytest.raises(InputError, match="backbone"):
        open_foreign(tmp_path)


def test_code_in_a_folder_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(InputError, match="never run"):
        open_foreign(tmp_path)
    assert not (tmp_path / "ran").exists()
