"""A scratch file for a log's texts, which holds each as the JSON that the datasets will need."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import repeat
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from msgspec import Raw

from druthers.keys import Column


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.lock: AbstractContextManager[Any] = nullcontext()  # a real one while processes share the file

    def add(self, texts: Sequence[bytes]) -> Column:
        """The offset and size of each."""
        sizes, unwritten = np.fromiter(map(len, texts), np.int64, len(texts)), memoryview(b"".join(texts))
        with self.lock:
            start = self._file.seek(0, 2)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        return np.column_stack([start + np.cumsum(sizes) - sizes, sizes])

    def read(self, spans: Column) -> list[Raw]:
        offsets, sizes = spans[:, 0].tolist(), spans[:, 1].tolist()
        if hasattr(os, "pread"):  # which leaves alone the position that forked processes share
            return list(map(Raw, map(os.pread, repeat(self._file.fileno()), sizes, offsets)))
        return [
            Raw(self._file.read(size)) for _, size in zip(map(self._file.seek, offsets), sizes, strict=True)
        ]


@contextmanager
def temporary_spool() -> Iterator[Spool]:
    """The file has no name, so even a killed build leaves none of the log behind."""
    with TemporaryFile(buffering=0) as file:
        yield Spool(file)
