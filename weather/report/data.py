"""The chapter on the data: the first paper's Table 1 and Figure 1."""

import numpy as np

from weather.report.blocks import (
    Block,
    Chapter,
    Gallery,
    Table,
    listed,
    picture,
    select,
)
from weather.runs.files import Arrays, Row


def describe_data(data: Row) -> list[str]:
    paragraphs = [
        f"The data set {data['name']}, read as {data['layout']}, has {data['images']:,} images in {data['groups']:,} "
        f"similarity groups, the largest of {data['largest_group']:,}. Exact duplicates: {data['exact_duplicates']:,}."
    ]
    for words, names in {
        "Left out, since identical pixels carry different labels": data["conflicting"],
        "Left out as unreadable": [f"{path} ({cause})" for path, cause in data["unreadable"].items()],
        "Passed over": [f"{count:,} {kind}" for kind, count in data["passed_over"].items()],
    }.items():
        paragraphs += [f"{words}: {listed(names)}."] * bool(names)
    return paragraphs


def data_chapter(sections: dict[str, Row], pictures: Arrays) -> Chapter:
    populations = Table(
        "table-1",
        "Table 1. Evaluation populations",
        "No similarity group crosses a split. split.csv gives each image's group, and its split or why it is in none.",
        ["Section", "Protocol", "Train", "Validation", "Test", "Left out", "Seeds"],
        [
            [name, record["protocol"], *(f"{count:,}" for _, count in counts[:3])]
            + [", ".join(f"{count:,} {reason}" for reason, count in counts[3:]) or "0"]
            + [", ".join(map(str, sorted({fit["seed"] for fit in select(record["fits"], baseline=False)})))]
            for name, record in sections.items()
            if (counts := list(record["populations"].items()))
        ],
        labels=2,
    )
    examples = list(zip(map(picture, pictures["examples"]), pictures["example_labels"].tolist(), strict=True))
    members = list(zip(map(picture, pictures["members"]), pictures["member_labels"].tolist(), strict=True))
    groups = [
        (f"{size:,} images", [members[i] for i in np.flatnonzero(pictures["member_rows"] == row)])
        for row, size in enumerate(pictures["group_sizes"])
    ]
    read_groups = "Each row is one group, kept in one split. Unrelated scenes in a row mean that the hash chained them."
    blocks: list[Block] = [
        populations,
        Gallery(
            "figure-1",
            "Figure 1. Training examples",
            "One image of each class, as the network sees it.",
            [("", examples)],
        ),
        Gallery(
            "groups", "The largest similarity groups", read_groups if groups else "No two images are alike.", groups
        ),
    ]
    described = dict.fromkeys(line for record in sections.values() for line in describe_data(record["data"]))
    return Chapter("data", "Data", list(described), blocks)
