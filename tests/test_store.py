"""The one rule for saved work, and the receipts that keep the user's files safe."""

import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from conftest import (
    CLASSES,
    MODEL,
    TINY,
    TINY_ADDA,
    TINY_AUDIT,
    contents,
    put,
    records,
    refusal,
    results,
    rows,
    run,
    tint_reader,
    write_tree,
)
from PIL import Image
from torch import nn
from torchvision import transforms

import run_adda
import run_holdout
import run_internal
import run_xai
import weather
from weather import demo
from weather.audit import protocol as audit_protocol
from weather.classify import protocol as classify_protocol
from weather.classify import transfer
from weather.cli.main import main
from weather.data.sources import write_demo
from weather.errors import InputError
from weather.models.architectures import build
from weather.runs import receipts
from weather.runs.formats import Format
from weather.runs.store import Store, complete

pytestmark = pytest.mark.usefixtures("shortcuts")

TEXT = Format(str.encode, lambda path: path.read_text())
FIT = ["--models", "resnet18", "--seeds", 42, *TINY]
AUDIT = {"size": 32, "per_class": 1, "max_errors": 1, "nodes": [2]}
MINE = b"my own file"
WITHOUT_RECEIPTS = ("cache/", ".weather/data-folders")


def finish(store, name, value, inputs=None, built_on=()):
    unit = store.unit(name, TEXT, inputs, built_on)
    complete({unit: lambda: value}, "Work", "unit")
    return unit


def test_a_unit_is_reused_under_the_same_inputs_and_revision_alone(tmp_path):
    finish(Store(tmp_path, 1, {"data": "a"}), "x.txt", "first", {"rate": 1})
    before = contents(tmp_path)
    assert finish(Store(tmp_path, 1, {"data": "a"}), "x.txt", "second", {"rate": 1}).load() == "first"
    with pytest.raises(InputError, match="rate: was 1, now 2"):
        finish(Store(tmp_path, 1, {"data": "a"}), "x.txt", "second", {"rate": 2})
    with pytest.raises(InputError, match="data: was a, now b"):
        Store(tmp_path, 1, {"data": "b"})
    with pytest.raises(InputError, match="revision of the code: was 1, now 2"):
        Store(tmp_path, 2, {"data": "a"})
    assert contents(tmp_path) == before


def test_a_unit_falls_with_the_one_beneath_it(tmp_path):
    store = Store(tmp_path, 1, {})
    base = finish(store, "base.txt", "one")
    finish(store, "top.txt", "on one", built_on=[base])
    base.path.unlink()
    assert store.saved("top.txt", TEXT) == []
    finish(store, "base.txt", "one")
    assert finish(store, "top.txt", "again", built_on=[base]).load() == "on one"
    base.path.unlink()
    finish(store, "base.txt", "two")
    assert store.saved("top.txt", TEXT) == []
    assert finish(store, "top.txt", "on two", built_on=[base]).load() == "on two"


def test_results_tie_the_folder_to_its_conditions_when_every_unit_is_gone(finished, photos, capsys):
    shutil.rmtree(finished / "internal/models")
    shutil.rmtree(finished / "internal/scores")
    arguments = ["--data", photos, "--out", finished, *FIT, "--epochs", 2]
    assert "epochs: was 1, now 2" in refusal(capsys, run_internal.main, *arguments)


def test_a_file_that_was_edited_is_neither_read_replaced_nor_removed(tmp_path):
    unit = finish(Store(tmp_path, 1, {}), "x.txt", "ours")
    unit.path.write_bytes(MINE)
    for use in (unit.load, unit.is_done, partial(unit.save, "new"), partial(receipts.remove, unit.path)):
        with pytest.raises(InputError, match="was changed"):
            use()
    assert unit.path.read_bytes() == MINE


def test_dying_between_a_receipt_and_its_file_leaves_the_earlier_file_ours(tmp_path):
    receipts.write(tmp_path / "x.txt", b"first")
    receipts.write(tmp_path / "x.txt", b"second")
    (tmp_path / "x.txt").write_bytes(b"first")
    receipts.write(tmp_path / "x.txt", b"third")
    assert (tmp_path / "x.txt").read_bytes() == b"third"


def test_only_our_own_half_written_files_are_swept(tmp_path):
    for name in (".x.txt.1.weather-partial", ".video.mp4.partial"):
        (tmp_path / name).touch()
    Store(tmp_path, 1, {})
    assert [path.name for path in tmp_path.glob(".*partial")] == [".video.mp4.partial"]


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("others") / "photos", each=4, seed=7)


def run_to_its_end(line, out):
    try:
        run(*line, "--out", out)
    except SystemExit as stop:
        if stop.code != 1:  # which is a verdict on the model or the data
            raise


@pytest.fixture(scope="module")
def commands(trained, others, photos, same_names, tmp_path_factory):
    """Each script and command that has an `--out`, as a function of that folder."""
    towns, masks = tmp_path_factory.mktemp("towns"), tmp_path_factory.mktemp("masks")
    shutil.copytree(photos, towns / "a")
    shutil.copytree(others, towns / "b")
    for image in photos.glob("*/*"):
        put(masks / image.relative_to(photos), Image.fromarray(np.eye(2, dtype=np.uint8)))
    controls = ["--roar", "--node-change", "--regions", masks, "--region-ids", "diagonal=1"]
    lines = {
        "internal": [run_internal.main, "--data", photos, *FIT, "--epochs", 2],
        "holdout": [run_holdout.main, "--data", towns, "--holdout", "b", *FIT],
        "xai": [run_xai.main, "--data", photos, *TINY, *TINY_AUDIT, *controls],
        "adda": [run_adda.main, "--source", photos, "--target", others, *TINY, *TINY_ADDA, "--adapt-epochs", 1],
        "transfer": [main, "transfer", trained / MODEL, others, "--label-map", same_names],
        "explain": [main, "explain", trained / MODEL, others / "fog/0.png", "--nodes", 2],
        "check": [main, "check", trained / MODEL, others],
        "leaks": [main, "leaks", photos, others],
    }
    functions = {name: partial(run_to_its_end, line) for name, line in lines.items()}
    return functions | {"demo": lambda out: write_demo(out / "demo", demo.domains(5)[:2], 32)}


@pytest.fixture(scope="module")
def clean(commands, tmp_path_factory):
    """The folder that a command leaves."""
    root = tmp_path_factory.mktemp("clean")

    def folder(name):
        if not (root / name).exists():
            commands[name](root / name)
        return root / name

    return folder


def one_of_each_kind(folder):
    """The names of its files, but one for all that differ only in an image, a digest or a number."""
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return list({re.sub(r"[0-9a-f]{8,}|\d+", "#", name): name for name in names}.values())


def stop_of(command, out, capsys):
    """The message with which it stops, if it does."""
    capsys.readouterr()
    try:
        command(out)
    except SystemExit as stop:
        assert stop.code == 2
        return capsys.readouterr().err
    except InputError as error:
        return str(error)
    return None


@pytest.mark.parametrize("name", ["xai", "adda", "transfer", "check"])
def test_deleting_any_one_file_gives_the_same_records_or_a_stop_that_names_it(name, commands, clean, tmp_path, capsys):
    expected, out = records(clean(name)), tmp_path / "out"
    for deleted in one_of_each_kind(clean(name)):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(clean(name), out)
        (out / deleted).unlink()
        message = stop_of(commands[name], out, capsys)
        if message is not None:
            assert ".weather/" in deleted and deleted.replace(".weather/", "").removesuffix(".json") in message
        assert records(out) == expected, deleted


def names_touched(command, names, out, capsys, finished=None):
    """Each name is tried alone: in an empty folder or, which is quicker, in place of that file of a `finished` one."""
    touched = []
    for name in names:
        shutil.rmtree(out, ignore_errors=True)
        if finished:
            receipts.remove(shutil.copytree(finished, out) / name)
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(MINE)
        stop_of(command, out, capsys)
        if not (out / name).is_file() or (out / name).read_bytes() != MINE:
            touched.append(name)
    return touched


@pytest.mark.parametrize(
    "name", ["internal", "holdout", "xai", "adda", "transfer", "explain", "check", "leaks", "demo"]
)
def test_a_file_of_the_users_at_any_name_of_ours_is_left_alone(name, commands, clean, tmp_path, capsys):
    names = [file for file in one_of_each_kind(clean(name)) if not file.startswith(WITHOUT_RECEIPTS)]
    if name == "internal":
        names += [".weather/lock", MODEL.replace(".safetensors", ".progress")]
    else:  # one function writes every receipt, and `internal/` is tried above
        names = [file for file in names if ".weather/" not in file and not file.startswith("internal/")]
    finished = clean(name) if name == "xai" else None
    assert names and names_touched(commands[name], names, tmp_path / "out", capsys, finished) == []


def test_a_deleted_demo_frame_is_drawn_again_and_one_that_the_user_replaced_is_not(commands, tmp_path):
    deleted, replaced = sorted(commands["demo"](tmp_path).rglob("*.png"))
    deleted.unlink()
    replaced.write_bytes(MINE)
    commands["demo"](tmp_path)
    assert deleted.exists() and replaced.read_bytes() == MINE


def test_the_users_other_files_stay_and_do_not_stop_a_run(finished, photos):
    mine = [
        "notes.txt",
        "cache/mine.npz",
        "demo/images/mine.png",
        "internal/models/mine.safetensors",
        "xai/roar/a.json",
    ]
    mine += [f"cache/{folder.name}/mine.npz" for folder in (finished / "cache").iterdir() if folder.is_dir()]
    for name in mine:
        (finished / name).parent.mkdir(parents=True, exist_ok=True)
        (finished / name).write_bytes(MINE)
    before = contents(finished)
    run(run_xai.main, "--data", photos, "--out", finished, *TINY_AUDIT)
    assert contents(finished) == before


def test_a_table_of_the_users_stops_the_run_before_any_training(tmp_path, photos, capsys):
    (tmp_path / "internal").mkdir()
    (tmp_path / "internal/predictions.csv").write_bytes(MINE)
    assert "predictions.csv was not written" in refusal(
        capsys, run_internal.main, "--data", photos, "--out", tmp_path, *FIT
    )
    assert not (tmp_path / MODEL).exists()


def test_report_leaves_a_page_of_the_users(finished, capsys):
    (finished / "report.html").write_bytes(MINE)
    assert "report.html" in refusal(capsys, main, "report", finished)
    assert (finished / "report.html").read_bytes() == MINE


def test_a_table_goes_when_its_rows_do(clean, photos, tmp_path):
    out = shutil.copytree(clean("xai"), tmp_path / "out")
    run(run_xai.main, "--data", photos, "--out", out, *TINY_AUDIT)
    record = results(out / "xai")
    assert record["roar"] and record["node_change"] and rows(out / "xai/nodes.csv")
    assert not record["regions"] and not (out / "xai/regions.csv").exists()


def test_other_images_are_refused_without_conditions_json(finished, others, capsys):
    (finished / "internal/conditions.json").unlink()
    before = records(finished)
    assert "images: was 24, now 12" in refusal(capsys, run_internal.main, "--data", others, "--out", finished, *FIT)
    assert records(finished) == before


def test_a_start_that_failed_does_not_block_another(tmp_path, photos, capsys):
    state = build("resnet18", 3).state_dict()
    state["conv1.weight"].fill_(torch.nan)
    torch.save(state, tmp_path / "bad.pt")
    arguments = ["--data", photos, "--out", tmp_path / "out", *FIT]
    assert "Check --weights" in refusal(capsys, run_internal.main, *arguments, "--weights", tmp_path / "bad.pt")
    run(run_internal.main, *arguments)
    assert results(tmp_path / "out/internal")["fits"][0]["start"] == "none"


@pytest.mark.parametrize(("with_its_receipt", "message"), [(False, "was changed"), (True, "other conditions")])
def test_another_runs_checkpoint_in_its_place_is_refused(finished, clean, photos, capsys, with_its_receipt, message):
    foreign = clean("holdout") / MODEL.replace("internal", "holdout")
    shutil.copy(foreign, finished / MODEL)
    if with_its_receipt:
        shutil.copy(receipts.receipt_path(foreign), receipts.receipt_path(finished / MODEL))
    assert message in refusal(capsys, run_internal.main, "--data", photos, "--out", finished, *FIT)


def test_a_report_of_two_data_sets_says_so(finished, others):
    assert "different data" not in (finished / "report.html").read_text()
    shutil.rmtree(finished / "xai")
    run(run_xai.main, "--data", others, "--checkpoint", finished / MODEL, "--out", finished, *TINY_AUDIT)
    assert "different data" in (finished / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "code"), [("internal", classify_protocol), ("xai", audit_protocol), ("transfer", transfer)]
)
def test_another_revisions_work_is_neither_mixed_nor_overwritten(
    name, code, commands, clean, tmp_path, monkeypatch, capsys
):
    out = shutil.copytree(clean(name), tmp_path / "out")
    monkeypatch.setattr(code, "REVISION", code.REVISION + 1)
    assert "revision of the code" in stop_of(commands[name], out, capsys)
    assert contents(out) == contents(clean(name))


class Editable(nn.Module):
    """The same weights under whichever code is given."""

    def __init__(self, code):
        super().__init__()
        self.net, self.code = tint_reader(), code

    def forward(self, x):
        return self.net(self.code(x))


@pytest.mark.parametrize(
    ("code", "message"),
    [(lambda x: x.flip(1), "other outputs"), (lambda x: (x + x.detach()) / 2, "other gradients")],
    ids=["bgr", "detach"],
)
def test_a_changed_forward_stops_the_audit_and_never_meets_the_old_maps(tmp_path, others, code, message):
    audit = partial(weather.audit_model, data=others, **AUDIT)
    first = audit(Editable(lambda x: x), out=tmp_path / "out")
    assert audit(Editable(lambda x: x * 1), out=tmp_path / "out") == first
    with pytest.raises(InputError, match=message):
        audit(Editable(code), out=tmp_path / "out")
    (tmp_path / "out/xai/scores.npz").unlink()
    assert audit(Editable(code), out=tmp_path / "out") == audit(Editable(code), out=tmp_path / "fresh") != first


@pytest.mark.parametrize("change", [0.5, 0.01])
def test_a_preprocess_that_differs_in_one_pixel_of_one_later_image_stops_the_audit(tmp_path, others, change):
    steps = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    audit = partial(weather.audit_model, tint_reader(), others, out=tmp_path, class_names=CLASSES, **AUDIT)
    audit(preprocess=steps)
    later = weather.read_image(others / "snow/3.png").tobytes()

    def changed(image):
        x = steps(image)
        if image.tobytes() == later:
            x[0, 5, 5] += change
        return x

    with pytest.raises(InputError, match="preprocess: it gives other inputs"):
        audit(preprocess=changed)


@pytest.mark.parametrize(
    "change",
    [{"layer": "net.0"}, {"classifier": "net.0"}, {"class_names": CLASSES[::-1]}, {"per_class": 2}, {"max_errors": 2}],
    ids=lambda change: next(iter(change)),
)
def test_each_setting_of_an_audit_is_one_of_its_conditions(tmp_path, others, change):
    settings = AUDIT | {"layer": "net.1", "out": tmp_path}
    weather.audit_model(Editable(lambda x: x), others, **settings)
    with pytest.raises(InputError, match=f"{next(iter(change))}: was"):
        weather.audit_model(Editable(lambda x: x), others, **settings | change)
