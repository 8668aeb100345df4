"""The options that commands share, and the configuration that they stand for."""

import argparse
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from weather.config import BACKBONES, GROUPINGS

T = TypeVar("T")


def whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def level(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a share, such as accuracy=0.9") from None


def config_from(preset: T, options: argparse.Namespace) -> T:
    """The preset, with every option that was given in place of the field of that name."""
    given = {field.name: getattr(options, field.name, None) for field in fields(preset)}  # type: ignore[arg-type]
    changes: dict[str, Any] = {
        name: tuple(dict.fromkeys(value)) if isinstance(value, list) else value
        for name, value in given.items()
        if value is not None
    }
    return replace(preset, **changes)  # type: ignore[type-var]


def script_parser(description: str | None) -> argparse.ArgumentParser:
    """The options of all four scripts. Those left out take the paper's values, or the demo's when there is no data."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run folder (runs/<data name>-<size>)")
    parser.add_argument("--epochs", type=whole(1, 10_000), help="epochs of supervised training")
    parser.add_argument("--batch", type=whole(2, 65_536), metavar="N", help="images in a training step (64)")
    parser.add_argument("--weights", nargs="+", action="extend", metavar="[ARCH=]HUB_ID|FILE|none", help="the start")
    add_common(parser)
    add_grouping(parser)
    return parser


def add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=whole(32, 2048), help="the side of the network's square input (224)")
    parser.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    parser.add_argument("--no-accelerate", dest="accelerate", action="store_false", help="run on plain PyTorch")
    add_skip_bad(parser)


def add_grouping(parser: argparse.ArgumentParser) -> None:
    words = "which images count as one scene (strict; paper for the paper's CARLA collection and the demo)"
    parser.add_argument("--grouping", choices=GROUPINGS, help=words)


def add_skip_bad(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-bad", action="store_true", help="go on without unreadable images, and list them")


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="PATH", help="a folder, or a CSV with path and label (the demo)")
    parser.add_argument("--resize", choices=["square", "pad"], help="pad: also fit with the aspect ratio kept")
    add_demo_frames(parser, least=621)


def add_demo_frames(parser: argparse.ArgumentParser, least: int) -> None:
    parser.add_argument("--demo-frames", type=whole(least, 1_000_000), metavar="N", help="the size of the demo")


def add_fits(parser: argparse.ArgumentParser, models: str = "--models") -> None:
    parser.add_argument(models, nargs="+", choices=BACKBONES, metavar="ARCH", help=", ".join(BACKBONES))
    parser.add_argument("--seeds", nargs="+", type=whole(0, 2**32 - 1), metavar="SEED", help="one fit each (42 43 44)")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """With `--size`, these are the fields of `ModelOptions`."""
    add = parser.add_argument_group("for a model that is not a checkpoint of weather's").add_argument
    add("--arch", metavar="NAME", help="a state dict's architecture: torchvision's NAME, or timm:NAME")
    add("--class-names", nargs="+", metavar="NAME", help="in the order of the model's outputs")
    add("--mean", nargs=3, type=float, metavar=("R", "G", "B"), help="its normalisation (the architecture's own)")
    add("--std", nargs=3, type=float, metavar=("R", "G", "B"))
    add("--transform-input", action=argparse.BooleanOptionalAction, help="as an Inception or GoogLeNet was built")


def add_nodes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", nargs="+", type=whole(1, 16_384), metavar="N", help="IG's ladder (256 512 1024)")


def refuse(parser: argparse.ArgumentParser, given: argparse.Namespace, names: list[str], when: str) -> None:
    for name in names:
        if getattr(given, name) is not None:
            parser.error(f"--{name.replace('_', '-')} has no use {when}")
