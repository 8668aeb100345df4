import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from conftest import TINY, put, refusal, results, rows, run, scene, write_tree
from PIL import ImageOps
from torch import nn
from torch.nn import functional as F
from weather.adapt.methods import new_method

import run_adda
import weather
from weather.adapt import section, teacher
from weather.adapt.loop import adapt
from weather.adapt.problem import Problem
from weather.adapt.selection import agreement, best
from weather.adapt.stages import describe, split_stages
from weather.config import ADVERSARIAL, BACKBONES, SOURCE_RECIPE, Adaptation, Preprocessing
from weather.errors import InputError
from weather.models.architectures import build
from weather.models.states import state_digest
from weather.models.training import Task, train
from weather.models.weights import pretrained
from weather.report.adaptation import adaptation_findings

CPU = torch.device("cpu")
SETTINGS = Adaptation(adapt_epochs=1, confidence=0.0)
SMALL = ["--backbones", "resnet18", "--seeds", 1, "--adapt-epochs", 2, *TINY]


def make_problem(arch, epochs):
    """A source model from the one supervised loop, and a darker target."""
    torch.manual_seed(0)
    labels, steps, indices = np.arange(12) % 3, Preprocessing(32), np.arange(12)
    source = np.array([scene(i, label, (32, 32)) for i, label in enumerate(labels)])
    target, model = (source * 0.9).astype(np.uint8), build(arch, 3, "mlp")
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0  # so few steps would leave the running statistics far off
    train(model, Task(source, labels, indices, indices, steps), replace(SOURCE_RECIPE, epochs=epochs), 0, CPU)
    with torch.no_grad():
        z_source, z_target = (split_stages(model, arch).encoder(steps(images, CPU)) for images in (source, target))
    labels = torch.from_numpy(labels)
    return Problem(model, arch, steps, CPU, source, indices, labels, z_source, target, z_target, labels, True)


@pytest.fixture(scope="module")
def problem():
    return make_problem("resnet18", 4)


def changed(method, problem):
    before = problem.model.state_dict()
    return {key for key, value in method.model.state_dict().items() if not value.equal(before[key])}


def after_one_epoch(name, problem, settings=SETTINGS):
    torch.manual_seed(0)
    method = new_method(name, problem, settings, torch.ones(12))
    assert not changed(method, problem)  # at step 0 the target encoder is the source encoder
    method.train_epoch()
    return method


@pytest.mark.parametrize("arch", BACKBONES)
def test_every_backbone_goes_through_both_phases_and_only_its_last_stage_moves(arch):
    problem = make_problem(arch, 1)
    source, stages = state_digest(problem.model.state_dict()), split_stages(problem.model, arch)
    method = after_one_epoch("wa-adda", problem)
    x = problem.plain(problem.everyone)
    torch.testing.assert_close(method.target_logits(), method.model(x), rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(describe(stages, x)[:, -problem.target_features.shape[1] :], problem.target_features)
    trained = [name for name, _ in problem.model.named_parameters() if not name.startswith(("fc", "classifier"))]
    tail = trained[next(i for i, name in enumerate(trained) if name.startswith(f"{BACKBONES[arch]}.")) :]
    assert {tail[0], tail[-1]} <= changed(method, problem) <= set(tail)
    assert state_digest(problem.model.state_dict()) == source


def test_each_switch_has_an_effect_of_its_own(problem):
    models = [after_one_epoch(name, problem).model for name in ADVERSARIAL]
    models.append(after_one_epoch("wa-adda", problem, replace(SETTINGS, condition_on="logits")).model)
    assert len({state_digest(model.state_dict()) for model in models}) == len(models)
    assert not changed(after_one_epoch("wa-adda", problem, replace(SETTINGS, confidence=1.1)), problem)


def test_adabn_measures_the_targets_statistics_and_self_training_moves_only_the_head(problem):
    adabn = after_one_epoch("adabn", problem)
    expected = problem.model.conv1(problem.plain(problem.everyone)).mean(dim=(0, 2, 3))
    torch.testing.assert_close(adabn.model.bn1.running_mean, expected)
    assert not changed(adabn, problem) & set(dict(problem.model.named_parameters()))
    assert changed(after_one_epoch("self-training", problem), problem) == {
        f"fc.{i}.{p}" for i in (0, 1, 3) for p in ("weight", "bias")
    }


@pytest.mark.parametrize("oracle", [None, np.zeros(12, dtype=int)])
def test_a_collapsed_model_is_never_selected_and_is_reported(problem, oracle):
    found = adapt("wa-adda", problem, replace(SETTINGS, adapt_epochs=2, adapt_rate=1.0), 0, oracle)
    assert [epoch["collapsed"] for epoch in found.history] == [False, True, True] and best(found.history) == 0
    assert state_digest(found.model.state_dict()) == state_digest(problem.model.state_dict())
    record = {
        "models": [],
        "runs": [{"backbone": "b", "method": "m", "select": "", "seed": 0, "history": found.history}],
    }
    assert "collapse" in next(adaptation_findings(record)).question


def blobs(counts, seed, copies=1):
    """Three classes, each 4 SD out along `copies` of 30 axes."""
    labels = torch.arange(3).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), 30, generator=torch.Generator().manual_seed(seed))
    return noise + 4 * F.pad(torch.eye(3).repeat(1, copies), (0, 30 - 3 * copies))[labels], labels


def test_a_change_of_class_balance_is_no_shift_but_an_offset_is():
    (source, labels), (target, _) = blobs([300] * 3, 0), blobs([800, 200, 0], 1)
    assert teacher.shift(source, labels, target) < teacher.NO_SHIFT
    assert teacher.shift(source, labels, target + 3 * torch.eye(30)[9]) == pytest.approx(3 / 30**0.5, abs=0.03)


@pytest.mark.parametrize(("offset", "regime"), [(0, "none"), (2, "moderate"), (9, "large")])
def test_the_teacher_is_right_in_each_regime(offset, regime):
    (source, labels), (target, truth) = blobs([200] * 3, 0), blobs([100] * 3, 1)
    found = teacher.teach(source, labels, target + offset * torch.eye(30)[9], target[:, :10], target[:, :3])
    assert found.regime == regime and (found.labels == truth).float().mean() > 0.95


def test_clear_clusters_overrule_a_source_model_that_merges_them():
    (source, labels), (target, truth) = blobs([200] * 3, 0, copies=5), blobs([100] * 3, 1, copies=5)
    logits = target[:, :3] * torch.tensor([1, -1, 0])  # the second class is taken for the third
    found = teacher.teach(source, labels, target + 9 * torch.eye(30)[19], target[:, :10], logits)
    assert found.regime == "severe" and (found.labels == truth).float().mean() > 0.95


@pytest.mark.parametrize("counts", [[240, 30, 30], [150, 150, 0]])
def test_a_large_shift_forces_no_balance_on_a_skewed_target(counts):
    (source, labels), (target, truth) = blobs([200] * 3, 0), blobs(counts, 1)
    found = teacher.teach(source, labels, target + 9 * torch.eye(30)[9], target[:, :10], target[:, :3])
    assert found.regime == "large" and (found.labels == truth).float().mean() > 0.95


def test_the_teacher_does_not_depend_on_the_source_models_confidence():
    (source, labels), (target, _) = blobs([200] * 3, 0), blobs([100] * 3, 1)
    problem, logits = (source, labels, target + 2 * torch.eye(30)[9], target[:, :10]), target[:, 3:6]
    assert teacher.teach(*problem, logits).labels.equal(teacher.teach(*problem, 64 * logits).labels)


def test_modularity_of_two_triangles_and_a_bridge():
    edges = torch.tensor([[0, 1, 2, 3, 4, 5, 2], [1, 2, 0, 4, 5, 3, 3]])
    assert teacher.modularity(torch.tensor([0, 0, 0, 1, 1, 1]), edges) == pytest.approx(5 / 14)
    assert teacher.modularity(torch.zeros(6, dtype=torch.long), edges) == 0


def test_agreement_rewards_no_class_balance():
    skewed = np.repeat([0, 1], [95, 5])
    assert agreement(skewed, skewed) == 1
    assert agreement(0 * skewed, skewed) == pytest.approx(0.95 / (0.95 + 0.5))


def test_target_labels_change_no_weight_and_no_prediction(quick, tmp_path, photos):
    images = [scene([1, i], i).point(lambda value: value // 2) for i in range(12)]
    wrong = random.Random(0).choices(["fog", "rain", "snow", "hail"], k=12)
    outcomes = []
    for name, folders in {"true": ["fog", "rain", "snow"] * 4, "shuffled": wrong, "none": [""] * 12}.items():
        for i, (image, folder) in enumerate(zip(images, folders, strict=True)):
            put(tmp_path / name / folder / f"{i}.png", image)
        out = tmp_path / f"{name}-out"
        run(
            run_adda.main,
            "--source",
            photos,
            "--target",
            tmp_path / name,
            "--out",
            out,
            *SMALL,
            "--methods",
            "wa-adda",
            "auto",
        )
        predicted = {
            (r["method"], r["path"].split("/")[-1], r["predicted"]) for r in rows(out / "adda/predictions.csv")
        }
        outcomes.append((predicted, {path.name: path.read_bytes() for path in out.glob("adda/models/*")}))
    assert outcomes[0] == outcomes[1] == outcomes[2] and len(outcomes[0][0]) == 5 * 12
    assert results(out / "adda")["runs"][-1]["chosen"] == "self-training"


def test_pooled_sources_an_unseen_test_set_and_the_oracle_protocol(quick, tmp_path):
    first = write_tree(tmp_path / "first", ["foggy", "RAIN", "rainbow"])
    second = write_tree(tmp_path / "second", ["haze", "night"], seed=1)
    target, test = (
        write_tree(tmp_path / name, ["Fog", "rainy"], 4, seed) for seed, name in [(2, "target"), (3, "test")]
    )
    shutil.copy(first / "foggy/0.png", second / "haze/twin.png")
    shutil.copy(target / "Fog/0.png", first / "foggy/leak.png")
    put(first / "foggy/mirrored.png", ImageOps.mirror(weather.read_image(target / "Fog/2.png")))
    shutil.copy(target / "Fog/1.png", test / "Fog/seen.png")
    options = [
        "--classes",
        "fog",
        "rain",
        "night",
        "--target-test",
        test,
        "--select",
        "oracle",
        "--out",
        tmp_path / "out",
    ]
    run(run_adda.main, "--source", first, second, "--target", target, *SMALL, *options)

    record, folder = results(tmp_path / "out/adda"), tmp_path / "out/adda"
    assert record["classes"] == ["Fog", "Rain", "night"] and record["settings"]["jitter"] == 0
    assert (record["domains"][0]["classes"], record["domains"][0]["other"]) == ({"Fog": 10, "Rain": 8}, {"rainbow": 8})
    split = {(row["folder"], row["path"]): row["split"] for row in rows(folder / "split.csv")}
    assert split["source 1", "foggy/leak.png"] == "duplicates-target" and record["seen_in_target"] == 1
    assert split["source 1", "foggy/mirrored.png"] == "duplicates-target"
    assert split["source 1", "foggy/0.png"] == split["source 2", "haze/twin.png"]
    assert all(
        found["target"]["macro"] == found["oracle"] >= found["label_free"]
        for found in record["runs"]
        if "oracle" in found
    )
    assert "wa-adda (oracle)" in (tmp_path / "out/report.html").read_text()
    for name, images in {"predictions.csv": target, "test_predictions.csv": test}.items():
        listed = [row for row in rows(folder / name) if row["method"] == "auto"]
        predicted = weather.load(folder / "models/resnet18-auto-oracle-seed1.safetensors").predict(
            [images / r["path"] for r in listed]
        )
        assert [p.predicted for p in predicted] == [row["predicted"] for row in listed]


def test_work_of_another_revision_opens_but_takes_in_no_new_runs(quick, capsys, monkeypatch, tmp_path, photos):
    target, out = write_tree(tmp_path / "target", each=4, seed=1), tmp_path / "out"
    command = ["--source", photos, "--target", target, "--out", out, *SMALL, "--methods", "self-training"]
    with monkeypatch.context() as earlier:
        earlier.setattr(section, "REVISION", 1)
        run(run_adda.main, *command)
    before = results(out / "adda")
    assert "revision 1" in refusal(capsys, run_adda.main, *command, "adabn")
    run(run_adda.main, *command)
    assert results(out / "adda") == before


def test_bad_domains_are_named(capsys, tmp_path, photos):
    for i in range(3):
        put(tmp_path / f"plain/{i}.png", scene(i))
    common = ["--source", photos, "--out", tmp_path / "out", *SMALL, "--target"]
    assert "no source has sand" in refusal(
        capsys, run_adda.main, *common, tmp_path / "plain", "--classes", "fog", "sand"
    )
    assert "needs target labels" in refusal(capsys, run_adda.main, *common, tmp_path / "plain", "--select", "oracle")
    assert "duplicates-target 24" in refusal(capsys, run_adda.main, *common, photos)


def test_timms_efficientnet_maps_onto_torchvisions():
    try:
        [start] = pretrained(["efficientnet_b0"], [])
    except InputError as error:
        pytest.skip(str(error))
    oracle, ours = (
        timm.create_model("efficientnet_b0.ra_in1k", pretrained=True).eval(),
        start.new_model(1000, "linear", 0).eval(),
    )
    ours.classifier[1].load_state_dict(oracle.classifier.state_dict())
    x = torch.rand(1, 3, 96, 96)
    torch.testing.assert_close(ours(x), oracle(x), rtol=1e-4, atol=1e-4)
