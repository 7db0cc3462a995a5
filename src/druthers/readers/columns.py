"""A log as columns of hashes, scores and offsets. The texts are stored apart."""

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from druthers.keys import Column, ranks
from druthers.records import DroppedRow, Location, Sample

Table = NDArray[Any]  # with named fields

SAMPLE = np.dtype(
    [
        *(
            (name, "u8") for name in ("prompt", "question", "answer", "ending", "task_type", "judge", "group")
        ),  # hashes
        *((name, "i8", 2) for name in ("prompt_text", "answer_text", "feedback_text")),  # offset and size
        ("score", "f8"),  # out of 10
        *((name, "i4") for name in ("file", "line", "record", "run", "round")),
        *((name, "i4") for name in ("context_turn_count", "target_turn_count")),  # of the assistant
        *((name, "u1") for name in ("drop_reason", "prompt_form", "answer_form")),
        *((name, "?") for name in ("passed", "corrects", "masked", "undecoded", "has_context")),
    ],
    align=True,
)
PROMPT_FIELDS = ("prompt", "question", "prompt_text", "prompt_form", "context_turn_count", "group")
SCORE = np.dtype([("sample", "i8"), ("metric", "u8"), ("value", "f8"), ("spelling", "u1")], align=True)

# `prompt_form` and `answer_form`: what a row needs in order to hold the text.
BLANK, TEXT, CHAT, DIALOGUE, TOOLS_OFFERED, TOOL_USE = range(6)
SCORE_UNITS = 10**9
DROP_REASONS = (
    None,
    "failed_run",
    "truncated",
    "judge_failure",
    "several_answers",
    "no_assertions",
    "no_reply",
)


_DROP_REASON_CODES = {reason: code for code, reason in enumerate(DROP_REASONS)}


def create_table(samples: list[Sample]) -> Table:
    """The columns that do not depend on the texts. `run` is 1 where a run begins, and `group` 0 for none."""
    table = np.zeros(len(samples), SAMPLE)
    for name in ("round", "passed", "corrects"):
        table[name] = get_attributes(samples, name)
    table["run"] = np.logical_not(get_attributes(samples, "continues"))
    table["drop_reason"] = list(map(_DROP_REASON_CODES.__getitem__, get_attributes(samples, "drop_reason")))
    if any(groups := get_attributes(samples, "group")):
        table["group"] = np.array(list(map(hash_group, groups)), np.uint64)
    return table


def get_attributes(samples: list[Sample], name: str) -> list[Any]:
    return list(map(attrgetter(name), samples))


def hash_group(group: str) -> int:
    return xxh3_64_intdigest(group.encode()) if group else 0


def joined(tables: list[Table]) -> Table:
    """As bytes, which NumPy copies many times faster than named fields."""
    return np.concatenate([table.view(np.uint8) for table in tables]).view(tables[0].dtype)


def forms_of(samples: Table) -> Column:
    forms: Column = np.maximum(samples["prompt_form"], samples["answer_form"])
    return forms


def sort_key(groups: Column, scores: Column) -> Column:
    """By group, then from the highest score down. Scores from 0 to 30 keep nine decimal places."""
    key: Column = (groups.astype(np.int64) << 35) + np.rint((30 - scores) * SCORE_UNITS).astype(np.int64)
    return key


def top(groups: Column, scores: Column, most: int = 1) -> Column:
    """The `most` rows of highest score in each group: by group, the best first, and the earlier of equals."""
    order = np.argsort(sort_key(groups, scores), kind="stable")
    return order[ranks(groups[order]) < most]


class Located(NamedTuple):
    """Samples, and the names of the files that they came from."""

    samples: Table
    files: list[str]

    def place(self, row: int) -> Location:
        sample = self.samples[row]
        return Location(self.files[sample["file"]], int(sample["line"]), int(sample["record"]))

    def places(self, rows: Column) -> list[Location]:
        columns = (self.samples[name][rows].tolist() for name in ("file", "line", "record"))
        return [Location(self.files[file], line, record) for file, line, record in zip(*columns, strict=True)]

    def drops(self, rows: Column, reason: str, details: list[str] | None = None) -> list[DroppedRow]:
        """The round is given only for runs that have several."""
        if not len(rows):
            return []
        runs = self.samples["run"]
        rounds = np.where(np.bincount(runs)[runs[rows]] > 1, self.samples["round"][rows], 0).tolist()
        described = zip(self.places(rows), rounds, details or [""] * len(rows), strict=True)
        return [
            DroppedRow(at.file, at.line, reason, at.record, number, detail)
            for at, number, detail in described
        ]
