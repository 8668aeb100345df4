"""The pictures of an audit's cases, saved so that its report can be rebuilt without the model or the data."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from weather.audit.case import grid_of
from weather.audit.panel import Case
from weather.audit.protocol import Audit
from weather.records.audit import AuditPictures

SMALL = 112  # the longer side of each picture in the gallery
MAX_GALLERY = 500


def audit_pictures(audit: Audit) -> AuditPictures:
    inputs, trained = audit.work.audited.model.inputs, audit.maps["trained"]
    small = [max(1, round(side * min(1, SMALL / max(inputs.size)))) for side in inputs.size]

    def picture(case: Case) -> Tensor:
        return inputs.to_picture(audit.work.input(case)).float().cpu()

    gallery = audit.panel.cases[:MAX_GALLERY]
    small_rgb: list[np.ndarray] = []
    small_maps: list[list[np.ndarray]] = []
    grids_of: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    for case in audit.panel.cases:
        maps = trained[case].load().by_method().values()
        grids = torch.cat([grid_of(raw, inputs.size) for raw in maps])
        grids_of[case.predicted].append((grids / grids.sum(dim=(1, 2), keepdim=True)).nan_to_num().numpy())
        if len(small_rgb) < len(gallery):
            small_rgb.append((255 * _resized(picture(case), small)[0].permute(1, 2, 0)).round().byte().numpy())
            small_maps.append([_scaled(raw, small) for raw in maps])

    examples = _examples(audit.panel.cases)
    example_maps = [trained[case].load() for case in examples]
    classes = sorted(grids_of)
    return AuditPictures(
        rgb=np.array([picture(case)[0].permute(1, 2, 0).numpy() for case in examples]),
        titles=np.array([f"true {case.label}\npredicted {case.predicted}" for case in examples]),
        grad_cam=np.array([maps.grad_cam for maps in example_maps]),
        ig_black=np.array([maps.ig["black"].attribution for maps in example_maps]),
        ig_mean=np.array([maps.ig["mean"].attribution for maps in example_maps]),
        case_titles=np.array([_title(case) for case in gallery]),
        case_rgb=np.array(small_rgb),
        case_maps=np.array(small_maps, dtype=np.float16),
        class_titles=np.array([f"{name} ({len(grids_of[name])})" for name in classes]),
        class_grids=np.array([np.mean(grids_of[name], axis=0) for name in classes]),
    )


def _examples(cases: list[Case]) -> list[Case]:
    """The first correct prediction and the first error, of one true class where the panel allows it."""
    errors = [case for case in cases if not case.correct][:1]
    correct = [case for case in cases if case.correct]
    of_that_class = [case for case in correct if errors and case.label == errors[0].label]
    return (of_that_class or correct)[:1] + errors


def _title(case: Case) -> str:
    outcome = case.label if case.correct else f"{case.label}, predicted {case.predicted}"
    return f"{case.path}: {outcome}"


def _resized(images: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def _scaled(raw: np.ndarray, size: list[int]) -> np.ndarray:
    """Grad-CAM up to its maximum; IG summed over channels, up to its 99th percentile."""
    is_cam = raw.ndim == 2
    values = _resized(torch.from_numpy(raw if is_cam else raw.sum(axis=0))[None, None].float(), size)[0, 0].numpy()
    limit = np.quantile(np.abs(values), 1 if is_cam else 0.99)
    return (values / (limit or 1)).clip(-1, 1)
