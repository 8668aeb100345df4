"""Integrated Gradients and the audit of one case, against Captum. TF32 is off on both sides."""

import copy
from collections.abc import Callable, Iterator
from itertools import product

import torch
from captum.attr import IntegratedGradients, LayerGradCam
from torch import Tensor, nn

import weather
from benchmarks.harness import Row, fastest
from benchmarks.inputs import CLASSES, DEVICE, LAYOUTS, RUNTIME, close, network, one_input
from weather.attribution import exact_eval, integrated_gradients
from weather.audit.case import mask
from weather.audit.model import AuditedModel, layers_to_audit
from weather.audit.protocol import explain
from weather.config import MASKED_CELLS, REFERENCES, Preprocessing
from weather.masking import mask_cells, positive_grid, random_rankings, rank_cells
from weather.models.model import Model
from weather.models.preprocessing import normalise

MAP_TOLERANCE = 0.005
OTHERS = ("timm:resnet18", "timm:resnet34", "regnet_y_800mf", "resnet50", "densenet121", "efficientnet_b0")
OTHERS += ("timm:vit_small_patch16_224",)


def best_captum(model: nn.Module, x: Tensor, batches: tuple[int, ...]) -> tuple[nn.Module, Callable[..., Tensor]]:
    """A frozen model in Captum's best memory layout, and its IG at its best batch size."""
    frozen = {layout: copy.deepcopy(model).requires_grad_(False).to(memory_format=layout) for layout in LAYOUTS}

    def attribute(setting: tuple, reference: Tensor, nodes: int) -> Tensor:
        batch, layout = setting
        with exact_eval(frozen[layout], DEVICE):
            return IntegratedGradients(frozen[layout]).attribute(
                x, reference, 0, n_steps=nodes, internal_batch_size=batch
            )

    batches = (32, 64, 128) if x.is_cuda else batches
    best = fastest(product(batches, LAYOUTS), lambda setting: attribute(setting, 0 * x, max(batches)))
    return frozen[best[1]], lambda reference, nodes: attribute(best, reference, nodes)


def ig_row(arch: str, size: int, nodes: int, batches: tuple[int, ...] = (4, 8)) -> Row:
    model, x = network(arch), one_input(size)
    black, fast = normalise(0 * x, Preprocessing()), weather.accelerate(model)
    captum = best_captum(model, x, batches)[1]
    integrated_gradients(fast, x, black, 0, nodes=fast.preferred_chunk(x))  # as its trials have warmed the peer
    return Row(
        f"IG, {arch}, {size} px, {nodes} nodes",
        "Captum",
        lambda: integrated_gradients(fast, x, black, 0, nodes=nodes).attribution,
        lambda: captum(black, nodes),
        lambda ours, peer: close(ours, peer, MAP_TOLERANCE),
    )


def case_row() -> Row:
    model, x = network("resnet18"), one_input(224)
    plain, captum = best_captum(model, x, (4, 8))
    opened = Model(model, "resnet18", CLASSES, Preprocessing(), RUNTIME)
    audited = AuditedModel(opened, layers_to_audit(opened), (0.4, 0.4, 0.4))
    explain(audited, x, 0, [8])

    def ours() -> list[float]:
        rows = mask(audited, x, 0, explain(audited, x, 0, [256]).by_method(), seed=0, fills=REFERENCES)
        return [row.random_logit_drop for row in rows] + [row.logit_drop for row in rows[::3]]

    def peer() -> list[float]:
        grids = [LayerGradCam(plain, plain.layer4).attribute(x.clone().requires_grad_(), 0, relu_attributions=True)[0]]
        grids += [positive_grid(captum(reference, 256)) for reference in audited.references.values()]
        drops = []
        with exact_eval(plain, DEVICE), torch.no_grad():
            before = plain(x)[0, 0]
            for fill, cells, grid in product(audited.references.values(), MASKED_CELLS, grids):
                rankings = torch.cat([rank_cells(grid).cpu(), random_rankings(10, seed=1)])
                drops.append(before - plain(mask_cells(x, rankings, cells, fill))[:, 0])
        return [drop[1:].mean().item() for drop in drops] + [drop[0].item() for drop in drops[::3]]

    # IG's rankings may swap two cells that all but tie, so the drops compared are Grad-CAM's and the random ones.
    name = "The audit of one case: Grad-CAM, both IG at 256 nodes, two fills"
    return Row(name, "Captum, masking loop", ours, peer, lambda a, b: close(a, b, 1e-3), 2)


def rows() -> Iterator[Row]:
    yield ig_row("resnet18", 224, 256, (2, 4, 8, 16))
    yield ig_row("resnet18", 64, 256, (16, 64))
    for arch in OTHERS:
        yield ig_row(arch, 224, 64)
    yield case_row()
