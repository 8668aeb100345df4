"""`weather report`"""

import argparse

from weather.report.page import write_report


def run(given: argparse.Namespace) -> None:
    write_report(given.folder)
