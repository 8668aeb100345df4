"""Time two ways of doing one job in turns, and check that they agree."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

HEADER = "| Work | Peer | Ours, s | Peer, s | Ratio | Peak MB, ours / peer | Same answer |\n" + "|---" * 7 + "|"


@dataclass
class Row:
    name: str
    peer_name: str
    ours: Callable[[], Any]
    peer: Callable[[], Any]
    same: Callable[[Any, Any], bool]
    repeats: int = 3
    in_process: bool = True  # the memory of other processes is not measured


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def fastest(settings: Iterable[Any], trial: Callable[[Any], Any]) -> Any:
    """The setting under which a peer does a short trial soonest."""
    return min(settings, key=lambda setting: min(timed(lambda: trial(setting))[0] for _ in range(2)))


def with_peak(work: Callable[[], Any]) -> tuple[float, Any, float]:
    """Seconds, result, and by how many MB this process's resident memory rose at most. Linux alone reports that."""
    gc.collect()
    if not Path("/proc/self/clear_refs").exists():
        return *timed(work), float("nan")
    ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse, unseen, what earlier work freed
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak_megabytes()
    return *timed(work), _peak_megabytes() - before


def _peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(row: Row) -> tuple[str, bool]:
    """The row's line of the table, from each side's best time, and whether the answers agree."""
    runs = [(with_peak(row.ours), with_peak(row.peer)) for _ in range(row.repeats)]
    sides = list(zip(*runs, strict=True))
    ours, peer = (min(seconds for seconds, _, _ in side) for side in sides)
    peaks = " / ".join(f"{max(peak for _, _, peak in side):.0f}" for side in sides) if row.in_process else ""
    same = bool(row.same(runs[0][0][1], runs[0][1][1]))
    cells = [row.name, row.peer_name, f"{ours:.3g}", f"{peer:.3g}", f"{peer / ours:.2f}x", peaks]
    return f"| {' | '.join(cells)} | {'yes' if same else 'NO'} |", same
