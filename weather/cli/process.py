"""How every command starts, and ends with a message rather than a traceback."""

import atexit
import errno
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType

from weather.errors import InputError, PeerFailed

STOPPED = "\nStopped. Run the same command again to go on from where it was."


def _report_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if issubclass(kind, KeyboardInterrupt):
        print(STOPPED, file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)


sys.excepthook = _report_uncaught  # on import, since a script spends seconds loading torch before its `main` starts


@contextmanager
def as_command() -> Iterator[None]:
    """Exit with 2 and one message on bad input or a failing disk, and with 130 on Ctrl-C."""
    # Huge pages make training an eighth quicker on Linux. torch reads this at its first allocation.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Collecting among torch's million objects takes a second of starting and ending.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # names and CSV, whatever the locale
    try:
        yield
        sys.stdout.flush()
        return
    except KeyboardInterrupt:
        status, message = 130, STOPPED
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status, message = 141, ""
    except PeerFailed:
        status, message = 2, ""
    except InputError as error:
        status, message = 2, f"Error: {error}"
    except OSError as error:
        status, message = 2, f"Error: {error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"Error: the disk is full ({error}). Finished work is kept: free some space and run this again."
    if message:
        print(message, file=sys.stderr)
    raise SystemExit(status)
