"""A whole log in one table: its scanned shards, merged in order."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from druthers.errors import FileError, RowError
from druthers.keys import Names
from druthers.progress import notice
from druthers.readers.columns import Located, Table, joined
from druthers.readers.scan import Scanned
from druthers.readers.source import IN_MEMORY, Rows
from druthers.records import DroppedRow, Location, Score, SpanRef

MAX_NOTICES = 5
# A well-formed row that cannot be used, or the unfinished last line of a live log. No command stops at these.
SKIPPED_REASONS = ("not_text", "stored_state", "unsupported_field", "no_prompt", "no_reply", "torn_line")

type RowErrors = list[tuple[Location, RowError]]


@dataclass
class Log:
    name: str
    located: Located
    scores: Table
    links: dict[int, SpanRef] = field(default_factory=dict)
    side_scores: list[tuple[Location, Score]] = field(default_factory=list)
    drops: list[DroppedRow] = field(default_factory=list)
    metrics: Names = field(default_factory=Names)
    task_types: Names = field(default_factory=Names)
    found_fields: set[str] = field(default_factory=set)  # of those that --field maps
    fields: str = ""  # the keys of the first row


def merge_shards(shards: Iterable[tuple[int, Scanned]], rows: Rows, skips_unreadable: bool = True) -> Log:
    """`shards` come with the index of their file. A named file with no readable row is refused.

    Unreadable rows are dropped and reported or, without `skips_unreadable`, refused.
    """
    files, empty = [*map(str, rows.files), IN_MEMORY], Scanned()
    log = Log(rows.name, Located(empty.samples, files), empty.scores)
    tables, scores, line_counts, sample_count = [empty.samples], [empty.scores], [0] * len(files), 0
    errors_by_file: dict[int, RowErrors] = {}
    readable_files = set[int]()
    for file, shard in shards:
        name, line_offset = files[file], line_counts[file]
        for line, record, error in shard.faults:
            location = Location(name, line_offset + line, record)
            if isinstance(error, FileError):
                raise error.at(location)
            errors_by_file.setdefault(file, []).append((location, error))
        if len(shard.samples) or shard.side_scores:
            readable_files.add(file)
        shard.samples["file"] = file
        shard.samples["line"] += line_offset
        shard.scores["sample"] += sample_count
        tables.append(shard.samples)
        scores.append(shard.scores)
        log.links |= {sample_count + row: link for row, link in shard.links}
        for line, record, score in shard.side_scores:
            log.side_scores.append((Location(name, line_offset + line, record), score))
        log.metrics |= shard.metrics
        log.task_types |= shard.task_types
        log.found_fields |= shard.found_fields
        log.fields = log.fields or shard.fields
        line_counts[file] += shard.lines
        sample_count += len(shard.samples)
    named_files = {*map(str, rows.named), IN_MEMORY}
    for file, errors in errors_by_file.items():
        if file in readable_files:
            log.drops += report_skipped_rows(errors, skips_unreadable)
        elif files[file] in named_files or not readable_files:
            # A title or a fence may come first, and what is wrong with the rows beneath it matters more.
            location, error = next((item for item in errors if "valid JSON" not in item[1].cause), errors[0])
            raise error.at(location)
        else:
            location, error = errors[0]
            notice(f"{location.file}: skipped, because it is not a log: {error.cause:.200}.")
            log.drops.append(_to_dropped_row(location, "not_a_log", error.cause))
    log.located, log.scores = Located(joined(tables), files), joined(scores)
    log.located.samples["run"] = np.cumsum(log.located.samples["run"]) - 1
    return log


def report_skipped_rows(errors: RowErrors, skips_unreadable: bool) -> list[DroppedRow]:
    for location, error in errors:
        if not (skips_unreadable or error.reason in SKIPPED_REASONS):
            raise error.at(location)
    for location, error in errors[:MAX_NOTICES]:
        notice(f"{location}: skipped: {error.cause}. {error.remedy}.")
    if len(errors) > MAX_NOTICES:
        listing = "; see dropped.jsonl" if skips_unreadable else ""
        notice(f"{errors[0][0].file}: {len(errors) - MAX_NOTICES:,} more rows were skipped{listing}.")
    return [_to_dropped_row(location, error.reason, error.cause) for location, error in errors]


def _to_dropped_row(location: Location, reason: str, detail: str) -> DroppedRow:
    return DroppedRow(location.file, location.line, reason, location.record, detail=detail)
