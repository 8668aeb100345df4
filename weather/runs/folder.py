"""The run folder: one owner at a time, work that is done once, and results that are never overwritten."""

import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from weather import __version__
from weather.errors import InputError
from weather.runs import ranks
from weather.runs.files import PARTIAL_SUFFIX, plain, read_json, write_json

Units = Mapping[Path, Callable[[Path], None]]  # the file that each unit of work ends by writing -> that work


def default_out(data: Path | None, size: int) -> Path:
    name = "demo" if data is None else data.stem if data.is_file() else data.resolve().name
    return Path("runs") / f"{name}-{size}"


@contextmanager
def open_run(out: Path, on_cuda: bool = False) -> Iterator[Path]:
    """Hold the folder for this job. The system drops the lock when the process ends, however it ends."""
    with ranks.joined(on_cuda), ExitStack() as held:

        def take() -> None:
            if out.exists() and not out.is_dir():
                raise InputError(f"--out {out} is a file, not a folder.")
            out.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(out / ".lock", timeout=0))
            except Timeout:
                raise InputError(f"Another process is using {out}. Wait for it, or choose another --out.") from None
            for leftover in out.rglob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()

        ranks.on_first(take)
        yield out


def claim(record: Path, facts: Mapping[str, Any]) -> None:
    """Tie a folder's work to the facts that it depends on, and refuse to go on under others, naming them.

    Facts that are new join the record. A folder that holds no work yet can be claimed afresh.
    """

    def check() -> None:
        before, now = read_json(record) if has_work(record) else {}, plain(facts)
        changes = [
            f"  {name}: was {_short(before[name])}, now {_short(now[name])}"
            for name in now
            if name in before and before[name] != now[name]
        ]
        if changes:
            raise InputError(
                "\n".join([f"{record.parent} holds work that was done under other conditions:", *changes])
                + "\nNothing was changed. Choose another --out, or delete that folder to start it again."
            )
        if before | now != before:
            write_json(record, before | now)

    ranks.on_first(check)


def has_work(record: Path) -> bool:
    return record.exists() and any(path.is_file() and path != record for path in record.parent.rglob("*"))


def _short(value: Any) -> str:
    return value[:12] if isinstance(value, str) and len(value) == 64 else str(value)


def complete(units: Units, description: str, unit: str) -> None:
    """Do the units whose files are missing, dealt out across the ranks, and wait until all are there."""
    paths = list(units)
    missing = ranks.on_first(lambda: [i for i, path in enumerate(paths) if not path.exists()])
    with ranks.progress(description, len(paths), unit, done=len(paths) - len(missing)) as bar:
        for i in ranks.deal(missing):
            units[paths[i]](paths[i])
            bar.update(min(ranks.world_size(), len(paths) - bar.n))
    ranks.gather(None)


def write_results(section: Path, record: Mapping[str, Any]) -> None:
    libraries = ("torch", "torchvision", "numpy", "pillow", "scikit-learn", "scipy")
    versions = {"weather": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in libraries}
    write_json(section / "results.json", {"versions": versions, **record})
