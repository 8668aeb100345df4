"""`report.html`: every section that a run folder holds, in one file that opens offline."""

from collections.abc import Iterator
from pathlib import Path

from weather.errors import InputError
from weather.report.adaptation import adaptation_chapter, adaptation_findings
from weather.report.blocks import Chapter, write_page
from weather.report.classification import classification_chapter
from weather.report.controls import controls_chapter
from weather.report.data import data_chapter
from weather.report.drawing import styled
from weather.report.explanations import explanation_chapter
from weather.report.findings import findings
from weather.report.provenance import provenance_chapter, synthetic_notice
from weather.report.transfer import transfer_chapter
from weather.runs import ranks
from weather.runs.files import Row, read_arrays, read_json

# Each section, and the chapters whose headline the terminal shows after it is run.
SECTIONS = {
    "internal": ["classification"],
    "holdout": ["classification"],
    "xai": ["classification", "explanations"],
    "transfer": ["transfer"],
    "adda": ["adaptation"],
}


def write_report(out: Path, just_run: str | None = None) -> None:
    ranks.on_first(lambda: _write(out, just_run))


def _write(out: Path, just_run: str | None) -> None:
    records = {name: read_json(path) for name in SECTIONS if (path := out / name / "results.json").exists()}
    if not records:
        raise InputError(f"{out} holds no results. Give the --out folder of a finished run.")
    with styled():
        chapters = [*_chapters(out, records), provenance_chapter(records)]
    found = [*findings(records), *(adaptation_findings(records["adda"]) if "adda" in records else ())]
    title = f"Weather audit: {next(iter(records.values()))['data']['name']}"
    write_page(out / "report.html", title, chapters, found, synthetic_notice(records))
    for chapter in chapters:
        if just_run is None or chapter.id in SECTIONS[just_run]:
            for table in chapter.headline:
                ranks.say(f"\n{table.as_text()}")
    ranks.say(f"\nReport: {out / 'report.html'}")


def _chapters(out: Path, records: dict[str, Row]) -> Iterator[Chapter]:
    if sections := {name: record for name, record in records.items() if name in ("internal", "holdout")}:
        yield data_chapter(sections, read_arrays(out / next(iter(sections)) / "pictures.npz"))
        yield classification_chapter(sections)
    if "xai" in records:
        yield explanation_chapter(records["xai"], read_arrays(out / "xai" / "pictures.npz"))
        yield controls_chapter(records["xai"])
    if "transfer" in records:
        yield transfer_chapter(records["transfer"])
    if "adda" in records:
        yield adaptation_chapter(records["adda"], read_arrays(out / "adda" / "pictures.npz"))
