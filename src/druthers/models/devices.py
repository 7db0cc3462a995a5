"""Where a model runs and at what precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from druthers.errors import InputError
from druthers.models.finding import is_out_of_memory
from druthers.ranks import processes

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() and processes() == 1 else "cpu")


def usual_precision() -> str:
    """bf16 where a GPU has it. Few processors do, and fp16 overflows in some models."""
    native = best_device().type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if native else "fp32"


@contextmanager
def out_of_memory_says(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise InputError(best_device().type, "out of memory", remedy) from None
        raise
