"""Time each stage beside its peer, on a GPU if there is one, and print the table. Exits with 1 if answers differ."""

import argparse
import contextlib
import importlib
import io

from benchmarks.harness import HEADER, measure

SUITES = ("explaining", "forward", "predicting", "fitting", "adapting", "hashing", "colour", "decoding")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    print(HEADER)
    agreed = []
    for suite in parser.parse_args().only:
        for row in importlib.import_module(f"benchmarks.{suite}").rows():
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                line, same = measure(row)
            print(line, flush=True)
            agreed.append(same)
    raise SystemExit(not all(agreed))


if __name__ == "__main__":
    main()
