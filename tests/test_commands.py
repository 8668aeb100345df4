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
from conftest import CLASSES, ROOT, TINY, put, refusal, results, rows, run, scene, write_tree
from shortcuts import take_shortcuts
from torchvision import transforms

import run_holdout
import run_internal
import run_xai
import weather
from weather.classify.transfer import UNMAPPED, map_predictions
from weather.cli.main import main
from weather.runs.formats import read_arrays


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


def test_explain_keeps_images_of_one_name_apart_and_earlier_rows(quick, tmp_path, photos, checkpoint):
    for image in ("fog/0.png", "rain/0.png"):
        run(main, "explain", checkpoint, photos / image, "--out", tmp_path, "--nodes", 4)
    listed = rows(tmp_path / "explanations.csv")
    assert len(list(tmp_path.glob("*.png"))) == len(listed) == 2
    arrays = read_arrays((tmp_path / listed[1]["picture"]).with_suffix(".npz"))
    expected = weather.load(checkpoint).explain(photos / "rain/0.png", nodes=[4])
    np.testing.assert_allclose(arrays["ig-black"], expected.maps["ig-black"])
    assert float(listed[1]["ig-mean-residual"]) == pytest.approx(expected.residual["ig-mean"])


def test_explain_takes_the_longest_of_names(quick, tmp_path, checkpoint):
    image = put(tmp_path / f"{chr(0x9727) * 80}.png", scene(0))
    run(main, "explain", checkpoint, image, "--out", tmp_path / "out", "--nodes", 2)
    [row] = rows(tmp_path / "out/explanations.csv")
    assert (tmp_path / "out" / row["picture"]).exists()


def test_leaks_and_report_do_not_load_torch(tmp_path, photos, audited):
    copy = shutil.copytree(audited, tmp_path / "copy", ignore=shutil.ignore_patterns("cache", "models", "*.html"))
    program = f"""
import sys
sys.modules["torch"] = None
from weather.cli.main import build_parser, main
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


def test_mapped_classes_pool_their_probability_and_unmapped_ones_do_not():
    probabilities = np.array([[0.4, 0.3, 0.3, 0, 0], [0.4, 0, 0, 0.3, 0.3], [0.1, 0.1, 0.1, 0.6, 0.1]])
    assert map_predictions(probabilities, "abcde", {"a": "dry", "b": "wet", "c": "wet"}) == ["wet", "dry", UNMAPPED]


def test_the_demo_runs_through_the_holdout(monkeypatch, tmp_path):
    take_shortcuts(monkeypatch)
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
    (tmp_path / "xai/results.json").write_text(json.dumps({"format_version": 3}))
    assert "format version 3" in refusal(capsys, main, "report", tmp_path)
