"""`weather leaks`"""

import argparse

from msgspec import structs

from weather.data.leaks import find_leaks
from weather.data.listing import VIDEOS, printable
from weather.errors import InputError
from weather.records.leaks import LeakRow
from weather.report.leaks import crossing_pairs, summarise, write_leaks_page
from weather.runs import receipts
from weather.runs.folder import open_run
from weather.runs.formats import encode_csv

TABLE_START = b"group,size,crosses,set,path,label,"  # in every release
PAIRS_SHOWN = 20


def run(given: argparse.Namespace) -> None:
    with open_run(given.out, "leaks.html") as out:
        receipts.verify(out / "leaks.csv", TABLE_START)
        leaks = find_leaks(given.paths, out, given.skip_bad, given.grouping, given.radius)
        table = encode_csv([structs.asdict(row) for row in leaks.rows], LeakRow.__struct_fields__)
        receipts.write(out / "leaks.csv", table, known_start=TABLE_START)
        write_leaks_page(out / "leaks.html", leaks)
    print("\n".join(summarise(leaks)))
    pairs = crossing_pairs(leaks)
    for row in pairs[:PAIRS_SHOWN]:
        print(printable(f"  {row.match}: {row.path} and {row.matched_path}"))
    print(f"Every image: {out / 'leaks.csv'}\nSide by side: {out / 'leaks.html'}")
    if pairs:
        raise SystemExit(1)
    if VIDEOS in leaks.unchecked and not given.skip_bad:
        raise InputError("Videos cannot be compared. Extract their frames, or go on without them with --skip-bad.")
