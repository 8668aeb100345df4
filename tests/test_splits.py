import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from conftest import SHARED, TINY, collection, needs_real_images, put, refusal, results, rows, run, scene, write_tree
from PIL import ImageOps

import run_internal
from benchmarks.edits import fixed_camera, pan, shapes
from weather.cli.main import main
from weather.data import groups
from weather.data.collection import copies_of, prepare
from weather.data.layouts import read_listing
from weather.data.splits import holdout_split, internal_split
from weather.data.unseen import unseen_images
from weather.errors import InputError

BOTH = pytest.mark.parametrize("grouping", ["strict", "paper"])


def by_path(split):
    return dict(zip((sample.path for sample in split.data.samples), split.names, strict=True))


def splits_in(file):
    return {row["path"].rpartition("/")[2]: row["split"] for row in rows(file)}


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    """150 frames in order, sorted into two classes as the weather comes and goes."""
    root = tmp_path_factory.mktemp("data") / "drive"
    for k, frame in enumerate(pan(150, step=50)):
        put(root / ("fog" if k // 4 % 2 else "rain") / f"frame{k}.png", frame)
    return root


def test_order_root_and_size_do_not_change_the_split(tmp_path, drive):
    expected = internal_split(collection(drive, tmp_path / "a"))
    listing = read_listing(shutil.copytree(drive, tmp_path / "moved2"))
    listing.samples.reverse()
    moved = internal_split(prepare(listing, tmp_path / "b", 48, "pad"))
    assert by_path(moved) == by_path(expected) and moved.digest == expected.digest


def test_identical_pixels_under_two_labels_are_all_left_out(tmp_path):
    root = write_tree(tmp_path / "data")
    for copy in ("fog/twin.png", "rain/twin.png"):
        shutil.copy(root / "fog/0.png", root / copy)
    shutil.copy(root / "snow/0.png", root / "snow/twin.png")
    split = internal_split(collection(root, tmp_path / "out"))
    names, copies = by_path(split), ["fog/0.png", "fog/twin.png", "rain/twin.png"]
    assert sorted(path for path in names if names[path] == "conflicting-labels") == copies
    assert split.data.summary().conflicting == copies and names["snow/0.png"] == names["snow/twin.png"]


@BOTH
def test_a_scene_and_its_mirror_image_are_one_group(tmp_path, grouping):
    for k in range(13):
        put(tmp_path / f"data/fog/{k}.png", scene(k))
        put(tmp_path / f"data/fog/{k}-mirrored.png", ImageOps.mirror(scene(k)))
    assert collection(tmp_path / "data", tmp_path / "out", grouping=grouping).summary().groups == 13


def test_a_class_in_one_group_stops_the_run(tmp_path):
    root = write_tree(tmp_path / "data")
    for i in range(5):
        put(root / f"sand/{i}.png", scene(7).point(lambda value, i=i: value + i))
    with pytest.raises(InputError, match=r"(?s)sand lies wholly in one.*holds 5 of.*Add images"):
        internal_split(collection(root, tmp_path / "out"))


def test_shares_that_are_far_off_stop_the_run(tmp_path):
    root = write_tree(tmp_path / "data", ["fog", "rain"], each=2)
    for k, frame in enumerate(fixed_camera(70)):
        put(root / ("fog", "rain")[k % 2] / f"camera{k}.png", frame)
    with pytest.raises(InputError, match=r"(?s)would be dealt 70/2/2.*split column.*--holdout.*--grouping paper"):
        internal_split(collection(root, tmp_path / "out"))


def test_a_class_of_small_groups_that_is_dealt_unevenly_does_not_stop_the_run(tmp_path, monkeypatch):
    data = collection(write_tree(tmp_path / "data", each=12), tmp_path / "out")
    chosen = np.zeros(36, dtype=int)
    chosen[np.flatnonzero(data.labels == 0)[1:]] = np.arange(11) % 2 + 1
    monkeypatch.setattr("weather.data.splits.allocate", lambda *_: chosen)
    assert internal_split(data).counts() == {"train": 25, "val": 6, "test": 5}


def test_the_holdout_purges_what_shares_a_group_with_its_folder_even_through_a_supplementary_image(tmp_path):
    for cars in range(3):
        write_tree(tmp_path / f"data/{cars}_cars", ["WetNoon", "WetNight"], each=4, seed=cars)
    shutil.copy(tmp_path / "data/2_cars/WetNoon/0.png", tmp_path / "data/0_cars/WetNoon/copy.png")
    put(tmp_path / "data/2_cars/Default/0.png", scene(99))
    put(tmp_path / "data/1_cars/WetNight/copy.png", scene(99))
    split = holdout_split(collection(tmp_path / "data", tmp_path / "out"), "2_cars")
    assert split.data.rule == "paper"
    assert split.counts() == {"train": 12, "val": 4, "test": 8, "purged": 2, "supplementary": 1}
    assert all(("copy" in path) == (name == "purged") for path, name in by_path(split).items())


@pytest.mark.parametrize("held_out", ["test", "val"])
def test_a_given_split_is_kept_less_its_leaks(tmp_path, held_out):
    write_tree(tmp_path / "data/train")
    write_tree(tmp_path / "data" / held_out, each=2, seed=1)
    put(tmp_path / "data/train/fog/leak.png", scene([1, 0, 0]).resize((96, 72)))
    names = by_path(internal_split(collection(tmp_path / "data", tmp_path / "out")))
    assert names.pop("train/fog/leak.png") == "leaks-into-test" and "val" in names.values()
    assert all(path.startswith(held_out) == (name == "test") for path, name in names.items())


@BOTH
def test_only_the_strict_grouping_takes_a_crop_out_of_training(tmp_path, grouping):
    for seed, name in enumerate(("train", "val", "test")):
        write_tree(tmp_path / "data" / name, each=1, seed=seed)
    put(tmp_path / "data/val/fog/photo.png", shapes(0))
    put(tmp_path / "data/train/fog/crop.png", shapes(0).crop((30, 20, 160, 120)))
    data = collection(tmp_path / "data", tmp_path / "out", grouping=grouping)
    assert (
        by_path(internal_split(data))["train/fog/crop.png"] == {"strict": "leaks-into-val", "paper": "train"}[grouping]
    )
    assert data.conditions()["grouping"] == data.summary().grouping == grouping


def test_an_unknown_grouping_is_refused(tmp_path, photos):
    with pytest.raises(InputError, match="strict or paper, not 'loose'"):
        collection(photos, tmp_path, grouping="loose")


@BOTH
def test_known_groups_stay_together(tmp_path, photos, grouping):
    lines = [f"{file},{file.parent.name},route{int(file.stem) // 2}" for file in photos.glob("*/*.png")]
    (tmp_path / "a.csv").write_text("\n".join(["path,label,group", *lines]))
    split = internal_split(collection(tmp_path / "a.csv", tmp_path / "out", grouping=grouping))
    assert len({(sample.group, name) for sample, name in zip(split.data.samples, split.names, strict=True)}) == 4


def test_links_are_found_once_for_the_same_images_and_names(tmp_path, monkeypatch):
    root = write_tree(tmp_path / "data")
    collection(root, tmp_path / "out")
    monkeypatch.setattr(groups, "strict_grouping", lambda *_: 1 / 0)
    prepare(read_listing(root), tmp_path / "out", 48)
    (root / "fog/0.png").rename(root / "fog/a_png.rf.0.png")
    with pytest.raises(ZeroDivisionError):
        collection(root, tmp_path / "out")


def test_a_damaged_cache_is_made_again(tmp_path, photos):
    expected = collection(photos, tmp_path).sketches[np.arange(24)]
    for file in [*tmp_path.rglob("*.sketches"), *tmp_path.rglob("links-*")]:
        file.write_bytes(file.read_bytes()[:-100] + b"\1" * 100)
    assert np.array_equal(collection(photos, tmp_path).sketches[np.arange(24)], expected)


def test_a_drive_is_split_in_blocks_that_pass_the_search_for_leaks_and_read_back(tmp_path, drive):
    table = tmp_path / "tables/drive.csv"
    run(main, "split", drive, "--out", table)
    names = splits_in(table)
    in_order = [names[f"frame{k}.png"] for k in range(150)]
    for apart in (1, 2):
        assert all(a == b or "gap" in (a, b) for a, b in zip(in_order, in_order[apart:], strict=False))
    counts = Counter(in_order)
    assert counts["gap"] < 20 and 15 <= counts["test"] <= 32
    assert all((table.parent / row["path"]).is_file() for row in rows(table))
    assert list(table.parent.iterdir()) == [table]

    run(main, "leaks", table, "--out", tmp_path / "leaks")
    run(main, "split", table, "--out", tmp_path / "again.csv")
    assert splits_in(tmp_path / "again.csv") == names


def test_a_fixed_camera_is_dealt_by_days_with_a_gap_between_splits(tmp_path):
    for k, frame in enumerate(fixed_camera(56)):
        put(tmp_path / f"data/2020-02-{10 + k // 8}-08-0{k % 8}.png", frame)
    run(main, "split", tmp_path / "data", "--out", tmp_path / "split.csv")
    in_order = [row["split"] for row in rows(tmp_path / "split.csv")]
    assert in_order.count("test") == 8 and in_order.count("gap") <= 4
    assert all(a == b or "gap" in (a, b) for a, b in pairwise(in_order))


def test_a_row_that_was_dropped_does_not_take_its_group_with_it(tmp_path):
    for k, seed in enumerate([0, 1, 1, 2]):
        put(tmp_path / f"{k}.png", scene(seed))
    (tmp_path / "a.csv").write_text("path,group,split\n0.png,a,train\n1.png,a,gap\n2.png,b,test\n3.png,c,val")
    run(main, "split", tmp_path / "a.csv", "--out", tmp_path / "b.csv")
    assert [row["split"] for row in rows(tmp_path / "b.csv")] == ["train", "gap", "test", "val"]


def test_a_split_through_a_drive_loses_only_the_frames_at_its_edge(tmp_path, drive):
    frames = {int(file.stem[5:]): file for file in drive.glob("*/*")}
    lines = [
        f"{file},{file.parent.name},{'train' if k < 90 else 'val' if k < 120 else 'test'}" for k, file in frames.items()
    ]
    (tmp_path / "a.csv").write_text("\n".join(["path,label,split", *lines]))
    data = collection(tmp_path / "a.csv", tmp_path / "out")
    counts = internal_split(data).counts()
    assert counts["test"] == 30 and 1 <= counts["leaks-into-test"] <= 2 and 1 <= counts["leaks-into-val"] <= 2
    assert unseen_images(data).excluded()["copies of training images"] == counts["leaks-into-test"]


def test_copies_and_neighbours_are_found_in_another_collection(tmp_path):
    frames = pan(40, step=110)  # too far apart to be copies
    for k, frame in enumerate(frames):
        light = 5 * k
        put(tmp_path / ("a" if k < 30 else "b") / f"fog/{k}.png", frame.point(lambda v, light=light: v // 5 + light))
    put(tmp_path / "a/fog/crop.png", shapes(5).crop((30, 20, 160, 120)))
    put(tmp_path / "b/fog/photo.png", shapes(5))
    a, b = (collection(tmp_path / name, tmp_path / "out") for name in "ab")
    photo = np.flatnonzero([sample.path == "fog/photo.png" for sample in b.samples])
    for among, expected in ((None, {"fog/29.png", "fog/crop.png"}), (photo, {"fog/crop.png"})):
        assert {a.samples[i].path for i in np.flatnonzero(copies_of(a, b, among))} == expected


def test_split_needs_no_labels_and_replaces_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for k in range(20):
        put(tmp_path / f"loose/{k}.png", scene(k))
    for _ in range(2):
        run(main, "split", "loose")
    assert Counter(splits_in(tmp_path / "loose-split.csv").values()) == {"train": 14, "val": 3, "test": 3}
    (tmp_path / "mine.csv").write_text("mine")
    assert "mine.csv exists" in refusal(capsys, main, "split", "loose", "--out", "mine.csv")
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_folders_of_drives_are_not_balanced_as_classes(tmp_path):
    for seed, (name, count) in enumerate({"north": 100, "south": 16}.items()):
        for k, frame in enumerate(pan(count, step=50, seed=seed)):
            put(tmp_path / f"data/{name}/{name}{k}.png", frame)
    run(main, "split", tmp_path / "data", "--out", tmp_path / "split.csv")
    assert {"train", "val", "test"} <= set(splits_in(tmp_path / "split.csv").values())


@pytest.mark.usefixtures("quick")
def test_a_run_by_the_papers_rule_scores_without_copies_and_its_split_is_an_input(tmp_path):
    for seed, name in enumerate(("train", "val", "test")):
        write_tree(tmp_path / "both/data" / name, each=4, seed=seed)
    put(tmp_path / "both/data/test/fog/photo.png", shapes(0))
    put(tmp_path / "both/data/train/fog/crop.png", shapes(0).crop((30, 20, 160, 120)))
    (tmp_path / "both/data/train/fog/broken.png").write_text("no image")
    out = tmp_path / "both/out"
    options = [*TINY, "--models", "resnet18", "--seeds", 1, "--grouping", "paper", "--skip-bad"]
    run(run_internal.main, "--data", tmp_path / "both/data", "--out", out, *options)
    record = results(out / "internal")
    kept = [row for row in rows(out / "internal/predictions.csv") if "photo" not in row["path"]]
    assert record["strict_test_images"] == 12
    for model in record["models"]:
        hits = [row["label"] == row["predicted"] for row in kept if row["model"] == model["model"]]
        assert model["strict_accuracy"]["mean"] == pytest.approx(np.mean(hits))
    assert "12 of 13" in (out / "report.html").read_text()

    expected = {row["path"]: row["split"] for row in rows(out / "internal/split.csv") if row["split"] != "unreadable"}
    alone = shutil.copytree(out, tmp_path / "deep/er/out")
    assert (
        by_path(internal_split(collection(alone / "internal/split.csv", tmp_path / "a", grouping="paper"))) == expected
    )
    together = (tmp_path / "both").rename(tmp_path / "moved") / "out/internal/split.csv"
    assert by_path(internal_split(collection(together, tmp_path / "b", grouping="paper"))) == expected


def test_a_runs_split_finds_each_file_among_folders_that_use_the_same_names(tmp_path):
    for seed, name in enumerate("ab"):
        data = collection(write_tree(tmp_path / name, seed=seed), tmp_path / "out")
        if name == "a":
            (tmp_path / "out/adda").mkdir()
            (tmp_path / "out/adda/split.csv").write_bytes(internal_split(data).as_csv())
    assert {sample.root.name for sample in read_listing(tmp_path / "out/adda/split.csv").samples} == {"a"}


@needs_real_images
def test_a_real_capture_has_the_reference_number_of_groups(tmp_path):
    assert collection(SHARED / "carla", tmp_path, grouping="paper").summary().groups == 443
