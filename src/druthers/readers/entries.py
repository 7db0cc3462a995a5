"""From a file's rows to samples and scores, with what is wrong with each row that gives none."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from druthers.errors import RowError
from druthers.readers.files.json_lines import Numbered
from druthers.readers.files.shards import Part, read_part
from druthers.readers.formats.registry import FormatDetector
from druthers.readers.formats.spans import Entries
from druthers.readers.options import ReadOptions
from druthers.readers.source import Rows
from druthers.readers.values import SHAPE_ERRORS, to_row_error
from druthers.records import Score

PEEKED_ROWS = 100


def read_entries(
    rows: Iterable[Numbered], formats: FormatDetector
) -> Iterator[tuple[int, int, Entries | RowError]]:
    """By line and record. A blank line has no entries."""
    get_format = formats.get_format
    for line, row in rows:
        if not isinstance(row, dict):
            yield line, 0, row or []
            continue
        try:
            found = get_format(tuple(row))
            records = found.open(row) if found.open else None
            if records is None:
                yield line, 0, found.read(row)
                continue
        except SHAPE_ERRORS as error:
            yield line, 0, to_row_error(error)
            continue
        yield line, 0, []
        for number, record in enumerate(records, int(len(records) > 1)):
            try:
                yield line, number, get_format(tuple(record)).read(record)
            except SHAPE_ERRORS as error:
                yield line, number, to_row_error(error)


def peek_entries(rows: Iterable[Numbered], options: ReadOptions) -> Entries:
    """The entries of the first few rows."""
    results = islice(read_entries(rows, FormatDetector(options)), PEEKED_ROWS)
    return [entry for _, _, entries in results if isinstance(entries, list) for entry in entries]


def detect_side_files(rows: Rows, options: ReadOptions) -> ReadOptions:
    """Keeping every row's id costs time and memory, and only a side file needs them."""
    has_side_file = len(rows.files) > 1 and any(_is_side_file(path, options) for path in rows.files)
    return options._replace(has_side_file=has_side_file)


def _is_side_file(path: Path, options: ReadOptions) -> bool:
    """Whether it opens with scores or corrections alone. A pipe cannot be read twice, so it might."""
    if not path.is_file():
        return True
    for _, _, entries in islice(read_entries(read_part(Part(path)), FormatDetector(options)), PEEKED_ROWS):
        if isinstance(entries, list) and entries:
            return all(isinstance(entry, Score) or entry.corrects for entry in entries)
    return False
