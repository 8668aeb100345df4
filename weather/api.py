"""`weather.check_model` and `weather.audit_model`: what `weather check` and `run_xai.py` do, for any `nn.Module`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from weather.audit.model import layers_to_audit
from weather.audit.protocol import audit_explanations
from weather.audit.results import write_audit
from weather.check.protocol import check
from weather.check.requirements import validate
from weather.config import IMAGENET_MEAN, IMAGENET_STD, AuditConfig, CheckConfig, Preprocessing
from weather.data.collection import prepare
from weather.data.listing import Listing
from weather.data.regions import find_regions
from weather.data.sources import list_labelled, list_training
from weather.models.layers import name_of
from weather.models.model import Model
from weather.models.opening import ModelOptions, from_module, open_model
from weather.models.preprocessing import Transform
from weather.models.runtime import choose_runtime
from weather.models.scoring import check_classes
from weather.records.check import CheckResults
from weather.report.page import write_report
from weather.runs.folder import default_out, open_run
from weather.runs.formats import plain


def check_model(
    model: nn.Module,
    data: str | os.PathLike,
    out: str | os.PathLike | None = None,
    *,
    class_names: Sequence[str] | None = None,
    preprocess: Transform | None = None,
    size: int = 224,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    train: str | os.PathLike | None = None,
    against: nn.Module | str | os.PathLike | None = None,
    require: Mapping[str, float] | None = None,
    wanted_accuracy: float = CheckConfig.wanted_accuracy,
    skip_bad: bool = False,
    grouping: str | None = None,
    device: str = "auto",
    accelerate: bool = True,
) -> Any:
    """Check a copy of `model` on a folder or CSV, write `out/report.html`, and return `out/check/results.json`.

    The model is described as for `audit_model`. `against` is a module with the same classes and preprocessing, or a
    checkpoint or folder that describes itself. `require` holds levels, such as `{"worst-class": 0.8}`. The result has
    the fields of `weather.records.check.CheckResults`; a failure is its `verdict`, not an exception.
    """
    config = CheckConfig(dict(require or {}), wanted_accuracy)
    listing, runtime = list_labelled(Path(data)), choose_runtime(device, accelerate)
    preprocessing = preprocess or Preprocessing(size, "square", tuple(mean), tuple(std))
    opened = from_module(model, class_names or listing.class_order(), preprocessing, runtime)
    other: Model | None
    if isinstance(against, nn.Module):
        other = from_module(against, opened.classes, preprocessing, runtime)
    else:
        other = open_model(against, ModelOptions(), runtime) if against else None
    folder = Path(out) if out else default_out(Path(data), size)
    return plain(
        check_and_report(opened, listing, Path(train) if train else None, other, config, folder, skip_bad, grouping)
    )


def check_and_report(
    model: Model,
    listing: Listing,
    train: Path | None,
    other: Model | None,
    config: CheckConfig,
    out: Path,
    skip_bad: bool,
    grouping: str | None,
) -> CheckResults:
    """What the function and the command share, once the models are open."""
    validate(config.require, has_other_model=other is not None)
    training = list_training(train) if train else None
    check_classes(listing, model.classes)
    if other:
        check_classes(listing, other.classes)
    with open_run(out):
        data = prepare(listing, out, *model.cached_as, skip_bad, grouping)
        # Of the training images only the fingerprints are needed, so their cache is of the smallest size.
        trained_on = prepare(training, out, 32, "square", skip_bad, grouping) if training else None
        results = check(out / "check", model, data, trained_on, other, config)
        write_report(out, "check")
    return results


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
