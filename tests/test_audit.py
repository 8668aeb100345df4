import numpy as np
import pytest
import torch
from conftest import CLASSES, TINY, TINY_AUDIT, put, results, rows, run
from PIL import Image
from scipy.ndimage import sobel
from scipy.stats import spearmanr
from torch import nn
from torchvision import transforms
from weather.audit.subject import Subject

import run_xai
import weather
from weather import demo
from weather.audit import case as work
from weather.audit import summary
from weather.audit.panel import Case, match_classes, select_panel
from weather.config import Checks, Preprocessing, Recipe
from weather.errors import InputError
from weather.masking import random_rankings
from weather.models.states import state_digest
from weather.models.training import Task, train
from weather.report.blocks import select
from weather.runs.files import read_arrays

CPU = torch.device("cpu")


def convnet(classes=3):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, 16, 3, stride, 1), nn.BatchNorm2d(16), nn.ReLU())
        for inputs, stride in ((3, 2), (16, 2), (16, 1))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, classes))


def cases(correct, errors):
    outcomes = [(label, label) for label, n in correct.items() for _ in range(n)] + [("a", "b")] * errors
    return [Case(i, f"id{i}", f"{i}.png", f"group{i}", *outcome, 0) for i, outcome in enumerate(outcomes)]


def test_the_papers_panel_has_228_cases_and_one_randomised_of_each_class():
    candidates = cases(dict.fromkeys("abcdefghijklmnopqrstu", 30), errors=18)
    panel = select_panel(candidates, Checks())
    assert (len(panel.cases), sum(not case.correct for case in panel.cases), panel.cuts) == (228, 18, [])
    assert len({case.label for case in panel.randomized}) == len(panel.randomized) == 21
    assert select_panel(candidates[::-1], Checks()) == panel


def test_a_weak_model_with_few_classes_gets_a_capped_panel_that_says_so():
    panel = select_panel(cases({"a": 30, "b": 30, "c": 2}, errors=90), Checks())
    assert (len(panel.cases), len(panel.randomized)) == (22 + 20, 21)
    assert "c (2)" in panel.cuts[0] and "20 of 90" in panel.cuts[1]


def test_classes_match_by_alias_and_a_typo_is_refused():
    assert match_classes(["foggy", "rain", "dew"], ["Fog", "Rain"]) == {"foggy": "Fog", "rain": "Rain"}
    with pytest.raises(InputError, match=r"snow.*snw"):
        match_classes(["fog", "snow"], ["fog", "snw"])


def test_masking_contrasts_have_their_closed_form_on_a_linear_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Flatten(), nn.Linear(2 * 49, 2)).double()
    subject = Subject(model, ["a", "b"], Preprocessing(7), (0.2, 0.4, 0.6), CPU)
    assert subject.black[0, :, 0, 0].tolist() == pytest.approx([-2.118, -2.036, -1.804], abs=1e-3)
    x = torch.randn(1, 3, 7, 7, dtype=torch.float64)
    maps = work.explain(subject, x, 1, [2])
    worth = maps["ig-black"].sum(axis=0).ravel()  # here a cell is a pixel, and blacking it out costs exactly its IG
    random = np.mean([worth[ranking[:5]].sum() for ranking in random_rankings(10, seed=8).numpy()])
    [row] = [
        r for r in work.mask(subject, x, 1, maps, 7) if (r["method"], r["fill"], r["cells"]) == ("ig-black", "black", 5)
    ]
    assert row["excess_logit_drop"] == pytest.approx(np.sort(worth)[-5:].sum() - random)


def test_common_subsets_and_undefined_correlations():
    integration = [
        {"path": "a", "weights": "trained", "converged": False},
        {"path": "b", "weights": "all", "converged": False},
    ]
    assert summary.failures(integration, ["trained"]) == {"a"}
    shared = {"method": "grad-cam", "reset": "all", "representation": "map", "correct": True}
    found = [
        shared | {"path": p, "group": p, "spearman": s} for p, s in zip("abcd", [0.9, 0.5, None, 0.1], strict=True)
    ]
    full, common = summary.randomization_table(
        summary.with_null(found), summary.failures(integration, summary.PAPER_WEIGHTS)
    )
    assert [(row["cases"], row["spearman"]["n"], row["spearman"]["mean"]) for row in (full, common)] == [
        (4, 3, 0.5),
        (2, 1, 0.1),
    ]


def test_the_saved_records_agree_with_one_another(audited):
    record, masking = results(audited / "xai"), rows(audited / "xai/masking.csv")
    panel = rows(audited / "xai/panel.csv")
    tested = {row["path"] for row in rows(audited / "internal/split.csv") if row["split"] == "test"}
    assert panel and {row["path"] for row in panel} <= tested and len(masking) == len(panel) * 3 * 4 * 4
    for cell in record["masking"]:
        if (cell["subset"], cell["outcome"]) == ("full", "all"):
            same = [row for row in masking if all(row[key] == str(cell[key]) for key in ("method", "fill", "cells"))]
            drops = [float(row["logit_drop"]) - float(row["random_logit_drop"]) for row in same]
            assert cell["excess_logit_drop"]["mean"] == pytest.approx(np.mean(drops))
    trained, reset = (
        read_arrays(audited / "xai" / panel[0]["maps"].replace("trained", name)) for name in ("trained", "all")
    )
    expected = spearmanr(*(maps["ig-mean"].astype(float).sum(axis=0).ravel() for maps in (trained, reset))).statistic
    wanted = {"path": panel[0]["path"], "method": "ig-mean", "reset": "all", "representation": "signed"}
    [row] = [row for row in rows(audited / "xai/randomization.csv") if wanted.items() <= row.items()]
    assert float(row["spearman"]) == pytest.approx(expected)
    assert {row["weights"] for row in rows(audited / "xai/integration.csv")} == {"trained", "classifier", "all"}


def test_the_mean_reference_is_the_training_splits(audited, photos, checkpoint):
    train = [row["path"] for row in rows(audited / "internal/split.csv") if row["split"] == "train"]
    means = np.mean([np.asarray(Image.open(photos / path)) / 255 for path in train], axis=(0, 1, 2))
    assert weather.load(checkpoint).card.channel_means == pytest.approx(means, abs=1e-3)


def test_a_checkpoint_is_audited_on_its_own_test_split_without_training(quick, tmp_path, audited, photos, checkpoint):
    run(run_xai.main, "--data", photos, "--checkpoint", checkpoint, "--out", tmp_path, *TINY_AUDIT)
    assert rows(tmp_path / "xai/masking.csv") == rows(audited / "xai/masking.csv")
    assert not (tmp_path / "internal").exists()


def test_the_controls_on_request(quick, tmp_path, photos):
    options = ["--cascade", "--node-change", "--roar", "--resize", "pad"]
    run(run_xai.main, "--data", photos, "--out", tmp_path, *TINY, *TINY_AUDIT, *options)
    record = results(tmp_path / "xai")
    resets = list(dict.fromkeys(row["reset"] for row in record["randomization"]))
    assert resets == ["classifier", *(f"down-to-layer{i}" for i in (4, 3, 2, 1)), "down-to-bn1", "all", "model-free"]
    assert all(row["relative_change"]["mean"] > 0 for row in record["node_change"]) and len(record["node_change"]) == 2
    assert [(row["method"], row["cells"]) for row in record["roar"]] == [("grad-cam", 10), ("grad-cam", 25)]
    models = [*tmp_path.glob("xai/roar/*.safetensors"), *tmp_path.glob("internal/models/*")]
    assert len({state_digest(weather.load(path).model.state_dict()) for path in models}) == 6
    differences = results(tmp_path / "internal")["differences"]
    assert {"resnet18", "resnet18-pad"} in [{row["model"], row["minus"]} for row in differences]


def test_any_module_is_audited_with_its_own_preprocessing_and_left_untouched(quick, tmp_path, photos):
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
def test_the_audit_points_at_a_planted_patch_and_only_there(quick, known_truth, name):
    root, models = known_truth
    record = weather.audit_model(
        models[name], root / name, out=root / f"{name}-out", size=56, nodes=[16], per_class=5, max_errors=2,
        regions=root / "corner", region_ids={"corner": [1]},
    )  # fmt: skip
    corner = {row["method"]: row for row in record["regions"] if row["region"] == "corner"}
    assert corner["grad-cam"]["area"] == pytest.approx(4 / 49)
    ratios = [row["attribution"] / row["area"] for row in corner.values()]
    assert min(ratios) > 1.7 if name == "planted" else max(ratios) < 1.4


def test_one_rule_catches_an_edge_detector_and_passes_integrated_gradients(known_truth):
    root, models = known_truth
    subject = Subject(models["clean"], list("abcde"), Preprocessing(56), (0.5, 0.5, 0.5), CPU)
    reset = subject.reset([""])

    def real(subject, x):
        return work.explain(subject, x, 0, [16], ["ig-mean"])

    def edges(_, x):
        return {"ig-mean": np.hypot(sobel(x[0], 1), sobel(x[0], 2))}

    verdicts = []
    for explainer in (real, edges):
        found = []
        for seed, path in enumerate(sorted(root.glob("clean/*/*"))):
            x = subject.input(weather.read_image(path))
            others = {
                "all": explainer(reset, x),
                "model-free": {"ig-mean": work.null_maps(subject, x, seed)["ig-mean"]},
            }
            for name, other in others.items():
                case = {"path": path, "group": seed, "correct": True, "reset": name}
                found += [row | case for row in work.correlate(explainer(subject, x), other, (56, 56))]
        table = summary.randomization_table(summary.with_null(found), set())
        verdicts += [
            row["verdict"] for row in select(table, subset="full", reset="all", representation="positive-grid")
        ]
    assert verdicts == ["sensitive", "insensitive"]
