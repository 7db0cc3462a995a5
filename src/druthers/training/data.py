"""Which files a loss trains on, and what they hold."""

import os
from collections import Counter
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from druthers.errors import InputError
from druthers.readers.demonstrations import Target, read_demonstrations
from druthers.readers.preferences import is_pair, read_groups
from druthers.readers.source import Rows, Source
from druthers.records import Group

TARGETS: dict[str, Target] = {"sft": "imitation", "kto": "label", "reward": "score"}


class Data(NamedTuple):
    name: str
    files: list[Path]
    items: list[Group]
    dropped: Counter[str]


def read_data(source: Source, loss: str) -> Data:
    """Pairs, except for SFT and KTO. A reward model takes pairs or scored responses."""
    rows = Rows(source, lambda folder: _built(folder, loss))
    found = rows.with_faults()
    opening = list(islice(found, 1))
    paired = loss not in TARGETS or (loss == "reward" and any(is_pair(row) for _, row in opening))
    entries = chain(opening, found)
    items, dropped = read_groups(entries) if paired else read_demonstrations(entries, TARGETS[loss])
    return Data(rows.name, rows.files, items, dropped)


def validation_of(data: Source, loss: str) -> list[Path]:
    """The file of the same name under a built folder's `validation/`."""
    if not isinstance(data, str | os.PathLike):
        return []
    file = _built(Path(data), loss)[0] if Path(data).is_dir() else Path(data)
    return [held for held in [file.parent / "validation" / file.name] if held.is_file()]


def no_usable_row(data: Data, loss: str) -> InputError:
    remedy = (
        "Use --loss kto or --loss sft, or make pairs with `druthers sample -n 4` and `judge`"
        if loss not in TARGETS
        else "Give rows with a prompt and a response that is not empty"
    )
    if "over_max_length" in data.dropped:
        remedy = "Raise --max-length, or use a model with a longer context"
    return InputError(
        data.name, f"no usable pair or row ({by_reason(data.dropped) or 'there are no rows'})", remedy
    )


def by_reason(dropped: Counter[str]) -> str:
    return ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in dropped.items())


def _built(folder: Path, loss: str) -> list[Path]:
    stem = loss if loss in ("sft", "kto") else "dpo"
    if files := [file for suffix in (".jsonl", ".parquet") if (file := folder / (stem + suffix)).exists()]:
        return files[:1]
    raise InputError(
        folder, f"no {stem}.jsonl here", "Give a folder from `druthers build`, or the file itself"
    )
