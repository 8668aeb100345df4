"""`weather.audit_model`: what `run_xai.py` does, for any `nn.Module`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from weather.audit.model import layers_to_audit
from weather.audit.protocol import audit_explanations
from weather.audit.results import write_audit
from weather.config import IMAGENET_MEAN, IMAGENET_STD, AuditConfig, Preprocessing
from weather.data.collection import prepare
from weather.data.regions import find_regions
from weather.data.sources import list_labelled
from weather.models.layers import name_of
from weather.models.opening import from_module
from weather.models.preprocessing import Transform
from weather.models.runtime import choose_runtime
from weather.models.scoring import check_classes
from weather.report.page import write_report
from weather.runs.folder import default_out, open_run
from weather.runs.formats import plain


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
    per_class: int = AuditConfig.per_class,
    max_errors: int = AuditConfig.max_errors,
    nodes: Sequence[int] = AuditConfig.nodes,
    cascade: bool = False,
    node_change: bool = False,
    regions: str | os.PathLike | None = None,
    region_ids: Mapping[str, Sequence[int]] | None = None,
    skip_bad: bool = False,
    grouping: str | None = None,
    device: str = "auto",
    accelerate: bool = True,
) -> Any:
    """Audit a copy of `model` on a folder or CSV, write `out/report.html`, and return `out/xai/results.json`.

    `class_names` are in the order of the model's outputs; the default is the data's, as `ImageFolder` orders them.
    `preprocess` turns a PIL image into the model's input; the default is a square resize to `size`, then `mean` and
    `std`. `layer` is Grad-CAM's, and `classifier` is what the classifier-only reset redraws; both are found if not
    given. The result is in JSON's own types, with the fields of `weather.records.audit.AuditResults`.
    """
    config = AuditConfig(per_class, max_errors, tuple(nodes), cascade, node_change)
    listing = list_labelled(Path(data))
    label_images = find_regions(listing, Path(regions) if regions else None, region_ids)
    preprocessing = preprocess or Preprocessing(size, "square", tuple(mean), tuple(std))
    opened = from_module(model, class_names or listing.class_order(), preprocessing, choose_runtime(device, accelerate))
    layers = layers_to_audit(opened, name_of(model, layer, "layer"), name_of(model, classifier, "classifier"))
    check_classes(listing, opened.classes)

    with open_run(Path(out) if out else default_out(Path(data), size)) as folder:
        images = prepare(listing, folder, *opened.cached_as, skip_bad, grouping)
        results = write_audit(audit_explanations(folder / "xai", opened, layers, images, config, label_images))
        write_report(folder, "xai")
    return plain(results)
