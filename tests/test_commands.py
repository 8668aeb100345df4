import csv
import io
import json
import re
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
import torchvision
from conftest import CLASSES, ROOT, SHARED, TINY, needs_real_images, put, refusal, results, rows, run, scene, write_tree
from PIL import Image, ImageOps
from torchvision import transforms

import run_holdout
import run_internal
import run_xai
import weather
from weather.__main__ import main
from weather.runs.files import read_arrays


def printed_rows(capsys):
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_predict_agrees_with_the_test_predictions(capsys, audited, photos, checkpoint):
    run(main, "predict", checkpoint, photos)
    found = {row["path"]: row for row in printed_rows(capsys)}
    tested = [row for row in rows(audited / "internal/predictions.csv") if row["model"] == "resnet18"]
    assert len(found) == 24 and tested
    for row in tested:
        assert found[str(photos / row["path"])]["predicted"] == row["predicted"]
        assert float(found[str(photos / row["path"])]["probability"]) == pytest.approx(
            float(row["probability"]), abs=1e-4
        )


def test_a_state_dict_predicts_as_plain_torchvision_does_on_paths_images_and_arrays(photos, state_dict):
    model = torchvision.models.resnet18(num_classes=3).eval()
    model.load_state_dict(torch.load(state_dict))
    steps = transforms.Compose(
        [transforms.Resize((40, 40)), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.2] * 3)]
    )
    image = weather.read_image(photos / "fog/0.png")
    expected = model(steps(image)[None]).softmax(dim=1)[0].tolist()
    classifier = weather.load(state_dict, "resnet18", CLASSES, size=40, mean=[0.5] * 3, std=[0.2] * 3)
    found = classifier.predict([photos / "fog/0.png", image, np.asarray(image)]) + classifier.predict(np.asarray(image))
    np.testing.assert_allclose([list(p.probabilities.values()) for p in found], [expected] * 4, atol=1e-5)


def test_predict_gives_weather_and_time_and_keeps_formulas_as_text(capsys, tmp_path, state_dict, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "=1+1.png", scene(0))
    run(
        main,
        "predict",
        state_dict,
        "=1+1.png",
        "--arch",
        "resnet18",
        "--size",
        32,
        "--class-names",
        "@a_noon",
        "@a_night",
        "@a_dusk",
    )
    [row] = printed_rows(capsys)
    assert (row["path"], row["weather"], row["predicted"]) == ("'=1+1.png", "'@a", f"'@a_{row['time']}")


def test_predict_lists_unreadable_files_or_skips_them(capsys, tmp_path, checkpoint):
    put(tmp_path / "good.png", scene(0))
    (tmp_path / "bad.png").touch()
    assert "bad.png: the file is empty" in refusal(capsys, main, "predict", checkpoint, tmp_path)
    run(main, "predict", checkpoint, tmp_path, "--skip-bad")
    assert [row["path"] for row in printed_rows(capsys)] == [str(tmp_path / "good.png")]


def test_explain_keeps_images_of_one_name_apart(tmp_path, photos, checkpoint):
    run(main, "explain", checkpoint, photos / "fog/0.png", photos / "rain/0.png", "--out", tmp_path, "--nodes", 4)
    listed = rows(tmp_path / "explanations.csv")
    assert len(list(tmp_path.glob("*.png"))) == len(listed) == 2
    arrays = read_arrays((tmp_path / listed[1]["picture"]).with_suffix(".npz"))
    expected = weather.load(checkpoint).explain(photos / "rain/0.png", nodes=[4])
    np.testing.assert_allclose(arrays["ig-black"], expected.maps["ig-black"])
    assert float(listed[1]["ig-mean-residual"]) == pytest.approx(expected.residual["ig-mean"])


def test_leaks_finds_copies_mirrors_conflicts_and_flat_frames(tmp_path):
    a, b = write_tree(tmp_path / "a", each=2), tmp_path / "b"
    put(b / "unrelated.png", scene(9))
    put(a / "rain/relabelled.png", scene([0, 0, 1]))
    put(a / "snow/black.png", Image.new("RGB", (9, 9), (5, 5, 5)))
    put(b / "white.png", Image.new("RGB", (9, 9), "white"))
    run(main, "leaks", a, b, "--out", tmp_path / "out")  # nothing crosses yet
    put(b / "mirror.jpg", ImageOps.mirror(scene([0, 0, 0])))
    with pytest.raises(SystemExit) as stopped:
        run(main, "leaks", a, b, "--out", tmp_path / "out")
    found = {row["path"].rpartition("/")[2]: row for row in rows(tmp_path / "out/leaks.csv")}
    assert stopped.value.code == 1 and found["mirror.jpg"]["match"] == "mirrored"
    for column, names in {
        "crosses": {"0.png", "mirror.jpg"},
        "conflicting_labels": {"1.png", "relabelled.png"},
        "flat": {"black.png", "white.png"},
    }.items():
        assert {name for name, row in found.items() if row[column] == "True"} == names


def test_leaks_compares_the_splits_of_one_folder(tmp_path):
    for name in ("train", "test"):
        put(tmp_path / "data" / name / "fog/0.png", scene(0))
    with pytest.raises(SystemExit, match="1"):
        run(main, "leaks", tmp_path / "data", "--out", tmp_path / "out")


@needs_real_images
def test_leaks_finds_the_photo_that_two_public_sets_share(tmp_path):
    with pytest.raises(SystemExit, match="1"):
        run(main, "leaks", SHARED / "dawn", SHARED / "weapd", "--out", tmp_path)
    assert len({row["set"] for row in rows(tmp_path / "leaks.csv") if row["crosses"] == "True"}) == 2


def test_leaks_and_report_do_not_load_torch(tmp_path, photos, audited):
    copy = shutil.copytree(audited, tmp_path / "copy", ignore=shutil.ignore_patterns("cache", "models", "*.html"))
    program = f"""
import sys
sys.modules["torch"] = None
from weather.__main__ import build_parser, main
build_parser()
assert "numpy" not in sys.modules
main(["leaks", {str(photos)!r}, "--out", {str(tmp_path)!r}])
main(["report", {str(copy)!r}])
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, capture_output=True)
    assert (copy / "report.html").read_bytes() == (audited / "report.html").read_bytes()


def test_transfer_sums_probabilities_through_the_label_map(quick, capsys, tmp_path, checkpoint):
    data = write_tree(tmp_path / "other", ["dry", "wet", "night"], each=3, seed=5)
    arguments = ["transfer", checkpoint, data, "--label-map", tmp_path / "map.csv", "--out", tmp_path / "out"]
    (tmp_path / "map.csv").write_text("model,data\nfog,dry\nhail,wet")
    assert "line 3: the model has no class 'hail'" in refusal(capsys, main, *arguments)
    (tmp_path / "map.csv").write_text("model,data\nfog,dry\nrain,wet\nsnow,wet")
    run(main, *arguments)
    found = rows(tmp_path / "out/transfer/predictions.csv")
    expected = weather.load(checkpoint).predict([data / row["path"] for row in found])
    assert [row["predicted"] for row in found] == ["dry" if p.probabilities["fog"] > 0.5 else "wet" for p in expected]
    assert (len(found), results(tmp_path / "out/transfer")["left_out"]) == (6, {"night": 3})


def test_the_demo_runs_through_the_holdout(quick, tmp_path):
    run(run_holdout.main, "--out", tmp_path, "--seeds", 1, "--demo-frames", 621, *TINY)
    split, record = rows(tmp_path / "holdout/split.csv"), results(tmp_path / "holdout")
    used = [row for row in split if row["split"] in ("train", "val", "test")]
    assert len({(row["group"], row["split"]) for row in used}) == len({row["group"] for row in used})
    assert all((row["folder"] == "2_cars") == (row["split"] == "test") for row in used)
    assert len(record["classes"]) == 21 and record["populations"]["purged"] > 0
    assert record["models"][1]["time_accuracy"]["mean"] > 0.8
    assert "These images are synthetic" in (tmp_path / "report.html").read_text()


def test_bad_input_is_named_before_any_training(capsys, tmp_path, photos, monkeypatch):
    def offline(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    (tmp_path / "empty").mkdir()
    out = ["--out", tmp_path / "out"]
    for script, arguments, message in [
        (run_internal, ["--data", tmp_path / "nowhere"], "does not exist"),
        (run_internal, ["--data", tmp_path / "empty"], "No images"),
        (run_internal, ["--data", write_tree(tmp_path / "few", each=1)], "wholly in one similarity group"),
        (run_internal, ["--data", photos], "Could not download.*--weights"),
        (run_internal, ["--data", photos, "--weights", "gone.pt"], "neither a file nor a hub id"),
        (run_internal, ["--data", photos, "--device", "tpu"], "--device tpu"),
        (run_holdout, ["--data", photos, "--holdout", "town9"], "no such folder"),
        (run_xai, ["--data", photos, "--nodes", 8, 4], "must be positive and rise"),
        (run_xai, ["--data", photos, "--regions", tmp_path / "few/fog"], "holds no label image"),
        (run_xai, ["--data", photos, "--checkpoint", photos / "fog/0.png"], "damaged, or holds more than tensors"),
    ]:
        assert re.search(message, refusal(capsys, script.main, *arguments, *out), re.DOTALL)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_record_from_a_later_release_is_refused(capsys, tmp_path):
    (tmp_path / "xai").mkdir()
    (tmp_path / "xai/results.json").write_text(json.dumps({"format_version": 2}))
    assert "format version 2" in refusal(capsys, main, "report", tmp_path)
