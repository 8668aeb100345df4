"""What a report says of its own origin: settings, digests and versions, and whether its images are generated."""

from collections.abc import Iterator

from weather.config import Adaptation, Checks, Study
from weather.report.blocks import Chapter, Table
from weather.runs.files import Row

SCALED = ("images", "size", "epochs", "adapt_epochs", "batch", "models", "backbones", "seeds", "per_class", "nodes")


def synthetic_notice(records: dict[str, Row]) -> list[str]:
    synthetic = {name: record for name, record in records.items() if record["data"]["synthetic"]}
    first_paper = vars(Study()) | vars(Checks()) | {"images": 34_420}
    scaled = []
    for name, record in synthetic.items():
        ours = {"images": record["data"]["images"]} | record["settings"]
        paper = vars(Adaptation()) if name == "adda" else first_paper
        if "fits" in record:
            networks = [fit for fit in record["fits"] if not fit["baseline"]]
            ours |= {
                "models": sorted({fit["model"] for fit in networks}),
                "seeds": sorted({fit["seed"] for fit in networks}),
            }
        scaled += [
            f"{key.replace('_', ' ')} {_plain(ours[key])} (paper: {_plain(paper[key])})"
            for key in SCALED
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


def provenance_chapter(records: dict[str, Row]) -> Chapter:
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
