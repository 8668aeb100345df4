import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import (
    MODEL,
    TINY,
    TINY_AUDIT,
    child_environment,
    collection,
    contents,
    put,
    refusal,
    results,
    rows,
    run,
    scene,
    write_tree,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps

import run_internal
import run_xai
from weather.data import decoding
from weather.data.images import as_image, read_image, resized
from weather.models.architectures import build
from weather.runs import files
from weather.runs.folder import open_run
from weather.runs.formats import print_csv, unguard

pytestmark = pytest.mark.usefixtures("shortcuts")

FIT = ["--models", "resnet18", *TINY]


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are decoded."""
    names = []
    monkeypatch.setattr(decoding, "BLOCK", 5)
    monkeypatch.setattr(decoding, "as_image", lambda file: names.append(file.name) or as_image(file))
    return names


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def assert_true_to_the_files(data):
    expected = [np.asarray(resized(read_image(sample.file), 32)) for sample in data.samples]
    np.testing.assert_array_equal(data.pixels[np.arange(len(data))], expected)


def test_only_new_and_changed_images_are_decoded_wherever_the_data_moves(decoded, tmp_path):
    collection(write_tree(tmp_path / "a", each=4), tmp_path / "out")
    assert len(decoded) == 12
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b")
    put(moved / "fog/new.png", scene(1))
    before = (moved / "rain/2.png").stat()
    os.utime(put(moved / "rain/2.png", scene(2)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_true_to_the_files(collection(moved, tmp_path / "out"))
    assert sorted(decoded[12:]) == ["2.png", "new.png"]


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".sketches"])
@pytest.mark.parametrize("damage", [lambda old: old[:200], lambda old: old[:-2000] + b"\xff" * 99 + old[-1901:]])
def test_a_damaged_chunk_alone_is_decoded_again(decoded, caplog, tmp_path, suffix, damage):
    collection(write_tree(tmp_path / "a", each=5), tmp_path / "out")
    file = next((tmp_path / "out").glob(f"cache/*/*{suffix}"))
    file.write_bytes(damage(file.read_bytes()))
    assert_true_to_the_files(collection(tmp_path / "a", tmp_path / "out"))
    assert len(decoded) == 20 and "damaged" in caplog.text


def test_a_moved_run_on_moved_data_computes_only_what_is_new(finished, tmp_path, photos):
    moved, before = shutil.copytree(photos, tmp_path / "moved data"), stamps(finished)
    run(run_xai.main, "--data", moved, "--out", finished, *TINY_AUDIT, "--node-change")
    run(run_internal.main, "--data", moved, "--out", finished, *FIT, "--seeds", 7)
    rewritten = {path.parent.name for path, stamp in before.items() if path.stat().st_mtime_ns != stamp}
    assert not rewritten & {"models", "scores", "maps", "cases"}
    assert results(finished / "internal")["models"][0]["seeds"] == [42, 7] and rows(finished / "xai/nodes.csv")


def test_what_changed_is_named_and_nothing_is_overwritten(capsys, finished, tmp_path, photos):
    state_dict = tmp_path / "start.pt"
    torch.save(build("resnet18", 3).state_dict(), state_dict)

    def work():
        return contents(finished / "internal"), contents(finished / "xai")

    before = work()
    other = shutil.copytree(photos, tmp_path / "other")
    (other / "fog/0.png").unlink()
    for script, arguments, message in [
        (run_internal, ["--data", photos, *FIT, "--epochs", 2], "epochs: was 1, now 2"),
        (run_internal, ["--data", photos, *FIT, "--weights", state_dict], "resnet18 weights: was none"),
        (run_internal, ["--data", other, *FIT], "images: was 24, now 23"),
        (run_xai, ["--data", photos, *TINY_AUDIT, "--nodes", 8], "nodes: was [2, 4], now [8]"),
    ]:
        assert message in refusal(capsys, script.main, *arguments, "--out", finished)
    assert work() == before


def test_mirrored_copies_stay_together(tmp_path):
    root = write_tree(tmp_path / "data", each=5)
    for file in list(root.glob("*/*")):
        put(file.with_stem(f"{file.stem}-mirrored"), ImageOps.mirror(read_image(file)))

    run(run_internal.main, "--data", root, "--out", tmp_path / "out", *FIT, "--seeds", 1)
    split = rows(tmp_path / "out/internal/split.csv")
    places = {(row["path"].removesuffix(".png").removesuffix("-mirrored"), row["split"]) for row in split}
    assert len(places) == len({row["group"] for row in split}) == 15
    assert results(tmp_path / "out/internal")["models"][0]["accuracy_interval"]["groups"] == 3


def test_a_damaged_checkpoint_is_named_and_fitted_again_once_deleted(capsys, finished, photos, trained):
    path = finished / MODEL
    path.write_bytes(path.read_bytes()[:9999])
    arguments = ["--data", photos, "--out", finished, *FIT, "--seeds", 42]
    assert f"{path} is damaged" in refusal(capsys, run_internal.main, *arguments)
    path.unlink()
    run(run_internal.main, *arguments)
    assert path.read_bytes() == (trained / MODEL).read_bytes()


def test_a_second_process_is_turned_away(capsys, tmp_path, photos):
    with open_run(tmp_path):
        assert "Another process is using" in refusal(capsys, run_internal.main, "--data", photos, "--out", tmp_path)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "the disk is full"),
        (KeyboardInterrupt(), "same command again"),
    ],
)
def test_a_full_disk_and_ctrl_c_leave_one_line_and_no_half_file(capsys, tmp_path, photos, monkeypatch, error, message):
    def fail_on_the_checkpoint(descriptor):
        if list(tmp_path.glob("internal/models/.*.safetensors.*")):
            raise error

    monkeypatch.setattr(files.os, "fsync", fail_on_the_checkpoint)
    with pytest.raises(SystemExit):
        run(run_internal.main, "--data", photos, "--out", tmp_path, *FIT, "--epochs", 2)
    assert message in capsys.readouterr().err.strip().splitlines()[-1]
    assert [path.suffix for path in tmp_path.glob("internal/models/*") if path.is_file()] == [".progress"]


@given(st.text("'=+-@ a1", max_size=5))
def test_guarded_text_is_no_formula_and_reads_back(text):
    lines = []
    print_csv(type("File", (), {"write": lines.append}), [{"a": text, "b": -1.5}], ["a", "b"])
    cell, number = lines[1].rstrip("\n").split(",")
    assert unguard(cell) == text and number == "-1.5" and not cell.strip().startswith(tuple("=+-@"))


QUIET_LIBRARY = """
import gc, importlib, logging, os, pkgutil, random, signal, sys, warnings

# What these do to the process is not ours.
import filelock, jinja2, matplotlib.figure, numpy, PIL.Image, scipy.optimize, scipy.spatial, torch, torchvision, tqdm

def state():
    root, ours = logging.getLogger(), logging.getLogger("weather")
    return {
        "hooks": (sys.excepthook, warnings.showwarning, signal.getsignal(signal.SIGINT), sys.stdout, sys.stderr),
        "warnings": list(warnings.filters),
        "logging": (list(root.handlers), root.level, list(ours.handlers), ours.level, ours.propagate),
        "environment": dict(os.environ),
        "collector": gc.get_threshold(),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.conv.fp32_precision),
        "generators": (torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()),
        "pillow": PIL.Image.MAX_IMAGE_PIXELS,
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
    }

def changes(before):
    return [name for name, value in state().items() if value != before[name]]

before = state()
import weather
modules = [module.name for module in pkgutil.walk_packages(weather.__path__, "weather.")]
for name in [*modules, "run_internal", "run_holdout", "run_xai", "run_adda"]:
    importlib.import_module(name)
    assert not changes(before), (name, changes(before))
assert "weather.cli.process" in modules

from torch import nn
data, out, weights = sys.argv[1:]
model = nn.Sequential(nn.Conv2d(3, 3, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
importlib.import_module("weather.report.page")._chapters = lambda *_: []
before = state()
weather.audit_model(model, data, out=out, size=32, nodes=[2], per_class=1, max_errors=1)
classifier = weather.load(weights, "resnet18", ["a", "b", "c"], size=32)
classifier.predict([f"{data}/fog/0.png"] * 3)
classifier.explain(f"{data}/fog/0.png", nodes=[2])
assert not changes(before), changes(before)
"""


def test_importing_and_using_the_library_changes_nothing_in_the_process_and_prints_nothing(
    tmp_path, photos, state_dict
):
    command = [sys.executable, "-c", QUIET_LIBRARY, photos, tmp_path, state_dict]
    environment = child_environment()
    environment.pop("THP_MEM_ALLOC_ENABLE", None)  # a command in this process may have set it
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
