"""The data of a script: the user's, or the demo, written into the run folder."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from weather import demo
from weather.config import Study
from weather.data.cache import CHUNK
from weather.data.layouts import read_listing
from weather.data.listing import Listing
from weather.runs import ranks
from weather.runs.files import write_json
from weather.runs.folder import claim, complete

DEMO_MARKER = "synthetic.json"


def list_data(source: Path | None, out: Path, study: Study) -> Listing:
    """The labelled images of `source`; without one, those of the demo."""
    if source is None:
        source = write_demo(out / "demo", demo.collection(study.demo_frames), study.size)
    return list_labelled(source)


def list_labelled(source: Path) -> Listing:
    """Says what was understood, before the long work."""
    listing = read_listing(source).labelled()
    ranks.say(listing.describe())
    return listing


def write_demo(root: Path, frames: Sequence[demo.Frame], height: int) -> Path:
    """Render the frames at 16:9 into `root/images`, which is returned, and their region masks into `root/regions`."""

    def write_frame(frame: demo.Frame) -> None:
        for kind, image in zip(("images", "regions"), demo.render(frame, height * 16 // 9, height), strict=True):
            (root / kind / frame.path).parent.mkdir(parents=True, exist_ok=True)
            image.save(root / kind / frame.path, compress_level=1)

    def write_chunk(pool: ThreadPoolExecutor, start: int, marker: Path) -> None:
        list(pool.map(write_frame, frames[start : start + CHUNK]))
        write_json(marker, {})

    claim(root / DEMO_MARKER, {"frames": len(frames), "size": height})
    with ranks.threads() as pool:
        units = {root / "done" / f"{i}.json": partial(write_chunk, pool, i) for i in range(0, len(frames), CHUNK)}
        complete(units, "Drawing the demo", "chunk")
    return root / "images"


def demo_root(source: Path) -> Path | None:
    """The demo that these images belong to, if they do."""
    return next((folder for folder in list(source.resolve().parents)[:2] if (folder / DEMO_MARKER).exists()), None)
