"""Other people's models from end to end: `weather.load`, `weather predict` and `explain`, and `audit_model`."""

import csv
import logging
import random

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from conftest import CLASSES, put, rows, run, scene
from PIL import Image
from torch import nn
from torchvision import transforms

import weather
from weather.__main__ import main
from weather.accelerate.winograd import WinogradConv
from weather.models.architectures import recognise
from weather.models.preprocessing import preprocessor, refuse_random

SMALL = {"size": 32, "per_class": 1, "max_errors": 1, "nodes": [2]}
STATE_DICT = ["--arch", "resnet18", "--class-names", *CLASSES, "--size", 32]


def tiny(outputs=3, channels=3):
    torch.manual_seed(0)
    features = nn.Conv2d(channels, 6, 3, 2), nn.Tanh()
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, outputs)).eval()


def wide(image):
    return transforms.functional.to_tensor(image.resize((24, 16)))


def bgr(image):
    return 255 * wide(image).flip(0) - torch.tensor([104.0, 117, 123])[:, None, None]


@pytest.mark.parametrize(("transform", "mode"), [(bgr, "RGB"), (lambda image: 2 * wide(image.convert("L")) - 1, "L")])
def test_an_input_shows_in_its_true_colours(transform, mode):
    inputs, image = preprocessor(transform, torch.device("cpu")), scene(0)
    torch.testing.assert_close(inputs.to_picture(inputs.of(image))[0], wide(image.convert(mode)).expand(3, -1, -1))


@pytest.mark.parametrize("seed", range(4))
def test_a_random_transform_is_refused_whatever_the_generators_hold(seed):
    own = np.random.default_rng(seed)
    torch.manual_seed(seed)
    random.seed(seed)
    for chance, rate in ((lambda: torch.rand(1), 0.5), (random.random, 0.02), (own.random, 0.5)):
        with pytest.raises(weather.InputError, match="random"):
            refuse_random(lambda image, chance=chance, rate=rate: wide(image).flip(2 if chance() < rate else 1))


def confident_softmax():
    model = tiny()
    model[-1].weight.data *= 30
    return nn.Sequential(*model, nn.Softmax(1)), CLASSES, lambda output: output


def one_logit():
    return tiny(1), CLASSES[:2], lambda z: torch.cat([1 - z.sigmoid(), z.sigmoid()])


@pytest.mark.parametrize("make", [confident_softmax, one_logit])
def test_the_audit_reports_the_models_own_probabilities(tmp_path, quick, make):
    model, classes, probabilities = make()
    for i in range(6):
        put(tmp_path / "data" / classes[i % len(classes)] / f"{i}.png", scene(i, i))
    weather.audit_model(model, tmp_path / "data", out=tmp_path / "out", preprocess=wide, **SMALL)
    reported = {row["path"]: float(row["probability"]) for row in rows(tmp_path / "out/xai/masking.csv")}
    for row in rows(tmp_path / "out/xai/panel.csv"):
        own = probabilities(model(wide(Image.open(tmp_path / "data" / row["path"]))[None])[0])
        assert row["predicted"] == classes[own.argmax()]
        assert reported[row["path"]] == pytest.approx(own.max().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (tiny(4), {}, "4 outputs"),
        (tiny(channels=1), {}, "fails on a batch"),
        (tiny(), {"layer": "4"}, "no Grad-CAM map"),
        (tiny(), {"classifier": "1"}, "no weights"),
        (tiny(), {"mean": (124, 116, 104)}, "255"),
        (tiny(), {"size": 5}, "too small"),
        (tiny(), {"preprocess": transforms.Normalize(0, 1)}, "preprocess fails"),
        (tiny(), {"preprocess": transforms.Compose([transforms.RandomHorizontalFlip(), wide])}, "random"),
    ],
)
def test_nothing_is_written_for_a_model_that_is_refused(tmp_path, photos, model, options, words):
    with pytest.raises(weather.InputError, match=words):
        weather.audit_model(model, photos, out=tmp_path / "out", **SMALL | options)
    assert not (tmp_path / "out").exists()


def save_timm(folder):
    model = timm.create_model("vit_tiny_patch16_224", num_classes=3, img_size=48, embed_dim=24, depth=2).eval()
    timm.models.save_for_hf(model, folder, model_config={"label_names": CLASSES}, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"input_size": (3, 48, 48)})
    return lambda image: model(transform(image)[None])


def save_transformers(folder):
    shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=48, id2label=dict(enumerate(CLASSES)), **shape)
    model, processor = transformers.ViTForImageClassification(config).eval(), transformers.ViTImageProcessor(size=48)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return lambda image: model(**processor(image, return_tensors="pt")).logits


@pytest.mark.parametrize("save", [save_timm, save_transformers])
def test_a_folder_needs_no_options(tmp_path, photos, capsys, caplog, save):
    file = photos / "fog" / "0.png"
    own = save(tmp_path)(Image.open(file))[0].softmax(0)
    with caplog.at_level(logging.INFO, "weather"):
        explanation = weather.load(tmp_path).explain(file, nodes=[2])
    assert all(words in caplog.text for words in ("48 x 48", "mean 0.5 0.5 0.5", "fog, rain, snow"))
    assert list(explanation.prediction.probabilities.values()) == pytest.approx(own.tolist(), abs=1e-6)
    assert explanation.maps["grad-cam"].shape == (3, 3)
    run(main, "predict", tmp_path, file)
    [row] = csv.DictReader(capsys.readouterr().out.splitlines())
    assert float(row["probability"]) == pytest.approx(own.max().item(), abs=1e-5)


def test_explain_keeps_earlier_rows_and_takes_a_long_name(tmp_path, state_dict, quick):
    files = [put(tmp_path / name, scene(0)) for name in ("a.png", "霧" * 80 + ".png")]
    for file in files:
        run(main, "explain", state_dict, file, *STATE_DICT, "--nodes", 2, "--out", tmp_path / "out")
    table = rows(tmp_path / "out/explanations.csv")
    assert [row["path"] for row in table] == [str(file) for file in files]
    assert all((tmp_path / "out" / row["picture"]).exists() for row in table)


def test_without_acceleration_everything_is_plain_pytorch(photos, state_dict, monkeypatch):
    def forbidden(*_):
        pytest.fail("Winograd's method was used")

    monkeypatch.setattr(WinogradConv, "__init__", forbidden)
    options = {"arch": "resnet18", "class_names": CLASSES, "size": 64}
    weather.load(state_dict, **options, accelerate=False).explain(scene(0), nodes=[4])
    run(main, "predict", state_dict, photos / "fog", *STATE_DICT, "--size", 64, "--no-accelerate")
    with pytest.raises(pytest.fail.Exception):
        weather.load(state_dict, **options).explain(scene(0), nodes=[4])


@pytest.mark.parametrize("arch", ["resnet34", "densenet121", "swin_s"])
def test_an_architecture_is_recognised_with_any_head(arch):
    with torch.device("meta"):
        assert recognise(torchvision.models.get_model(arch, num_classes=3)) == arch
    assert recognise(tiny()) is None
