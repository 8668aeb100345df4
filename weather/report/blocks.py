"""What a page is made of."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from weather.runs import receipts
from weather.runs.folder import PAGE_START


@dataclass
class Table:
    id: str
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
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
class Bar:
    """An estimate and its interval. Places are in percent of the bar's length."""

    name: str
    text: str
    low: float
    mean: float
    high: float
    reference: float | None


@dataclass
class Gallery:
    id: str
    title: str
    note: str
    strips: Sequence[tuple[str, Sequence[tuple[str, str]]]]  # a heading, and its pictures with their captions
    folded: bool = False
    width: int = 104  # the least, of each picture
    bars: Sequence[Bar] = ()  # above the pictures


Block = Table | Plot | Gallery


@dataclass
class Chapter:
    id: str
    title: str
    paragraphs: Sequence[str]
    blocks: Sequence[Block]
    headline: Sequence[Table | str] = field(default_factory=list)  # what the terminal shows


@dataclass
class Finding:
    question: str
    answer: str
    evidence: str = ""  # a block's id


@dataclass
class Point:
    """One line of a verdict."""

    status: str
    name: str  # of the check, which is also the id of its evidence
    text: str


@dataclass
class Verdict:
    status: str
    summary: str
    model: str  # what was checked, and how accurate it is
    points: Mapping[str, Sequence[Point]]  # under their headings, the gravest first

    def as_text(self) -> str:
        lines = [f"Verdict: {self.status.upper()}. {self.summary}", self.model]
        for heading, points in self.points.items():
            lines += ["", heading, *(f"  [{point.status}] {point.name}: {point.text}" for point in points)]
        return "\n".join(lines)


def write_page(
    path: Path,
    title: str,
    chapters: Sequence[Chapter],
    findings: Sequence[Finding] = (),
    notices: Sequence[str] = (),
    verdict: Verdict | None = None,
) -> None:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.get_template("page.html").render(
        title=title, chapters=chapters, findings=findings, notices=notices, verdict=verdict
    )
    receipts.write(path, page.encode("utf-8", "replace"), known_start=PAGE_START)


def picture(pixels: np.ndarray | Image.Image) -> str:
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
