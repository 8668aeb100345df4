"""How every command sets up its process, and ends with a message rather than a traceback."""

import atexit
import ctypes
import errno
import gc
import io
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weather.errors import InputError, PeerFailed

STOPPED = "\nStopped. Run the same command again to go on from where it was."
OUT_OF_MEMORY = (
    "Error: out of memory. Give a smaller --batch where a model trains, or a smaller --size, or another --device."
)
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


class _Terminal(logging.Handler):
    """Writes around progress bars. Warnings go to standard error, and so does all else if that holds a table."""

    def __init__(self) -> None:
        super().__init__()
        self.output_is_data = False

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        from weather.runs import ranks

        if ranks.rank() == 0 or record.levelno >= logging.ERROR:
            stream = sys.stderr if self.output_is_data or record.levelno >= logging.WARNING else sys.stdout
            tqdm.write(record.getMessage(), stream)
            stream.flush()


_terminal = _Terminal()


def reserve_standard_output() -> None:
    """For a command whose output another program reads."""
    _terminal.output_is_data = True


@contextmanager
def interruptible() -> Iterator[None]:
    """Exit with 130 and one line on Ctrl-C. A script's imports need this too, since loading torch takes seconds."""
    try:
        yield
    except KeyboardInterrupt:
        print(STOPPED, file=sys.stderr)
        raise SystemExit(130) from None


@contextmanager
def as_command() -> Iterator[None]:
    """Exit with 2 and one message on bad input, a failing disk or a lack of memory."""
    _configure()
    logger = logging.getLogger("weather")
    logger.addHandler(_terminal)
    logger.setLevel(logging.INFO)
    try:
        with interruptible():
            yield
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except PeerFailed:
        raise SystemExit(2) from None
    except (InputError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _is_out_of_memory(error):
            raise
        print(_message(error), file=sys.stderr)
        raise SystemExit(2) from None
    finally:
        logger.removeHandler(_terminal)
        logger.setLevel(logging.NOTSET)
        _terminal.output_is_data = False


def _configure() -> None:
    # Huge pages make training an eighth quicker on Linux. torch reads this at its first allocation.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Or glibc hands each batch's memory back to the system, and the next batch takes a page fault for every page.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    # Collecting among torch's million objects takes a second of starting and ending.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # the decoder refuses those with its own message
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # names and CSV, whatever the locale


def _is_out_of_memory(error: Exception) -> bool:
    """Of torch's allocators, only CUDA's raises a type of its own."""
    words = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "could not create a primitive")
    return isinstance(error, MemoryError) or any(word in str(error).lower() for word in words)


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"Error: the disk is full ({error}). Finished work is kept: free some space and run this again."
    if not isinstance(error, InputError) and _is_out_of_memory(error):
        return f"{OUT_OF_MEMORY} ({type(error).__name__}: {error})".splitlines()[0]
    return f"Error: {error}"
