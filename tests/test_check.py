"""Each check on known truth, once failing and once passing. The models are built by hand, so nothing is trained."""

import shutil

import numpy as np
import pytest
import torch
from conftest import CLASSES, put, refusal, results, rows, run, scene, write_tree
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torch import nn

import weather
from weather.check import protocol
from weather.check.confidence import calibration_error, lowest_threshold
from weather.check.labels import find_suspects
from weather.check.requirements import apply_requirements
from weather.classify import baselines
from weather.cli.main import main
from weather.records.check import Check
from weather.stats import balanced_share, share, unpaired_difference

SIZE, EACH = 28, 32
RAW = {"size": SIZE, "mean": [0, 0, 0], "std": [1, 1, 1], "grouping": "paper"}


class Rule(nn.Module):
    """Its logits are a function of the picture, which comes from 0 to 1."""

    def __init__(self, logits):
        super().__init__()
        self.logits, self.scale = logits, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.scale * self.logits(x)


def tint(x):
    """Right on `write_tree`, under any exposure."""
    means = x.mean(dim=(2, 3))
    return 30 * means / means.sum(dim=1, keepdim=True)


def favour(label, evidence):
    return evidence[:, None] * torch.eye(3)[label]


def stamped(image):
    ImageDraw.Draw(image).rectangle((image.width - 7, image.height - 6, image.width - 3, image.height - 3), "white")
    return image


def reads_the_stamp(x):
    return tint(x) + favour(1, 40.0 * (x[:, :, -6:, -6:].amin(dim=1).flatten(1).amax(dim=1) > 0.9))


@pytest.fixture(autouse=True)
def small_forest(quick, monkeypatch):
    monkeypatch.setattr(baselines, "TREES", 10)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("check") / "data", each=EACH)


@pytest.fixture
def checked(tmp_path, data):
    def check(logits, images=data, out="out", **options):
        record = weather.check_model(Rule(logits), images, tmp_path / out, **RAW | options)
        return record | {check["name"]: check for check in record["checks"]}

    return check


def statuses(record):
    return {check["name"]: check["status"] for check in record["checks"]}


def test_an_honest_model_passes_and_its_files_agree(checked, tmp_path):
    record = checked(tint, require={"accuracy": 0.9, "worst-class": 0.8, "camera": 0.9, "calibration-error": 0.1})
    assert statuses(record) == {
        **dict.fromkeys(["accuracy", "slices", "shortcut", "camera", "confidence", "labels"], "pass"),
        **{"leaks": "skipped", "against": "skipped", "colour": "undecided"},  # the class is the colour
    }
    assert record["verdict"] == "undecided" and record["colour"]["weak"]
    assert results(tmp_path / "out/check")["checks"] == record["checks"]
    predictions = rows(tmp_path / "out/check/predictions.csv")
    assert list(predictions[0]) == ["path", "label", "predicted", "probability", *CLASSES, "left_out"]
    assert len(predictions) == 3 * EACH and all(row[row["label"]] == row["probability"] for row in predictions)
    assert all(check["summary"].count(". ") == 0 for check in record["checks"])  # one sentence each


@pytest.mark.parametrize(
    ("logits", "words"),
    [
        (lambda x: favour(0, x.new_ones(len(x))), "no better than chance"),
        (lambda x: tint(x).roll(1, dims=1), "with the order snow fog rain it scores 100%"),
    ],
)
def test_a_model_at_chance_or_in_the_wrong_order_fails(checked, logits, words):
    record = checked(logits)
    assert record["verdict"] == record["accuracy"]["status"] == "fail" and words in record["accuracy"]["summary"]
    assert [record[name]["status"] for name in ("slices", "camera", "labels")] == ["undecided"] * 3


def test_naming_the_commonest_class_is_no_better_than_chance(checked, tmp_path):
    write_tree(tmp_path / "skewed", ["fog"], each=200)
    write_tree(tmp_path / "skewed", CLASSES, each=20, seed=1)
    record = checked(lambda x: favour(0, x.new_ones(len(x))), tmp_path / "skewed")
    assert record["pool"]["accuracy"] > 0.8 and record["accuracy"]["status"] == "fail"


def test_too_little_data_passes_nothing_and_meets_no_requirement(checked, tmp_path):
    few = write_tree(tmp_path / "few", each=4)
    record = checked(tint, few)
    assert "pass" not in statuses(record).values() and record["verdict"] == "undecided"
    record = checked(tint, few, require={"accuracy": 0.5})
    assert (record["verdict"], record["requirements"][0]["status"]) == ("fail", "undecided")


def test_the_worst_class_and_folder_are_named(checked, tmp_path):
    record = checked(lambda x: tint(x) - favour(2, 30 * x.new_ones(len(x))), require={"worst-class": 0.5})
    assert record["slices"]["status"] == "fail" and "class snow, right on 0%" in record["slices"]["summary"]
    assert all("labelled snow" in example["caption"] for example in record["slices"]["examples"])
    write_tree(tmp_path / "towns/town1", each=12)
    write_tree(tmp_path / "towns/town2", CLASSES[::-1], each=6, seed=1)
    record = checked(tint, tmp_path / "towns", "towns-out")
    assert "folder town2" in record["slices"]["summary"] and record["slices"]["weak"]


def test_a_slice_that_trails_on_too_few_images_to_be_sure_does_not_pass(checked, tmp_path):
    write_tree(tmp_path / "towns/town1", each=12)
    town = write_tree(tmp_path / "towns/town2", each=2, seed=1)
    min((town / "fog").iterdir()).rename(town / "rain/misfiled.png")
    slices = checked(tint, tmp_path / "towns")["slices"]
    assert "folder town2, right on 83%" in slices["summary"]
    assert slices["status"] == "undecided" and not slices["weak"]


def test_leaks_that_flatter_fail_and_are_not_scored(checked, tmp_path, data):
    test = shutil.copytree(data, tmp_path / "test")
    for name, other in zip(CLASSES, CLASSES[1:] + CLASSES[:1], strict=True):  # unseen images that it gets wrong
        for i in range(8):
            put(test / name / f"hard{i}.png", scene([7, len(name), ord(name[0]), i], CLASSES.index(other)))
    for file in data.glob("*/1*.png"):
        put(tmp_path / "train" / f"{file.parent.name}{file.stem}-copy.png", Image.open(file).resize((96, 72)))
    record = checked(tint, test, train=tmp_path / "train")
    assert (record["leaks"]["status"], record["leaks"]["leaked"], record["pool"]["images"]) == ("fail", 33, 87)
    assert record["leaks"]["measures"]["flattery"]["mean"] == pytest.approx(96 / 120 - 63 / 87)
    assert sum(row["left_out"] != "" for row in rows(tmp_path / "out/check/predictions.csv")) == 33
    assert checked(tint, test, train=write_tree(tmp_path / "other", ["x", "y"], seed=5))["leaks"]["status"] == "pass"


def test_leaks_across_a_given_split_are_found_without_train(checked, tmp_path, data):
    shutil.copytree(data, tmp_path / "split/test")
    shutil.copy(data / "fog/0.png", write_tree(tmp_path / "split/train", seed=3) / "fog/copy.png")
    record = checked(tint, tmp_path / "split")
    assert (record["leaks"]["status"], record["leaks"]["leaked"], record["pool"]["images"]) == ("undecided", 1, 95)


def test_a_stamp_is_caught_with_its_class_and_place_only_if_the_model_uses_it(checked, tmp_path, data):
    marked = shutil.copytree(data, tmp_path / "marked")
    for file in sorted(marked.glob("rain/*"))[: EACH * 3 // 4]:
        stamped(weather.read_image(file)).save(file)
    record = checked(reads_the_stamp, marked)
    first = record["shortcut"]["shortcuts"][0]
    assert record["verdict"] == "fail" and (first["label"], first["proven"]) == ("rain", True)
    assert min(first["box"]) > 0.6 and "bottom right" in record["shortcut"]["summary"]
    assert first["is_mark"] and first["turned"]["mean"] == 1  # the quarter without a stamp gave no part
    honest = checked(tint, marked, "honest")["shortcut"]
    assert honest["status"] == "pass" and "a mark that the model does not follow" in honest["summary"]


def test_a_cue_that_works_anywhere_is_no_shortcut(checked, tmp_path):
    """Rain is pure green, of which any patch convinces the model."""
    root = write_tree(tmp_path / "green", each=EACH)
    for file in root.glob("rain/*"):
        Image.fromarray(np.asarray(weather.read_image(file)) * np.uint8([0, 1, 0])).save(file)
    record = checked(lambda x: tint(x) + favour(1, 40.0 * ((x[:, 0] + x[:, 2] == 0).flatten(1).sum(1) > 20)), root)
    assert record["shortcut"]["shortcuts"][0]["turned"]["mean"] > 0.9 and record["shortcut"]["status"] == "pass"


@pytest.mark.parametrize(("uses_it", "status"), [(True, "fail"), (False, "undecided")])
def test_a_size_that_gives_the_class_away(checked, tmp_path, data, uses_it, status):
    root = shutil.copytree(data, tmp_path / "sizes")
    for file in root.glob("snow/*"):
        weather.read_image(file).resize((12, 48)).save(file)

    def sees_the_bars(x):
        return tint(x) + favour(2, 40.0 * uses_it * (x[:, :, :, 0].flatten(1).amax(dim=1) == 0))

    def padded(image):
        return torch.from_numpy(np.array(weather.data.images.resized(image, SIZE, "pad"))).permute(2, 0, 1) / 255

    record = checked(sees_the_bars, root, preprocess=padded)
    assert (
        record["shortcut"]["status"] == status
        and "size of the files gives away 100% of snow" in record["shortcut"]["summary"]
    )


def test_a_model_that_reads_shape_beats_colour(checked, tmp_path):
    for label, name in enumerate(CLASSES):
        for i in range(EACH):
            grey = np.asarray(scene([label, i]).convert("L")).astype(float)
            grey[12 * label : 12 * label + 12] += 90
            put(tmp_path / "bands" / name / f"{i}.png", Image.fromarray(grey.clip(0, 255).astype(np.uint8)))
    bands = checked(lambda x: 50 * nn.functional.adaptive_avg_pool2d(x[:, :1], (3, 1)).flatten(1), tmp_path / "bands")
    assert bands["colour"]["status"] == "pass"
    assert checked(tint, out="tint", require={"colour": 0.1})["colour"]["status"] == "fail"


def test_exposure_is_tried_unless_it_would_alter_the_label(checked, tmp_path):
    def dark_is_fog(x):
        return tint(x) + favour(0, 40.0 * (x.mean(dim=(1, 2, 3)) < 0.25))

    camera = checked(dark_is_fog, require={"camera": 0.8})["camera"]
    assert camera["status"] == "fail" and "0.4 times the exposure: accuracy falls from 100% to 33%" in camera["summary"]
    record = checked(
        dark_is_fog, write_tree(tmp_path / "times", ["fog_day", "fog_night", "rain_day"], EACH), "times-out"
    )
    assert record["camera"]["status"] == "pass" and len(record["camera"]["figures"]) == 4
    assert {"weather rain", "time night"} < {figure["name"] for figure in record["slices"]["figures"]}
    assert "time: colour alone" in [figure["name"] for figure in record["colour"]["figures"]]


def test_a_model_that_is_right_but_unsure_is_not_calibrated(checked):
    confidence = checked(lambda x: tint(x) / 20, require={"calibration-error": 0.1})["confidence"]
    assert confidence["status"] == "fail" and "too low" in confidence["summary"]


def test_swapped_labels_are_the_suspects(checked, tmp_path, data):
    root = shutil.copytree(data, tmp_path / "swapped")
    for i in range(5):
        (root / f"fog/{i}.png").rename(root / f"snow/was-fog{i}.png")
    labels = checked(tint, root, require={"suspect-labels": 0.01})["labels"]
    assert {suspect["path"] for suspect in labels["suspects"]} == {f"snow/was-fog{i}.png" for i in range(5)}
    assert labels["status"] == "fail" and len(labels["examples"]) == 5


def test_against_another_model(checked):
    def never_snow(x):
        return tint(x) - favour(2, 30 * x.new_ones(len(x)))

    assert checked(tint, against=Rule(never_snow))["against"]["status"] == "pass"
    worse = checked(never_snow, out="worse", against=Rule(tint))
    assert worse["verdict"] == "fail" and "clearly worse on snow" in worse["against"]["summary"]
    assert worse["against"]["measures"]["against"]["mean"] == pytest.approx(-1 / 3)
    assert (
        checked(never_snow, out="worse", against=Rule(tint), require={"against": -0.6})["against"]["status"] == "pass"
    )


def test_a_rerun_repeats_only_the_first_chunk_and_a_mended_model_is_refused(checked, tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "CHUNK", 10)
    seen = []
    first = checked(lambda x: seen.append(len(x)) or tint(x))
    before, seen[:] = sum(seen), []
    assert checked(lambda x: seen.append(len(x)) or tint(x)) == first and sum(seen) < 20 < before
    with pytest.raises(weather.InputError, match="its code has changed"):
        checked(lambda x: tint(x.flip(1)))


def test_the_command_prints_the_verdict_and_exits_by_it(capsys, tmp_path, checkpoint, state_dict, photos, data):
    run(main, "check", checkpoint, photos, "--out", tmp_path / "own")  # three test images decide nothing
    assert "Verdict: UNDECIDED" in capsys.readouterr().out
    assert results(tmp_path / "own/check")["checks"][2]["leaked"] == 0
    foreign = ["--arch", "resnet18", "--class-names", *CLASSES, "--size", 40]
    command = ["check", checkpoint, write_tree(tmp_path / "new", each=3, seed=4), "--out", tmp_path / "out"]
    with pytest.raises(SystemExit, match="1"):
        run(main, *command, "--against", state_dict, *foreign, "--require", "accuracy=0.99")
    shown, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text()
    summary = results(tmp_path / "out/check")["requirements"][0]["summary"]
    assert summary in shown and summary in page and "the other model" in shown
    for level, message in {
        "accuracy=90": "such as 0.9",
        "speed=1": "choose among",
        "against=0": "needs --against",
    }.items():
        assert message in refusal(capsys, main, *command, "--require", level)


@pytest.mark.parametrize(
    ("name", "level", "status"),
    [("accuracy", 0.8, "pass"), ("accuracy", 0.88, "undecided"), ("accuracy", 0.91, "fail")]
    + [("suspect-labels", 0.96, "pass"), ("suspect-labels", 0.92, "undecided"), ("suspect-labels", 0.89, "fail")],
)
def test_a_level_is_met_only_by_the_whole_interval(name, level, status):
    measured = share(np.arange(100) < 90, range(100))  # from 82.4% to 95.1%
    check = Check(name=name.removeprefix("suspect-"), status="pass", summary="", measures={name: measured})
    assert apply_requirements({name: level}, [check], True)[0].status == check.status == status


def test_the_calibration_error_and_the_threshold_have_their_closed_forms():
    confidence = np.repeat([0.65, 0.95], 50)
    hits, groups = np.r_[np.arange(50) < 40, np.arange(50) < 45], np.arange(100)
    assert calibration_error(confidence, hits, groups, np.repeat([6, 9], 50)).mean == pytest.approx((0.15 + 0.05) / 2)
    assert [lowest_threshold(confidence, hits, groups, wanted) for wanted in (0.85, 0.9, 0.91)] == [0.65, 0.95, None]


@given(st.integers(0, 999))
def test_suspects_are_errors_in_the_order_of_their_labels_probability(seed):
    rng = np.random.default_rng(seed)
    probabilities, labels = rng.dirichlet([0.3] * 4, 50), rng.integers(4, size=50)
    suspects, own = find_suspects(probabilities, labels), probabilities[np.arange(50), labels]
    assert (probabilities[suspects].argmax(axis=1) != labels[suspects]).all() and (np.diff(own[suspects]) >= 0).all()
    assert set(np.flatnonzero(own < 0.1)) <= set(suspects)


def test_balanced_and_unpaired_intervals_cover_the_truth():
    rng, labels, covered = np.random.default_rng(0), np.repeat([0, 1], [180, 20]), []
    for _ in range(300):
        hits = rng.random(200) < np.array([0.95, 0.55])[labels]
        balanced = balanced_share(hits, range(200), labels)
        gap = unpaired_difference(share(hits[:180], range(180)), share(hits[180:], range(20)))
        covered.append([balanced.low < 0.75 < balanced.high, gap.low < 0.4 < gap.high])
    assert np.mean(covered, axis=0).min() >= 0.94
