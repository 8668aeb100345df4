import errno
import os
import shutil

import numpy as np
import pytest
from conftest import TINY, TINY_AUDIT, collection, put, refusal, results, rows, run, scene, write_tree
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps

import run_internal
import run_xai
from weather.data import cache
from weather.data.collection import Collection
from weather.data.images import read_image, resized
from weather.models import fits
from weather.runs.files import atomic, print_csv, read_arrays, unguard, write_arrays
from weather.runs.folder import open_run

FIT = ["--models", "resnet18", *TINY]


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are decoded."""
    names = []
    monkeypatch.setattr(cache, "CHUNK", 5)
    monkeypatch.setattr(cache, "read_image", lambda file: names.append(file.name) or read_image(file))
    return names


@pytest.fixture
def finished(quick, tmp_path, audited):
    return shutil.copytree(audited, tmp_path / "moved run")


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


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
@pytest.mark.parametrize("damage", [lambda old: old[:200], lambda old: old[:-2000] + b"\xff" * 99 + old[-1901:]])
def test_a_damaged_chunk_alone_is_decoded_again(decoded, capsys, tmp_path, suffix, damage):
    collection(write_tree(tmp_path / "a", each=5), tmp_path / "out")
    file = next((tmp_path / "out").rglob(f"*{suffix}"))
    file.write_bytes(damage(file.read_bytes()))
    assert_true_to_the_files(collection(tmp_path / "a", tmp_path / "out"))
    assert len(decoded) == 20 and "damaged" in capsys.readouterr().out


def test_a_moved_run_on_moved_data_computes_only_what_is_new(finished, tmp_path, photos):
    moved, before = shutil.copytree(photos, tmp_path / "moved data"), stamps(finished)
    run(run_xai.main, "--data", moved, "--out", finished, *TINY_AUDIT, "--node-change")
    run(run_internal.main, "--data", moved, "--out", finished, *FIT, "--seeds", 7)
    rewritten = {path.parent.name for path, stamp in before.items() if path.stat().st_mtime_ns != stamp}
    assert not rewritten & {"models", "scores", "maps", "cases"}
    assert results(finished / "internal")["models"][0]["seeds"] == [42, 7] and rows(finished / "xai/nodes.csv")


def test_what_changed_is_named_and_nothing_is_overwritten(capsys, finished, tmp_path, photos, state_dict):
    before = {path: path.read_bytes() for path in finished.glob("*/*.*")}
    other = shutil.copytree(photos, tmp_path / "other")
    (other / "fog/0.png").unlink()
    for script, arguments, message in [
        (run_internal, ["--data", photos, *FIT, "--epochs", 2], "epochs: was 1, now 2"),
        (run_internal, ["--data", photos, *FIT, "--weights", state_dict], "resnet18 weights: was none"),
        (run_internal, ["--data", other, *FIT], "images: was 24, now 23"),
        (run_xai, ["--data", photos, *TINY_AUDIT, "--nodes", 8], "nodes: was [2, 4], now [8]"),
    ]:
        assert message in refusal(capsys, script.main, *arguments, "--out", finished)
    assert {path: path.read_bytes() for path in finished.glob("*/*.*")} == before


def test_mirrored_copies_stay_together_and_a_run_of_0_1_keeps_its_split(quick, capsys, monkeypatch, tmp_path):
    root = write_tree(tmp_path / "data", each=5)
    for file in list(root.glob("*/*")):
        put(file.with_stem(f"{file.stem}-mirrored"), ImageOps.mirror(read_image(file)))

    def fit(out, seed):
        run(run_internal.main, "--data", root, "--out", out, *FIT, "--seeds", seed)
        return rows(out / "internal/split.csv")

    def places(split):
        return {(row["path"].removesuffix(".png").removesuffix("-mirrored"), row["split"]) for row in split}

    with monkeypatch.context() as earlier:
        earlier.setattr(Collection, "families", property(lambda data: data.groups))
        frozen = fit(tmp_path / "old", 1)
    for chunk in tmp_path.glob("old/cache/*/*.npz"):
        write_arrays(chunk, {name: column for name, column in read_arrays(chunk).items() if name != "mirrored_phash"})
    assert fit(tmp_path / "old", 2) == frozen and len(places(frozen)) > 15
    assert "keeps the split" in capsys.readouterr().out
    assert len(places(new := fit(tmp_path / "new", 1))) == 15 and len({row["group"] for row in new}) == 30


def test_a_damaged_checkpoint_is_named_and_fitted_again_once_deleted(capsys, finished, photos, checkpoint):
    path = finished / "internal/models" / checkpoint.name
    path.write_bytes(path.read_bytes()[:9999])
    arguments = ["--data", photos, "--out", finished, *FIT, "--seeds", 42]
    assert f"{path} is damaged" in refusal(capsys, run_internal.main, *arguments)
    path.unlink()
    run(run_internal.main, *arguments)
    assert path.read_bytes() == checkpoint.read_bytes()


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
    def fail_half_way(path, *_):
        with atomic(path) as partial:
            partial.write_bytes(b"half")
            raise error

    monkeypatch.setattr(fits, "save_checkpoint", fail_half_way)
    with pytest.raises(SystemExit):
        run(run_internal.main, "--data", photos, "--out", tmp_path, *FIT, "--epochs", 2)
    assert message in capsys.readouterr().err.strip().splitlines()[-1]
    assert [path.suffix for path in (tmp_path / "internal/models").iterdir()] == [".progress"]


@given(st.text("'=+-@ a1", max_size=5))
def test_guarded_text_is_no_formula_and_reads_back(text):
    lines = []
    print_csv(type("File", (), {"write": lines.append}), [{"a": text, "b": -1.5}], ["a", "b"])
    cell, number = lines[1].rstrip("\n").split(",")
    assert unguard(cell) == text and number == "-1.5" and not cell.strip().startswith(tuple("=+-@"))
