"""Timing on a machine whose speed drifts: processes take short turns, and their clocks stop in between."""

import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

SPAWN = multiprocessing.get_context("spawn")


class Contestant(NamedTuple):
    work: Callable[[], Any]  # it times itself, with time.perf_counter
    turn: float  # seconds. A slower one's should be longer, so that all of them span the same period.


def in_fresh_process(work: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(work).result()


def take_turns(contestants: dict[str, Contestant]) -> dict[str, tuple[Any, float]]:
    """What each one returned, and its peak memory in GiB."""
    waiting, results = {}, {}
    for name, (work, _) in contestants.items():
        paused, (ours, theirs) = SPAWN.RawValue("d"), SPAWN.Pipe()
        process = SPAWN.Process(target=_run, args=(work, paused, theirs))
        process.start()
        theirs.close()
        os.kill(process.pid, signal.SIGSTOP)
        waiting[name] = process, ours, paused, time.perf_counter()
    try:
        while waiting:
            for name, (process, pipe, paused, since) in list(waiting.items()):
                paused.value += time.perf_counter() - since
                os.kill(process.pid, signal.SIGCONT)
                if pipe.poll(contestants[name].turn):
                    results[name] = pipe.recv()
                    waiting.pop(name)[0].kill()
                else:
                    os.kill(process.pid, signal.SIGSTOP)
                    waiting[name] = process, pipe, paused, time.perf_counter()
    finally:
        for process, *_ in waiting.values():
            process.kill()
    return {name: results[name] for name in contestants}


def _run(work, paused, pipe) -> None:
    clock = time.perf_counter
    time.perf_counter = lambda: clock() - paused.value
    pipe.send((work(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20))
