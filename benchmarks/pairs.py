"""`auto` on changes of camera: on the whole target, on a held-out third, and on cuts that skew it.

DATA holds the folders that `PAIRS` names. Every case is a call of `run_adda.py`, and finished ones are kept in OUT.
"""

import argparse
import contextlib
import csv
import io
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import run_adda
from weather.adapt.domains import Domains, list_domains, prepare_domains
from weather.data.collection import Collection
from weather.records.adapt import AdaptResults, Run
from weather.runs.formats import read_json

SIZE, PER_CLASS = 128, 100


class Pair(NamedTuple):
    sources: tuple[str, ...]
    target: str
    classes: tuple[str, ...] = ()


PAIRS = {
    "weapd-dawn": Pair(("weapd", "kaggle5"), "dawn"),
    "a-b": Pair(("carla/run_a",), "carla/run_b"),
    "b-a": Pair(("carla/run_b",), "carla/run_a"),
    "photos-dawn": Pair(("photos5",), "dawn", ("Fog", "Rain", "Snow")),
    "photos-bdd": Pair(("photos5",), "bdd_weather", ("Clear", "cloudy", "Rain", "Snow")),
    "photos-highway": Pair(("photos5",), "highway", ("Clear", "Fog")),
    "a-bdd": Pair(("carla/run_a",), "bdd_time", ("day", "night")),
    # The teacher's constants were chosen without these.
    "dawn-weapd": Pair(("dawn",), "weapd", ("Rain", "Sand", "Snow")),
    "bdd-mwd": Pair(("bdd_weather",), "mwd", ("Clear", "cloudy", "Rain")),
    "bdd-b": Pair(("bdd_time",), "carla/run_b", ("day", "night")),
}


def write_csv(path: Path, data: Collection, indices: np.ndarray) -> Path:
    rows = [(data.samples[i].file.absolute(), data.samples[i].label) for i in indices]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return path


def adapt(out: Path, name: str, *options: object) -> Path:
    """The folder of the case's results. All cases run in `out`, so that they share its cache."""
    kept = out / "cases" / name
    if not kept.exists():
        shutil.rmtree(out / "adda", ignore_errors=True)  # of a case that was interrupted
        with contextlib.redirect_stdout(io.StringIO()):
            run_adda.main([*map(str, options), "--out", str(out)])
        kept.parent.mkdir(exist_ok=True)
        (out / "adda").rename(kept)
    return kept


def before_and_after(results: Path) -> tuple[Run, Run]:
    runs = {run.method: run for run in read_json(results / "results.json", AdaptResults).runs}
    return runs["source-only"], runs["auto"]


def held_out_third(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Whole groups, in a seeded order, as long as no class exceeds a third."""
    room, held = np.ceil(np.bincount(labels) / 3), np.zeros(len(labels), dtype=bool)
    for group in np.random.default_rng(0).permutation(np.unique(groups)):
        counts = np.bincount(labels[groups == group], minlength=len(room))
        if (counts <= room).all():
            room -= counts
            held |= groups == group
    return held


def cuts(members: Sequence[np.ndarray], classes: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    for name, own in zip(classes, members, strict=True):
        others = [images for images in members if images is not own]
        few = round(len(own) / 4 / len(others))
        yield f"only {name}", own
        yield f"80% {name}", np.concatenate([own, *(images[:few] for images in others)])


def measure(name: str, domains: Domains, model: Path, out: Path, parts: Sequence[str]) -> Iterator[str]:
    target, labels = domains.target, domains.target_labels
    members = [np.flatnonzero(labels == label)[:PER_CLASS] for label in range(len(domains.classes))]
    everyone = np.sort(np.concatenate(members))
    source = write_csv(out / "source.csv", domains.source.data, domains.source["train"])

    def auto(case: str, indices: np.ndarray, *options: object) -> tuple[Run, Run]:
        inputs = ["--checkpoint", model, "--source", source, "--target", write_csv(out / "target.csv", target, indices)]
        return before_and_after(adapt(out, f"{name} {case}", *inputs, "--methods", "auto", *options))

    if "whole" in parts:
        before, after = auto("whole", everyone)
        yield f"whole | {before.target.macro:.1%} | {after.target.macro:.1%} | {after.chosen}"
    if "held-out" in parts:
        held = held_out_third(labels[everyone], target.groups[everyone])
        test = write_csv(out / "test.csv", target, everyone[held])
        before, after = auto("held-out", everyone[~held], "--target-test", test)
        yield f"held-out | {before.target_test.macro:.1%} | {after.target_test.macro:.1%} | {after.chosen}"
    if "cuts" in parts:
        for case, indices in cuts(members, domains.classes):
            before, after = auto(case, indices)
            yield f"{case} | {before.target.macro:.1%} | {after.target.macro:.1%} | {after.chosen}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pairs", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=PAIRS, default=PAIRS)
    parts = ("whole", "held-out", "cuts")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    print("| Pair | Target | Unadapted | auto | Chosen |\n" + "|---" * 5 + "|")
    for name in given.only:
        pair = PAIRS[name]
        sources, target = [given.data / source for source in pair.sources], given.data / pair.target
        training = ["--source", *sources, "--target", target, "--backbones", "resnet18", "--seeds", 42, "--size", SIZE]
        classes = ["--classes", *pair.classes] if pair.classes else []
        trained = adapt(given.out, f"{name} source", *training, *classes, "--epochs", 5, "--methods", "source-only")
        domains = prepare_domains(list_domains(sources, [target], [], pair.classes), given.out, SIZE, False, None)
        model = trained / "models" / "resnet18-source-only-seed42.safetensors"
        for row in measure(name, domains, model, given.out, given.parts):
            print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
