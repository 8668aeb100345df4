"""Epochs that can be interrupted: each is seeded afresh, and the state after it is kept on disk."""

import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from weather.runs.files import FORMAT_VERSION, DamagedFile, atomic, check_version, seed_from


def resumable_epochs(
    epochs: int, seed: int, parts: Mapping[str, Any], kept: dict[str, Any], path: Path | None
) -> Iterator[int]:
    """Epoch numbers from 1, skipping those that the file at `path` holds.

    `parts` (anything with a state dict) and `kept` (plain values and tensors) are restored from that file, and saved
    to it after each epoch. Since an epoch's random numbers depend only on `seed` and its number, a resumed run takes
    the same steps as one that was never stopped.
    """
    done = 0
    if path and path.exists():
        state = _read(path)
        done = state["epoch"]
        kept.update(state["kept"])
        for name, part in parts.items():
            part.load_state_dict(state["parts"][name])
        del state
    for epoch in range(done + 1, epochs + 1):
        torch.manual_seed(seed_from(seed, epoch))
        yield epoch
        if path and epoch < epochs:  # after the last, the caller saves the result itself
            states = {name: part.state_dict() for name, part in parts.items()}
            _write(path, {"format_version": FORMAT_VERSION, "epoch": epoch, "kept": kept, "parts": states})


def progress_path(result: Path) -> Path:
    """Where the epochs are kept that lead to this file."""
    return result.with_suffix(".progress")


def _write(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch's own writer would not say that the disk is full
    torch.save(state, buffer)
    with atomic(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def _read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile("its checksum does not match")
    except zipfile.BadZipFile as error:
        raise DamagedFile(path, error) from error
    state = torch.load(path, "cpu", weights_only=True)
    check_version(state["format_version"], path)
    return state
