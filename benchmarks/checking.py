"""`weather check` on known truth: planted shortcuts and honest models, and swapped labels beside cleanlab.

DATA holds the folders dawn, photos5 and bdd_time. Fits are kept in OUT, so that a second run only checks.
"""

import argparse
from pathlib import Path

import numpy as np

import weather
from benchmarks.marks import layer_of, marked
from benchmarks.planted import CASES, Case, fitted, images_of
from weather.api import check_and_report
from weather.check.labels import find_suspects
from weather.check.parts import Part
from weather.config import CheckConfig
from weather.data.layouts import read_listing
from weather.data.manifest import read_table
from weather.models.opening import ModelOptions, open_model
from weather.models.runtime import choose_runtime
from weather.records.check import Shortcut

SWAPPED, DRAWS = 0.05, 20


def learnt(case: Case, data: Path, checkpoint: Path, tested: list[dict[str, str]]) -> str:
    """Measured with the mark itself, on clean test images: those of other classes that it turns, and the recall."""
    assert case.mark
    classifier = weather.load(checkpoint)
    clean = [weather.read_image(data / case.data / row["path"].removesuffix(".jpg")) for row in tested]
    stamped = [marked(image, case.mark, row["path"]) for image, row in zip(clean, tested, strict=True)]
    without, with_mark = (
        np.array([p.predicted == case.label for p in classifier.predict(x)]) for x in (clean, stamped)
    )
    own = np.array([row["label"] == case.label for row in tested])
    turned, recall, recall_without = with_mark[~own & ~without].mean(), with_mark[own].mean(), without[own].mean()
    return f"turns {turned:.0%}; recall {recall:.0%} with it, {recall_without:.0%} without"


def is_in_place(case: Case, shortcut: Shortcut) -> bool:
    """Whether the part holds a fifth of the mark or more."""
    assert case.mark
    drawn = np.asarray(layer_of(case.mark, (448, 252), "").getchannel("A")) > 0
    inside = Part(*shortcut.box, is_border=shortcut.place == "the border").mask(*drawn.shape).numpy()
    return bool(inside[drawn].mean() >= 0.2)


def swapped_labels(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each draw: how many are swapped; how many of those we and cleanlab find; and how many each names."""
    from cleanlab.filter import find_label_issues

    rng, classes, counts = np.random.default_rng(0), probabilities.shape[1], []
    for _ in range(DRAWS):
        swapped = rng.permutation(len(labels)) < SWAPPED * len(labels)
        given = np.where(swapped, (labels + rng.integers(1, classes, len(labels))) % classes, labels)
        ours, theirs = find_suspects(probabilities, given), find_label_issues(given, probabilities, n_jobs=1)
        first = ours[: theirs.sum()]
        counts.append(
            [swapped.sum(), swapped[ours].sum(), swapped[first].sum(), swapped[theirs].sum(), len(ours), theirs.sum()]
        )
    return np.array(counts)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.checking", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--only", nargs="+", metavar="DATA-CASE")
    given = parser.parse_args()
    for case in CASES:
        name = f"{case.data}-{case.name}"
        if given.only and name not in given.only:
            continue
        images, out = images_of(case, given.data, given.out), given.out / name
        checkpoint = fitted(case, images, given.out, given.size, given.epochs)
        model = open_model(checkpoint, ModelOptions(), choose_runtime())
        results = check_and_report(
            model, read_listing(images).labelled(), None, None, CheckConfig({}), out, False, "paper"
        )
        [shortcut] = [check for check in results.checks if check.name == "shortcut"]
        tested = [row for _, row in read_table(out / "check" / "predictions.csv", ["path"]) if row["predicted"]]
        print(f"{name}: accuracy {results.pool.accuracy:.1%}; {shortcut.status}. {shortcut.summary}", flush=True)
        if case.mark:
            first = shortcut.shortcuts[0]
            is_caught = first.proven and first.label == case.label and is_in_place(case, first)
            print(
                f"  {'CAUGHT' if is_caught else 'MISSED'}; the mark {learnt(case, given.data, checkpoint, tested)}",
                flush=True,
            )
        else:
            probabilities = np.array([[row[label.lower()] for label in model.classes] for row in tested], dtype=float)
            counts = swapped_labels(probabilities, np.array([model.classes.index(row["label"]) for row in tested]))
            swapped, ours, first_ones, theirs, named, they_name = counts.sum(axis=0)
            behind = np.count_nonzero(counts[:, 1] < counts[:, 3])
            print(
                f"  of {swapped} swapped labels, our {named} suspects hold {ours}, and cleanlab's {they_name} hold "
                f"{theirs}; as many of ours hold {first_ones}. Ours hold fewer in {behind} draws.",
                flush=True,
            )


if __name__ == "__main__":
    main()
