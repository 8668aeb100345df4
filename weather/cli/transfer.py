"""`weather transfer`"""

import argparse

from weather.classify.transfer import read_label_map, transfer
from weather.cli.inputs import named_model
from weather.data.collection import prepare
from weather.data.sources import list_labelled
from weather.report.page import write_report
from weather.runs.folder import default_out, open_run


def run(given: argparse.Namespace) -> None:
    model, listing = named_model(given.model, given), list_labelled(given.data)
    label_of = read_label_map(given.label_map, model.classes, listing.class_order())
    size, resize = model.cached_as
    with open_run(given.out or default_out(given.data, size)) as out:
        data = prepare(listing, out, size, resize, given.skip_bad, given.grouping)
        transfer(out / "transfer", model, data, label_of)
        write_report(out, "transfer")
