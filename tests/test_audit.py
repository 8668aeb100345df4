from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import (
    CLASSES,
    MODEL,
    SHARED,
    TINY,
    TINY_AUDIT,
    convnet,
    needs_real_images,
    put,
    results,
    rows,
    run,
    scene,
    tint_reader,
)
from PIL import Image
from scipy.ndimage import sobel
from scipy.stats import spearmanr
from torch import nn
from torchvision import transforms

import run_xai
import weather
from weather import demo
from weather.audit import case as work
from weather.audit import tables
from weather.audit.controls import NULL, shares, with_null
from weather.audit.model import AuditedModel, layers_to_audit
from weather.audit.panel import Case, select_panel
from weather.audit.protocol import explain
from weather.config import AuditConfig, Preprocessing, Recipe
from weather.errors import InputError
from weather.masking import random_rankings
from weather.models.checkpoint import read_checkpoint
from weather.models.model import Model
from weather.models.runtime import Runtime
from weather.models.scoring import match_classes
from weather.models.states import state_digest
from weather.models.training import Task, train
from weather.records.audit import Correlation, Integration
from weather.runs.formats import read_arrays
from weather.sanity import MARGIN

pytestmark = pytest.mark.usefixtures("shortcuts")

CPU = Runtime(torch.device("cpu"))
SMALL = {"size": 32, "nodes": [2], "per_class": 1, "max_errors": 1}


def audited_model(network, classes, size, means=(0.5, 0.5, 0.5)):
    model = Model(network.eval(), "a test's", list(classes), Preprocessing(size), CPU)
    return AuditedModel(model, layers_to_audit(model), means)


def cases(correct, errors):
    outcomes = [(label, label) for label, n in correct.items() for _ in range(n)] + [("a", "b")] * errors
    return [Case(i, f"id{i}", f"{i}.png", f"group{i}", *outcome, 0) for i, outcome in enumerate(outcomes)]


def test_the_papers_panel_has_228_cases_and_one_randomised_of_each_class():
    candidates = cases(dict.fromkeys("abcdefghijklmnopqrstu", 30), errors=18)
    panel = select_panel(candidates, AuditConfig())
    assert (len(panel.cases), sum(not case.correct for case in panel.cases), panel.cuts) == (228, 18, [])
    assert len({case.label for case in panel.randomized}) == len(panel.randomized) == 21
    assert select_panel(candidates[::-1], AuditConfig()) == panel


def test_the_panel_takes_a_scene_once_and_under_a_second_label_only_to_fill_a_class():
    def panel(a_scenes, b_scenes):
        candidates = cases({"a": 3 * len(a_scenes), "b": 3 * len(b_scenes)}, 0)
        scenes = np.repeat([*a_scenes, *b_scenes], 3)
        chosen = select_panel([replace(case, group=scenes[case.index]) for case in candidates], AuditConfig(3)).cases
        return ["".join(sorted(case.group for case in chosen if case.label == label)) for label in "ab"]

    assert panel("pq", "r") == ["pq", "r"]
    assert panel("pqr", "pqrstu") == ["pqr", "stu"]
    assert panel("pqr", "pst") == ["pqr", "pst"]


def test_every_class_is_randomised_when_there_are_more_than_21():
    panel = select_panel(cases({f"class {i}": 2 for i in range(30)}, 0), AuditConfig())
    assert len({case.label for case in panel.randomized}) == len(panel.randomized) == 30


def test_a_weak_model_with_few_classes_gets_a_capped_panel_that_says_so():
    panel = select_panel(cases({"a": 30, "b": 30, "c": 2}, errors=90), AuditConfig())
    assert (len(panel.cases), len(panel.randomized)) == (22 + 20, 21)
    assert "c (2)" in panel.cuts[0] and "20 of 90" in panel.cuts[1]


def test_classes_match_by_alias_and_a_typo_is_refused():
    assert match_classes(["foggy", "rain", "dew"], ["Fog", "Rain"]) == {"foggy": "Fog", "rain": "Rain"}
    with pytest.raises(InputError, match=r"snow.*snw"):
        match_classes(["fog", "snow"], ["fog", "snw"])


def test_masking_contrasts_have_their_closed_form_on_a_linear_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Flatten(), nn.Linear(2 * 49, 2)).double()
    audited = audited_model(model, "ab", 7, (0.2, 0.4, 0.6))
    assert audited.references["black"][0, :, 0, 0].tolist() == pytest.approx([-2.118, -2.036, -1.804], abs=1e-3)
    x = torch.randn(1, 3, 7, 7, dtype=torch.float64)
    maps = explain(audited, x, 1, [2]).by_method()
    worth = maps["ig-black"].sum(axis=0).ravel()  # here a cell is a pixel, and blacking it out costs exactly its IG
    random = np.mean([worth[ranking[:5]].sum() for ranking in random_rankings(10, seed=8).numpy()])
    masked = {(row.method, row.fill, row.cells): row for row in work.mask(audited, x, 1, maps, 7)}
    row = masked["ig-black", "black", 5]
    assert row.excess_logit_drop == pytest.approx(np.sort(worth)[-5:].sum() - random)
    null = work.null_maps(audited, x, 7)["ig-black"].sum(axis=0).ravel()
    assert row.excess_over_null == pytest.approx(np.sort(worth)[-5:].sum() - worth[np.argsort(null)[-5:]].sum())


def test_a_regions_share_is_of_the_positive_attribution():
    raw, left = np.zeros((3, 14, 14)), torch.zeros(14, 14)
    raw[0, 0, [0, 1, 13]], left[:, :7] = [3, -5, 1], 1
    [row] = shares({"ig-black": raw}, {"left": left})
    assert (row.area, row.attribution) == (0.5, 0.75)


def correlation(value, reset="all", method="ig-black"):
    return Correlation(method=method, reset=reset, representation="positive-grid", spearman=value)


def test_common_subsets_and_undefined_correlations():
    a, b, c, d = panel = cases({"a": 4}, 0)
    integrations = [
        (case, Integration(weights=weights, reference="black", nodes=2, residual=1, converged=converged))
        for case, weights, converged in [
            (a, "trained", False),
            (b, "all", False),
            (c, "all", True),
            (d, "down-to-x", False),
        ]
    ]
    assert tables.failures(integrations, ["trained"]) == {a}
    found = [
        (case, correlation(value, method="grad-cam")) for case, value in zip(panel, [0.9, 0.5, None, 0.1], strict=True)
    ]
    full, common = tables.randomization_table(with_null(found), [], tables.failures(integrations, tables.PAPER_WEIGHTS))
    assert [(row.cases, row.spearman.n, row.spearman.mean) for row in (full, common)] == [(4, 3, 0.5), (2, 1, 0.1)]
    assert full.excess.mean == 0.5  # Grad-CAM's null is zero


@pytest.mark.parametrize("null", [-0.2, 0, 0.5, 0.96, 0.999])
@pytest.mark.parametrize(
    ("kept", "spread", "verdict"),
    [
        (1, 0, "insensitive"),
        (0.3, 0.05, "insensitive"),
        (0.25, 0.4, "undecided"),
        (0.15, 0.4, "undecided"),
        (0.1, 0.05, "sensitive"),
    ],
)
def test_the_verdict_rests_on_the_share_of_the_room_above_each_images_null(null, kept, spread, verdict):
    found = []
    for case in cases({"a": 24}, 0):
        own_null = null - (1 - null) * (case.index % 3) / 4
        value = own_null + (1 - own_null) * (kept + spread * (-1) ** case.index)
        found += [(case, correlation(value)), (case, correlation(own_null, NULL))]
    row = tables.randomization_table(with_null(found), [], set())[0]
    assert (row.relative_excess.mean, row.verdict) == (pytest.approx(kept), verdict)


def test_a_null_of_one_and_too_few_scenes_decide_nothing():
    panel = cases({"a": 24}, 0)
    no_room = [(case, correlation(1.0, reset)) for case in panel for reset in ("all", NULL)]
    few_scenes = [(replace(case, group=str(case.index // 2)), correlation(0.0)) for case in panel]
    for found in (no_room, few_scenes):
        assert tables.randomization_table(with_null(found), [], set())[0].verdict == "undecided"


def verdicts(audited, images, explainer, method):
    """Each representation's row after a full reset."""
    reset, found = audited.reset([""]), []
    for case, image in zip(cases({"a": len(images)}, 0), images, strict=True):
        x = audited.model.inputs.of(image)
        trained = {method: explainer(audited, x)}
        for name, other in {"all": explainer(reset, x), NULL: work.null_maps(audited, x, case.seed)[method]}.items():
            found += [(case, row) for row in work.correlate(trained, {method: other}, name, x.shape[2:])]
    table = tables.randomization_table(with_null(found), [], set())
    return {row.representation: row for row in table if (row.subset, row.reset) == ("full", "all")}


def generated_photos():
    return [Image.eval(scene(seed), lambda level: (level / 255) ** 3 * 255) for seed in range(25)]


def real_photos():
    return [weather.read_image(path) for path in sorted(SHARED.glob("dawn/*/*"))[::41][:25]]


@pytest.mark.parametrize("photographs", [generated_photos, pytest.param(real_photos, marks=needs_real_images)])
def test_the_picture_itself_is_never_a_sensitive_map_however_high_its_null(photographs):
    def picture(audited, x):
        return (x - audited.references["black"])[0].numpy()

    judged = verdicts(audited_model(convnet(), CLASSES, 112), photographs(), picture, "ig-black")
    assert judged["positive-grid"].null > 1 - MARGIN and abs(judged["signed"].null) < 0.1
    assert {row.verdict for row in judged.values()} == {"insensitive"}


def test_the_saved_records_agree_with_one_another(trained):
    record, masking = results(trained / "xai"), rows(trained / "xai/masking.csv")
    panel = rows(trained / "xai/panel.csv")
    tested = {row["path"] for row in rows(trained / "internal/split.csv") if row["split"] == "test"}
    assert panel and {row["path"] for row in panel} <= tested and len(masking) == len(panel) * 3 * 4 * 4
    for cell in record["masking"]:
        if (cell["subset"], cell["outcome"]) == ("full", "all"):
            same = [row for row in masking if all(row[key] == str(cell[key]) for key in ("method", "fill", "cells"))]
            drops = [float(row["logit_drop"]) - float(row["random_logit_drop"]) for row in same]
            assert cell["excess_logit_drop"]["mean"] == pytest.approx(np.mean(drops))
    before, after = (
        read_arrays(trained / "xai" / panel[0]["maps"].replace("trained", name)) for name in ("trained", "all")
    )
    expected = spearmanr(*(maps["ig-mean"].astype(float).sum(axis=0).ravel() for maps in (before, after))).statistic
    wanted = {"path": panel[0]["path"], "method": "ig-mean", "reset": "all", "representation": "signed"}
    [row] = [row for row in rows(trained / "xai/randomization.csv") if wanted.items() <= row.items()]
    assert float(row["spearman"]) == pytest.approx(expected)
    assert {row["weights"] for row in rows(trained / "xai/integration.csv")} == {"trained", "classifier", "all"}


def test_the_mean_reference_is_the_training_splits(trained, photos):
    train = [row["path"] for row in rows(trained / "internal/split.csv") if row["split"] == "train"]
    means = np.mean([np.asarray(Image.open(photos / path)) / 255 for path in train], axis=(0, 1, 2))
    assert read_checkpoint(trained / MODEL).info.channel_means == pytest.approx(means, abs=1e-3)
    assert results(trained / "xai")["subject"]["channel_means"] == pytest.approx(means, abs=1e-3)


def test_a_checkpoint_is_audited_on_its_own_test_split_without_training(tmp_path, trained, photos):
    run(run_xai.main, "--data", photos, "--checkpoint", trained / MODEL, "--out", tmp_path, *TINY_AUDIT)
    assert rows(tmp_path / "xai/masking.csv") == rows(trained / "xai/masking.csv")
    assert not (tmp_path / "internal").exists()


def test_the_controls_on_request(tmp_path, photos):
    options = ["--cascade", "--node-change", "--roar", "--resize", "pad"]
    run(run_xai.main, "--data", photos, "--out", tmp_path, *TINY, *TINY_AUDIT, *options)
    record = results(tmp_path / "xai")
    resets = list(dict.fromkeys(row["reset"] for row in record["randomization"]))
    assert resets == ["classifier", *(f"down-to-layer{i}" for i in (4, 3, 2, 1)), "down-to-bn1", "all", "model-free"]
    assert all(row["relative_change"]["mean"] > 0 for row in record["node_change"]) and len(record["node_change"]) == 2
    assert [(row["method"], row["cells"]) for row in record["roar"]] == [("grad-cam", 10), ("grad-cam", 25)]
    models = [*tmp_path.glob("xai/roar/*.safetensors"), *tmp_path.glob("internal/models/*.safetensors")]
    assert len({state_digest(weather.load(path).model.state_dict()) for path in models}) == 6
    differences = results(tmp_path / "internal")["differences"]
    assert {"resnet18", "resnet18-pad"} in [{row["model"], row["minus"]} for row in differences]


def test_a_wrong_class_order_is_named_with_the_right_one(tmp_path, photos):
    wrong = weather.audit_model(tint_reader(), photos, out=tmp_path, class_names=["rain", "snow", "fog"], **SMALL)
    assert wrong["pool"]["accuracy"] == 0 and wrong["pool"]["better_order"] == {
        "class_names": [*CLASSES],
        "accuracy": 1,
    }
    assert "class names fog rain snow" in (tmp_path / "report.html").read_text()


def test_each_map_explains_the_predicted_class_and_not_the_label(tmp_path, photos):
    model = tint_reader()
    weather.audit_model(model, photos, out=tmp_path, class_names=["rain", "snow", "fog"], **SMALL)
    [case] = rows(tmp_path / "xai/panel.csv")
    by_channel = np.abs(read_arrays(tmp_path / "xai" / case["maps"])["ig-black"]).sum(axis=(1, 2))
    assert np.flatnonzero(by_channel).tolist() == [CLASSES.index(case["label"])]


def test_regions_come_from_the_images_that_have_masks(tmp_path, photos):
    with_masks = {"fog/3.png", "rain/5.png", "snow/6.png"}
    for path in with_masks:
        put(tmp_path / "masks" / path, Image.fromarray(np.eye(2, dtype=np.uint8)))
    out = tmp_path / "out"
    record = weather.audit_model(
        tint_reader(), photos, out=out, regions=tmp_path / "masks", region_ids={"a": [1]}, **SMALL
    )
    assert {row["path"] for row in rows(out / "xai/regions.csv")} == with_masks
    assert {row["path"] for row in rows(out / "xai/panel.csv")} != with_masks
    assert {row["excess"]["n"] for row in record["regions"]} == {3}


def test_a_common_subset_leaves_out_just_the_cases_whose_integration_failed(known_truth, tmp_path):
    root, models = known_truth
    record = weather.audit_model(
        models["clean"], root / "clean", out=tmp_path, size=56, nodes=[16], per_class=2, max_errors=1
    )
    missed = [row for row in rows(tmp_path / "xai/integration.csv") if row["converged"] == "False"]
    failed, failed_any = {row["path"] for row in missed if row["weights"] == "trained"}, {row["path"] for row in missed}
    panel = record["panel"]
    cases = panel["correct"] + panel["errors"]
    assert 0 < len(failed) < len(failed_any) < cases
    assert panel["common_correct"] + panel["common_errors"] == cases - len(failed)
    assert panel["common_randomized"] == cases - len(failed_any)
    masked = {(row["subset"], row["excess_logit_drop"]["n"]) for row in record["masking"] if row["outcome"] == "all"}
    assert masked == {("full", cases), ("common", cases - len(failed))}
    randomized = {(row["subset"], row["cases"]) for row in record["randomization"]}
    assert randomized == {("full", cases), ("common", cases - len(failed_any))}


def test_any_module_is_audited_with_its_own_preprocessing_and_left_untouched(tmp_path, photos):
    model = convnet()
    steps = transforms.Compose([transforms.Resize(32), transforms.CenterCrop((28, 35)), transforms.ToTensor()])
    before = state_digest(model.state_dict())
    record = weather.audit_model(
        model, photos, layer=model[1], out=tmp_path, preprocess=steps, nodes=[4], per_class=1, max_errors=1
    )
    assert state_digest(model.state_dict()) == before and model.training
    assert (record["subject"]["layer"], record["subject"]["input"], record["pool"]["images"]) == ("1", [28, 35], 24)
    for row in rows(tmp_path / "xai/panel.csv"):
        assert row["predicted"] == CLASSES[model.eval()(steps(Image.open(photos / row["path"]))[None]).argmax()]
    with pytest.raises(InputError, match="3 outputs"):
        weather.audit_model(model, photos, out=tmp_path / "b", size=32, class_names=[*CLASSES, "sand"])
    with pytest.raises(InputError, match="no part of the model"):
        weather.audit_model(model, photos, layer=nn.ReLU(), out=tmp_path / "c")


@pytest.fixture(scope="module")
def known_truth(tmp_path_factory):
    """Demo scenes with and without a corner patch whose colour gives away the class, and a model trained on each."""
    root, size, side = tmp_path_factory.mktemp("truth"), 56, 16
    frames = [frame for frame in demo.domains(200) if frame.path.startswith("source")]
    classes = sorted({frame.path.split("/")[1] for frame in frames})
    labels = np.array([classes.index(frame.path.split("/")[1]) for frame in frames])
    clean = np.array([demo.render(frame, size, size)[0] for frame in frames])
    planted, corner = clean.copy(), np.zeros((size, size), dtype=np.uint8)
    planted[:, -side:, :side] = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 0, 255], [0, 255, 255]])[
        labels, None, None
    ]
    corner[-side:, :side] = 1
    held_out = np.arange(len(frames)) % 5 == 0
    for i in np.flatnonzero(held_out):
        put(root / "corner" / classes[labels[i]] / f"{i}.png", Image.fromarray(corner))
    models = {}
    for name, images in {"clean": clean, "planted": planted}.items():
        models[name] = convnet(len(classes))
        task = Task(images, labels, np.flatnonzero(~held_out), np.flatnonzero(held_out), Preprocessing(size))
        train(models[name], task, Recipe(epochs=8, batch=16, learning_rate=0.01), 0, CPU)
        for i in task.val:
            put(root / name / classes[labels[i]] / f"{i}.png", Image.fromarray(images[i]))
    return root, models


@pytest.mark.parametrize("name", ["planted", "clean"])
def test_the_audit_points_at_a_planted_patch_and_only_there(known_truth, name):
    root, models = known_truth
    record = weather.audit_model(
        models[name],
        root / name,
        out=root / f"{name}-out",
        size=56,
        nodes=[16],
        per_class=5,
        max_errors=2,
        regions=root / "corner",
        region_ids={"corner": [1]},
    )
    corner = {row["method"]: row for row in record["regions"] if row["region"] == "corner"}
    assert corner["grad-cam"]["area"] == pytest.approx(4 / 49)
    ratios = [row["attribution"] / row["area"] for row in corner.values()]
    assert min(ratios) > 1.7 if name == "planted" else max(ratios) < 1.4


def test_grad_cams_verdict_is_decided_on_a_modest_pool_whatever_the_panel(known_truth, tmp_path):
    root, models = known_truth
    record = weather.audit_model(models["clean"], root / "clean", out=tmp_path, **SMALL | {"size": 56})
    wanted = {"subset": "full", "reset": "all", "method": "grad-cam", "representation": "positive-grid"}
    [row] = [row for row in record["randomization"] if wanted.items() <= row.items()]
    assert record["pool"]["images"] == 40 and row["cases"] < 7 and row["verdict"] == "sensitive"


def test_one_rule_catches_an_edge_detector_and_passes_integrated_gradients(known_truth):
    root, models = known_truth
    audited = audited_model(models["clean"], "abcde", 56)
    images = [weather.read_image(path) for path in sorted(root.glob("clean/*/*"))]

    def real(audited, x):
        return explain(audited, x, 0, [16]).ig["mean"].attribution

    def edges(_, x):
        return np.hypot(sobel(x[0], 1), sobel(x[0], 2))

    judged = [verdicts(audited, images, explainer, "ig-mean")["positive-grid"].verdict for explainer in (real, edges)]
    assert judged == ["sensitive", "insensitive"]
