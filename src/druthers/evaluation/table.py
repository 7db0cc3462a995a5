"""Every row of an evaluation's sources, as one table that knows where each came from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Literal

import numpy as np

from druthers.errors import InputError, RowError
from druthers.evaluation.answers import Mask
from druthers.evaluation.columns import LABEL_BATCH, ColumnOptions, Columns, read_columns
from druthers.evaluation.results import Skipped
from druthers.keys import Column, Names
from druthers.processes import forked_map, processes_for
from druthers.readers.files.shards import Part, parts_of, read_part
from druthers.readers.options import LOGGER, TARGETS, ReadOptions
from druthers.readers.samples import (
    SampleBatch,
    iter_shard_batches,
    needs_join,
    read_joined_batches,
    report_file_errors,
)
from druthers.readers.schema import require_mapped_fields
from druthers.readers.source import IN_MEMORY, Rows, Source, jsonl_files
from druthers.records import Location

PART_BYTES, SHOWN_PLACES = 2**22, 5

type Shard = tuple[str, int, Columns]  # with its file, and the number of that file's lines before it


@dataclass
class Table:
    columns: dict[str, Column]
    files: list[str]
    fields: list[str]  # of each file's first row
    names: dict[int, str]
    unscored_fields: str = ""  # of the first row with neither a judge score nor a label

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def place(self, row: int | np.integer) -> Location:
        return Location(self.files[self["file"][row]], int(self["line"][row]))

    def skipped(
        self, rows: Mask, reason: Literal["placeholder", "unmatched_label", "no_logprob"], detail: str
    ) -> list[Skipped]:
        first = [str(self.place(row)) for row in np.flatnonzero(rows)[:SHOWN_PLACES]]
        return [Skipped(reason, int(rows.sum()), first, detail)] if first else []


def labels_beside(path: Path) -> Path:
    """Where `druthers label` keeps the labels of a file or folder."""
    return path / "labels.jsonl" if path.is_dir() else path.with_name(f"{path.stem}.labels.jsonl")


def answer_rows(source: Source) -> Rows:
    """With the labels beside each file, and with a folder's answers wherever CJE looks for them."""
    rows = Rows(source, _answer_files)
    given = {file.resolve() for file in rows.files}
    beside = {file.resolve(): file for file in map(labels_beside, rows.named) if file.is_file()}
    rows.files += [file for resolved, file in beside.items() if resolved not in given]
    return rows


def read_table(fresh: Rows, logged: Rows, options: ReadOptions, by: Sequence[str] = ()) -> Table:
    """Rows stay in the order that `iter_batches` gives them, the logged ones first."""
    logged_shards = _read_shards(logged, ColumnOptions(options, by, logged=True))
    fresh_shards = _read_shards(fresh, ColumnOptions(options, by))
    return _merge_shards([(logged, logged_shards), (fresh, fresh_shards)], options, by)


def tabulate_batches(batches: Iterable[SampleBatch], rows: Rows, options: ReadOptions) -> Table:
    """The table of `rows`, which have been read as `batches`."""
    return _merge_shards(
        [(Rows(()), ()), (rows, _convert_batches(batches, ColumnOptions(options)))], options, ()
    )


def _merge_shards(
    sources: list[tuple[Rows, Iterable[Shard]]], options: ReadOptions, by: Sequence[str]
) -> Table:
    """`sources` are the logged rows and then the fresh ones."""
    table, batches, found, codes = Table({}, [], [], {}), list[dict[str, Column]](), set[str](), Names()
    for (rows, shards), is_logged in zip(sources, (True, False), strict=True):
        earlier_count = len(batches)
        for file, line_offset, shard in shards:
            if not line_offset:
                table.files.append(file)
                table.fields.append(shard.fields)
            table.unscored_fields = table.unscored_fields or shard.unscored_fields
            found |= shard.found
            codes |= shard.names
            for batch in shard.batches:
                count = len(batch["line"])
                batch["line"] += line_offset
                batch |= {"file": np.full(count, len(table.files) - 1), "logged": np.full(count, is_logged)}
                batches.append(batch)
        if len(batches) == earlier_count and (rows.files or not (is_logged or batches)):
            raise InputError(
                rows.name, "there are no rows", "Give scored samples, as `druthers judge` writes"
            )
    optional_names = ["draw_idx", LABEL_BATCH, "oracle_error"]
    for name in dict.fromkeys([*optional_names, *(name for batch in batches for name in batch)]):
        table.columns[name] = np.concatenate(
            [batch.pop(name) if name in batch else np.full(len(batch["line"]), np.nan) for batch in batches]
            if name != "line"
            else [batch[name] for batch in batches]
        )
    first_row_keys = next(filter(None, table.fields), "")
    unused_fields = set[str]() if table["logged"].any() else {LOGGER, TARGETS}
    require_mapped_fields(options, found | unused_fields, first_row_keys)
    for name in [name for name in by if name not in found][:1]:
        raise InputError("--by", f"no row has `{name}`", f"Name one of: {first_row_keys}")
    table.names = codes.labels()
    return table


def _answer_files(folder: Path) -> list[Path]:
    return [file for each in (".", "responses", "fresh_draws") for file in jsonl_files(folder / each)]


def _convert_batches(batches: Iterable[SampleBatch], options: ColumnOptions) -> Iterator[Shard]:
    for file, file_batches in groupby(batches, key=attrgetter("file")):
        yield file, 0, read_columns(file_batches, options)


def _read_shards(rows: Rows, options: ColumnOptions) -> Iterator[Shard]:
    """On every core, unless the rows refer to each other."""
    if needs_join(rows, options.read):
        yield from _convert_batches(read_joined_batches(rows, options.read), options)
        return

    def read_shard(part: Part, line_offset: int = 0) -> Columns:
        return read_columns(
            iter_shard_batches(read_part(part), str(part.path), options.read, line_offset), options
        )

    parts = [part for file in rows.files for part in parts_of(file, PART_BYTES)]
    results = forked_map(read_shard, parts, processes_for(sum(file.stat().st_size for file in rows.files)))
    for file, file_parts in groupby(parts, key=attrgetter("path")):
        line_offset, has_samples, errors = 0, False, list[tuple[Location, RowError]]()
        for part in file_parts:
            try:
                columns = next(results)
            except InputError:
                read_shard(part, line_offset)  # fails alike, now that it can name the line
                raise
            errors += [(at._replace(line=at.line + line_offset), error) for at, error in columns.errors]
            has_samples |= bool(columns.batches)
            yield str(file), line_offset, columns
            line_offset += columns.lines
        report_file_errors(errors, has_samples)
    columns = read_columns(iter_shard_batches(rows.in_memory(), IN_MEMORY, options.read), options)
    report_file_errors(columns.errors, bool(columns.batches))
    yield IN_MEMORY, 0, columns
