"""A trained model in one safetensors file, with its description as JSON under the metadata key `weather`."""

import json
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import nn

from weather.models.architectures import build
from weather.models.states import load_exactly, state_digest
from weather.records.checkpoint import CheckpointInfo
from weather.runs.files import DamagedFile, digest
from weather.runs.formats import FORMAT_VERSION, Format, check_version, plain


class Checkpoint(NamedTuple):
    network: nn.Module
    info: CheckpointInfo


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    state = {key: value.cpu().contiguous() for key, value in checkpoint.network.state_dict().items()}
    record = plain(checkpoint.info)
    checked = record | {"format_version": FORMAT_VERSION, "checksum": digest([record, state_digest(state)])}
    return save(state, {"weather": json.dumps(checked)})


def is_checkpoint(path: Path) -> bool:
    """Whether the file is one of ours, and not another library's."""
    return path.suffix == ".safetensors" and path.is_file() and _description(path) is not None


def read_checkpoint(path: Path) -> Checkpoint:
    """In eval mode, on the CPU."""
    description = _description(path)
    try:
        record, state = json.loads(description or ""), load_file(path)
        version, checksum = record.pop("format_version"), record.pop("checksum")
    except (SafetensorError, ValueError, KeyError) as error:
        raise DamagedFile(path, error) from error
    check_version(version, path)
    if checksum != digest([record, state_digest(state)]):
        raise DamagedFile(path, "its checksum does not match")
    info = msgspec.convert(record, CheckpointInfo)
    with torch.random.fork_rng([]), torch.device("meta"):  # drawing weights would be most of the time of loading
        network = build(info.arch, len(info.classes), info.head)
    load_exactly(network, state, f"{path} does not fit a {info.arch} with {len(info.classes)} classes")
    return Checkpoint(network.eval(), info)


def _description(path: Path) -> str | None:
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("weather")
    except SafetensorError as error:
        raise DamagedFile(path, error) from error


CHECKPOINT = Format(encode_checkpoint, read_checkpoint)
