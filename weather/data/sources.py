"""The data of a script: the user's, or the demo, written into the run folder."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from weather import demo
from weather.config import ClassifyConfig
from weather.data.layouts import read_listing
from weather.data.listing import DEMO_MARKER, Listing
from weather.records.common import Record
from weather.runs import ranks, receipts
from weather.runs.files import atomic
from weather.runs.formats import json_format
from weather.runs.progress import progress
from weather.runs.store import Store, complete

DEMO_REVISION = 1

logger = logging.getLogger(__name__)


def list_data(source: Path | None, out: Path, config: ClassifyConfig) -> Listing:
    """The labelled images of `source`; without one, those of the demo."""
    if source is None:
        source = write_demo(out / "demo", demo.collection(config.demo_frames), config.size)
    return list_labelled(source)


def list_labelled(source: Path) -> Listing:
    """Says what was understood, before the long work."""
    listing = read_listing(source).labelled()
    logger.info(listing.describe())
    return listing


def list_training(source: Path) -> Listing:
    """Images that a model was trained on, which need no labels. A test split among them is none of those."""
    listing = read_listing(source)
    logger.info(listing.describe())
    samples = [sample for sample in listing.samples if sample.split != "test"]
    return replace(listing, samples=samples or listing.samples)


def write_demo(root: Path, frames: Sequence[demo.Frame], height: int) -> Path:
    """Render the frames at 16:9 into `root/images`, which is returned, and their region masks into `root/regions`."""
    folders = (root / "images", root / "regions")

    def check_folders() -> None:
        # The frames have no receipts of their own: the marker stands for both folders, and no frame is replaced.
        if not (root / DEMO_MARKER).exists():
            for folder in folders:
                receipts.verify(folder)

    def draw(frame: demo.Frame) -> None:
        for folder, image in zip(folders, demo.render(frame, height * 16 // 9, height), strict=True):
            if not (folder / frame.path).exists():
                with atomic(folder / frame.path) as partial:
                    image.save(partial, "PNG", compress_level=1)

    ranks.on_first(check_folders)
    store = Store(root, DEMO_REVISION, {"frames": len(frames), "size": height})
    complete({store.unit(DEMO_MARKER, json_format(Record)): Record}, "Demo", "marker")
    missing = ranks.on_first(lambda: [f for f in frames if not all((folder / f.path).exists() for folder in folders)])
    mine = ranks.deal(missing)
    with ranks.threads() as pool, progress("Drawing the demo", len(mine), "frame") as bar:
        for _ in pool.map(draw, mine):
            bar.update()
    ranks.wait()
    return folders[0]


def demo_root(source: Path) -> Path | None:
    """The demo that these images belong to, if they do."""
    return next((folder for folder in list(source.resolve().parents)[:2] if (folder / DEMO_MARKER).exists()), None)
