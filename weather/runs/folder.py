"""The run folder, which has one owner at a time."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path

from filelock import FileLock, Timeout

from weather import __version__
from weather.errors import InputError
from weather.runs import ranks, receipts

# How every page of ours begins, in every release.
PAGE_START = (
    b'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    b'<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>Weather audit: '
)


def default_out(data: Path | None, size: int) -> Path:
    if data is None:
        return Path("runs") / f"demo-{size}"
    name = data.stem if data.is_file() else data.resolve().name
    return Path("runs") / f"{name}-{size}"


@contextmanager
def open_run(out: Path, page: str | None = "report.html") -> Iterator[Path]:
    """Hold the folder for a job that ends by writing `page`. The system drops the lock however the process ends."""
    with ranks.joined(), ExitStack() as held:

        def take() -> None:
            if out.exists() and not out.is_dir():
                raise InputError(f"--out {out} is a file, not a folder.")
            if page:
                receipts.verify(out / page, PAGE_START)
            (out / receipts.RECEIPTS).mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(out / receipts.RECEIPTS / "lock", timeout=0))
            except Timeout:
                raise InputError(f"Another process is using {out}. Wait for it, or choose another --out.") from None

        ranks.on_first(take)
        yield out


def versions() -> dict[str, str]:
    libraries = ("torch", "torchvision", "numpy", "pillow", "scikit-learn", "scipy")
    installed = {name: metadata.version(name) for name in libraries}
    return {"weather": __version__, "python": platform.python_version(), **installed}
