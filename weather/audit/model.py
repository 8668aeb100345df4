"""The model under audit, with what the audit must know about it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from weather.attribution import grad_cam
from weather.config import CELLS, PANEL_SEED
from weather.errors import InputError
from weather.models.layers import Layers, find_layers
from weather.models.model import Model
from weather.models.preprocessing import noise_image
from weather.sanity import reset_copy


@dataclass
class AuditedModel:
    model: Model
    layers: Layers
    channel_means: Sequence[float]  # from 0 to 1

    @cached_property
    def references(self) -> dict[str, Tensor]:
        """IG's references, which are also the constant fills."""
        return {"black": self.model.inputs.black, "mean": self.model.inputs.flat(self.channel_means)}

    def grad_cam(self, x: Tensor, target: int | Sequence[int] | None) -> Tensor:
        network = self.model.network.to(x.device)
        return grad_cam(network, x, network.get_submodule(self.layers.cam), target, self.layers.reshape)

    def reset(self, parts: Sequence[str], seed: int = PANEL_SEED) -> "AuditedModel":
        """A copy with these parts redrawn."""
        network = reset_copy(self.model.network, parts, seed=seed, constructor=self.model.constructor)
        return replace(self, model=replace(self.model, network=network))


def layers_to_audit(model: Model, cam: str = "", classifier: str = "") -> Layers:
    """Those that are not named are found from a pass over one image. Stops if the model cannot be audited."""
    if min(model.inputs.size) < CELLS:
        raise InputError(f"An input of {list(model.inputs.size)} pixels is too small for the {CELLS} x {CELLS} grid.")
    x, device = model.inputs.of(noise_image()).cpu(), next(model.network.parameters()).device
    try:
        return find_layers(model.network.cpu(), x, cam, classifier)
    finally:
        model.network.to(device)  # without acceleration, this very network makes the predictions
