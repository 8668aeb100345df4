"""The processes of one job: a single one, or those that torchrun started.

Ranks exchange no tensors, so gloo serves on every device. They agree on what is left to do, each writes whole units
of work into the shared run folder, and they wait for one another.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from weather.errors import InputError, PeerFailed

T = TypeVar("T")

PATIENCE = timedelta(days=20)  # a rank may wait for a whole fit of another
HEARTBEAT_SECONDS = 0.5
SILENCE = timedelta(minutes=5)  # a machine counts as lost if it takes this long to join, or to send a heartbeat

logger = logging.getLogger(__name__)
_patient_group: Any = None  # the ranks again, for the waits that may outlast `SILENCE`


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


def cores() -> int:
    """This process's share of the machine's cores."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, available // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def threads() -> Iterator[ThreadPoolExecutor]:
    """A thread a core, which is enough since Pillow releases the GIL. Ctrl-C drops the work that is queued."""
    pool = ThreadPoolExecutor(cores())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def on_first(work: Callable[[], T]) -> T:
    """Run `work` on the first rank alone, and give every rank its result."""
    if world_size() == 1:
        return work()
    import torch.distributed as dist

    outcome: list[Any] = [False, None]
    try:
        if rank() == 0:
            outcome = [True, work()]
    finally:
        dist.broadcast_object_list(outcome, group=_patient_group)
    if not outcome[0]:
        raise PeerFailed
    return outcome[1]


def deal(units: list[T]) -> list[T]:
    """This rank's share of the units."""
    return units[rank() :: world_size()]


def gather(value: T) -> list[T]:
    """Wait for every rank, and collect a value from each."""
    if world_size() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_patient_group)
    return values


def wait() -> None:
    gather(None)


@contextmanager
def joined() -> Iterator[None]:
    """Join the other ranks, if there are any, and end this process promptly if one of them dies."""
    if world_size() == 1:
        yield
        return
    import torch
    import torch.distributed as dist

    global _patient_group
    if "MKL_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores())  # torchrun's OMP_NUM_THREADS would leave each rank one thread
    try:
        dist.init_process_group("gloo", timeout=SILENCE)
    except RuntimeError as error:
        raise InputError(f"Not every rank joined within {SILENCE}. See the other nodes' output. ({error})") from error
    finished = threading.Event()

    def beat() -> None:
        # torchrun stops the ranks of one machine only; those elsewhere would work on until they next had to wait.
        try:
            while True:
                all_finished = torch.tensor(int(finished.wait(HEARTBEAT_SECONDS)))
                dist.all_reduce(all_finished, dist.ReduceOp.MIN)
                if all_finished:
                    return
        except RuntimeError:
            logger.error("Rank %d stops: another rank has ended. Run the same command to go on.", rank())
            os._exit(1)

    watcher = threading.Thread(target=beat, daemon=True)
    watcher.start()
    _patient_group = dist.new_group(timeout=PATIENCE)  # only now, since it would wait that long for a rank that died
    yield
    finished.set()
    watcher.join()
    dist.destroy_process_group()
    _patient_group = None
