"""Answers as a rater sees them, the file that keeps their labels, and sheets for labelling elsewhere."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from druthers.errors import InputError
from druthers.evaluation.answers import known
from druthers.evaluation.columns import LABEL_BATCH, read_labels
from druthers.files import OutputFile, write_jsonl
from druthers.readers.options import ReadOptions
from druthers.readers.sample_rows import get_response_key, make_missing_field_error
from druthers.readers.schema import Schema
from druthers.readers.source import Rows
from druthers.records import Location, Row, Sample, as_transcript, digest

SHEET_SUFFIXES = (".csv", ".jsonl")
FORMULA_OPENINGS = ("=", "+", "-", "@", "\t", "\r", "＝", "＋", "－", "＠")


class Item(NamedTuple):
    """A sample as a rater sees it, with the key under which its label is stored."""

    policy: str
    prompt_id: str
    response_key: str
    response: str  # as transcripts, which show a tool call alike from any backend
    prompt: str

    @property
    def id(self) -> str:
        """It hides the policy, and its letter keeps a spreadsheet from reading it as a number."""
        return "a" + digest([self.policy, self.prompt_id, self.response_key])


def make_item(sample: Sample, policy: str) -> Item:
    for name, is_present in (("response", sample.has_response), ("prompt", sample.prompt)):
        if not is_present:
            hint = "Give the rows with their texts, for the rater to read"
            raise make_missing_field_error(sample.fields, sample.location, name, hint)
    transcripts = as_transcript(sample.response), as_transcript(sample.prompt)
    return Item(policy, sample.prompt_id, get_response_key(sample), *transcripts)


def share_prompt(items: list[Item]) -> list[Item]:
    """Items under the paragraphs that their prompts share. The rest of each prompt precedes its response."""
    paragraphs = [item.prompt.split("\n\n") for item in items]
    shared = commonprefix(paragraphs)
    return [
        item._replace(prompt="\n\n".join(shared), response="\n\n".join([*own[len(shared) :], item.response]))
        for item, own in zip(items, paragraphs, strict=True)
    ]


class Labels(Protocol):
    path: Path
    given: dict[str, float]  # in this batch, by id

    def save(self, labels: Mapping[Item, float]) -> None: ...


class LabelFile:
    """Rows that `evaluate` joins to their answers. Each save replaces the file whole."""

    def __init__(self, path: Path, inputs: Iterable[Path], names: Mapping[str, str]) -> None:
        self.path, self._output = path, OutputFile(path, inputs)
        self._names = [
            names.get(role) or role for role in ("policy", "prompt_id", "response", "oracle_label")
        ]
        self._batch = 1 + max((row.get(LABEL_BATCH) or 0 for row in self._rows()), default=0)
        self.given: dict[str, float] = {}

    def save(self, labels: Mapping[Item, float]) -> None:
        """A second label on an answer replaces the first. The file is read afresh, so others' rows stay."""
        rows = {self._key(row, n): row for n, row in enumerate(self._rows())}
        for item, label in labels.items():
            row: Row = dict(
                zip(self._names, (item.policy, item.prompt_id, item.response_key, label), strict=True)
            )
            row[LABEL_BATCH] = self._batch
            rows[self._key(row, len(rows))] = row
        with self._output.staged() as scratch:
            write_jsonl(scratch, rows.values())
        self.given |= {item.id: label for item, label in labels.items()}

    def _rows(self) -> list[Row]:
        return [row for _, row in Rows(self.path)] if self.path.exists() else []

    def _key(self, row: Row, position: int) -> Any:
        return tuple(row.get(name) for name in self._names[:3]) if LABEL_BATCH in row else position


def write_sheet(path: Path, items: Sequence[Item]) -> None:
    """With no policy and no judge score, so that the rater is blind."""
    rows = [
        {"answer_id": i.id, "prompt": i.prompt, "response": i.response, "oracle_label": None} for i in items
    ]
    with OutputFile(path).staged() as scratch:
        if path.suffix.lower() == ".jsonl":
            write_jsonl(scratch, rows)
            return
        with scratch.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([list(rows[0]), *(map(_as_cell, row.values()) for row in rows)])


def read_sheet(sheet: Rows) -> dict[str, tuple[Location, float | None]]:
    """The label beside each answer's id."""
    found: dict[str, tuple[Location, float | None]] = {}
    for place, row in sheet:
        schema = Schema(list(row), ReadOptions())
        (answer_id,) = schema.get_column([row], "answer_id") or [None]
        given = schema.get_column([row], "oracle_label")
        if answer_id is None or given is None:
            name = "answer_id" if answer_id is None else "oracle_label"
            raise make_missing_field_error(
                row, place, name, "Keep the columns that --export wrote, and add no rows"
            )
        labels, answer_id = read_labels(given, place.file, [place.line]), str(answer_id).strip().lower()
        label = float(labels[0]) if known(labels)[0] else None
        earlier_place, earlier = found.get(answer_id, (place, None))
        if None not in (label, earlier) and label != earlier:
            raise InputError(place, f"this answer has another label at {earlier_place}", "Keep one of them")
        found[answer_id] = place, earlier if label is None else label
    return found


def _as_cell(text: str | None) -> str | None:
    """A leading apostrophe keeps a spreadsheet from running a text as a formula."""
    return f"'{text}" if text and text.lstrip(" \n").startswith(FORMULA_OPENINGS) else text
