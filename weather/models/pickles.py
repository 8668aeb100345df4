"""Read what `torch.save` wrote, without importing or calling anything that the file names.

Training checkpoints hold options, scores and hyper-parameters of any class beside the weights, and for those
`torch.load(weights_only=True)` refuses the whole file. Here each such object becomes an `Inert` placeholder.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor

from weather.errors import InputError

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class Inert(dict):
    """Takes whatever pickle gives an object, and keeps only the items of one that was a mapping."""

    __hash__ = object.__hash__  # type: ignore[assignment]  # the object may have been a key

    def __init__(self, *_arguments: object, **_keywords: object) -> None:
        super().__init__()

    def __call__(self, *_arguments: object) -> "Inert":
        return Inert()

    def __setstate__(self, _state: object) -> None:
        pass

    def extend(self, _items: object) -> None:
        pass


def read_inert(path: Path) -> object:
    """The file's tensors, numbers, strings and containers as they were saved, on the CPU."""
    if not zipfile.is_zipfile(path):
        return torch.load(path, "cpu", weights_only=True)  # the format before PyTorch 1.6
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        if f"{folder}/constants.pkl" in archive.namelist():
            raise InputError(
                f"{path} is TorchScript, which is code and is not run. Save the weights of the module that it was "
                "made from, with torch.save(model.state_dict(), ...)."
            )
        return _Unpickler(archive, folder).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, folder: str) -> None:
        super().__init__(io.BytesIO(archive.read(f"{folder}/data.pkl")))
        self.archive, self.folder = archive, folder
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> object:
        """Functions and classes are made anew for each use, since a pickle can set attributes on what it is given."""
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _view(storage, offset, shape, strides)
        if module == "torch._utils" and name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        return type("Inert", (Inert,), {})

    def persistent_load(self, saved: tuple[str, object, str, str, int]) -> Tensor | Inert:
        _, dtype, key, _, _ = saved
        if not isinstance(dtype, torch.dtype):
            return Inert()
        if key not in self.storages:
            data = bytearray(self.archive.read(f"{self.folder}/data/{key}"))
            self.storages[key] = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return self.storages[key]


def _view(storage: object, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor | Inert:
    return storage.as_strided(shape, strides, offset) if isinstance(storage, Tensor) else Inert()
