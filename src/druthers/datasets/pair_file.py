"""Anyone's preference file as columns, for `inspect`."""

import re
from collections.abc import Iterator
from functools import lru_cache
from math import nan
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from druthers.datasets.analysis import PairColumns
from druthers.datasets.identity import answer_bytes, answer_length, prompt_key, question_key
from druthers.datasets.secrets import may_hold_secret, redact_message
from druthers.errors import FileError, InputError, RowError
from druthers.keys import Names
from druthers.readers.columns import Located
from druthers.readers.preferences import read_pairs, score_gap
from druthers.readers.source import IN_MEMORY, Rows
from druthers.records import Location, Prompt, Response, as_messages, get_response_messages

PAIR_ROW = np.dtype(
    [
        *((name, "i4") for name in ("file", "line", "record")),
        *(
            (name, "u8")
            for name in ("split", "source", "task_type", "prompt", "question", "chosen", "rejected")
        ),
        *((name, "i4") for name in ("chosen_length", "rejected_length")),
        ("gap", "f8"),
        ("secret", "?"),
    ]
)
NO_TEXT = xxh3_64_intdigest(b"")
HELD_OUT = re.compile(r"(?<![a-z])(validation|valid|val|dev|eval|test)(?![a-z])")


class PairFile(NamedTuple):
    located: Located
    labels: Names
    unreadable: list[tuple[Location, RowError]]

    def columns(self) -> PairColumns:
        return PairColumns(*(self.located.samples[name] for name in PairColumns._fields))


def read_pair_file(rows: Rows) -> PairFile:
    files = {name: n for n, name in enumerate([*map(str, rows.files), IN_MEMORY])}
    splits = {name: _split_of(PurePath(name)) for name in files}
    labels, unreadable = Names(), list[tuple[Location, RowError]]()

    def described() -> Iterator[tuple[object, ...]]:
        for place, pair in read_pairs(rows.with_faults()):
            if isinstance(pair, FileError):
                raise pair.at(place)
            if isinstance(pair, RowError):
                unreadable.append((place, pair.with_traceback(None)))
                continue
            row, (prompt, question, secret) = pair.row, _prompt_facts(pair.chosen.prompt)
            chosen, rejected = _answer_facts(pair.chosen.response), _answer_facts(pair.rejected.response)
            secret = secret or _prompt_facts(pair.rejected.prompt)[2]
            split = _split_of(PurePath(str(row["split"]))) if row.get("split") else splits[place.file]
            kinds = (
                split,
                row.get("source") or "unknown",
                row.get("task_type") or row.get("category") or "unknown",
            )
            yield (
                *(files[place.file], place.line, place.record),
                *(labels[str(kind)] for kind in kinds),
                *(prompt, question, chosen[0], rejected[0], chosen[1], rejected[1]),
                *(nan if (gap := score_gap(row)) is None else gap, secret or chosen[2] or rejected[2]),
            )

    table = np.fromiter(described(), PAIR_ROW)
    if not len(table):
        for place, fault in unreadable:
            raise fault.at(place)
        raise InputError(rows.name, "there are no pairs", "Give rows of prompt, chosen and rejected")
    return PairFile(Located(table, list(files)), labels, unreadable)


def _split_of(path: PurePath) -> str:
    named = HELD_OUT.search(path.name.lower()) or HELD_OUT.fullmatch(path.parent.name.lower())
    return (
        "train"
        if not named or "train" in path.name.lower()
        else "test"
        if named[1] == "test"
        else "validation"
    )


# A prompt's pairs are usually together, and share their texts.
@lru_cache(maxsize=64)
def _prompt_facts(prompt: Prompt) -> tuple[int, int, bool]:
    secret = any(redact_message(message) != message for message in as_messages(prompt))
    return prompt_key(prompt), question_key(prompt), secret


@lru_cache(maxsize=64)
def _answer_facts(answer: Response) -> tuple[int, int, bool]:
    data = answer_bytes(answer)
    secret = bool(may_hold_secret(data)) and any(
        redact_message(turn) != turn for turn in get_response_messages(answer)
    )
    return xxh3_64_intdigest(data), answer_length(answer), secret
