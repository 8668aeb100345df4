"""Kill a script at random moments, run it again, and compare its records with those of a clean run.

The test suite kills at one point. In full, for all four scripts: `python tests/survival.py --kills 10`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from conftest import ROOT, TINY, TINY_ADDA, TINY_AUDIT, records, write_tree

LOCK = ".weather/lock"
UNITS = ("cache/*/*", "*/models/*.safetensors", "*/scores/*", "xai/maps/*", "xai/cases/*", "adda/teachers/*")


def arguments(script, root):
    """A small job for the script, on images under `root`."""
    if not (root / "a").exists():
        write_tree(root / "a")
        write_tree(root / "b", seed=1)
    own = {
        "run_internal": ["--data", root, "--models", "resnet18", "--seeds", 1, 2],
        "run_holdout": ["--data", root, "--holdout", "b", "--seeds", 1, 2],
        "run_xai": ["--data", root, *TINY_AUDIT],
        "run_adda": ["--source", root / "a", "--target", root / "b", *TINY_ADDA, "--adapt-epochs", 2],
    }
    return [str(argument) for argument in [ROOT / f"{script}.py", *own[script], *TINY, "--epochs", 2]]


def start(command, out, launcher=(sys.executable,), **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*launcher, *command, "--out", str(out)], **pipes, **options)


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


def units(out):
    whole = (
        path for pattern in UNITS for path in out.glob(pattern) if path.suffix in (".npz", ".json", ".safetensors")
    )
    return {path: path.stat().st_mtime_ns for path in whole}


def epochs(output):
    return [line.partition(":")[0] for line in output.splitlines() if ", epoch " in line and "%|" not in line]


def wait_for(out, pattern, process):
    while not any(out.glob(pattern)) and process.poll() is None:
        time.sleep(0.01)


def clean_run(command, out):
    """The records of an undisturbed run, and the seconds from its taking the folder to its last record."""
    process = start(command, out)
    wait_for(out, LOCK, process)
    began = time.time()
    finish(process)
    return records(out), max(path.stat().st_mtime for path in out.glob("*/results.json")) - began


def kill_and_rerun(command, out, expected, after=LOCK, seconds=0):
    """The kill comes some seconds after a file of that pattern appears."""
    process = start(command, out)
    wait_for(out, after, process)
    time.sleep(seconds)
    process.kill()
    first, finished = process.communicate()[0], units(out)
    second = finish(start(command, out))
    found = records(out)
    assert [name for name in expected | found if expected.get(name) != found.get(name)] == []
    assert finished.items() <= units(out).items(), "finished work was done again"
    repeated = set(epochs(first)) & set(epochs(second))
    assert len(repeated) <= 1, repeated
    return {"killed": process.returncode != 0, "units kept": len(finished), "epochs repeated": len(repeated)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--scripts", nargs="+", default=["run_internal", "run_holdout", "run_xai", "run_adda"])
    options, rng = parser.parse_args(), random.Random(0)
    for script in options.scripts:
        with tempfile.TemporaryDirectory() as folder:
            command = arguments(script, Path(folder) / "data")
            expected, duration = clean_run(command, Path(folder) / "clean")
            for kill in range(options.kills):
                moment = rng.uniform(0, duration)
                outcome = kill_and_rerun(command, Path(folder) / str(kill), expected, seconds=moment)
                print(f"{script} at {moment:.1f} of {duration:.1f} s: same records", json.dumps(outcome), flush=True)
