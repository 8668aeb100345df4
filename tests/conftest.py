import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import settings
from PIL import Image
from shortcuts import take_shortcuts
from torch import nn

import run_xai
from weather.classify import baselines
from weather.data.collection import prepare
from weather.data.layouts import read_listing
from weather.report import drawing

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
needs_real_images = pytest.mark.skipif(not SHARED.is_dir(), reason="the real images are not part of the project")

CLASSES = ("fog", "rain", "snow")
TINY = ["--size", "32", "--epochs", "1", "--weights", "none"]
TINY_AUDIT = ["--nodes", "2", "4", "--per-class", "1", "--max-errors", "1"]
TINY_ADDA = ["--backbones", "resnet18", "--seeds", "1", "--methods", "wa-adda", "--select", "oracle"]
MODEL = "internal/models/resnet18-seed42.safetensors"
RECORDS = ("*/*.csv", "*/results.json", "*/models/*.safetensors")


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would start with the files that have the most tests


def pytest_collection_modifyitems(items):
    """The longest file starts first, so that no worker is left with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_survival.py")


def scene(seed, tint=0, size=(48, 36)):
    """A smooth random picture whose hash is its own. `tint` brightens one channel, as a cue to its class."""
    coarse = np.random.default_rng(seed).integers(0, 160, (6, 6, 3))
    coarse[..., tint % 3] += 90
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def put(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def write_tree(root, classes=CLASSES, each=8, seed=0):
    for tint, name in enumerate(classes):
        for i in range(each):
            put(root / name / f"{i}.png", scene([seed, tint, i], tint))
    return root


def convnet(classes=3):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, 16, 3, stride, 1), nn.BatchNorm2d(16), nn.ReLU())
        for inputs, stride in ((3, 2), (16, 2), (16, 1))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, classes))


def tint_reader():
    """A classifier that is right on every `scene`: its logits are the channels' means."""
    model = nn.Sequential(nn.Conv2d(3, 3, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(3)[:, :, None, None] / 16)
        model[0].bias.fill_(3)
        model[4].weight.copy_(torch.eye(3))
        model[4].bias.zero_()
    return model


def collection(source, out, **options):
    return prepare(read_listing(source).labelled(), out, 32, **options)


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def results(section):
    return json.loads((section / "results.json").read_text())


def records(out):
    return {str(path.relative_to(out)): path.read_bytes() for pattern in RECORDS for path in out.glob(pattern)}


def contents(folder):
    """Every file under it, but for a run's lock and its note of where the data lay."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in ("lock", "data-folders"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def child_environment(**variables):
    """For a process that must import this checkout, on one thread."""
    return os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} | variables


def run(main, *arguments):
    main([str(argument) for argument in arguments])


def refusal(capsys, main, *arguments):
    """The message of a command that must stop on bad input."""
    with pytest.raises(SystemExit) as stopped:
        run(main, *arguments)
    assert stopped.value.code == 2
    return capsys.readouterr().err


@pytest.fixture
def quick(monkeypatch):
    """For tests of other things: plots are laid out but not rasterised, and each baseline tries one setting."""
    monkeypatch.setattr(drawing, "png", lambda figure: b"")
    for name, grid in baselines.GRIDS.items():
        monkeypatch.setitem(baselines.GRIDS, name, grid[:1])


@pytest.fixture(scope="module")
def shortcuts():
    """For a whole file, which then cannot use `audited` or `checkpoint`: those hold a real ResNet-18."""
    with pytest.MonkeyPatch.context() as patch:
        take_shortcuts(patch)
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def audited(tmp_path_factory, photos):
    """A finished run of run_xai.py, for tests to read and not to change."""
    out = tmp_path_factory.mktemp("audited")
    run(run_xai.main, "--data", photos, "--out", out, *TINY, *TINY_AUDIT)
    return out


@pytest.fixture(scope="session")
def trained(tmp_path_factory, photos):
    """The same run under `shortcuts`."""
    out = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        take_shortcuts(patch)
        run(run_xai.main, "--data", photos, "--out", out, *TINY, *TINY_AUDIT)
    return out


@pytest.fixture
def finished(trained, tmp_path):
    """A copy of that, to change."""
    return shutil.copytree(trained, tmp_path / "moved run")


@pytest.fixture(scope="session")
def checkpoint(audited):
    return audited / MODEL


@pytest.fixture(scope="session")
def state_dict(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("foreign") / "model.pt"
    torch.save(torchvision.models.resnet18(num_classes=3).state_dict(), path)
    return path


@pytest.fixture(scope="session")
def same_names(tmp_path_factory):
    """The label map that changes nothing."""
    path = tmp_path_factory.mktemp("map") / "map.csv"
    path.write_text("model,data\n" + "".join(f"{name},{name}\n" for name in CLASSES))
    return path
