"""Reading one part of a log into columns. Parts are independent, so processes can share them out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from druthers.errors import FileError, RowError
from druthers.keys import Names
from druthers.readers.columns import SAMPLE, SCORE, Table, joined
from druthers.readers.entries import read_entries
from druthers.readers.files.json_lines import Numbered
from druthers.readers.files.shards import Part, read_part
from druthers.readers.formats.registry import FormatDetector
from druthers.readers.options import ReadOptions
from druthers.readers.score_values import THUMB, read_score
from druthers.readers.values import at, list_fields
from druthers.records import Row, Sample, Score, SpanRef

BATCH = 128

type Tabulate = Callable[[list[Sample], Names], Table]  # stores the texts, and interns the task types


@dataclass
class Scanned:
    """Lines and samples are numbered within the part."""

    samples: Table = field(default_factory=lambda: np.zeros(0, SAMPLE))
    scores: Table = field(default_factory=lambda: np.zeros(0, SCORE))
    links: list[tuple[int, SpanRef]] = field(default_factory=list)
    side_scores: list[tuple[int, int, Score]] = field(default_factory=list)
    faults: list[tuple[int, int, RowError]] = field(default_factory=list)
    metrics: Names = field(default_factory=Names)  # name, judge and any fixed scale
    task_types: Names = field(default_factory=Names)
    found_fields: set[str] = field(default_factory=set)
    fields: str = ""  # of the first sample, to show a user who must name one
    lines: int = 0


def scan(source: Part | Iterable[Numbered], options: ReadOptions, tabulate: Tabulate) -> Scanned:
    found, formats = Scanned(), FormatDetector(options)
    rows = read_part(source, formats.decode) if isinstance(source, Part) else source
    tables, scores, done = [found.samples], [found.scores], 0
    batch: list[Sample] = []
    places: list[int] = []

    def flush() -> None:
        nonlocal done
        tables.append(table := tabulate(batch, found.task_types))
        table["line"], table["record"] = places[::2], places[1::2]
        scores.append(_scores(batch, done, options.score_names, found.metrics))
        found.links += [(row, sample.link) for row, sample in enumerate(batch, done) if sample.link]
        found.fields = found.fields or list_fields(_get_named_values(batch[0]))
        done += len(batch)
        batch.clear()
        places.clear()

    line = 0
    for line, record, entries in read_entries(rows, formats):
        if isinstance(entries, RowError):
            found.faults.append((line, record, entries.with_traceback(None)))
            if isinstance(entries, FileError):
                break
            continue
        for entry in entries:
            if type(entry) is Sample:
                batch.append(entry)
                places += line, record
            elif type(entry) is Score:
                found.side_scores.append((line, record, entry))
        if len(batch) >= BATCH:
            flush()
    if batch:
        flush()
    found.samples, found.scores = joined(tables), joined(scores)
    found.lines, found.found_fields = line, formats.found_fields
    return found


def _scores(batch: list[Sample], start: int, score_names: tuple[str, ...], metrics: Names) -> Table:
    rows: list[tuple[int, int, float, int]] = []
    for row, sample in enumerate(batch, start):
        for name, value in (_named(sample, score_names) if score_names else sample.scores).items():
            fixed = sample.scale if name in sample.scores else None
            if type(value) is float:
                rows.append((row, metrics[name, sample.judge, fixed], value, 0))
            elif value is not None:
                rows.append((row, metrics[name, sample.judge, fixed], *read_score(value)))
    return np.array(rows, SCORE)


def _named(sample: Sample, score_names: tuple[str, ...]) -> Row:
    values: dict[str, Any] = {name: at(sample.scores, name) for name in score_names}
    values = {name: at(sample.dimensions, name) if value is None else value for name, value in values.items()}
    return values | {THUMB: sample.scores[THUMB]} if THUMB in sample.scores else values


def _get_named_values(sample: Sample) -> Row:
    """What --score can name."""
    return {name: value for name, value in (sample.scores | sample.dimensions).items() if name != THUMB}
