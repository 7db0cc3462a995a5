"""Sharing a large job among the cores.

Only by forking, so other systems use one core. A spawned process would run the caller's script again, and
would need its own copy of the table.
"""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from threading import Thread
from typing import Any

SMALL_BYTES, MOST_PROCESSES = 2**24, 16


def processes_for(size: int) -> int:
    """For a job of this many bytes."""
    if size <= SMALL_BYTES or not hasattr(os, "fork") or multiprocessing.current_process().daemon:
        return 1
    return min(os.process_cpu_count() or 1, MOST_PROCESSES)


def shared_lock(processes: int) -> AbstractContextManager[Any]:
    return multiprocessing.get_context("fork").Lock() if processes > 1 else nullcontext()


def forked_map[Item, Made](
    work: Callable[[Item], Made], items: Sequence[Item], processes: int
) -> Iterator[Made]:
    """In order. `work` is inherited, not pickled, so it can hold open files and large arrays."""
    if min(processes, len(items)) < 2:
        yield from map(work, items)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (work,)) as pool:
        yield from pool.map(_run, items)


def write_in_order(
    make: Callable[[int], list[bytes]], count: int, files: Sequence[Any], processes: int
) -> None:
    """`make(n)` gives each file's n-th piece. A process writes what it made, when each file's turn comes."""
    processes = min(processes, count)
    if processes < 2:
        for n in range(count):
            for file, piece in zip(files, make(n), strict=True):
                file.write(piece)
        return
    context = multiprocessing.get_context("fork")
    turns = [[context.Semaphore(int(seat == 0)) for seat in range(processes)] for _ in files]
    failed = context.RawValue("b", False)

    def take_turns(seat: int) -> None:
        try:
            for n in range(seat, count, processes):
                for file, piece, seats in zip(files, make(n), turns, strict=True):
                    seats[seat].acquire()
                    if failed.value:
                        return
                    file.write(piece)
                    file.flush()
                    seats[(seat + 1) % processes].release()
        except BaseException:
            failed.value = True
            for turn in chain(*turns):
                turn.release()
            raise

    list(forked_map(take_turns, range(processes), processes))


_inherited: list[Callable[[Any], Any]] = []  # filled only in a worker


def _start(work: Callable[[Any], Any]) -> None:
    _inherited.append(work)
    gc.disable()  # the work makes no cycles, and a collection would copy every page shared with the parent
    # Once it has freed a block this large, glibc reuses smaller ones and stops mapping each afresh.
    bytes(2**24)
    Thread(target=_end_with_parent, daemon=True).start()


def _run(item: Any) -> Any:
    return _inherited[0](item)


def _end_with_parent() -> None:
    """A killed command would otherwise leave its workers waiting for ever, and holding the spool."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
