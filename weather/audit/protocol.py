"""The audit's steps (sections 3.4 and 3.5 of the first paper), for `run_xai.py` and `audit_model` alike."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from torch import Tensor

from weather.attribution import integrated_gradients
from weather.audit import controls
from weather.audit.case import correlate, mask
from weather.audit.model import AuditedModel
from weather.audit.panel import Case, Panel, select_panel
from weather.audit.work import CaseWork, Rows, SavedMaps
from weather.config import AuditConfig
from weather.data.collection import Collection
from weather.data.regions import Regions
from weather.data.unseen import Pool
from weather.models.behaviour import pin_behaviour
from weather.models.inference import to_probabilities
from weather.models.layers import Layers
from weather.models.model import Model
from weather.models.scoring import choose_pool, labels_for
from weather.records.audit import CaseMaps, Correlation, IgMap, MaskingRow, NodeChange, RegionShare
from weather.runs.files import digest
from weather.runs.store import Store

REVISION = 2
CSV_FILES = ("panel", "predictions", "integration", "masking", "randomization", "regions", "nodes")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Audit:
    """All that an audit has measured."""

    work: CaseWork
    config: AuditConfig
    pool: Pool
    probabilities: np.ndarray  # [pool, classes]
    panel: Panel
    maps: dict[str, SavedMaps]  # under the "trained" weights, and after each reset
    masking: Rows[MaskingRow]
    correlations: Rows[Correlation]
    more_grad_cam: Rows[Correlation]
    regions: Rows[RegionShare]
    node_change: Rows[NodeChange]


def explain(audited: AuditedModel, x: Tensor, target: int, nodes: Sequence[int]) -> CaseMaps:
    """3.4: Grad-CAM, and IG from black and from the mean colour, with more nodes until equation 1 holds."""
    cam = audited.grad_cam(x, target)
    ig = {}
    for name, reference in audited.references.items():
        integral = integrated_gradients(audited.model.fast, x, reference, target, nodes=nodes)
        ig[name] = IgMap(
            attribution=integral.attribution[0].cpu().numpy(),
            nodes=int(integral.nodes),
            residual=float(integral.residual),
            converged=bool(integral.converged),
        )
    return CaseMaps(grad_cam=cam[0].cpu().numpy(), ig=ig)


def audit_explanations(
    folder: Path, model: Model, layers: Layers, data: Collection, config: AuditConfig, regions: Regions | None
) -> Audit:
    # Only images that the model has not seen are scored or explained.
    pool = choose_pool(model, data)
    audited = AuditedModel(model, layers, model.info.channel_means if model.info else data.channel_means(pool.indices))
    store = _open_store(folder, audited, data, pool, config)
    work = CaseWork(store, audited, data, pin_behaviour(store, model, data, pool.indices, with_gradient=True))
    probabilities = to_probabilities(work.behaviour.load().logits)

    # 3.4: a fixed panel of correct predictions of each class, and the errors. Each keeps its predicted class.
    candidates = _cases(model, data, pool, probabilities)
    panel = select_panel(candidates, config)
    logger.info(panel.describe())

    def explain_trained(case: Case, x: Tensor) -> CaseMaps:
        return explain(audited, x, case.target, config.nodes)

    trained = work.maps("trained", panel.cases, explain_trained)

    # 3.5: mask the top 5, 10, 15 and 25 of 49 cells with each fill, against ten random rankings.
    def mask_case(case: Case, x: Tensor) -> list[MaskingRow]:
        return mask(audited, x, case.target, trained[case].load().by_method(), case.seed)

    masking = work.rows("masking", MaskingRow, panel.cases, mask_case, [trained])

    # 3.5: explain again after resetting the classifier, then everything, and correlate each representation.
    maps, correlations = {"trained": trained}, []
    cascade = controls.cascade_resets(layers)
    for reset, parts in {"classifier": [layers.classifier, *layers.other_heads], **cascade, "all": [""]}.items():
        wanted = config.cascade or reset not in cascade
        maps[reset], rows = _randomize(work, panel.randomized, trained, reset, parts, config.nodes, wanted)
        correlations += rows

    # Section 5's controls, which the paper calls for and does not run.
    correlations += controls.model_free_null(work, panel.randomized, trained)
    more_grad_cam = controls.more_grad_cam_resets(work, candidates)
    node_change = controls.node_change(work, panel.randomized, config)
    region_shares: Rows[RegionShare] = []
    if regions:
        with_regions = select_panel([case for case in candidates if case.path in regions.files], config).cases
        region_shares = controls.region_shares(work, work.maps("trained", with_regions, explain_trained), regions)
    return Audit(
        work, config, pool, probabilities, panel, maps, masking, correlations, more_grad_cam, region_shares, node_change
    )


def _randomize(
    work: CaseWork,
    cases: Sequence[Case],
    trained: SavedMaps,
    reset: str,
    parts: Sequence[str],
    nodes: Sequence[int],
    wanted: bool,
) -> tuple[SavedMaps, Rows[Correlation]]:
    """The maps of the same targets with these parts redrawn, and their correlations with the trained model's."""
    redrawn = cache(lambda: work.audited.reset(parts))
    maps = work.maps(reset, cases, lambda case, x: explain(redrawn(), x, case.target, nodes), wanted)

    def correlate_case(case: Case, x: Tensor) -> list[Correlation]:
        return correlate(trained[case].load().by_method(), maps[case].load().by_method(), reset, x.shape[2:])

    return maps, work.rows(f"reset-{reset}", Correlation, list(maps), correlate_case, [trained, maps])


def _open_store(folder: Path, audited: AuditedModel, data: Collection, pool: Pool, config: AuditConfig) -> Store:
    conditions = {
        **data.conditions(),
        **audited.model.conditions(),
        "split": digest([(data.ids[i], data.ids[data.groups[i]]) for i in pool.indices]),
        "layer": audited.layers.cam,
        "classifier": audited.layers.classifier,
        "channel_means": np.round(audited.channel_means, 6),
        "nodes": config.nodes,
        "per_class": config.per_class,
        "max_errors": config.max_errors,
    }
    return Store(folder, REVISION, conditions, ["pictures.npz", *(f"{name}.csv" for name in CSV_FILES)])


def _cases(model: Model, data: Collection, pool: Pool, probabilities: np.ndarray) -> list[Case]:
    labels = labels_for(model, data)
    return [
        Case(
            index=i,
            id=data.ids[i],
            path=data.samples[i].path,
            group=data.ids[data.groups[i]],
            label=model.classes[labels[i]],
            predicted=model.classes[target],
            target=target,
        )
        for i, target in zip(pool.indices.tolist(), probabilities.argmax(axis=1).tolist(), strict=True)
    ]
