"""State dicts: reading them, which never runs code from a file, and checking them against a model."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from weather.errors import InputError

State = dict[str, Tensor]


def read_state(path: Path) -> State:
    """A state dict from safetensors or `torch.save`, alone or in a training checkpoint, less wrappers' prefixes."""
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # the unpickler raises nearly anything on a file that is not its own
        raise InputError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). A whole pickled model is not "
            "loaded, since that would run code from the file: save it with torch.save(model.state_dict(), ...)."
        ) from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path} holds no state dict, at its top or under state_dict, model_state_dict or model.")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", key): value for key, value in state.items()}


def load_exactly(model: nn.Module, state: State, problem: str) -> None:
    """The model may be on the meta device."""
    check_keys(wanted := model.state_dict(), state, problem)
    copies = {key: torch.empty_like(wanted[key], device="cpu").copy_(value) for key, value in state.items()}
    model.load_state_dict(copies, strict=False, assign=True)


def check_keys(wanted: State, state: State, problem: str) -> None:
    faults = {
        "missing": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [
            f"{key} is {list(state[key].shape)}, not {list(wanted[key].shape)}"
            for key in wanted
            if key in state and state[key].shape != wanted[key].shape
        ],
    }
    if found := [f"{len(keys)} {fault} ({'; '.join(keys[:2])})" for fault, keys in faults.items() if keys]:
        raise InputError(f"{problem}. Keys: {', '.join(found)}.")


def state_digest(state: Mapping[str, Tensor]) -> str:
    sha = hashlib.sha256()
    for key in sorted(state):
        sha.update(key.encode())
        sha.update(state[key].detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return sha.hexdigest()
