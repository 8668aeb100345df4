"""Everyday commands. The papers' protocols are the scripts run_internal, run_holdout, run_xai and run_adda."""

import argparse
from importlib import import_module
from pathlib import Path

from weather import __version__
from weather.cli import options
from weather.cli.process import as_command
from weather.config import HASH_RADIUS


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("weather", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, uses_model: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        if uses_model:
            sub.add_argument(
                "model", metavar="MODEL", help="a checkpoint, a state dict, or a Hugging Face folder or id"
            )
            options.add_common(sub)
            options.add_model_options(sub)
        return sub

    sub = command("check", "say whether a classifier can be trusted; exit with 1 if it fails", uses_model=True)
    add = sub.add_argument
    add("data", type=Path, metavar="DATA", help="labelled images: a folder or CSV")
    add("--train", type=Path, metavar="DATA", help="the images that it was trained on, to find leaks")
    add("--against", metavar="MODEL", help="another model to compare it with")
    add("--require", nargs="+", action="extend", type=options.level, metavar="NAME=VALUE", help="as accuracy=0.9")
    add("--wanted-accuracy", type=options.positive, metavar="SHARE", help="for the threshold of confidence (0.95)")
    add("--out", type=Path, metavar="DIR", help="the run folder (runs/<data name>-<size>)")
    options.add_grouping(sub)

    sub = command("predict", "classify images, as CSV on standard output", uses_model=True)
    sub.add_argument("images", type=Path, nargs="+", metavar="IMAGES", help="files, folders or CSVs")

    sub = command("explain", "draw Grad-CAM and both IG maps for each image, and save the raw arrays", uses_model=True)
    sub.add_argument("images", type=Path, nargs="+", metavar="IMAGES", help="files, folders or CSVs")
    sub.add_argument("--out", type=Path, default=Path("runs/explain"), metavar="DIR", help="(runs/explain)")
    options.add_nodes(sub)

    sub = command("leaks", "find near duplicates within and across sets; exit with 1 if any cross")
    sub.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="folders or CSVs")
    sub.add_argument("--out", type=Path, default=Path("runs/leaks"), metavar="DIR", help="(runs/leaks)")
    sub.add_argument("--radius", type=options.whole(0, 16), default=HASH_RADIUS, help="in bits of the hash (4)")
    options.add_skip_bad(sub)
    options.add_grouping(sub)

    sub = command("split", "write a leak-free, balanced split as a CSV, with no training")
    sub.add_argument("data", type=Path, metavar="DATA", help="a folder or CSV")
    sub.add_argument("--out", type=Path, metavar="FILE.csv", help="(<data name>-split.csv)")
    options.add_skip_bad(sub)
    options.add_grouping(sub)

    sub = command("transfer", "score a model on another data set through a label map", uses_model=True)
    sub.add_argument("data", type=Path, metavar="PATH", help="a folder or CSV")
    sub.add_argument("--label-map", type=Path, required=True, metavar="CSV", help="with the columns model and data")
    sub.add_argument("--out", type=Path, metavar="DIR", help="the run folder (runs/<data name>-<size>)")
    options.add_grouping(sub)

    sub = command("report", "rebuild report.html from a run folder's records")
    sub.add_argument("folder", type=Path, metavar="DIR")
    return parser


@as_command()
def main(argv: list[str] | None = None) -> None:
    given = build_parser().parse_args(argv)
    # Each command has a module of its name, so that help is instant and only those that need torch load it.
    import_module(f"weather.cli.{given.command}").run(given)
