"""`weather leaks`"""

import argparse

from weather.data.leaks import COLUMNS, find_leaks, fingerprints, summarise
from weather.report.leaks import write_contact_sheet
from weather.runs import receipts
from weather.runs.folder import open_run
from weather.runs.formats import encode_csv

TABLE_START = b"group,size,crosses,set,path,label,"  # in every release


def run(given: argparse.Namespace) -> None:
    with open_run(given.out, "leaks.html") as out:
        receipts.verify(out / "leaks.csv", TABLE_START)
        images = fingerprints(given.paths, given.skip_bad)
        rows = find_leaks(images, given.radius)
        summary = summarise(rows, len(images))
        receipts.write(out / "leaks.csv", encode_csv(rows, COLUMNS), known_start=TABLE_START)
        write_contact_sheet(out / "leaks.html", rows, summary)
    print(summary)
    crossing = [row for row in rows if row["crosses"]]
    for row in crossing[:20]:
        print(f"  group {row['group']}: {row['path']} ({row['match']})")
    print(f"Every image: {out / 'leaks.csv'}\nContact sheet: {out / 'leaks.html'}")
    if crossing:
        raise SystemExit(1)
