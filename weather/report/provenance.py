"""What a report says of its own origin: settings, digests and versions, and what kind of images it rests on."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

from weather import __version__
from weather.config import AdaptConfig, AuditConfig, ClassifyConfig
from weather.records.classify import ClassifyResults, TransferResults
from weather.records.common import Provenance
from weather.report.blocks import Chapter, Table
from weather.report.wording import listed

Sections = Mapping[str, Provenance | TransferResults]

PAPER_IMAGES = 34_420
SCALED = ("images", "size", "epochs", "adapt_epochs", "batch", "models", "backbones", "seeds", "per_class", "nodes")


def notices(sections: Sections) -> Iterator[str]:
    synthetic = {name: results for name, results in sections.items() if results.data.synthetic}
    if synthetic:
        notice = "These images are synthetic: they show how the tool works, and reproduce no published figure."
        scaled = dict.fromkeys(change for name, results in synthetic.items() for change in _scaled_down(name, results))
        yield f"{notice} Scaled down: {'; '.join(scaled)}." if scaled else notice
    if len({str(results.digests["data"]) for results in sections.values()}) > 1:
        sets = [f"{name} on {r.data.name} ({r.data.images:,} images)" for name, r in sections.items()]
        yield f"These sections ran on different data, so their figures do not compare: {listed(sets)}."
    earlier = [
        f"{name} ({r.versions['weather']})" for name, r in sections.items() if r.versions["weather"] != __version__
    ]
    if earlier:
        yield (
            f"Another release computed {listed(earlier)}. The figures are shown as it stored them, and the changelog "
            "says where its methods differ from those that the notes describe."
        )


def _scaled_down(section: str, results: Provenance | TransferResults) -> Iterator[str]:
    first_paper = asdict(ClassifyConfig()) | asdict(AuditConfig()) | {"images": PAPER_IMAGES}
    paper = asdict(AdaptConfig()) if section == "adda" else first_paper
    ours = {"images": results.data.images, **results.settings}
    if isinstance(results, ClassifyResults):
        ours["models"] = sorted({fit.model for fit in results.fits if not fit.baseline})
        ours["seeds"] = sorted({fit.seed for fit in results.fits if not fit.baseline})
    for key in SCALED:
        if key in ours and key in paper and _text(ours[key]) != _text(paper[key]):
            yield f"{key.replace('_', ' ')} {_text(ours[key])} (paper: {_text(paper[key])})"
    if section == "xai":
        yield f"at most {ours['max_errors']} errors (paper: all)"


def provenance_chapter(sections: Sections) -> Chapter:
    tables = []
    for name, results in sections.items():
        ran_on = {"device": results.device, "precision of scoring": results.precision}
        rows = list(_flattened({**results.settings, **ran_on, "digest of": results.digests, **results.versions}))
        title, note = f"Settings, digests and versions ({name})", f"{name}/results.json holds these and every table."
        tables.append(Table(f"provenance-{name}", title, note, ["Name", "Value"], rows, labels=2, folded=True))
    return Chapter("provenance", "Provenance", [], tables)


def _flattened(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key} ")
        else:
            yield prefix + key, _text(value)


def _text(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
