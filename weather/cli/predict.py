"""`weather predict`"""

import argparse
import sys

from weather.classifier import Classifier
from weather.cli.inputs import image_files, named_model
from weather.cli.process import reserve_standard_output
from weather.runs.formats import print_csv


def run(given: argparse.Namespace) -> None:
    reserve_standard_output()
    files = image_files(given.images)
    predictions = Classifier(named_model(given.model, given)).predict(files, given.skip_bad)
    columns = ["path", "predicted", "probability"]
    if predictions[0].weather is not None:
        columns += ["weather", "time"]
    print_csv(sys.stdout, (vars(p) | {"probability": round(p.probability, 6)} for p in predictions), columns)
