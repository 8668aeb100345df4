import subprocess
import sys

import pytest
from conftest import ROOT, SHARED, needs_real_images, put, rows, run, scene, write_tree
from PIL import Image, ImageOps

from benchmarks.edits import pan, shapes
from weather.cli.main import main


@pytest.fixture
def leaks(tmp_path):
    """The exit code, and the rows by file name."""

    def search(*arguments):
        code = 0
        try:
            run(main, "leaks", *arguments, "--out", tmp_path / "out")
        except SystemExit as stopped:
            code = stopped.code
        table = tmp_path / "out/leaks.csv"
        return code, {row["path"].rpartition("/")[2]: row for row in rows(table)} if table.exists() else {}

    return search


def marked(table, column):
    return {name for name, row in table.items() if row[column] == "True"}


@pytest.mark.parametrize("grouping", ["strict", "paper"])
def test_copies_mirrors_conflicts_and_flat_frames(tmp_path, leaks, grouping):
    a, b = write_tree(tmp_path / "a", each=2), tmp_path / "b"
    put(b / "unrelated.png", scene(9))
    put(a / "rain/relabelled.png", scene([0, 0, 1]))
    put(a / "snow/black.png", Image.new("RGB", (9, 9), (5, 5, 5)))
    put(b / "white.png", Image.new("RGB", (9, 9), "white"))
    assert leaks(a, b, "--grouping", grouping)[0] == 0
    put(b / "mirror.jpg", ImageOps.mirror(scene([0, 0, 0])))
    code, table = leaks(a, b, "--grouping", grouping)
    assert code == 1 and table["mirror.jpg"]["match"] == "mirrored" and int(table["mirror.jpg"]["distance"]) <= 4
    assert marked(table, "crosses") == {"0.png", "mirror.jpg"}
    assert marked(table, "conflicting_labels") == {"1.png", "relabelled.png"}
    assert marked(table, "flat") == {"black.png", "white.png"}


def test_the_page_shows_the_surest_pair_first_with_sets_and_reasons(tmp_path, leaks):
    for seed in range(2):
        put(tmp_path / f"data/train/photo{seed}.png", shapes(seed))
    put(tmp_path / "data/test/a-crop.png", shapes(0).crop((30, 20, 160, 120)))
    put(tmp_path / "data/test/same.png", shapes(1))
    code, table = leaks(tmp_path / "data")
    assert code == 1 and table["a-crop.png"]["matched_path"].endswith("photo0.png")
    page = (tmp_path / "out/leaks.html").read_text()
    assert (
        page.index("Identical pixels") < page.index("test: same.png") < page.index("Cropped") < page.index(": a-crop")
    )
    assert "a-crop.png" not in leaks(tmp_path / "data", "--grouping", "paper")[1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("train/fog", "test/fog"),
        ("town1", "town2"),
        ("town1/fog", "town2/fog"),
        ("x/y/z", "x/w"),
        ("train", "extra"),
        ("train/DustStorm", "test/ClearNoon"),
    ],
)
def test_the_splits_or_folders_of_one_path_are_its_sets(tmp_path, leaks, first, second):
    for name in (first, second):
        put(tmp_path / "data" / name / "0.png", scene(0))
    assert leaks(tmp_path / "data")[0] == 1


def test_supplementary_images_of_two_paths_are_compared(tmp_path, leaks):
    for seed, root in enumerate("ab"):
        put(tmp_path / root / "ClearNoon/0.png", scene(seed))
        put(tmp_path / root / "DustStorm/0.png", scene(9))
    assert leaks(tmp_path / "a", tmp_path / "b")[0] == 1


def test_a_copy_of_a_copy_and_a_known_group_cross_too(tmp_path, leaks):
    for name, seed in {"a": 0, "b": 0, "c": 0, "d": 1, "e": 2, "f": 3}.items():
        put(tmp_path / f"{name}.png", scene(seed))
    lines = ["a.png,,train", "b.png,,train", "c.png,,test", "d.png,clip,train", "e.png,clip,val", "f.png,,val"]
    (tmp_path / "a.csv").write_text("\n".join(["path,group,split", *lines]))
    table = leaks(tmp_path / "a.csv")[1]
    assert marked(table, "crosses") == {f"{name}.png" for name in "abcde"}
    assert table["b.png"]["matched_path"].endswith("c.png") and table["d.png"]["match"] == "indirect"


def test_in_a_drive_only_frames_near_the_other_set_cross_and_none_is_mirrored(tmp_path, leaks):
    for k, frame in enumerate(pan(40, step=50)):
        put(tmp_path / "data" / ("train" if k < 30 else "test") / f"{k}.png", frame)
    code, table = leaks(tmp_path / "data")
    assert code == 1 and {"29.png", "30.png"} <= marked(table, "crosses") <= {f"{k}.png" for k in range(28, 32)}
    assert "mirrored" not in {row["match"] for row in table.values()}


def test_what_was_not_compared_gets_no_all_clear(tmp_path, leaks, capsys):
    a, b = put(tmp_path / "a/0.png", scene(0)).parent, put(tmp_path / "b/0.png", scene(1)).parent
    assert leaks(a)[0] == 0 and "no split was checked" in capsys.readouterr().out
    (b / "clip.mp4").write_text("video")
    assert leaks(a, b)[0] == 2 and "Extract their frames" in capsys.readouterr().err
    (b / "photo.heic").write_text("another format")
    assert leaks(a, b)[0] == 2 and "photo.heic" in capsys.readouterr().err
    assert leaks(a, b, "--skip-bad")[0] == 0
    [warning] = [line for line in capsys.readouterr().out.splitlines() if "may hide leaks" in line]
    assert "videos" in warning and "unreadable" in warning


def test_a_path_inside_another_is_refused(tmp_path, leaks, photos):
    assert leaks(photos, photos / "fog")[0] == leaks(photos, photos)[0] == 2


@needs_real_images
def test_two_days_of_a_real_camera_do_not_leak_but_one_morning_does(tmp_path, leaks):
    frames = sorted((SHARED / "highway").rglob("2020-02-1[0-2]*.jpg"), key=lambda file: file.name)
    for expected, in_test in ((0, lambda k: "02-12" in frames[k].name), (1, lambda k: k % 2)):
        lines = [f"{file},{'test' if in_test(k) else 'train'}" for k, file in enumerate(frames)]
        (tmp_path / "a.csv").write_text("\n".join(["path,split", *lines]))
        assert leaks(tmp_path / "a.csv")[0] == expected


def test_leaks_and_split_load_no_torch_and_leave_the_library_path_alone(tmp_path, photos):
    program = f"""
import os, sys
sys.modules["torch"] = None
before = os.environ.get("LD_LIBRARY_PATH")
from weather.cli.main import main
main(["split", {str(photos)!r}, "--out", {str(tmp_path / "split.csv")!r}])
main(["leaks", {str(tmp_path / "split.csv")!r}, "--out", {str(tmp_path / "out")!r}])
assert os.environ.get("LD_LIBRARY_PATH") == before
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, capture_output=True)
