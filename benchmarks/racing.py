"""Timing whole Python processes side by side, start-up included.

Contestants take turns, and each keeps its fastest round. Memory is the peak of all its processes together.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

Command = list[object]


class Measure(NamedTuple):
    seconds: float
    megabytes: float


def start(command: Command) -> psutil.Popen:
    return psutil.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)


def seconds_of(command: Command) -> float:
    started = time.perf_counter()
    if start(command).wait():
        sys.exit(f"failed: {command}")
    return time.perf_counter() - started


def megabytes_of(command: Command) -> float:
    """In a run of its own, because watching slows it. A page that processes share counts once."""
    process, peak = start(command), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children()]))
        time.sleep(0.02)
    return peak / 1e6


def race(
    commands: dict[str, Command], rounds: int, before: Callable[[], object] = tuple
) -> dict[str, Measure]:
    """The order rotates, because a virtual machine is slow to hand out memory that has lain unused."""
    names, memory = list(commands), {}
    for name in names:
        before()
        memory[name] = megabytes_of(commands[name])
    times: dict[str, list[float]] = {name: [] for name in names}
    for n in range(rounds):
        for name in names[n % len(names) :] + names[: n % len(names)]:
            before()
            times[name].append(seconds_of(commands[name]))
    return {name: Measure(min(times[name]), memory[name]) for name in names}
