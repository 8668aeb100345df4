"""`report.html`: every section that a run folder holds, in one file that opens offline."""

from collections.abc import Iterator
from pathlib import Path

from weather import ranks
from weather.errors import InputError
from weather.report.adaptation import adaptation_chapter, adaptation_findings
from weather.report.blocks import Chapter, Table, write_page
from weather.report.classification import classification_chapter, data_chapter, transfer_chapter
from weather.report.drawing import styled
from weather.report.explanations import controls_chapter, explanation_chapter
from weather.report.findings import findings
from weather.settings import SOURCE_RECIPE, Adaptation, Checks, Study
from weather.storage import Row, read_arrays, read_json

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
        chapters = [*_chapters(out, records), _provenance(records)]
    found = [*findings(records), *(adaptation_findings(records["adda"]) if "adda" in records else ())]
    title = f"Weather audit: {next(iter(records.values()))['data']['name']}"
    write_page(out / "report.html", title, chapters, found, _synthetic_notice(records))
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


def _synthetic_notice(records: dict[str, Row]) -> list[str]:
    synthetic = {name: record for name, record in records.items() if record["data"]["synthetic"]}
    first_paper = vars(Study()) | vars(Checks()) | {"images": 34_420}
    second_paper = vars(Adaptation()) | {"epochs": SOURCE_RECIPE.epochs}
    scaled = []
    for name, record in synthetic.items():
        ours, paper = (
            {"images": record["data"]["images"]} | record["settings"],
            second_paper if name == "adda" else first_paper,
        )
        if "fits" in record:
            networks = [fit for fit in record["fits"] if not fit["baseline"]]
            ours |= {
                "models": sorted({fit["model"] for fit in networks}),
                "seeds": sorted({fit["seed"] for fit in networks}),
            }
        scaled += [
            f"{key.replace('_', ' ')} {_plain(ours[key])} (paper: {_plain(paper[key])})"
            for key in (
                "images",
                "size",
                "epochs",
                "adapt_epochs",
                "batch",
                "models",
                "backbones",
                "seeds",
                "per_class",
                "nodes",
            )
            if key in ours and key in paper and _plain(ours[key]) != _plain(paper[key])
        ]
        if name == "xai":
            scaled.append(f"at most {record['settings']['max_errors']} errors (paper: all)")
    notice = (
        "These images are synthetic: generated scenes that show how the tool works, and reproduce no published figure."
    )
    return [notice + f" Scaled down: {'; '.join(dict.fromkeys(scaled))}." * bool(scaled)] if synthetic else []


def _plain(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _provenance(records: dict[str, Row]) -> Chapter:
    def flattened(values: Row, prefix: str = "") -> Iterator[tuple[str, str]]:
        for key, value in values.items():
            yield from (
                flattened(value, f"{prefix}{key} ") if isinstance(value, dict) else [(prefix + key, _plain(value))]
            )

    tables = [
        Table(
            f"provenance-{name}",
            f"Settings, digests and versions ({name})",
            f"{name}/results.json holds these and every table.",
            ["Name", "Value"],
            list(flattened(record["settings"] | {"digest of": record["digests"]} | record["versions"])),
            labels=2,
            folded=True,
        )
        for name, record in records.items()
    ]
    return Chapter("provenance", "Provenance", [], tables)
