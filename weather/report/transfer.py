"""The chapter on direct transfer."""

from weather.report.blocks import (
    Chapter,
    Table,
    listed,
)
from weather.report.classification import scored_blocks
from weather.report.data import describe_data
from weather.runs.files import Row


def transfer_chapter(record: Row) -> Chapter:
    pairs = [f"{model} as {label}" for model, label in record["settings"]["label map"].items()]
    left_out = listed(f"{name} ({count:,})" for name, count in record["left_out"].items())
    paragraphs = [
        f"The {record['model']} is scored as it is: neither adapted to these images nor trained on them.",
        *describe_data(record["data"]),
        f"The label map reads {listed(pairs, 60)}. Predicting any other class counts as an error.",
        left_out and f"Left out, since no class maps to them: {left_out}.",
    ]
    blocks = scored_blocks("transfer-scores", "Direct transfer", record, record["classes"])
    return Chapter("transfer", "Transfer", paragraphs, blocks, [block for block in blocks if isinstance(block, Table)])
