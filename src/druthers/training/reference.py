"""The reference model's log-probabilities: once for each response, and kept on disk for later runs."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from weakref import finalize

import torch
from torch import Tensor

from druthers.errors import InputError
from druthers.models.chat import Tokens
from druthers.records import digest

PROBE = Tokens(tuple(range(2, 18)), 1)


class Reference:
    """Rounding depends on a sequence's neighbours, so each is always computed in the row that first had it.

    That is also the policy's row at the time, which makes their first difference exactly zero. A resumed
    run gets the same numbers with the cache or without it.
    """

    def __init__(
        self, compute: Callable[[Sequence[Tokens]], list[Tensor]], version: object, file: Path | str
    ) -> None:
        self._compute = compute
        self._first_row: dict[Tokens, list[Tokens]] = {}
        self._known: dict[Tokens, Tensor] = {}
        # The probe's exact values tell apart any two weights, adapters, precisions or devices.
        self._model = digest([version, compute([PROBE])[0].tolist()])
        self._file, self._cache = file, sqlite3.connect(file, isolation_level=None, check_same_thread=False)
        self.close = finalize(self, self._cache.close)  # also if a run fails before it can call this
        self._sql("PRAGMA synchronous=OFF")
        self._sql("CREATE TABLE IF NOT EXISTS rows (key PRIMARY KEY, logprobs)")

    def expect(self, rows: Iterable[Sequence[Tokens]]) -> None:
        for row in rows:
            unseen = [sequence for sequence in row if sequence not in self._first_row]
            self._first_row |= dict.fromkeys(unseen, unseen)

    def of(self, rows: Sequence[Sequence[Tokens]]) -> dict[Tokens, Tensor]:
        self.expect(rows)
        wanted = [sequence for row in rows for sequence in row]
        for sequence in wanted:
            if sequence not in self._known:
                row = self._first_row[sequence]
                lengths = [each.target_count for each in row]
                self._known.update(zip(row, self._logprobs(row).split(lengths), strict=True))
        return {sequence: self._known[sequence] for sequence in wanted}

    def _logprobs(self, row: list[Tokens]) -> Tensor:
        key = digest([self._model, row])
        if saved := self._sql("SELECT logprobs FROM rows WHERE key = ?", key):
            return torch.frombuffer(bytearray(saved[0]), dtype=torch.float32)
        logprobs = torch.cat(self._compute(row)).cpu()
        self._sql("INSERT OR REPLACE INTO rows VALUES (?, ?)", key, logprobs.numpy().tobytes())
        return logprobs

    def _sql(self, statement: str, *values: object) -> Any:
        try:
            return self._cache.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            remedy = "Free some disk space or delete this cache, and run the command again"
            raise InputError(self._file, str(error), remedy) from None
