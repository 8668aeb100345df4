"""Seconds and peak memory of whole commands on N generated JPEGs: `python -m benchmarks.commands 300 3000`.

Each starts in a new process with an empty cache. `weather predict`, which runs each image once, is the yardstick.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import timed
from benchmarks.inputs import photograph, scratch
from weather import demo
from weather.runs import ranks

TRAINING_FRAMES = 200


def write_domains(count: int) -> Path:
    """`source/<class>/` and `target/<class>/`, with so many frames each."""
    root = scratch()

    def write(frame: demo.Frame) -> None:
        path = (root / frame.path).with_suffix(".jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        photograph(frame, 640, 360).save(path)

    with ranks.threads() as pool:
        list(pool.map(write, demo.domains(count)))
    return root


def run(module: str, *arguments: object) -> float:
    """The peak memory in GB, on Linux. Exit code 1 is a finding, such as a leak."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        printed = output.read()
    if os.waitstatus_to_exitcode(status) not in (0, 1) or "Traceback" in printed:
        raise SystemExit(printed[-2000:])
    return usage.ru_maxrss / 2**20


def trained_model() -> Path:
    out, source = scratch(), write_domains(TRAINING_FRAMES) / "source"
    run("run_internal", "--data", source, "--models", "resnet18", "--seeds", 42, "--epochs", 3, "--out", out)
    return out / "internal" / "models" / "resnet18-seed42.safetensors"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.commands", description=__doc__)
    parser.add_argument("frames", type=int, nargs="+")
    counts, model = parser.parse_args().frames, trained_model()
    print("| Command | Frames | Seconds | Peak GB |\n" + "|---" * 4 + "|")
    for count in counts:
        root = write_domains(count)
        source, target = root / "source", root / "target"
        commands = {
            "weather predict": ["weather", "predict", model, source],
            "weather split": ["weather", "split", source, "--out", scratch() / "split.csv"],
            "weather leaks": ["weather", "leaks", source, "--out", scratch()],
            "weather check": ["weather", "check", model, source, "--out", scratch()],
            "run_adda.py --checkpoint": ["run_adda", "--checkpoint", model, "--target", target, "--out", scratch()],
        }
        for name, command in commands.items():
            seconds, peak = timed(lambda command=command: run(*command))
            print(f"| `{name}` | {count:,} | {seconds:.0f} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    main()
