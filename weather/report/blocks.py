"""What a page is made of, and how numbers are written on it."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from weather.runs.files import Row, atomic

MISSING = "–"


@dataclass
class Table:
    id: str
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    labels: int = 1  # how many of the first columns hold names, not numbers
    folded: bool = False

    def as_text(self) -> str:
        cells = [[str(cell) for cell in row] for row in [self.header, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = (
            "  ".join(cell.ljust(widths[i]) if i < self.labels else cell.rjust(widths[i]) for i, cell in enumerate(row))
            for row in cells
        )
        return "\n".join([self.title, *lines])


@dataclass
class Plot:
    id: str
    title: str
    note: str
    png: bytes
    inches: float
    folded: bool = False

    @property
    def source(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


@dataclass
class Gallery:
    id: str
    title: str
    note: str
    strips: Sequence[tuple[str, Sequence[tuple[str, str]]]]  # a heading, and its pictures with their captions
    folded: bool = False


Block = Table | Plot | Gallery


@dataclass
class Chapter:
    id: str
    title: str
    paragraphs: Sequence[str]
    blocks: Sequence[Block]
    headline: Sequence[Table] = field(default_factory=list)  # what the terminal shows


@dataclass
class Finding:
    question: str
    answer: str
    evidence: str = ""  # a block's id


def write_page(
    path: Path, title: str, chapters: Sequence[Chapter], findings: Sequence[Finding] = (), notices: Sequence[str] = ()
) -> None:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.get_template("page.html").render(
        title=title, chapters=chapters, findings=findings, notices=notices
    )
    with atomic(path) as partial:
        partial.write_text(page, "utf-8", "replace")


def picture(pixels: np.ndarray | Image.Image) -> str:
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def select(rows: Iterable[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def distinct(rows: Iterable[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def number(value: float | None, digits: int = 3, scale: float = 1) -> str:
    return MISSING if value is None else f"{value * scale:z.{digits}f}"


def percent(value: float | None) -> str:
    return number(value, 2, 100)


def spread(summary: Row | None, digits: int = 3, scale: float = 1) -> str:
    """mean ± SD"""
    if summary is None:
        return MISSING
    sd = "" if summary["sd"] is None else f" ± {number(summary['sd'], digits, scale)}"
    return number(summary["mean"], digits, scale) + sd


def interval(estimate: Row, digits: int = 2, scale: float = 1) -> str:
    """mean [low, high]"""
    mean, low, high = (number(estimate[key], digits, scale) for key in ("mean", "low", "high"))
    return mean if estimate["low"] is None else f"{mean} [{low}, {high}]"


def side_of_zero(estimate: Row) -> int | None:
    """1 or -1 if the whole interval lies on that side, 0 if it holds zero, None if there is none."""
    return None if estimate["low"] is None else (estimate["low"] > 0) - (estimate["high"] < 0)


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else "".join(names)
