"""The models that adaptation starts from, whether trained here or given, and how their adapted copies are kept."""

import base64
import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import nn

from weather.adapt.domains import Domains
from weather.data.facts import concatenate
from weather.data.unseen import remember
from weather.models.behaviour import pin_behaviour
from weather.models.checkpoint import Checkpoint, encode_checkpoint, read_checkpoint
from weather.models.model import Model
from weather.models.opening import from_checkpoint
from weather.models.runtime import Runtime
from weather.models.saving import separate_tensors
from weather.records.checkpoint import Adaptation, CheckpointInfo
from weather.runs.formats import Format, plain
from weather.runs.store import Store, Unit

UNADAPTED = Adaptation(method="source-only", select="label-free", epoch=0)
PINNED_IMAGES = 16  # on which a given model must compute what it did before


class Candidate(NamedTuple):
    """A network, and the run that gave it."""

    network: nn.Module
    adaptation: Adaptation


@dataclass(frozen=True, eq=False)
class Source:
    """One unadapted model."""

    arch: str
    seed: int
    start: str  # where its first weights came from
    unit: Unit  # what all work on it is built on
    open: Callable[[], Model]
    format: Format[Candidate]  # of its adapted copies


def model_name(arch: str, seed: int, method: str, rule: str = "label-free") -> str:
    marked = "-oracle" if rule == "oracle" and method != "source-only" else ""
    return f"models/{arch}-{method}{marked}-seed{seed}.safetensors"


def trained_source(unit: Unit[Checkpoint], domains: Domains, runtime: Runtime) -> Source:
    info = unit.load().info
    return Source(
        arch=info.arch,
        seed=info.training.seed,
        start=info.training.start,
        unit=unit,
        open=lambda: from_checkpoint(unit.load(), runtime),
        format=_as_checkpoints(info, domains),
    )


def given_source(store: Store, model: Model, seed: int, domains: Domains) -> Source:
    some = np.arange(len(domains.target))[:PINNED_IMAGES]
    return Source(
        arch=model.name.replace(":", "-"),
        seed=seed,
        start="--checkpoint",
        unit=pin_behaviour(store, model, domains.target, some, with_gradient=False, name="behaviour.npz"),
        open=lambda: model,
        format=_as_checkpoints(model.info, domains) if model.info else _as_state_dicts(model.network),
    )


def _as_checkpoints(unadapted: CheckpointInfo, domains: Domains) -> Format[Candidate]:
    def encode(candidate: Candidate) -> bytes:
        info = copy.deepcopy(unadapted)
        info.training.adaptation = candidate.adaptation
        if candidate.adaptation.epoch > 0:
            _remember_domains(info, domains)
        return encode_checkpoint(Checkpoint(candidate.network, info))

    def read(path: Path) -> Candidate:
        network, info = read_checkpoint(path)
        return Candidate(network, info.training.adaptation or UNADAPTED)

    return Format(encode, read)


def _remember_domains(info: CheckpointInfo, domains: Domains) -> None:
    """Beside what it had seen before."""
    parts = [domains.target.facts]
    if domains.split:
        parts.append(domains.split.data.facts.take(domains.split["train"]))
    earlier = base64.b64decode(info.seen_images or "")
    info.seen_images = base64.b64encode(earlier + base64.b64decode(remember(concatenate(parts)))).decode()


def _as_state_dicts(unadapted: nn.Module) -> Format[Candidate]:
    def encode(candidate: Candidate) -> bytes:
        state = separate_tensors(candidate.network.state_dict())
        return save(state, {"adaptation": json.dumps(plain(candidate.adaptation))})

    def read(path: Path) -> Candidate:
        network = copy.deepcopy(unadapted).cpu()
        network.load_state_dict(load_file(path))
        with safe_open(path, "pt") as file:
            return Candidate(network, msgspec.json.decode(file.metadata()["adaptation"], type=Adaptation))

    return Format(encode, read)
