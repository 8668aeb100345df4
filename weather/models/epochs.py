"""Epochs that can be interrupted: each is seeded afresh, and the state after it is kept on disk."""

import io
from collections.abc import Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import torch
from torch import nn

from weather.models.states import State
from weather.runs.files import seed_from
from weather.runs.formats import Format, plain
from weather.runs.store import Unit

E = TypeVar("E")
Progress = tuple[int, dict[str, Any]]  # the last epoch done, and each part's state dict after it


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class History(Generic[E]):
    """A record of each epoch so far, and the weights of the best."""

    def __init__(self, kind: type[E]) -> None:
        self.kind = kind
        self.epochs: list[E] = []
        self.best_weights: State = {}

    def keep_weights(self, network: nn.Module) -> None:
        self.best_weights = {key: value.to("cpu", copy=True) for key, value in network.state_dict().items()}

    def state_dict(self) -> tuple[object, State]:
        return plain(self.epochs), self.best_weights

    def load_state_dict(self, state: tuple[list[object], State]) -> None:
        self.epochs = [msgspec.convert(epoch, self.kind) for epoch in state[0]]
        self.best_weights = state[1]


def resumable_epochs(epochs: int, seed: int, parts: Mapping[str, Stateful], result: Unit | None) -> Iterator[int]:
    """Epoch numbers from 1, skipping those that an interrupted run towards `result` has done.

    The `parts` are saved beside it after each epoch, and restored from there on any device. Since an epoch's random
    numbers depend only on `seed` and its number, a resumed run takes the same steps as one that was never stopped.
    """
    saved = result.progress(PROGRESS) if result else None
    done = _restore(parts, saved.load()) if saved and saved.is_done() else 0
    for epoch in range(done + 1, epochs + 1):
        torch.manual_seed(seed_from(seed, epoch))
        yield epoch
        if saved and epoch < epochs:  # after the last, the result itself is saved
            saved.save((epoch, {name: part.state_dict() for name, part in parts.items()}))


def _restore(parts: Mapping[str, Stateful], progress: Progress) -> int:
    epoch, states = progress
    for name, part in parts.items():
        if states[name]:  # a gradient scaler has no state without mixed precision
            part.load_state_dict(states[name])
    return epoch


def _encode(progress: Progress) -> bytes:
    buffer = io.BytesIO()
    torch.save(progress, buffer)
    return buffer.getvalue()


PROGRESS: Format[Progress] = Format(_encode, lambda path: torch.load(path, "cpu", weights_only=True))
