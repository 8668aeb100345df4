"""No score counts an image that the model has seen, or a copy of one."""

import shutil

import numpy as np
import pytest
from conftest import (
    CLASSES,
    TINY,
    TINY_AUDIT,
    collection,
    put,
    refusal,
    results,
    rows,
    run,
    scene,
    tint_reader,
    write_tree,
)
from msgspec.structs import replace
from PIL import Image, ImageOps

import run_internal
import run_xai
import weather
from weather.cli.main import main
from weather.data import unseen
from weather.data.unseen import LEAKED, NOT_LISTED, NOT_TEST, SEEN
from weather.models.checkpoint import Checkpoint, encode_checkpoint, read_checkpoint

pytestmark = pytest.mark.usefixtures("shortcuts")


@pytest.fixture(scope="module")
def fitted(shortcuts, tmp_path_factory, photos):
    """A checkpoint, and the split of each image."""
    out = tmp_path_factory.mktemp("fitted")
    run(run_internal.main, "--data", photos, "--out", out, "--models", "resnet18", "--seeds", 1, *TINY)
    split = {row["path"]: row["split"] for row in rows(out / "internal/split.csv")}
    return out / "internal/models/resnet18-seed1.safetensors", split


@pytest.fixture(params=["run_xai", "transfer"])
def score(request, tmp_path, same_names):
    """The paths that a command scores, less their suffixes, and its count of those that it leaves out."""

    def score(model, data):
        out = tmp_path / "out"
        if request.param == "transfer":
            run(main, "transfer", model, data, "--label-map", same_names, "--out", out)
            return scored_in(out / "transfer", results(out / "transfer"))
        run(run_xai.main, "--data", data, "--checkpoint", model, "--out", out, *TINY_AUDIT)
        return scored_in(out / "xai", results(out / "xai")["pool"])

    return score


def scored_in(section, record):
    scored = {row["path"].rpartition(".")[0] for row in rows(section / "predictions.csv") if row["predicted"]}
    assert record["images"] == len(scored)
    return scored, record["excluded"]


def held_out(split):
    return {path.removesuffix(".png") for path, name in split.items() if name == "test"}


def test_its_own_data_is_scored_on_its_test_split_alone(score, fitted, photos):
    model, split = fitted
    assert score(model, photos) == (held_out(split), {NOT_LISTED: 21})


def test_one_added_file_is_scored_beside_the_test_split(score, fitted, photos, tmp_path):
    model, split = fitted
    data = shutil.copytree(photos, tmp_path / "moved")
    put(data / "fog/new.png", scene(999))
    assert score(model, data) == (held_out(split) | {"fog/new"}, {SEEN: 21})


@pytest.mark.parametrize(
    ("edit", "suffix"),
    [
        (lambda image: image, ".jpg"),
        (lambda image: image.resize((36, 27)), ".png"),
        (lambda image: image.resize((96, 72)), ".jpg"),
        (ImageOps.mirror, ".png"),
    ],
    ids=["jpeg", "smaller", "larger", "mirrored"],
)
def test_training_and_validation_images_are_known_under_other_names_after_an_edit(
    fitted, photos, tmp_path, edit, suffix
):
    model, split = fitted
    for i, (path, name) in enumerate(split.items()):
        copy = tmp_path / "data" / path.partition("/")[0] / f"{name}-{i}{suffix}"
        put(copy, edit(weather.read_image(photos / path)))
    data = collection(tmp_path / "data", tmp_path / "out")
    pool = unseen.unseen_images(data, read_checkpoint(model).info)
    assert [data.samples[i].file.name.partition("-")[0] for i in pool.indices] == ["test"] * 3
    assert pool.excluded() == {SEEN: 21}


def test_a_match_needs_both_the_colours_and_the_hash(photos, tmp_path):
    facts = collection(photos, tmp_path).facts
    remembered = unseen.remember(facts)
    assert unseen.was_seen(facts, remembered).all()
    assert not unseen.was_seen(facts._replace(patches=facts.patches // 2), remembered).any()
    assert not unseen.was_seen(facts._replace(phash=~facts.phash), remembered).any()


def test_a_seen_image_takes_its_group_with_it(fitted, photos, tmp_path):
    model, split = fitted
    path = next(path for path, name in split.items() if name == "train")
    data = write_tree(tmp_path / "data", each=1, seed=4)
    shutil.copy(photos / path, data / "fog/same.png")
    put(data / "fog/darker.png", Image.open(photos / path).point(lambda level: level * 0.8))
    pool = unseen.unseen_images(collection(data, tmp_path / "out"), read_checkpoint(model).info)
    assert pool.excluded() == {SEEN: 1, LEAKED: 1}


def test_data_that_it_has_wholly_seen_is_refused(fitted, photos, tmp_path, capsys):
    model, split = fitted
    data = shutil.copytree(photos, tmp_path / "data")
    for path in held_out(split):
        (data / f"{path}.png").unlink()
    message = refusal(capsys, run_xai.main, "--data", data, "--checkpoint", model, "--out", tmp_path / "out")
    assert f"21 {SEEN}" in message


def test_a_checkpoint_that_only_lists_its_test_images_is_scored_on_those(score, fitted, photos, tmp_path):
    network, info = read_checkpoint(fitted[0])
    model = tmp_path / "listing.safetensors"
    model.write_bytes(encode_checkpoint(Checkpoint(network, replace(info, seen_images=None))))
    data = shutil.copytree(photos, tmp_path / "data")
    put(data / "fog/new.png", scene(999))
    assert score(model, data) == (held_out(fitted[1]), {NOT_LISTED: 22})


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    """A given split, whose test set holds a copy of a training image, a mirrored one, and one from validation."""
    root = tmp_path_factory.mktemp("leaky")
    for seed, name in enumerate(["train", "val", "test"], 20):
        write_tree(root / name, each=2, seed=seed)
    put(root / "test/fog/copy.jpg", Image.open(root / "train/fog/0.png"))
    put(root / "test/rain/mirror.png", ImageOps.mirror(Image.open(root / "train/rain/0.png")))
    shutil.copy(root / "val/snow/0.png", root / "test/snow/same.png")
    return root, ({f"test/{name}/{i}" for name in CLASSES for i in range(2)}, {LEAKED: 3, NOT_TEST: 12})


def test_the_leaks_of_a_given_test_split_are_left_out_and_counted(score, fitted, leaky, tmp_path):
    assert score(fitted[0], leaky[0]) == leaky[1]


def test_audit_model_leaves_them_out_too_and_the_page_counts_them(leaky, tmp_path):
    record = weather.audit_model(tint_reader(), leaky[0], out=tmp_path, size=32, nodes=[2])
    assert scored_in(tmp_path / "xai", record["pool"]) == leaky[1]
    assert {row["path"].removesuffix(".png") for row in rows(tmp_path / "xai/panel.csv")} == leaky[1][0]
    assert f"3 {LEAKED}" in (tmp_path / "report.html").read_text()


def test_a_scene_and_its_mirror_image_are_one_observation(tmp_path):
    data = write_tree(tmp_path / "data", each=4)
    for file in list(data.glob("*/*")):
        put(file.with_stem(f"{file.stem}-mirrored"), ImageOps.mirror(Image.open(file)))
    record = weather.audit_model(tint_reader(), data, out=tmp_path / "out", size=32, nodes=[2])
    interval = record["pool"]["accuracy_interval"]
    assert (interval["n"], interval["groups"], record["panel"]["correct"]) == (24, 12, 12)
    np.testing.assert_allclose(interval["low"], 0.025 ** (1 / 12))
