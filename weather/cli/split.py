"""`weather split`"""

import argparse
import logging
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from weather.data.collection import UNSEEN_SIZE, prepare
from weather.data.layouts import read_listing
from weather.data.splits import standalone_split
from weather.errors import InputError
from weather.runs.files import atomic

logger = logging.getLogger(__name__)


def run(given: argparse.Namespace) -> None:
    source: Path = given.data
    out: Path = given.out or Path(f"{source.stem if source.is_file() else source.resolve().name}-split.csv")
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file, such as {out / 'split.csv'}.")
    listing = read_listing(source)
    if listing.doubt or any(sample.label for sample in listing.samples):
        listing = listing.labelled()
    logger.info(listing.describe())
    with TemporaryDirectory(prefix="weather-") as scratch:
        data = prepare(listing, Path(scratch), UNSEEN_SIZE, skip_bad=given.skip_bad, grouping=given.grouping)
        split = standalone_split(data)
    _create(out, split.as_csv(relative_to=out.parent))
    print(f"{split.describe()}\nWritten to {out}. Give it to any script as --data.")


def _create(path: Path, content: bytes) -> None:
    """The file lies among the user's own, where a receipt would be clutter. So nothing is ever replaced."""
    if path.is_file() and path.read_bytes() == content:
        return
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is not this split. Choose another --out, or delete it.")
    with atomic(path) as partial:
        partial.write_bytes(content)
