"""Time the whole first paper on generated frames, once they are cached. Other options go to all three scripts."""

import argparse
from functools import partial
from pathlib import Path

import run_holdout
import run_internal
import run_xai
from benchmarks.harness import timed
from weather import demo
from weather.data.collection import prepare
from weather.data.sources import list_labelled, write_demo
from weather.runs.folder import open_run


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    parser.add_argument("out", type=Path, help="a new run folder")
    parser.add_argument("--frames", type=int, default=34_420)
    parser.add_argument("--size", type=int, default=224)
    options, others = parser.parse_known_args()
    if (options.out / "internal").exists():
        parser.error(f"{options.out} holds finished work, which would not be timed")
    with open_run(options.out) as out:
        images = write_demo(out / "demo", demo.collection(options.frames), options.size)
        prepare(list_labelled(images), out, options.size)
    shared = ["--data", str(images), "--out", str(out), "--size", str(options.size), *others]
    scripts = {run_internal: shared, run_holdout: shared, run_xai: [*shared, "--max-errors", "18"]}
    seconds = {script.__name__: timed(partial(script.main, given))[0] for script, given in scripts.items()}
    print(
        *(f"{name}: {value:.0f} s" for name, value in seconds.items()),
        f"In all: {sum(seconds.values()):.0f} s",
        sep="\n",
    )


if __name__ == "__main__":
    main()
