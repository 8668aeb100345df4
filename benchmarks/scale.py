"""Time, memory and disk of preparing and splitting N frames: `python -m benchmarks.scale 34420 344200`.

The frames follow the demo's plan of folders, clips and revisited places, as small random pictures.
"""

import argparse
import contextlib
import io
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import timed, with_peak
from benchmarks.inputs import scratch
from weather import demo
from weather.data.collection import prepare
from weather.data.layouts import read_listing
from weather.data.splits import holdout_split, internal_split
from weather.runs.files import seed_from


def write_frames(root: Path, count: int) -> None:
    for number, frame in enumerate(demo.collection(count)):
        place = np.random.default_rng(seed_from(frame.place)).integers(0, 250, (9, 16, 3), dtype=np.uint8)
        noise = np.random.default_rng(number).integers(0, 4, place.shape, dtype=np.uint8)
        (root / frame.path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(place + noise).save(root / frame.path, compress_level=0)


def measure(frames: int, size: int) -> str:
    out = scratch()
    write_frames(out / "images", frames)

    def prepare_and_split() -> list[float]:
        seconds, data = timed(lambda: prepare(read_listing(out / "images").labelled(), out, size))
        return [seconds, timed(lambda: internal_split(data))[0], timed(lambda: holdout_split(data, "2_cars"))[0]]

    with contextlib.redirect_stdout(io.StringIO()):
        _, seconds, peak = with_peak(prepare_and_split)
    disk = sum(file.stat().st_size for file in (out / "cache").rglob("*.np?")) / 1e6
    shutil.rmtree(out)
    return f"| {frames:,} | {' | '.join(f'{value:.1f}' for value in seconds)} | {peak:.0f} | {disk:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", type=int, nargs="+")
    parser.add_argument("--size", type=int, default=32)
    options = parser.parse_args()
    print("| Frames | Prepare, s | Internal split, s | Holdout split, s | Peak MB | Cache MB |\n" + "|---" * 6 + "|")
    for frames in options.frames:
        print(measure(frames, options.size), flush=True)


if __name__ == "__main__":
    main()
