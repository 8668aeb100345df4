import itertools
import shutil

import numpy as np
import pytest
from conftest import SHARED, collection, needs_real_images, put, scene, write_tree
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from weather.data.allocation import allocate
from weather.data.collection import prepare
from weather.data.groups import join_groups
from weather.data.layouts import read_listing
from weather.data.splits import holdout_split, internal_split
from weather.errors import InputError


def by_path(split):
    return dict(zip((sample.path for sample in split.data.samples), split.names, strict=True))


def test_a_split_covers_every_class_where_it_can():
    chosen = allocate(np.array(list("abbccd")), np.array([1, 1, 0, 0, 2, 2]), np.zeros(6), [0.85, 0.15], seed=0)
    assert chosen[0] == chosen[3] != chosen[1] == chosen[5]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2)), min_size=1, max_size=14), st.integers(0, 9))
def test_coverage_is_as_good_as_exhaustive_search(images, seed):
    groups, labels = np.array(images).T

    def covers(chosen):
        return len(set(zip(labels, chosen, strict=True))) == 3 * len(set(labels))

    chosen = allocate(groups, labels, 0 * labels, [0.7, 0.15, 0.15], seed)
    assert len(set(zip(groups, chosen, strict=True))) == len(set(groups))
    assert set(labels[chosen == 0]) == set(labels)
    assert covers(chosen) == any(covers(np.array(way)[groups]) for way in itertools.product(range(3), repeat=6))


def test_every_class_and_folder_gets_its_share_and_large_groups_reach_every_split():
    rng = np.random.default_rng(0)
    sizes = rng.geometric(0.3, 3000)
    groups = np.repeat(np.arange(3000), sizes)
    labels, folders = rng.integers(7, size=3000)[groups], rng.integers(3, size=3000)[groups]
    chosen = allocate(groups, labels, folders, [0.7, 0.15, 0.15], seed=1)
    for split, share in enumerate([0.7, 0.15, 0.15]):
        cells = labels * 3 + folders
        assert np.abs(np.bincount(cells[chosen == split]) - share * np.bincount(cells)).max() < 1
        assert np.mean(chosen[sizes[groups] > 4] == split) == pytest.approx(share, abs=0.03)


def test_cells_too_small_to_share_do_not_all_favour_one_split():
    images = np.arange(21 * 3 * 9)
    counts = np.bincount(allocate(images // 3, images // 27, images // 9 % 3, [0.7, 0.15, 0.15], seed=0))
    assert abs(counts[1] - counts[2]) <= 3


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["", "a", "b", "c"])), min_size=1, max_size=20))
def test_known_groups_join_like_graph_components(images):
    similar, known = (np.array(column) for column in zip(*images, strict=True))
    component = connected_components((similar[:, None] == similar) | ((known[:, None] == known) & (known != "")))[1]
    first = (similar[:, None] == similar).argmax(axis=1)
    assert join_groups(first, known.tolist()).tolist() == (component[:, None] == component).argmax(axis=1).tolist()


def test_order_root_and_size_do_not_change_the_split(tmp_path, photos):
    expected = internal_split(collection(photos, tmp_path / "a"))
    listing = read_listing(shutil.copytree(photos, tmp_path / "moved"))
    listing.samples.reverse()
    found = internal_split(prepare(listing, tmp_path / "b", 48, "pad"))
    assert by_path(found) == by_path(expected) and found.digest == expected.digest


def test_identical_pixels_under_two_labels_are_all_left_out(tmp_path):
    root = write_tree(tmp_path / "data")
    for copy in ("fog/twin.png", "rain/twin.png"):
        shutil.copy(root / "fog/0.png", root / copy)
    shutil.copy(root / "snow/0.png", root / "snow/twin.png")
    split = internal_split(collection(root, tmp_path / "out"))
    names, copies = by_path(split), ["fog/0.png", "fog/twin.png", "rain/twin.png"]
    assert sorted(path for path in names if names[path] == "conflicting-labels") == copies
    assert split.data.summary()["conflicting"] == copies and names["snow/0.png"] == names["snow/twin.png"]


def test_a_class_in_one_group_stops_the_run(tmp_path):
    root = write_tree(tmp_path / "data")
    for i in range(5):
        put(root / f"sand/{i}.png", scene(7).point(lambda value, i=i: value + i))
    with pytest.raises(InputError, match=r"(?s)sand: one group of size 5.*Add images"):
        internal_split(collection(root, tmp_path / "out"))


def test_the_holdout_purges_what_shares_a_group_with_its_folder_even_through_a_supplementary_image(tmp_path):
    for cars in range(3):
        write_tree(tmp_path / f"data/{cars}_cars", ["WetNoon", "WetNight"], each=4, seed=cars)
    shutil.copy(tmp_path / "data/2_cars/WetNoon/0.png", tmp_path / "data/0_cars/WetNoon/copy.png")
    put(tmp_path / "data/2_cars/Default/0.png", scene(99))
    put(tmp_path / "data/1_cars/WetNight/copy.png", scene(99))
    split = holdout_split(collection(tmp_path / "data", tmp_path / "out"), "2_cars")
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


def test_known_groups_stay_together(tmp_path, photos):
    lines = [f"{file},{file.parent.name},route{int(file.stem) // 2}" for file in photos.glob("*/*.png")]
    (tmp_path / "a.csv").write_text("\n".join(["path,label,group", *lines]))
    split = internal_split(collection(tmp_path / "a.csv", tmp_path / "out"))
    assert len({(sample.group, name) for sample, name in zip(split.data.samples, split.names, strict=True)}) == 4


@needs_real_images
def test_a_real_capture_has_the_reference_number_of_groups(tmp_path):
    assert collection(SHARED / "carla", tmp_path).summary()["groups"] == 443
