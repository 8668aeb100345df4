"""The records of `xai/`: first what is saved for each case, then `results.json`."""

import msgspec
import numpy as np

from weather.config import Preprocessing
from weather.records.common import Estimate, PoolScores, Provenance, Record


class Behaviour(Record, kw_only=True):
    """`scores.npz`: what a model computes, by which it is known."""

    logits: np.ndarray  # [images, classes]
    inputs: np.ndarray  # [images], a fixed random projection of each preprocessed image
    gradient: np.ndarray  # of the logits at a noise image; empty where the work needs none


class IgMap(Record, kw_only=True):
    attribution: np.ndarray  # [C, H, W]
    nodes: int
    residual: float
    converged: bool


class CaseMaps(Record, kw_only=True):
    """`maps/*.npz`, under the keys of `as_arrays`."""

    grad_cam: np.ndarray  # [h, w]
    ig: dict[str, IgMap]  # by reference

    def by_method(self) -> dict[str, np.ndarray]:
        return {"grad-cam": self.grad_cam} | {f"ig-{name}": ig.attribution for name, ig in self.ig.items()}

    def as_arrays(self) -> dict[str, np.ndarray]:
        arrays = self.by_method()
        for name, ig in self.ig.items():
            arrays[f"ig-{name}-nodes"] = np.array(ig.nodes)
            arrays[f"ig-{name}-residual"] = np.array(ig.residual)
            arrays[f"ig-{name}-converged"] = np.array(ig.converged)
        return arrays


class Integration(Record, kw_only=True):
    weights: str
    reference: str
    nodes: int
    residual: float
    converged: bool


class MaskingRow(Record, kw_only=True):
    """What masking one method's top cells does to the target class. A drop is before less after."""

    method: str
    fill: str
    cells: int
    excess_logit_drop: float
    logit: float
    logit_drop: float
    random_logit_drop: float
    probability: float
    probability_drop: float
    random_probability_drop: float
    excess_probability_drop: float
    null_logit_drop: float | None  # under the model-free ranking, which only IG has
    excess_over_null: float | None
    brightness_change: float
    random_brightness_change: float
    tied: bool


class Correlation(Record, kw_only=True):
    """Between the trained model's map and that after a reset. A constant map has none."""

    method: str
    reset: str
    representation: str
    spearman: float | None
    null: float | None = None  # the model-free map's correlation, for the same image
    excess: float | None = None


class NodeChange(Record, kw_only=True):
    method: str
    coarse: int = msgspec.field(name="from")
    fine: int = msgspec.field(name="to")
    relative_change: float | None
    grid_spearman: float | None


class RegionShare(Record, kw_only=True):
    method: str
    region: str
    area: float
    attribution: float | None


class Rankings(Record, kw_only=True):
    rankings: np.ndarray  # [images, cells * cells]


class ModelSummary(Record, kw_only=True):
    model: str
    classes: list[str]
    layer: str  # Grad-CAM's
    classifier: str  # what the classifier reset redraws
    input: list[int]  # height and width
    preprocessing: Preprocessing | None  # null for a model's own
    channel_means: list[float]
    channel_means_from: str


class PanelSummary(Record, kw_only=True):
    """A common subset leaves out the cases in which an integration missed the tolerance."""

    correct: int
    errors: int
    randomized: int
    common_correct: int
    common_errors: int
    common_randomized: int
    cuts: list[str]  # where it holds fewer cases than the protocol asks for


class IntegrationSummary(Record, kw_only=True):
    weights: str  # "trained", or a reset
    reference: str
    cases: int
    passed_at: list[int]  # how many passed at each count of the ladder
    failed: list[str]
    median_residual: float | None
    max_residual: float | None


class MaskingSummary(Record, kw_only=True):
    subset: str  # "full" or "common"
    outcome: str  # "correct", "errors" or "all"
    method: str
    fill: str
    cells: int
    excess_logit_drop: Estimate
    excess_over_null: Estimate
    excess_probability_drop: float | None
    brightness_change: float | None
    random_brightness_change: float | None
    tied: int


class ClassMasking(Record, kw_only=True):
    """The masking of the cases that explain one class, at the headline area."""

    predicted: str
    method: str
    fill: str
    excess_logit_drop: Estimate


class Reversals(Record, kw_only=True):
    """Each case's excess logit drop under the two fills, and in how many its sign differs."""

    correct: bool
    method: str
    cells: int
    cases: int
    reversed: int
    black: list[float | None]
    mean: list[float | None]


class RandomizationSummary(Record, kw_only=True):
    subset: str
    reset: str  # "classifier", "down-to-<stage>", "all" or "model-free"
    method: str
    representation: str
    cases: int
    values: list[float | None]
    spearman: Estimate
    null: float | None
    excess: Estimate
    # After the full reset: the excess as a share of the room above the null, and what that says. Grad-CAM's come from
    # further images and resets.
    relative_excess: Estimate | None = None
    verdict: str | None


class RegionSummary(Record, kw_only=True):
    region: str
    method: str
    area: float | None
    attribution: float | None
    excess: Estimate


class NodeChangeSummary(Record, kw_only=True):
    method: str
    coarse: int = msgspec.field(name="from")
    fine: int = msgspec.field(name="to")
    relative_change: Estimate
    grid_spearman: Estimate


class Retrained(Record, kw_only=True):
    method: str
    cells: int
    accuracy: Estimate
    random_accuracy: float
    excess_loss: Estimate


class AuditResults(Provenance, kw_only=True):
    subject: ModelSummary
    pool: PoolScores
    panel: PanelSummary
    integration: list[IntegrationSummary]
    masking: list[MaskingSummary]
    masking_by_class: list[ClassMasking] = []
    reversals: list[Reversals]
    randomization: list[RandomizationSummary]
    regions: list[RegionSummary]
    node_change: list[NodeChangeSummary]
    roar: list[Retrained]


class AuditPictures(Record, kw_only=True):
    """`pictures.npz`: one or two cases in full, then every case and each class's mean at a small size."""

    rgb: np.ndarray  # [n, H, W, 3] from 0 to 1
    titles: np.ndarray
    grad_cam: np.ndarray = msgspec.field(name="grad-cam")
    ig_black: np.ndarray = msgspec.field(name="ig-black")
    ig_mean: np.ndarray = msgspec.field(name="ig-mean")
    case_titles: np.ndarray | None = None
    case_rgb: np.ndarray | None = None  # uint8 [cases, h, w, 3]
    case_maps: np.ndarray | None = None  # [cases, methods, h, w], each scaled into -1 to 1
    class_titles: np.ndarray | None = None
    class_grids: np.ndarray | None = None  # [classes, methods, cells, cells], the mean share of attribution
