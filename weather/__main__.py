"""Everyday commands. The papers' protocols are the scripts run_internal, run_holdout, run_xai and run_adda."""

# Each command imports what it needs itself, so that help is instant and `leaks` and `report` never load torch.

import argparse
import sys
from pathlib import Path
from typing import Any

from weather import __version__
from weather.cli import options as arguments
from weather.cli import process as command
from weather.config import HASH_RADIUS, Checks
from weather.errors import InputError


def predict(options: argparse.Namespace) -> None:
    from weather.runs.files import print_csv

    files = _image_files(options.images)
    predictions = _load(options).predict(files, options.skip_bad)
    columns = ["path", "predicted", "probability"] + ["weather", "time"] * (predictions[0].weather is not None)
    print_csv(sys.stdout, (vars(p) | {"probability": round(p.probability, 6)} for p in predictions), columns)


def explain(options: argparse.Namespace) -> None:
    from weather.report.explained import completeness, write_explanation
    from weather.runs import ranks
    from weather.runs.files import digest, write_csv

    nodes, files = arguments.settings_from(Checks(), options).nodes, _image_files(options.images)
    classifier = _load(options)
    # A quick pass first, so that unreadable files are named before the long work.
    readable = [Path(found.path) for found in classifier.predict(files, options.skip_bad)]
    rows = []
    with ranks.progress("Explaining", len(readable), "image") as bar:
        for file in readable:
            found = classifier.explain(file, nodes)
            # Images of one name, or one image under two models, must not overwrite each other.
            stem = f"{file.stem[:100]}-{digest([str(file.resolve()), found.prediction.probabilities, nodes])[:6]}"
            rows.append(write_explanation(options.out / stem, found))
            ranks.say(f"{file}: {found.prediction.predicted}. {completeness(found)}. {options.out / stem}.png")
            bar.update()
    write_csv(options.out / "explanations.csv", rows)


def leaks(options: argparse.Namespace) -> None:
    from weather.data.leaks import COLUMNS, find_leaks, fingerprints, summarise
    from weather.report.leaks import write_contact_sheet
    from weather.runs.files import write_csv

    images = fingerprints(options.paths, options.skip_bad)
    rows = find_leaks(images, options.radius)
    summary = summarise(rows, len(images))
    write_csv(options.out / "leaks.csv", rows, COLUMNS)
    write_contact_sheet(options.out / "leaks.html", rows, summary)
    print(summary)
    crossing = [row for row in rows if row["crosses"]]
    for row in crossing[:20]:
        print(f"  group {row['group']}: {row['path']} ({row['match']})")
    print(f"Every image: {options.out / 'leaks.csv'}\nContact sheet: {options.out / 'leaks.html'}")
    if crossing:
        raise SystemExit(1)


def transfer(options: argparse.Namespace) -> None:
    from weather.classify import transfer
    from weather.models.checkpoint import load_checkpoint
    from weather.models.inputs import pick_device
    from weather.report.page import write_report
    from weather.runs.folder import default_out, open_run

    model, card = load_checkpoint(options.checkpoint, **arguments.foreign(options))
    with open_run(options.out or default_out(options.data, card.preprocessing.size)) as out:
        transfer.transfer(
            model, card, options.data, options.label_map, out, pick_device(options.device), options.skip_bad
        )
        write_report(out, "transfer")


def report(options: argparse.Namespace) -> None:
    from weather.report.page import write_report

    write_report(options.folder)


def _load(options: argparse.Namespace) -> Any:
    from weather.audit.classifier import load

    return load(options.checkpoint, device=options.device, **arguments.foreign(options))


def _image_files(paths: list[Path]) -> list[Path]:
    from weather.data.listing import find_images
    from weather.data.manifest import read_manifest

    files = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if path.is_dir():
            files += [path / name for name in find_images(path)[0]]
        else:
            files += (
                [sample.file for sample in read_manifest(path).samples] if path.suffix.lower() == ".csv" else [path]
            )
    return files


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("weather", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(run: Any, summary: str, uses_model: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__, help=summary, description=summary)
        sub.set_defaults(run=run)
        if uses_model:
            sub.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
            arguments.add_common(sub)
            arguments.add_foreign(sub)
        return sub

    sub = add(predict, "classify images, as CSV on standard output", uses_model=True)
    sub.add_argument("images", type=Path, nargs="+", metavar="IMAGES", help="files, folders or CSVs")

    sub = add(explain, "draw Grad-CAM and both IG maps for each image, and save the raw arrays", uses_model=True)
    sub.add_argument("images", type=Path, nargs="+", metavar="IMAGES", help="files, folders or CSVs")
    sub.add_argument("--out", type=Path, default=Path("runs/explain"), metavar="DIR", help="(runs/explain)")
    arguments.add_nodes(sub)

    sub = add(leaks, "find near duplicates within and across sets; exit with 1 if any cross")
    sub.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="folders or CSVs")
    sub.add_argument("--out", type=Path, default=Path("runs/leaks"), metavar="DIR", help="(runs/leaks)")
    sub.add_argument("--radius", type=arguments.whole(0, 16), default=HASH_RADIUS, help="in bits of the hash (4)")
    arguments.add_skip_bad(sub)

    sub = add(transfer, "score a model on another data set through a label map", uses_model=True)
    sub.add_argument("data", type=Path, metavar="PATH", help="a folder or CSV")
    sub.add_argument("--label-map", type=Path, required=True, metavar="CSV", help="with the columns model and data")
    sub.add_argument("--out", type=Path, metavar="DIR", help="the run folder (runs/<data name>-<size>)")

    add(report, "rebuild report.html from a run folder's records").add_argument("folder", type=Path, metavar="DIR")
    return parser


@command.as_command()
def main(argv: list[str] | None = None) -> None:
    options = build_parser().parse_args(argv)
    options.run(options)


if __name__ == "__main__":
    main()
