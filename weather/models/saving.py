"""New weights for a model that was trained elsewhere, in the form in which it came, for its owner's code to load."""

import io
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from weather.models.foreign import open_foreign
from weather.models.libraries.common import ModelOptions
from weather.models.pickles import Inert, read_inert
from weather.models.states import State, own_keys, read_state

DESCRIPTIONS = ("config.json", "preprocessor_config.json", "processor_config.json")

logger = logging.getLogger(__name__)


def in_own_form(
    source: str, classes: Sequence[str], before: nn.Module, after: nn.Module, name: str
) -> dict[str, bytes]:
    """The files, by path, of the model `source`, which opened as `before`, with the weights of `after`.

    A state dict gives `<name>.pt`, and a folder or a hub id gives the folder `<name>`. Only the tensors that changed
    are replaced, since opening a model at another size may have resampled others.
    """
    old = before.state_dict()
    changes = {key: value.cpu() for key, value in after.state_dict().items() if not value.cpu().equal(old[key].cpu())}
    if Path(source).is_file():
        return _state_dict_files(Path(source), before, changes, name)
    files = _descriptions(source)
    if hasattr(after, "save_pretrained"):
        files = _transformers_files(after) | files
    else:
        state = open_foreign(source, ModelOptions(class_names=classes)).network.state_dict() | changes
        files["model.safetensors"] = save(separate_tensors(state))
    return {f"{name}/{file}": content for file, content in files.items()}


def _state_dict_files(path: Path, network: nn.Module, changes: State, name: str) -> dict[str, bytes]:
    """The file's own keys, nesting and precision stay."""
    state = read_state(path)
    new_for = {id(value): changes[key] for key, value in own_keys(network, state).items() if key in changes}
    old = list(state.values())
    new = [new_for.get(id(value), value).to(value.dtype).contiguous() for value in old]
    is_safetensors = path.suffix == ".safetensors"
    content: Any = _with_weights(load_file(path) if is_safetensors else read_inert(path), old, new)
    buffer = io.BytesIO()
    torch.save(content, buffer)
    files = {f"{name}.pt": buffer.getvalue()}
    if is_safetensors:
        files[f"{name}.safetensors"] = save(separate_tensors(content))
    return files


def _with_weights(content: object, old: Sequence[Tensor], new: Sequence[Tensor]) -> object:
    """A copy in which each mapping that holds just the `old` tensors holds the `new` ones."""
    if isinstance(content, list | tuple):
        return type(content)(_with_weights(item, old, new) for item in content)
    if isinstance(content, Inert | type) and not _has_items(content):
        return None
    if not isinstance(content, Mapping):
        return content
    copy = {key: _with_weights(value, old, new) for key, value in content.items() if not isinstance(key, Inert)}
    lost = [str(key) for key, value in copy.items() if value is None and content[key] is not None]
    if lost:
        logger.warning("The new file holds None under %s, since reading that would run code.", ", ".join(lost))
    keys = [key for key, value in content.items() if isinstance(value, Tensor) and key != "n_averaged"]
    if len(keys) == len(old) and all(content[key].equal(value) for key, value in zip(keys, old, strict=True)):
        copy.update(zip(keys, new, strict=True))
    return copy


def _has_items(content: object) -> bool:
    return isinstance(content, Mapping) and len(content) > 0


def separate_tensors(state: State) -> State:
    """As safetensors needs them: on the CPU, contiguous, and sharing no memory."""
    return {key: value.cpu().clone(memory_format=torch.contiguous_format) for key, value in state.items()}


def _transformers_files(network: Any) -> dict[str, bytes]:
    """Its own method writes the keys that it reads, which are not always the module's."""
    with TemporaryDirectory() as folder:
        network.to("cpu", memory_format=torch.contiguous_format).save_pretrained(folder)
        return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir())}


def _descriptions(source: str) -> dict[str, bytes]:
    """Opening a hub id has left its files in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    files = {}
    for name in DESCRIPTIONS:
        file = Path(source) / name if Path(source).is_dir() else try_to_load_from_cache(source, name)
        if isinstance(file, str | Path) and Path(file).is_file():
            files[name] = Path(file).read_bytes()
    return files
