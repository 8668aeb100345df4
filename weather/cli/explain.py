"""`weather explain`"""

import argparse
import csv
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from weather.classifier import Classifier
from weather.cli.inputs import image_files, named_model
from weather.cli.options import config_from
from weather.config import AuditConfig
from weather.records.explain import Explanation
from weather.report.explained import completeness, explanation_png
from weather.runs import receipts
from weather.runs.files import digest
from weather.runs.folder import open_run
from weather.runs.formats import CsvRow, encode_arrays, encode_csv, unguard
from weather.runs.progress import progress

TABLE_START = b"path,predicted,probability,ig-black-nodes,ig-mean-nodes,"  # in every release
STEM_BYTES = 100

logger = logging.getLogger(__name__)


def run(given: argparse.Namespace) -> None:
    nodes, files = config_from(AuditConfig(), given).nodes, image_files(given.images)
    classifier = Classifier(named_model(given.model, given))
    # A quick pass first, so that unreadable files are named before the long work.
    readable = [Path(prediction.path) for prediction in classifier.predict(files, given.skip_bad)]
    with open_run(given.out, page=None) as out, progress("Explaining", len(readable), "image") as bar:
        table = out / "explanations.csv"
        rows = _earlier_rows(table)
        try:
            for file in readable:
                explanation = classifier.explain(file, nodes)
                picture = out / _picture_name(file, explanation, nodes)
                rows[picture.name] = _save(picture, explanation)
                logger.info(
                    "%s: %s. %s. %s", file, explanation.prediction.predicted, completeness(explanation), picture
                )
                bar.update()
        finally:
            if rows:
                receipts.write(table, encode_csv(list(rows.values())), known_start=TABLE_START)


def _earlier_rows(table: Path) -> dict[str, CsvRow]:
    """By picture, for those that are still there."""
    receipts.verify(table, TABLE_START)
    if not table.exists():
        return {}
    with table.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        rows = [{column: unguard(cell) for column, cell in row.items()} for row in csv.DictReader(file)]
    return {row["picture"]: row for row in rows if table.with_name(row["picture"]).exists()}


def _picture_name(file: Path, explanation: Explanation, nodes: Sequence[int]) -> str:
    """Images of one name, or one image under two models, must not overwrite each other."""
    stem = os.fsencode(file.stem)[:STEM_BYTES].decode(errors="ignore")
    return f"{stem}-{digest([str(file.resolve()), explanation.prediction.probabilities, nodes])[:8]}.png"


def _save(picture: Path, explanation: Explanation) -> CsvRow:
    """Write the raw arrays and the picture, and return the row that describes them."""
    prediction = explanation.prediction
    row: dict[str, object] = {"path": prediction.path, "predicted": prediction.predicted}
    row["probability"] = round(prediction.probability, 6)
    row |= {f"{method}-nodes": count for method, count in explanation.nodes.items()}
    row |= {f"{method}-residual": residual for method, residual in explanation.residual.items()}
    row |= {f"{method}-converged": converged for method, converged in explanation.converged.items()}
    receipts.write(picture.with_suffix(".npz"), encode_arrays({**explanation.maps, "rgb": explanation.rgb, **row}))
    receipts.write(picture, explanation_png(explanation))
    return row | {"picture": picture.name}
