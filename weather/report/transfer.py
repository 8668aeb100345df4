"""The chapter on direct transfer."""

from weather.records.classify import TransferResults
from weather.report.blocks import Block, Chapter
from weather.report.data import describe_data, describe_omissions
from weather.report.scores import confusion_plots, describe_scores, macro_note, score_table
from weather.report.wording import listed


def transfer_chapter(results: TransferResults) -> Chapter:
    label_of = results.settings["label map"]
    assert isinstance(label_of, dict)
    pairs = [f"{name} as {label}" for name, label in label_of.items()]
    paragraphs = [
        f"The {results.model} is scored as it is, without adaptation. {describe_scores(results)}",
        describe_data(results.data),
        *describe_omissions(results.data),
        f"The label map reads {listed(pairs, 60)}. Predicting any other class counts as an error.",
    ]
    if results.left_out:
        unmapped = listed(f"{name} ({count:,})" for name, count in results.left_out.items())
        paragraphs.append(f"No class maps to {unmapped}.")
    table = score_table("transfer-scores", "Direct transfer", results, results.classes)
    blocks: list[Block] = [table, *confusion_plots(table.id, results, results.classes)]
    return Chapter(
        "transfer", "Transfer", paragraphs, blocks, [table, macro_note(results.macro_classes, results.classes)]
    )
