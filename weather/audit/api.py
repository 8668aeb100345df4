"""`weather.audit_model`: the steps of `run_xai.py`, for any `nn.Module`."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from torch import nn

from weather.audit.audit import Audit
from weather.audit.panel import choose_pool
from weather.audit.results import write_audit
from weather.audit.subject import Subject, Transform
from weather.config import IMAGENET_MEAN, IMAGENET_STD, Checks
from weather.data.collection import prepare
from weather.data.regions import find_regions
from weather.data.sources import list_labelled
from weather.errors import InputError
from weather.models.architectures import build, recognise
from weather.models.inputs import Preprocessing, pick_device
from weather.report.page import write_report
from weather.runs.files import Row, read_json
from weather.runs.folder import default_out, open_run


def audit_model(
    model: nn.Module,
    data: str | os.PathLike,
    layer: nn.Module | str | None = None,
    out: str | os.PathLike | None = None,
    *,
    class_names: Sequence[str] | None = None,
    preprocess: Transform | None = None,
    size: int = 224,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    classifier: nn.Module | str | None = None,
    per_class: int = Checks.per_class,
    max_errors: int = Checks.max_errors,
    nodes: Sequence[int] = Checks.nodes,
    cascade: bool = False,
    node_change: bool = False,
    regions: str | os.PathLike | None = None,
    region_ids: Mapping[str, Sequence[int]] | None = None,
    skip_bad: bool = False,
    device: str = "auto",
) -> Row:
    """Audit a copy of `model` on a folder or CSV, write `out/report.html`, and return `out/xai/results.json`.

    `class_names` are in the order of the model's outputs; the default is the data's, sorted, as `ImageFolder` has
    them. `preprocess` turns a PIL image into the model's input; the default is a square resize to `size`, then `mean`
    and `std`. `layer` is Grad-CAM's, and `classifier` is what the classifier-only reset redraws; by default they are
    the last module that gives feature maps and the last with weights.
    """
    checks = Checks(per_class, max_errors, tuple(nodes), cascade, node_change)
    names = {role: _name(model, part, role) for role, part in {"layer": layer, "classifier": classifier}.items()}
    listing = list_labelled(Path(data))
    masks = find_regions(listing, Path(regions) if regions else None, region_ids)
    chosen, arch = pick_device(device), recognise(model)

    with open_run(Path(out) if out else default_out(Path(data), size), chosen.type == "cuda") as folder:
        images = prepare(listing, folder, size, skip_bad=skip_bad)
        pool, classes = choose_pool(images), list(class_names or images.classes)
        subject = Subject(
            copy.deepcopy(model).eval(), classes, preprocess or Preprocessing(size, "square", mean, std),
            images.channel_means(pool.indices), chosen, names["layer"], names["classifier"],
            constructor=partial(build, arch, len(classes)) if arch else None,
            about={"model": arch or type(model).__name__, "channel_means_from": "the audited images"},
        )  # fmt: skip
        audit = Audit(folder / "xai", subject, images, pool, checks)
        audit.explain()
        audit.mask()
        audit.randomize("classifier", [subject.classifier])
        audit.randomize("all", [""])
        audit.controls(masks)
        write_audit(audit)
        write_report(folder, "xai")
        return read_json(folder / "xai" / "results.json")


def _name(model: nn.Module, part: nn.Module | str | None, role: str) -> str:
    if part is None:
        return ""
    for name, module in model.named_modules():
        if name and (module is part or name == part):
            return name
    shown = repr(part) if isinstance(part, str) else f"a {type(part).__name__}"
    raise InputError(f"{role} is {shown}, which is no part of the model. Its parts: {', '.join(model._modules)}.")
