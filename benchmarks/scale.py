"""Time, memory and disk of preparing and splitting N demo frames: `python -m benchmarks.scale 34420 344200`."""

import argparse
import contextlib
import io
import shutil
from pathlib import Path

from benchmarks.harness import timed, with_peak
from benchmarks.inputs import scratch
from weather.data import demo
from weather.data.collection import prepare
from weather.data.layouts import read_listing
from weather.data.sources import write_demo
from weather.data.splits import holdout_split, internal_split


def measure(frames: int, size: int) -> str:
    out: Path = scratch()
    images = write_demo(out / "demo", demo.collection(frames), size)
    with contextlib.redirect_stdout(io.StringIO()):
        preparing, data, peak = with_peak(lambda: prepare(read_listing(images).labelled(), out, size))
    splitting = [timed(split)[0] for split in (lambda: internal_split(data), lambda: holdout_split(data, "2_cars"))]
    disk = sum(file.stat().st_size for file in (out / "cache").rglob("*.np?")) / 1e6
    shutil.rmtree(out)
    return f"| {frames:,} | {preparing:.1f} | {splitting[0]:.2f} | {splitting[1]:.2f} | {peak:.0f} | {disk:.0f} |"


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
