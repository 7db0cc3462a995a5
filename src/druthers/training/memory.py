"""A run's memory: its token budget, and its own peak.

The system's peak is the process's, which an earlier stage may have set.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

import psutil
import torch

from druthers.training.settings import MIN_TOKEN_BUDGET, Settings

SECONDS_BETWEEN_LOOKS = 0.02
SEQUENCES_PER_ROW, MEMORY_FRACTION = 3, 0.6


@contextmanager
def peak_megabytes(device: torch.device) -> Iterator[Callable[[], float]]:
    """Yield a function that gives the peak since entry."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # it holds on to what earlier stages have freed
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device) / 1e6
        return
    process, done, peak = psutil.Process(), Event(), 0

    def look() -> float:
        nonlocal peak
        used = torch.mps.driver_allocated_memory() if device.type == "mps" else process.memory_info().rss
        peak = max(peak, used)
        return peak / 1e6

    def watch() -> None:
        while not done.wait(SECONDS_BETWEEN_LOOKS):
            look()

    (watcher := Thread(target=watch, daemon=True)).start()
    try:
        yield look
    finally:
        done.set()
        watcher.join()


def choose_token_budget(skeleton: Any, settings: Settings, device: torch.device) -> int:
    """The default --token-budget: room for a few of the longest sequences, so that they share their prefixes.

    It depends on the device's total memory and not its free memory, so that a rerun lays out the same rows.
    """
    config, value_bytes = skeleton.config.get_text_config(), 4 if settings.precision == "fp32" else 2
    intermediate_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    layer_values = 3 * intermediate_size + 10 * config.hidden_size  # an upper bound on what a layer keeps
    if settings.checkpointing:
        token_bytes = value_bytes * (config.num_hidden_layers * config.hidden_size + 2 * layer_values)
    else:
        token_bytes = value_bytes * config.num_hidden_layers * layer_values
    weight_bytes = skeleton.num_parameters() * (settings.bits / 8 if settings.bits else value_bytes)
    is_cuda = device.type == "cuda"
    total_bytes = (
        torch.cuda.get_device_properties(device).total_memory if is_cuda else psutil.virtual_memory().total
    )
    affordable_tokens = int((MEMORY_FRACTION * total_bytes - weight_bytes) / token_bytes)
    return max(MIN_TOKEN_BUDGET, min(SEQUENCES_PER_ROW * (settings.max_length or 0), affordable_tokens))
