"""Runs every example in the README and docs, in order, on stand-in data and with the work scaled down."""

import re
import shlex
import shutil
from functools import partial

import pytest
import torch
import torchvision
from conftest import ROOT, TINY, TINY_AUDIT, run, write_tree
from tiny_teacher import write_tiny_teacher

import run_adda
import run_holdout
import run_internal
import run_xai
import weather
from weather.classifier import Classifier
from weather.cli.main import main

pytestmark = pytest.mark.usefixtures("shortcuts")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DEMO = ["--demo-frames", 621]
PROGRAMS = {
    "run_internal.py": (run_internal.main, [*TINY, "--models", "resnet18", "--seeds", 42, *DEMO]),
    "run_holdout.py": (run_holdout.main, [*TINY, "--seeds", 42, *DEMO]),
    "run_xai.py": (run_xai.main, [*TINY, *TINY_AUDIT, *DEMO]),
    "run_adda.py": (run_adda.main, [*TINY, "--backbones", "resnet18", "--seeds", 42, "--demo-frames", 25]),
}
FIVE = ["sunny", "foggy", "rainy", "sandstorm", "snowy"]
STAND_INS = {
    "towns/town1": ["fog", "rain", "snow"],
    "towns/town2": ["fog", "rain", "snow"],
    "data/dawn": ["Fog", "Rain"],
    "data/carla/run_a": ["fog", "night"],
    "data/carla/run_b": ["fog", "night"],
    "data/kaggle5": ["foggy"],
    "data/weapd": ["rain"],
    "data/wedge": FIVE,
    "data/wspfi": ["cloudy"],
    "data/street-view": ["Clear"],
    "dashcam": [""],
    "labelled-dashcam": ["fog"],
}


@pytest.fixture(scope="module")
def examples(shortcuts, tmp_path_factory, photos):
    root = tmp_path_factory.mktemp("docs")
    shutil.copytree(photos, root / "photos")
    torch.manual_seed(0)
    torch.save(torchvision.models.get_model("resnet18", num_classes=3).state_dict(), root / "model.pt")
    write_tiny_teacher(root / "teacher")
    for seed, (folder, classes) in enumerate(STAND_INS.items(), 1):
        write_tree(root / folder, classes, each=4, seed=seed)
    return root


def run_command(line):
    words = shlex.split(line.rpartition("&& ")[2], comments=True)
    if words[0] == "pytest":
        assert line in (ROOT / ".ci/run").read_text()
    elif words[:2] == ["weather", "check"]:
        with pytest.raises(SystemExit, match="1"):  # the stand-in model has learnt nothing
            run(main, *words[1:], "--size", 32, "--require", "accuracy=0.99")
    elif words[0] == "weather":
        run(main, *words[1:], *(["--size", 32, "--nodes", 2] if words[1] == "explain" else []))
    else:
        program, smaller = PROGRAMS[words[1]]
        if "--checkpoint" in words:
            smaller = ["--size", 32, *(TINY_AUDIT if words[1] == "run_xai.py" else [])]
        if words[1] == "run_adda.py":
            smaller = [*smaller, "--teacher", "teacher", "--adapt-epochs", 1]
        run(program, *words[2:], *smaller)


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.name)
def test_examples(page, examples, quick, tmp_path, monkeypatch):
    desk = shutil.copytree(examples, tmp_path / "desk")
    monkeypatch.chdir(desk)
    monkeypatch.setattr(torchvision.models, "resnet18", partial(torchvision.models.get_model, "resnet18"))
    monkeypatch.setattr(
        weather, "audit_model", partial(weather.audit_model, nodes=[2], per_class=1, max_errors=1), False
    )
    monkeypatch.setattr(weather, "load", partial(weather.load, size=32), False)
    monkeypatch.setattr(Classifier.explain, "__defaults__", ((2,),))
    for kind, code in re.findall(r"```(.*?)\n(.*?)```", page.read_text(), re.DOTALL):
        code = re.sub(r"\b(256|224|128|112)\b", "32", code).replace("\\\n", "")
        if kind == "python":
            exec(code, {})
        elif kind == "sh":
            for line in code.splitlines():
                run_command(line)
        elif kind == "yaml":
            run_command(re.search(r"weather check .*\n.*", code)[0])
        elif kind != "text":
            name = kind.removeprefix("csv title=")
            (desk / name).write_text(code)
            if code.startswith("path,"):
                run(main, "leaks", name)


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
