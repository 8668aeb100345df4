"""The chapter on the data: the first paper's Table 1 and Figure 1."""

from collections.abc import Mapping

import numpy as np

from weather.records.classify import ClassifyResults
from weather.records.common import DataPictures, DataSummary
from weather.report.blocks import Block, Chapter, Gallery, Table, picture
from weather.report.wording import counted, listed


def describe_data(data: DataSummary) -> str:
    return (
        f"The data set {data.name}, read as {data.layout}, has {data.images:,} images in {data.groups:,} similarity "
        f"groups (--grouping {data.grouping}), the largest of {data.largest_group:,}. "
        f"Exact duplicates: {data.exact_duplicates:,}."
    )


def describe_omissions(data: DataSummary) -> list[str]:
    paragraphs = []
    if data.conflicting:
        paragraphs.append(f"Left out, since identical pixels carry different labels: {listed(data.conflicting)}.")
    if data.unreadable:
        causes = listed(f"{path} ({cause})" for path, cause in data.unreadable.items())
        paragraphs.append(f"Left out as unreadable: {causes}.")
    if data.passed_over:
        paragraphs.append(f"Passed over: {counted(data.passed_over)}.")
    return paragraphs


def data_chapter(sections: Mapping[str, ClassifyResults], pictures: DataPictures) -> Chapter:
    examples = list(zip(map(picture, pictures.examples), pictures.example_labels.tolist(), strict=True))
    members = list(zip(map(picture, pictures.members), pictures.member_labels.tolist(), strict=True))
    groups = [
        (f"{size:,} images", [members[i] for i in np.flatnonzero(pictures.member_rows == row)])
        for row, size in enumerate(pictures.group_sizes)
    ]
    on_examples = "One image of each class, as the network sees it."
    on_groups = "Each row is one group, kept in one split. It holds copies of one picture, or a stretch of one drive."
    blocks: list[Block] = [
        _populations(sections),
        Gallery("figure-1", "Figure 1. Training examples", on_examples, [("", examples)]),
        Gallery("groups", "The largest similarity groups", on_groups if groups else "No two images are alike.", groups),
    ]
    paragraphs = []
    for results in sections.values():
        paragraphs += [describe_data(results.data), *describe_omissions(results.data)]
    return Chapter("data", "Data", list(dict.fromkeys(paragraphs)), blocks)


def _populations(sections: Mapping[str, ClassifyResults]) -> Table:
    rows = []
    for name, results in sections.items():
        counts = dict(results.populations)
        sizes = [f"{counts.pop(split):,}" for split in ("train", "val", "test")]
        seeds = sorted({fit.seed for fit in results.fits if not fit.baseline})
        rows.append([name, results.protocol, *sizes, counted(counts) or "0", ", ".join(map(str, seeds))])
    return Table(
        "table-1",
        "Table 1. Evaluation populations",
        "No similarity group crosses a split. split.csv gives each image's group, and its split or why it is in none.",
        ["Section", "Protocol", "Train", "Validation", "Test", "Left out", "Seeds"],
        rows,
        labels=2,
    )
