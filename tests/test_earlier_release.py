"""What release 0.2.0 stored opens whole, and is never mixed with new work. See fixtures/README.md."""

import csv
import io
import re
import shutil
import tarfile

import pytest
from conftest import ROOT, TINY, TINY_ADDA, TINY_AUDIT, contents, refusal, results, rows, run, write_tree

import run_adda
import run_holdout
import run_internal
import run_xai
from weather.cli.main import main
from weather.report import page

MODEL = "run/internal/models/resnet18-seed42.safetensors"
SECTIONS = ("internal", "holdout", "xai", "transfer", "adda")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    root = tmp_path_factory.mktemp("old")
    with tarfile.open(ROOT / "tests/fixtures/release-0.2.0.tar.xz") as archive:
        for member in archive:
            if member.isfile():
                (root / member.name).parent.mkdir(parents=True, exist_ok=True)
                (root / member.name).write_bytes(archive.extractfile(member).read())
    write_tree(root / "towns/a")
    write_tree(root / "towns/b", seed=1)
    write_tree(root / "other", each=3, seed=2)
    return root


@pytest.fixture
def no_chapters(monkeypatch):
    monkeypatch.setattr(page, "_chapters", lambda *_: [])


def predicted_then(old):
    return {row["path"]: (row["predicted"], float(row["probability"])) for row in rows(old / "predicted.csv")}


def test_report_shows_every_section_with_its_stored_figures(quick, old, tmp_path):
    out = shutil.copytree(old / "run", tmp_path / "run", ignore=shutil.ignore_patterns("models"))
    stored = {name: contents(out / name) for name in SECTIONS}
    run(main, "report", out)
    html = (out / "report.html").read_text()
    chapters = {"data", "classification", "explanations", "controls", "transfer", "adaptation", "provenance"}
    assert chapters <= set(re.findall(r'id="([\w-]+)"', html))
    assert all(f"{name} (0.2.0)" in html for name in SECTIONS)
    for scores in (results(out / "transfer"), results(out / "xai")["pool"]):
        assert f"{100 * scores['macro_f1']:.2f}" in html
    assert {name: contents(out / name) for name in SECTIONS} == stored


def test_its_checkpoint_predicts_as_it_did(old, monkeypatch, capsys):
    monkeypatch.chdir(old)
    run(main, "predict", MODEL, "other")
    now = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert len(now) == 9
    for row in now:
        assert (row["predicted"], float(row["probability"])) == pytest.approx(
            predicted_then(old)[row["path"]], abs=1e-4
        )


def test_its_checkpoint_is_explained(quick, old, tmp_path):
    run(main, "explain", old / MODEL, old / "other/fog/0.png", "--nodes", 2, "--out", tmp_path)
    [row] = rows(tmp_path / "explanations.csv")
    assert (row["predicted"], float(row["probability"])) == pytest.approx(
        predicted_then(old)["other/fog/0.png"], abs=1e-4
    )


def test_its_checkpoint_transfers(no_chapters, old, tmp_path, same_names):
    run(main, "transfer", old / MODEL, old / "other", "--label-map", same_names, "--out", tmp_path)
    now = {f"other/{row['path']}": row["predicted"] for row in rows(tmp_path / "transfer/predictions.csv")}
    assert now == {path: predicted for path, (predicted, _) in predicted_then(old).items()}


def test_its_checkpoint_is_audited_on_the_test_images_that_it_lists(no_chapters, old, tmp_path):
    run(run_xai.main, "--data", old / "towns", "--checkpoint", old / MODEL, "--out", tmp_path, *TINY_AUDIT)
    tested = {row["path"] for row in rows(old / "run/internal/split.csv") if row["split"] == "test"}
    assert {row["path"] for row in rows(tmp_path / "xai/predictions.csv") if row["predicted"]} == tested
    assert results(tmp_path / "xai")["subject"]["channel_means"] == results(old / "run/xai")["subject"]["channel_means"]


@pytest.mark.parametrize("name", ["internal", "holdout", "xai", "checkpoint", "transfer", "adda"])
def test_a_rerun_on_its_folder_stops_and_changes_none_of_its_work(name, old, capsys, same_names):
    towns = old / "towns"
    command = {
        "internal": [run_internal.main, "--data", towns, "--models", "resnet18", *TINY],
        "holdout": [run_holdout.main, "--data", towns, "--holdout", "b", *TINY],
        "xai": [run_xai.main, "--data", towns, *TINY, *TINY_AUDIT],
        "checkpoint": [run_xai.main, "--data", towns, "--checkpoint", old / MODEL, *TINY_AUDIT],
        "transfer": [main, "transfer", old / MODEL, old / "other", "--label-map", same_names],
        "adda": [run_adda.main, "--source", towns / "a", "--target", towns / "b", *TINY, *TINY_ADDA],
    }[name]

    def work():
        return {path: content for path, content in contents(old / "run").items() if not path.startswith("cache/")}

    before = work()
    assert "not written by this release" in refusal(capsys, *command, "--out", old / "run")
    assert work() == before
