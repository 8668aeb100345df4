"""Everything that runs a model, on the stand-in GPUs of stand_in.py. To cover a new command, add it to `JOBS`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    TINY,
    TINY_ADDA,
    TINY_AUDIT,
    child_environment,
    convnet,
    put,
    refusal,
    results,
    rows,
    run,
    write_tree,
)
from PIL import Image
from torchvision import transforms

import run_internal
import run_xai
import weather
from weather import adversarial, attribution, masking, sanity
from weather.cli.main import main
from weather.models import training
from weather.models.runtime import has_native_bfloat16
from weather.runs.store import Unit

pytestmark = pytest.mark.usefixtures("shortcuts")

FIT = " ".join(["--models resnet18 --seeds 1", *TINY])
AUDIT, ADDA = " ".join(TINY_AUDIT), " ".join([*TINY_ADDA, *TINY])
CONTROLS = "--cascade --node-change --roar grad-cam ig-mean --regions {root}/masks --region-ids left=1 --resize pad"
MODEL = "{root}/cpu/internal/models/resnet18-seed42.safetensors"

# Each runs in a folder of its own. Name: the command, whether it trains, and the section of `out/` that it writes.
JOBS = {
    "internal": (f"run_internal --data {{root}}/data/a --out {{out}} {FIT}", True, "internal"),
    "holdout": (f"run_holdout --data {{root}}/data --holdout b --out {{out}} {FIT}", True, "holdout"),
    "xai": (f"run_xai --data {{root}}/data/a --out {{out}} {' '.join(TINY)} {AUDIT} {CONTROLS}", True, "xai"),
    "checkpoint": (f"run_xai --data {{root}}/data/b --out {{out}} --checkpoint {MODEL} {AUDIT}", False, "xai"),
    "plain": (
        f"run_xai --data {{root}}/data/a --out {{out}} --checkpoint {MODEL} {AUDIT} --no-accelerate",
        False,
        "xai",
    ),
    "adda": (
        f"run_adda --source {{root}}/data/a --target {{root}}/data/b --out {{out}} {ADDA} --adapt-epochs 1",
        True,
        "adda",
    ),
    "predict": (f"weather predict {MODEL} {{root}}/data/b", False, None),
    "explain": (f"weather explain {MODEL} {{root}}/data/b/fog/0.png --out {{out}} --nodes 4", False, None),
    "transfer": (f"weather transfer {MODEL} {{root}}/data/b --label-map {{map}} --out {{out}}", False, "transfer"),
    "check": (
        f"weather check {MODEL} {{root}}/data/b --train {{root}}/data/a --against {MODEL} --out {{out}}",
        False,
        "check",
    ),
}
# Functions of this file, which take the same kind of arguments.
PROGRAMS = {
    "refusals": "test_devices:refusals",
    "math": "test_devices:math_files",
    "library": "test_devices:library {root}/data/a {out}",
    "resumed": f"run_internal --data {{root}}/data/a --out {{out}} {FIT} --epochs 3",
    "killed": f"test_devices:killed_after_an_epoch --data {{root}}/data/a --out {{out}} {FIT} --epochs 3",
    "audited again": f"run_xai --data {{root}}/data/a --out {{out}} --checkpoint {MODEL} {AUDIT} --node-change",
}


def refusals(arguments):
    device = arguments[-1]
    here, there = torch.ones(2), torch.ones(2, device=device)
    assert there.device.type == device and not (there * 2)[1:].is_cpu and there.cpu().is_cpu
    for mistake in (lambda: here + there, lambda: here[there.long()], there.numpy, lambda: torch.cat([here, there])):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
    if device == "mps":
        with pytest.raises(TypeError, match="float64"):
            there.double()


def math_files(arguments):
    def compute(device):
        model, x = convnet().to(device), torch.rand(2, 3, 14, 14).to(device)
        ig = attribution.integrated_gradients(model, x, 0.0, nodes=(2, 4)).attribution
        reset = sanity.reset_copy(model)
        cam = attribution.grad_cam(reset, x, reset[2])
        grid = masking.positive_grid(ig)
        fills = [0.0, [0.1, 0.2, 0.3], masking.blurred(x), masking.inpaint]
        logits = model(x)
        judged = adversarial.ConditionedDiscriminator(3, 3).to(device)(logits, logits.softmax(dim=1))
        values = [ig, cam, masking.cam_grid(cam, (14, 14)), masking.reaches_tie(grid, 5)]
        values += [masking.mask_cells(x, masking.rank_cells(grid), 5, fill) for fill in fills]
        values += [masking.mask_cells(x, masking.random_rankings(2), 5, 0.0), sanity.model_free_attribution(x, 0 * x)]
        values += [adversarial.encoder_loss(judged), adversarial.entropy(logits), adversarial.confident(logits)]
        values += [adversarial.consistency(logits, logits.flip(0))]
        assert all(value.device.type == device for value in values)
        return [value.cpu() for value in values], sanity.spearman(ig[0], ig[1])

    torch.testing.assert_close(compute(arguments[-1]), compute("cpu"))


def library(arguments):
    data, out, _, device = arguments
    steps = transforms.Compose([transforms.Resize((28, 28)), transforms.ToTensor()])
    model = convnet().to(device)
    options = {"nodes": [2], "per_class": 1, "max_errors": 1, "device": device}
    assert weather.audit_model(model, data, out=out, preprocess=steps, **options)["device"] == device
    assert model[5].weight.device.type == device


def killed_after_an_epoch(arguments):
    save = Unit.save

    def save_and_die(unit, value):
        save(unit, value)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Unit, "save", save_and_die)
        run(run_internal.main, *arguments)


@pytest.fixture(scope="module")
def root(shortcuts, tmp_path_factory):
    root = tmp_path_factory.mktemp("devices")
    write_tree(root / "data/a")
    write_tree(root / "data/b", seed=1)
    left = Image.fromarray(np.repeat([[1, 0]], 2, axis=0).astype(np.uint8))
    for image in root.glob("data/a/*/*"):
        put(root / "masks" / image.relative_to(root / "data/a"), left)
    run(run_xai.main, "--data", root / "data/a", "--out", root / "cpu", *TINY, *TINY_AUDIT)
    return root


@pytest.fixture(scope="module", params=["cuda", "mps"])
def gpu(request, root, same_names):
    """The kind of device, the folder of its jobs, and each job's outcome."""
    kind, folder = request.param, root / request.param
    jobs = {}
    for name, line in ({name: job[0] for name, job in JOBS.items()} | PROGRAMS).items():
        module, *words = [word.format(root=root, out=folder / name, map=same_names) for word in line.split()]
        is_default = kind == "cuda" and name in JOBS  # `auto` must find it
        jobs[name] = ["weather.cli.main" if module == "weather" else module, *words]
        jobs[name] += [] if is_default else ["--device", kind]
    killed_after_an_epoch(jobs["resumed"][1:-2])
    run(run_xai.main, *jobs["audited again"][1:-3])
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, ROOT / "tests/stand_in.py", kind, folder / "jobs.json", folder / "outcomes.json"]
    subprocess.run(command, check=True, cwd=folder, env=child_environment())
    return kind, folder, json.loads((folder / "outcomes.json").read_text())


def outcome_of(gpu, name):
    outcome = gpu[2][name]
    assert not outcome["failure"], outcome["output"] + outcome["failure"]
    return outcome


def epochs_in(out):
    return [(epoch["device"], epoch["precision"]) for epoch in results(out / "internal")["fits"][0]["history"]]


def training_precision(kind):
    on_cpu = "mixed bfloat16" if has_native_bfloat16() else "float32"
    return {"cuda": "mixed float16", "mps": "float32", "cpu": on_cpu}[kind]


@pytest.mark.parametrize("name", JOBS)
def test_it_runs_on_the_gpu_and_prints_and_records_the_device_and_precision(gpu, name):
    (kind, folder, _), (_, trains, section) = gpu, JOBS[name]
    outcome = outcome_of(gpu, name)
    assert f"Device: {kind}" in outcome["output"] and f"Training uses {training_precision(kind)};" in outcome["output"]
    convolutions = outcome["convolutions"]
    assert convolutions["float32"] > 0 and bool(convolutions["float16"]) == (trains and kind == "cuda")
    assert trains or not convolutions["tf32"]
    if section:
        record = results(folder / name / section)
        assert (record["device"], record["precision"]) == (kind, "float32")


@pytest.mark.parametrize("name", ["refusals", "math", "library"])
def test_the_stand_in_refuses_mistakes_and_the_math_files_and_the_library_make_none(gpu, name):
    assert outcome_of(gpu, name)["failure"] == ""


def test_the_optional_controls_all_ran(gpu):
    record = results(gpu[1] / "xai/xai")
    assert record["regions"] and record["node_change"] and len(record["roar"]) == 4
    assert any(row["reset"].startswith("down-to") for row in record["randomization"])
    assert results(gpu[1] / "checkpoint/xai")["randomization"] and list(gpu[1].glob("checkpoint/xai/cases/grad-cam-*"))


def test_the_audit_is_that_of_a_cpu(gpu, root):
    def drops(out):
        return [float(row["excess_logit_drop"]) for row in rows(out / "xai/masking.csv")]

    assert drops(gpu[1] / "plain") == pytest.approx(drops(root / "cpu"), abs=1e-4)


def test_a_fit_killed_on_a_cpu_goes_on_on_the_gpu(gpu):
    kind, folder, _ = gpu
    assert "epoch 1 of 3" not in outcome_of(gpu, "resumed")["output"]
    assert epochs_in(folder / "resumed") == [
        ("cpu", training_precision("cpu")),
        *[(kind, training_precision(kind))] * 2,
    ]


def test_a_fit_killed_on_the_gpu_goes_on_on_a_cpu(gpu, root):
    kind, folder, _ = gpu
    assert "epoch 1 of 3" in outcome_of(gpu, "killed")["output"]
    arguments = ["--data", root / "data/a", "--out", folder / "killed", *FIT.split(), "--epochs", 3, "--device", "cpu"]
    run(run_internal.main, *arguments)
    assert epochs_in(folder / "killed") == [(kind, training_precision(kind)), *[("cpu", training_precision("cpu"))] * 2]


def test_an_audit_begun_on_a_cpu_goes_on_on_the_gpu(gpu):
    outcome_of(gpu, "audited again")
    assert results(gpu[1] / "audited again/xai")["node_change"]


def cuda_is_full(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation.")


@pytest.mark.parametrize(
    "fail", [cuda_is_full, lambda *_: torch.empty(2**60, dtype=torch.uint8), lambda *_: bytes(2**60)]
)
def test_running_out_of_memory_is_one_line_that_names_batch(capsys, monkeypatch, tmp_path, photos, fail):
    arguments = ["--data", photos, "--out", tmp_path, *FIT.split()]
    with monkeypatch.context() as patch:
        patch.setattr(training, "flip", fail)
        [line] = refusal(capsys, run_internal.main, *arguments).splitlines()
    assert "out of memory" in line and "--batch" in line
    run(run_internal.main, *arguments, "--batch", 4)  # the advice works in the same folder
    assert results(tmp_path / "internal")["settings"]["batch"] == 4


def test_another_runtime_error_keeps_its_traceback(monkeypatch, tmp_path, photos):
    monkeypatch.setattr(training, "flip", lambda rgb: rgb.view(7, -1, 11))
    with pytest.raises(RuntimeError, match="shape"):
        run(run_internal.main, "--data", photos, "--out", tmp_path, *FIT.split())


@pytest.mark.parametrize("device", ["cuda:99", "cuda:x", "tpu"])
def test_a_device_that_is_not_there_is_named(capsys, root, device):
    assert f"--device {device}" in refusal(capsys, main, "predict", MODEL.format(root=root), root, "--device", device)
