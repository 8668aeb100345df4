"""`report.html`: every section that a run folder holds, in one file that opens offline."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from weather.errors import InputError
from weather.records.adapt import AdaptResults
from weather.records.audit import AuditPictures, AuditResults
from weather.records.check import CheckResults
from weather.records.classify import ClassifyResults, TransferResults
from weather.records.common import DataPictures, Provenance
from weather.report.adaptation import adaptation_chapter, adaptation_findings
from weather.report.blocks import Chapter, Table, write_page
from weather.report.check import check_chapter, verdict_of
from weather.report.classification import classification_chapter
from weather.report.controls import controls_chapter
from weather.report.data import data_chapter
from weather.report.decision import decision_chapter
from weather.report.drawing import styled
from weather.report.explanations import explanation_chapter
from weather.report.findings import findings
from weather.report.provenance import Sections, notices, provenance_chapter
from weather.report.transfer import transfer_chapter
from weather.runs import ranks
from weather.runs.formats import array_format, read_arrays, read_json

# Each section, and the chapters whose headline the terminal shows after it is run.
HEADLINES = {
    "check": ["check"],
    "internal": ["classification"],
    "holdout": ["classification"],
    "xai": ["classification", "explanations"],
    "transfer": ["transfer"],
    "adda": ["adaptation", "decision"],
}

T = TypeVar("T")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunFolder:
    """The results of each section that was run."""

    check: CheckResults | None
    classified: dict[str, ClassifyResults]
    audit: AuditResults | None
    transfer: TransferResults | None
    adaptation: AdaptResults | None

    def sections(self) -> Sections:
        every: dict[str, Provenance | TransferResults | None] = {"check": self.check, **self.classified}
        every |= {"xai": self.audit, "transfer": self.transfer, "adda": self.adaptation}
        return {name: results for name, results in every.items() if results}


def read_run_folder(out: Path) -> RunFolder:
    def read(section: str, kind: type[T]) -> T | None:
        path = out / section / "results.json"
        return read_json(path, kind) if path.exists() else None

    classified = {name: read(name, ClassifyResults) for name in ("internal", "holdout")}
    return RunFolder(
        check=read("check", CheckResults),
        classified={name: results for name, results in classified.items() if results},
        audit=read("xai", AuditResults),
        transfer=read("transfer", TransferResults),
        adaptation=read("adda", AdaptResults),
    )


def write_report(out: Path, just_run: str | None = None) -> None:
    ranks.on_first(lambda: _write(out, just_run))


def _write(out: Path, just_run: str | None) -> None:
    run = read_run_folder(out)
    sections = run.sections()
    if not sections:
        raise InputError(f"{out} holds no results. Give the --out folder of a finished run.")
    with styled():
        chapters = [*_chapters(out, run), provenance_chapter(sections)]
    answers = list(findings(run.classified, run.audit))
    if run.adaptation:
        answers += adaptation_findings(run.adaptation)
    verdict = verdict_of(run.check) if run.check else None
    title = f"Weather audit: {next(iter(sections.values())).data.name}"
    write_page(out / "report.html", title, chapters, answers, list(notices(sections)), verdict)
    for chapter in chapters:
        if just_run is None or chapter.id in HEADLINES[just_run]:
            for part in chapter.headline:
                logger.info("\n%s", part.as_text() if isinstance(part, Table) else part)
    logger.info("\nReport: %s", out / "report.html")


def _chapters(out: Path, run: RunFolder) -> list[Chapter]:
    chapters = []
    if run.check:
        chapters.append(check_chapter(run.check, read_arrays(out / "check" / "pictures.npz")))
    if run.classified:
        examples = array_format(DataPictures).read(out / next(iter(run.classified)) / "pictures.npz")
        chapters += [data_chapter(run.classified, examples), classification_chapter(run.classified)]
    if run.audit:
        cases = array_format(AuditPictures).read(out / "xai" / "pictures.npz")
        chapters += [explanation_chapter(run.audit, cases), controls_chapter(run.audit)]
    if run.transfer:
        chapters.append(transfer_chapter(run.transfer))
    if run.adaptation:
        pictures = read_arrays(out / "adda" / "pictures.npz")
        chapters.append(adaptation_chapter(run.adaptation, pictures))
        if run.adaptation.decision:
            chapters.append(decision_chapter(run.adaptation, run.adaptation.decision, pictures["to_label"]))
    return chapters
