"""The model and the images that a command's options name."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from weather.data.listing import find_images
from weather.data.manifest import read_manifest
from weather.errors import InputError
from weather.models.model import Model
from weather.models.opening import ModelOptions, open_model
from weather.models.runtime import choose_runtime


def named_model(source: str, given: argparse.Namespace) -> Model:
    options = ModelOptions(given.arch, given.class_names, given.size, given.mean, given.std, given.transform_input)
    return open_model(source, options, choose_runtime(given.device, given.accelerate))


def image_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if path.is_dir():
            files += [path / name for name in find_images(path)[0]]
        elif path.suffix.lower() == ".csv":
            files += [sample.file for sample in read_manifest(path).samples]
        else:
            files.append(path)
    return files
