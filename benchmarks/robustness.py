"""`auto` against the unadapted model on a labelled target that is cut to one class, to 80% of one, or lacks one.

Give it the options of `run_adda.py --checkpoint`. Each cut is adapted on and scored alone, in `--out`.
"""

import csv
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import run_adda
from weather.adapt.domains import list_for_model
from weather.cli.inputs import named_model
from weather.records.adapt import AdaptResults
from weather.runs.formats import read_json


def cuts(labels: np.ndarray, classes: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    members = {name: rng.permutation(np.flatnonzero(labels == name)) for name in classes if name in labels}
    for name, own in members.items():
        others = [images for other, images in members.items() if other != name]
        few = round(len(own) / 4 / len(others))
        yield f"only {name}", own
        yield f"80% {name}", np.concatenate([own, *(images[:few] for images in others)])
        if len(others) > 1:
            yield f"no {name}", np.concatenate(others)


def main() -> None:
    given = run_adda.parse_options(None)
    classes, out = named_model(given.checkpoint, given).classes, given.out or Path("runs/robustness")
    samples = list_for_model(classes, [], given.target, []).target.samples
    out.mkdir(parents=True)  # a new folder, since the work on each cut is deleted
    gains = {}
    for name, cut in cuts(np.array([sample.label for sample in samples]), classes):
        with (out / "cut.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("path", "label"), *((samples[i].file.absolute(), samples[i].label) for i in cut)]
            )
        run_adda.main([*sys.argv[1:], "--target", str(out / "cut.csv"), "--methods", "auto", "--out", str(out)])
        macro = {run.method: run.target.macro for run in read_json(out / "adda/results.json", AdaptResults).runs}
        gains[name] = 100 * (macro["auto"] - macro["source-only"])
        shutil.rmtree(out / "adda")
    for name, gain in gains.items():
        print(f"{name}: {gain:+.1f} points of macro accuracy")


if __name__ == "__main__":
    main()
