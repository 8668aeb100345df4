"""run_adda.py --checkpoint: the decision, the frames to label, and each kind of model in its own form."""

import argparse
import copy
import csv
import shutil

import numpy as np
import pytest
import timm
import torch
import torchvision
from conftest import CLASSES, refusal, results, rows, run, write_tree
from safetensors.torch import load_file, save_file
from tiny_teacher import write_tiny_teacher

import run_adda
import weather
from weather.adapt import ours, protocol
from weather.adapt.decision import action, frames_to_label, gain_from_sample
from weather.cli.main import main
from weather.models.checkpoint import read_checkpoint
from weather.models.foreign import open_foreign
from weather.models.opening import ModelOptions
from weather.models.saving import in_own_form
from weather.records.adapt import Teaching

ARCH = "timm:test_resnet"


@pytest.fixture(scope="module", autouse=True)
def teacher_of_tints():
    """The teacher's rule has tests of its own. This one is always right, so that there is something to decide."""

    def embed_domains(_model, domains):
        tints = domains.target.pixels[np.arange(len(domains.target))].mean(axis=(1, 2))
        return argparse.Namespace(target=tints)

    def teach(embedded, _logits):
        return Teaching(labels=embedded.target.argmax(axis=1), names=1.0, centring=1.0, keeps="")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(protocol, "embed_domains", embed_domains)
        patch.setattr(protocol, "teach", teach)
        patch.setattr(ours, "RATE", 3e-3)
        patch.setattr(ours, "LEAST_DRAWS", 192)
        yield


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    root = tmp_path_factory.mktemp("own")
    write_tiny_teacher(root / "teacher")
    write_tree(root / "target", seed=1)
    torch.manual_seed(0)
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save({"epoch": 7, "state_dict": {f"module.{key}": value for key, value in state.items()}}, root / "model.pt")
    return root


def command(desk, out, model=None):
    own = [desk / "model.pt", "--arch", ARCH, "--class-names", *CLASSES, "--size", 32]
    common = ["--target", desk / "target", "--teacher", desk / "teacher", "--adapt-epochs", 2, "--batch", 32]
    return ["--checkpoint", *([model] if model else own), *common, "--out", out]


@pytest.fixture(scope="module")
def finished(desk):
    run(run_adda.main, *command(desk, desk / "out"))
    return desk / "out"


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def predicted(out, method):
    return {row["path"]: row["predicted"] for row in rows(out / "adda/predictions.csv") if row["method"] == method}


def predicted_by(model, desk, **options):
    files = sorted((desk / "target").glob("*/*.png"))
    answers = weather.load(model, **options).predict(files)
    return {f"{file.parent.name}/{file.name}": one.predicted for file, one in zip(files, answers, strict=True)}


def fill_in(out, labels):
    path = out / "adda/to_label.csv"
    filled = [(row["path"], labels.get("/".join(row["path"].split("/")[-2:]), "")) for row in rows(path)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *filled])
    return path


def test_without_labels_it_asks_for_changed_frames_and_returns_the_files_own_keys(finished, desk):
    record, before, after = results(finished / "adda"), predicted(finished, "source-only"), predicted(finished, "auto")
    assert [one["method"] for one in record["runs"]] == ["source-only", "adabn", "self-training", "auto"]
    assert record["decision"]["action"] == "label"
    asked = rows(finished / "adda/to_label.csv")
    assert {"/".join(row["path"].split("/")[-2:]) for row in asked} == {p for p in before if before[p] != after[p]}
    assert list(asked[0]) == ["path", "label"] and not any(row["label"] for row in asked)

    old, new = torch.load(desk / "model.pt"), torch.load(finished / "adda/adapted.pt")
    assert new["epoch"] == 7 and list(new["state_dict"]) == list(old["state_dict"])
    assert predicted_by(finished / "adda/adapted.pt", desk, arch=ARCH, class_names=CLASSES, size=32) == after != before
    assert (finished / "report.html").read_text().count("data:image/jpeg") == len(asked)


@pytest.mark.parametrize(("right", "decision"), [("auto", "deploy"), ("source-only", "keep")])
def test_the_file_filled_in_place_settles_it_and_is_left_alone(out, desk, right, decision):
    answers = fill_in(out, predicted(out, right))
    written = answers.read_bytes()
    run(run_adda.main, *command(desk, out), "--target-test", answers)
    record = results(out / "adda")["decision"]
    assert (record["action"], record["evidence"]) == (decision, "sample") and answers.read_bytes() == written
    recommended = predicted_by(out / "adda/adapted.pt", desk, arch=ARCH, class_names=CLASSES, size=32)
    assert recommended == predicted(out, right)
    run(main, "report", out)


def test_unseen_labelled_images_settle_it_too(out, desk, tmp_path):
    run(run_adda.main, *command(desk, out), "--target-test", write_tree(tmp_path / "test", seed=2))
    record = results(out / "adda")["decision"]
    assert (record["action"], record["evidence"], record["gain"]["n"]) == ("deploy", "unseen", 24)


def test_what_cannot_decide_is_refused(out, desk, capsys, tmp_path):
    def refused(*options):
        return refusal(capsys, run_adda.main, *command(desk, out), *options)

    assert "has one of the labels" in refused("--target-test", out / "adda/to_label.csv")
    assert "trained or adapted on" in refused("--target-test", desk / "target")
    assert "cannot run without --source" in refused("--methods", "wa-adda")
    assert "no image of the model's snow" in refused("--source", write_tree(tmp_path / "two", ["fog", "rain"], 1))
    assert "class_names: was" in refused("--class-names", "snow", "rain", "fog")


@pytest.mark.parametrize("name", ["to_label.csv", "adapted.pt"])
def test_a_file_of_the_users_stops_the_run_before_the_work(desk, capsys, tmp_path, name):
    (tmp_path / "adda").mkdir()
    (tmp_path / "adda" / name).write_text("mine")
    assert "was not written by" in refusal(capsys, run_adda.main, *command(desk, tmp_path))
    assert (tmp_path / "adda" / name).read_text() == "mine" and not (tmp_path / "adda/models").exists()


def test_a_transformer_is_adapted_by_every_method_and_comes_back_as_a_folder(desk, photos, tmp_path):
    import transformers

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(**shape, image_size=32, id2label=dict(enumerate(CLASSES)))
    torch.manual_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "vit")
    options = ["--source", photos, "--confidence", 0, "--methods", "wa-adda", "auto", "--no-accelerate"]
    run(run_adda.main, *command(desk, tmp_path, tmp_path / "vit"), *options)
    assert predicted_by(tmp_path / "adda/adapted", desk) == predicted(tmp_path, "auto")
    assert predicted(tmp_path, "auto") != predicted(tmp_path, "source-only") and predicted(tmp_path, "wa-adda")


def test_a_checkpoint_of_ours_comes_back_and_is_not_scored_on_what_it_has_seen(desk, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(ours, "RATE", 3e-4)
    monkeypatch.setattr(run_adda, "write_report", lambda *_: None)
    fit = ["--source", photos, "--target", desk / "target", "--backbones", "resnet18", "--seeds", 1, "--size", 32]
    run(run_adda.main, *fit, "--epochs", 1, "--weights", "none", "--methods", "source-only", "--out", tmp_path / "fit")
    model = tmp_path / "fit/adda/models/resnet18-source-only-seed1.safetensors"
    options = ["--target", desk / "target", photos, "--adapt-epochs", 1, "--batch", 64]
    run(run_adda.main, *command(desk, tmp_path, model), *options)
    assert results(tmp_path / "adda")["target_trained_on"] == 24
    before, after = (read_checkpoint(path).info for path in (model, tmp_path / "adda/adapted.safetensors"))
    assert after.training.adaptation.method == "self-training" and len(after.seen_images) > len(before.seen_images)


def round_trip(source, folder, **options):
    """Change the last weight of a model, and write it in its own form. Returns the changed network."""
    before = open_foreign(source, ModelOptions(class_names=CLASSES, **options)).network
    after = copy.deepcopy(before)
    list(after.parameters())[-1].data += 1
    for name, content in in_own_form(str(source), CLASSES, before, after, "adapted").items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return after


def test_a_training_checkpoint_keeps_its_nesting_precision_and_averaged_weights(tmp_path):
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=3).half()
    network.fc = torch.nn.Sequential(torch.nn.Dropout(), network.fc)
    state = {f"net.{key}": value for key, value in network.state_dict().items()}
    average = {key: value * 2 for key, value in state.items()}
    torch.save({"model": state, "model_ema": average, "args": argparse.Namespace(rate=1)}, tmp_path / "last.ckpt")
    round_trip(tmp_path / "last.ckpt", tmp_path, arch="shufflenet_v2_x0_5")
    saved = torch.load(tmp_path / "adapted.pt")
    torch.testing.assert_close(saved["model"], state | {"net.fc.1.bias": state["net.fc.1.bias"] + 1})
    torch.testing.assert_close(saved["model_ema"], average)


def test_safetensors_and_timm_folders_come_back_as_they_were(tmp_path):
    network = timm.create_model("test_resnet", num_classes=3)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    after = round_trip(tmp_path / "model.safetensors", tmp_path, arch=ARCH)
    torch.testing.assert_close(load_file(tmp_path / "adapted.safetensors"), after.state_dict())
    timm.models.save_for_hf(network, tmp_path / "folder", safe_serialization=True)
    after = round_trip(tmp_path / "folder", tmp_path)
    reopened = timm.create_model(f"local-dir:{tmp_path / 'adapted'}", pretrained=True)
    torch.testing.assert_close(reopened.state_dict(), after.state_dict())


@pytest.mark.parametrize(("wins", "losses"), [(0.5, 0.5), (0.7, 0.2), (0.97, 0.01)])
def test_the_interval_covers_the_gain_on_all_frames_though_only_changed_ones_are_labelled(wins, losses):
    rng, covered = np.random.default_rng(0), []
    before, after = np.zeros(1000, dtype=int), (np.arange(1000) % 4 == 0).astype(int)
    frames = frames_to_label(before, after, list(map(str, range(1000))))
    for _ in range(300):
        labels = np.where(after == 1, rng.choice(3, 1000, p=[losses, wins, max(0, 1 - wins - losses)]), 0)
        gain = gain_from_sample(before, after, frames, labels[frames])
        covered.append(gain.low <= np.mean(after == labels) - np.mean(before == labels) <= gain.high)
    assert len(frames) == 40 and np.mean(covered) >= 0.94 and gain.high - gain.low < 0.2


def test_labels_that_show_no_gain_ask_for_the_rest_and_then_keep_the_model():
    even = gain_from_sample(np.zeros(10), np.ones(10), np.arange(10), np.arange(10) % 2)
    assert (action(even, 5), action(even, 0), action(None, 5), action(None, 0)) == ("label", "keep", "label", "keep")
