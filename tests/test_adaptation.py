"""run_adda.py from end to end."""

import random
import shutil

import numpy as np
import pytest
import timm
import torch
from conftest import TINY, put, refusal, results, rows, run, scene, write_tree
from PIL import ImageOps
from tiny_teacher import write_tiny_teacher

import run_adda
import weather
from weather.adapt import embedding, ours, protocol, scoring, teacher
from weather.adapt.vision_language import VisionLanguageModel
from weather.data.collection import prepare
from weather.data.layouts import read_listing
from weather.data.unseen import was_seen
from weather.errors import InputError
from weather.models.checkpoint import read_checkpoint
from weather.models.states import state_digest
from weather.models.weights import pretrained
from weather.records.adapt import AdaptResults
from weather.report import drawing
from weather.report.adaptation import adaptation_findings
from weather.runs.formats import read_json

SMALL = ["--backbones", "resnet18", "--seeds", 1, "--adapt-epochs", 1, *TINY]


@pytest.fixture(scope="module", autouse=True)
def scaled_down():
    """A dozen images have no spread to speak of, which the teacher would take for a target of one class."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(teacher, "spread", lambda images, directions: 100)
        patch.setattr(ours, "LEAST_DRAWS", 64)
        patch.setattr(scoring, "EMBEDDED", ("source-only",))
        patch.setattr(drawing, "png", lambda figure: b"")
        yield


def darker_target(root, folders):
    for i, folder in enumerate(folders):
        put(root / folder / f"{i}.png", scene([1, i], i).point(lambda value: value // 2))
    return root


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return darker_target(tmp_path_factory.mktemp("data") / "target", ["fog", "rain", "snow"] * 4)


@pytest.fixture(scope="module")
def command(tmp_path_factory, photos):
    tiny = write_tiny_teacher(tmp_path_factory.mktemp("teacher"))
    return ["--source", photos, *SMALL, "--teacher", tiny, "--methods", "wa-adda", "auto"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, command, target):
    out = tmp_path_factory.mktemp("finished")
    run(run_adda.main, *command, "--target", target, "--out", out)
    return out


@pytest.fixture
def again(finished, tmp_path, command, target):
    """The command of the finished run, on a copy of it in `out`."""
    shutil.copytree(finished, tmp_path / "out")
    return [*command, "--target", target, "--out", tmp_path / "out"]


def models(out):
    return {path.name: path.read_bytes() for path in out.glob("adda/models/*.safetensors")}


def predictions(out):
    return {(r["method"], r["path"].split("/")[-1], r["predicted"]) for r in rows(out / "adda/predictions.csv")}


@pytest.mark.parametrize("folders", [random.Random(0).choices(["fog", "rain", "snow", "hail"], k=12), [""] * 12])
def test_target_labels_change_no_weight_and_no_prediction(finished, command, tmp_path, folders):
    run(run_adda.main, *command, "--target", darker_target(tmp_path / "target", folders), "--out", tmp_path / "out")
    assert models(tmp_path / "out") == models(finished)
    assert predictions(tmp_path / "out") == predictions(finished) and len(predictions(finished)) == 5 * 12


def test_auto_is_the_candidate_that_agrees_best_with_the_teacher(finished):
    runs = {one["method"]: one for one in results(finished / "adda")["runs"]}
    agreement = {name: runs[name]["history"][runs[name]["epoch"]]["score"] for name in ("adabn", "self-training")}
    assert runs["auto"]["chosen"] == max(agreement, key=agreement.get) == "self-training"
    auto, chosen, source = (
        state_digest(read_checkpoint(finished / f"adda/models/resnet18-{name}-seed1.safetensors").network.state_dict())
        for name in ("auto", "self-training", "source-only")
    )
    assert auto == chosen != source


def test_a_large_target_is_judged_on_the_teachers_sample_and_predicted_whole(command, target, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "TARGET_IMAGES", 9)
    run(run_adda.main, *command, "--target", target, "--out", tmp_path)
    assert {np.load(file)["predictions"].shape[1] for file in tmp_path.glob("adda/epochs/*.npz")} == {9}
    runs, files = results(tmp_path / "adda")["runs"], sorted(target.glob("*/*.png"))
    assert runs[-1]["method"] == "auto" and runs[-1]["epoch"]
    for method in (one["method"] for one in runs):
        answers = weather.load(tmp_path / f"adda/models/resnet18-{method}-seed1.safetensors").predict(files)
        expected = {(method, file.name, answer.predicted) for file, answer in zip(files, answers, strict=True)}
        assert {row for row in predictions(tmp_path) if row[0] == method} == expected


def test_an_adapted_checkpoint_remembers_the_target_as_seen(finished, target, photos, tmp_path):
    on_target, on_source = (prepare(read_listing(path), tmp_path, 32).facts for path in (target, photos))
    source, auto = (
        read_checkpoint(finished / f"adda/models/resnet18-{name}-seed1.safetensors").info.seen_images
        for name in ("source-only", "auto")
    )
    assert was_seen(on_target, auto).all() and was_seen(on_source, auto).all()
    assert not was_seen(on_target, source).any()


def test_a_test_set_can_be_added_later_and_its_copies_are_left_out(again, finished, target, photos, tmp_path):
    test, out = write_tree(tmp_path / "test", ["fog", "rain"], 3, seed=5), tmp_path / "out"
    (test / "snow").mkdir()
    shutil.copy(target / "snow/2.png", test / "snow/adapted-on.png")
    shutil.copy(photos / "snow/0.png", test / "snow/trained-on.png")
    put(test / "snow/mirrored.png", ImageOps.mirror(weather.read_image(photos / "snow/1.png")))
    run(run_adda.main, *again, "--target-test", test)
    record = results(out / "adda")
    assert (record["seen_in_target"], record["seen_in_source"]) == (1, 2)
    assert all(one["target-test"]["by_class"][2] is None for one in record["runs"])
    assert "1 duplicates of target images, and 2 of source" in (out / "report.html").read_text()
    assert models(out) == models(finished)


@pytest.mark.parametrize(
    "name",
    ["epochs/resnet18-adabn-seed1.npz", "teachers/resnet18-seed1.npz", "models/resnet18-source-only-seed1.safetensors"],
)
def test_a_damaged_file_is_named_and_once_deleted_is_made_again(again, finished, capsys, tmp_path, name):
    file = tmp_path / "out/adda" / name
    file.write_bytes(file.read_bytes()[:100])
    assert f"{file} is damaged" in refusal(capsys, run_adda.main, *again)
    file.unlink()
    run(run_adda.main, *again)
    assert file.exists() and results(tmp_path / "out/adda") == results(finished / "adda")


def test_work_of_another_revision_is_neither_used_nor_overwritten(again, finished, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(protocol, "REVISION", protocol.REVISION + 1)
    assert "revision of the code" in refusal(capsys, run_adda.main, *again)
    assert models(tmp_path / "out") == models(finished)


def test_each_image_is_embedded_once_and_a_damaged_cache_is_made_again(again, finished, monkeypatch, tmp_path):
    embedded, embed = [], VisionLanguageModel._embed
    monkeypatch.setattr(VisionLanguageModel, "_embed", lambda self, files: embed(self, embedded.extend(files) or files))
    chunk = min(tmp_path.glob("out/cache/teacher-*/*.npz"), key=lambda file: file.stat().st_size)
    chunk.write_bytes(b"damaged")
    run(run_adda.main, *again)
    assert len(embedded) == 12 and models(tmp_path / "out") == models(finished)


def test_a_collapse_is_reported(finished):
    record = read_json(finished / "adda/results.json", AdaptResults)
    [adversarial] = [one for one in record.runs if one.method == "wa-adda"]
    adversarial.history[1].collapsed = True
    assert any("wa-adda, seed 1" in finding.answer for finding in adaptation_findings(record))


def test_pooled_sources_an_unseen_test_set_and_the_oracle_protocol(tmp_path):
    first = write_tree(tmp_path / "first", ["foggy", "RAIN", "rainbow"])
    second = write_tree(tmp_path / "second", ["haze", "night"], seed=1)
    target = write_tree(tmp_path / "target", ["Fog", "rainy"], 4, seed=2)
    test = write_tree(tmp_path / "test", ["Fog", "rainy"], 4, seed=3)
    shutil.copy(first / "foggy/0.png", second / "haze/twin.png")
    shutil.copy(target / "Fog/0.png", first / "foggy/leak.png")
    put(first / "foggy/mirrored.png", ImageOps.mirror(weather.read_image(target / "Fog/2.png")))
    options = ["--classes", "fog", "rain", "night", "--target-test", test, "--select", "oracle", "--methods", "wa-adda"]
    options += ["--teacher", tmp_path / "no teacher is needed"]
    run(run_adda.main, "--source", first, second, "--target", target, *SMALL, *options, "--out", tmp_path / "out")

    record, folder = results(tmp_path / "out/adda"), tmp_path / "out/adda"
    assert record["classes"] == ["Fog", "Rain", "night"] and record["settings"]["jitter"] == 0
    assert (record["domains"][0]["classes"], record["domains"][0]["other"]) == ({"Fog": 10, "Rain": 8}, {"rainbow": 8})
    split = {(row["folder"], row["path"]): row["split"] for row in rows(folder / "split.csv")}
    assert split["source 1", "foggy/leak.png"] == split["source 1", "foggy/mirrored.png"] == "duplicates-target"
    assert split["source 1", "foggy/0.png"] == split["source 2", "haze/twin.png"]
    adapted = record["runs"][-1]
    assert adapted["target"]["macro"] == adapted["oracle"] == max(epoch["macro"] for epoch in adapted["history"])
    assert "wa-adda (oracle)" in (tmp_path / "out/report.html").read_text()
    classifier = weather.load(folder / "models/resnet18-wa-adda-oracle-seed1.safetensors")
    for name, images in {"predictions.csv": target, "test_predictions.csv": test}.items():
        listed = [row for row in rows(folder / name) if row["method"] == "wa-adda"]
        predicted = classifier.predict([images / row["path"] for row in listed])
        assert [one.predicted for one in predicted] == [row["predicted"] for row in listed]


def test_bad_domains_are_named(capsys, tmp_path, photos):
    def refused(target, *options):
        out = tmp_path / "out"
        return refusal(capsys, run_adda.main, "--source", photos, "--target", target, "--out", out, *SMALL, *options)

    plain = darker_target(tmp_path / "plain", [""] * 3)
    assert "no source has sand" in refused(plain, "--classes", "fog", "sand")
    assert "needs target labels" in refused(plain, "--select", "oracle")
    assert "duplicates-target 24" in refused(photos)
    assert "in neither target nor source" in refused(plain, "--target-test", photos)
    assert "--select oracle" in refused(plain, "--teacher", tmp_path / "missing")
    assert not list(tmp_path.glob("out/adda/models/*"))
    for name in ("0.png", "1.png"):
        (plain / name).write_text("not an image")
    assert "readable images, not 1" in refused(plain, "--skip-bad")


def test_timms_efficientnet_maps_onto_torchvisions():
    try:
        [start] = pretrained(["efficientnet_b0"], [])
    except InputError as error:
        pytest.skip(str(error))
    oracle, ours = (
        timm.create_model("efficientnet_b0.ra_in1k", pretrained=True).eval(),
        start.new_model(1000, "linear", 0).eval(),
    )
    ours.classifier[1].load_state_dict(oracle.classifier.state_dict())
    x = torch.rand(1, 3, 96, 96)
    torch.testing.assert_close(ours(x), oracle(x), rtol=1e-4, atol=1e-4)
