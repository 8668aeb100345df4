"""The controls that go past the first paper, which calls for most of them in its section 5."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional as F

from weather.attribution import integrated_gradients
from weather.audit.case import RawMaps, correlate, null_maps, representations
from weather.audit.panel import Case
from weather.audit.work import CaseWork, Rows, SavedMaps
from weather.config import PANEL_SEED, AuditConfig
from weather.data.images import read_image
from weather.data.regions import Regions
from weather.masking import positive_grid
from weather.models.layers import Layers
from weather.records.audit import Correlation, NodeChange, RegionShare
from weather.runs.files import seed_from
from weather.runs.formats import rows_format
from weather.runs.store import complete
from weather.sanity import spearman
from weather.stats import MIN_GROUPS

NULL = "model-free"
GRAD_CAM_RESETS, CASES_A_RESET = 30, 5


def model_free_null(work: CaseWork, cases: Sequence[Case], trained: SavedMaps) -> Rows[Correlation]:
    """What noise times (image - reference) reaches with each IG map."""

    def correlate_case(case: Case, x: Tensor) -> list[Correlation]:
        return correlate(trained[case].load().by_method(), null_maps(work.audited, x, case.seed), NULL, x.shape[2:])

    return work.rows(f"reset-{NULL}", Correlation, cases, correlate_case, [trained])


def with_null(rows: Rows[Correlation]) -> Rows[Correlation]:
    """Each correlation with its image's null and the excess over it.

    Grad-CAM has no factor of (image - reference), so that its null is zero.
    """
    nulls = {(case, row.method, row.representation): row.spearman for case, row in rows if row.reset == NULL}
    joined = []
    for case, row in rows:
        null = None if row.reset == NULL else nulls.get((case, row.method, row.representation), 0.0)
        excess = None if null is None or row.spearman is None else row.spearman - null
        joined.append((case, replace(row, null=null, excess=excess)))
    return joined


def more_grad_cam_resets(work: CaseWork, candidates: Sequence[Case]) -> Rows[Correlation]:
    """Grad-CAM after many full resets, each on a few images of different groups.

    One reset leaves many of its maps at zero, and the rest vary too much for the paper's 21 cases to decide.
    """
    by_group = {case.group: case for case in sorted(candidates, key=lambda case: case.seed)}
    scenes = sorted(by_group.values(), key=lambda case: case.seed)
    if len(scenes) < MIN_GROUPS:
        return []

    def correlate_cases(draw: int, cases: list[Case]) -> list[Correlation]:
        x, targets = torch.cat([work.input(case) for case in cases]), [case.target for case in cases]
        redrawn = work.audited.reset([""], seed_from(PANEL_SEED, draw))
        before, after = (audited.grad_cam(x, targets).cpu().numpy() for audited in (work.audited, redrawn))
        return [
            row
            for trained, reset in zip(before, after, strict=True)
            for row in correlate({"grad-cam": trained}, {"grad-cam": reset}, "all", x.shape[2:])
        ]

    jobs, cases_of = {}, {}
    for draw in range(GRAD_CAM_RESETS):
        unit = work.store.unit(f"cases/grad-cam-reset-{draw}.json", rows_format(Correlation), {}, [work.behaviour])
        cases_of[unit] = [scenes[(draw * CASES_A_RESET + i) % len(scenes)] for i in range(CASES_A_RESET)]
        jobs[unit] = partial(correlate_cases, draw, cases_of[unit])
    complete(jobs, "Grad-CAM after more resets", "reset")
    rows = []
    for unit, cases in cases_of.items():
        saved = unit.load()
        rows += [(cases[i * len(cases) // len(saved)], row) for i, row in enumerate(saved)]
    return rows


def cascade_resets(layers: Layers) -> dict[str, list[str]]:
    """Resets from the classifier down, a stage more each time. The two ends are the paper's own resets."""
    return {f"down-to-{layers.stages[i]}": layers.stages[: i + 1] for i in range(1, len(layers.stages) - 1)}


def node_change(work: CaseWork, cases: Sequence[Case], config: AuditConfig) -> Rows[NodeChange]:
    """How far each IG map moves, pixel by pixel, from one node count to the next."""

    def compare_counts(case: Case, x: Tensor) -> list[NodeChange]:
        rows = []
        for name, reference in work.audited.references.items():
            integrate = partial(integrated_gradients, work.audited.model.fast, x, reference, case.target)
            maps = {count: integrate(nodes=count).attribution.cpu() for count in config.nodes}
            for coarse, fine in pairwise(config.nodes):
                row = NodeChange(
                    method=f"ig-{name}",
                    coarse=coarse,
                    fine=fine,
                    relative_change=((maps[fine] - maps[coarse]).norm() / maps[fine].norm()).item(),
                    grid_spearman=spearman(positive_grid(maps[coarse]), positive_grid(maps[fine])),
                )
                rows.append(row)
        return sorted(rows, key=lambda row: row.coarse)

    return work.rows("node-change", NodeChange, cases, compare_counts, wanted=config.node_change)


def region_shares(work: CaseWork, trained: SavedMaps, regions: Regions) -> Rows[RegionShare]:
    """Masks go through the model's own preprocessing, so that they are resized and cropped as its input is."""
    inputs, samples = work.audited.model.inputs, work.data.samples

    def measure(case: Case, _: Tensor) -> list[RegionShare]:
        size = read_image(samples[case.index].file).size
        masks = {name: inputs.of(mask.resize(size)) for name, mask in regions.masks(samples[case.index]).items()}
        weights = {name: inputs.to_picture(mask)[0, 0].cpu() for name, mask in masks.items()}
        return shares(trained[case].load().by_method(), weights)

    label_images = {
        "label images": regions.digest([samples[case.index] for case in trained]),
        "region ids": regions.ids,
    }
    return work.rows("regions", RegionShare, list(trained), measure, [trained], label_images)


def shares(maps: RawMaps, regions: Mapping[str, Tensor]) -> list[RegionShare]:
    """Each region's share of the area and of each method's positive attribution. Regions are weights [H, W]."""
    size = next(iter(regions.values())).shape
    rows = []
    for method, raw in maps.items():
        views = representations(raw, size)
        pixels = views["clipped"] if "clipped" in views else F.interpolate(views["map"][None], size, mode="bilinear")
        for name, region in regions.items():
            attribution = ((pixels * region).sum() / pixels.sum()).item()
            rows.append(RegionShare(method=method, region=name, area=region.mean().item(), attribution=attribution))
    return rows
