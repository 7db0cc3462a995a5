"""Tables as spreadsheets save them: any common separator, titles above the header, and empty rows."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO

from druthers.errors import FileError, RowError
from druthers.readers.files.json_lines import MAX_LINE_BYTES, Numbered
from druthers.readers.messages import decode_messages

SEPARATORS = ",;\t|"
SAMPLED_ROWS, SAMPLED_LINES = 50, 2000
QUOTE = "Put double quotes around any cell that holds the separator, and double the quotes inside it"


def read_csv(file: IO[str]) -> Iterator[Numbered]:
    """Cells stay text, except that an empty one is null and the JSON of chat messages is decoded."""
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = _lines(file)
    sample = list(islice(lines, SAMPLED_LINES))
    _, width, separator = max((*_usual_width(sample, each), each) for each in SEPARATORS)
    # "a, b, c" is typed by hand. Elsewhere a cell's opening space is part of its text.
    spaced = all(
        f"{separator} " in line for line in sample[:SAMPLED_ROWS] if line.count(separator) >= width - 1
    )
    reader = csv.reader(chain(sample, lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        line = reader.line_num + 1
        try:
            cells = _trimmed(next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            yield line, RowError(f"the quotes are unbalanced, up to line {reader.line_num} ({error})", QUOTE)
            continue
        if not header and len(cells) >= width:
            header = [name.strip() for name in cells]
            if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                yield line, FileError(f"two columns are named `{repeated[0]}`", "Rename one of them")
                return
        elif header and len(cells) > len(header):
            yield line, RowError(f"{len(cells)} cells under a header of {len(header)}", QUOTE)
        elif header and cells and cells != header:
            row = dict.fromkeys(header)
            row.update(
                (name, decode_messages(cell)) for name, cell in zip(header, cells, strict=False) if cell
            )
            yield line, row


def _lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE_BYTES + 1):
        if len(line) > MAX_LINE_BYTES:
            raise FileError("a line is over 64 MiB", "Write one row per line")
        yield line


def _usual_width(lines: list[str], separator: str) -> tuple[int, int]:
    """How well the separator fits, and the number of cells that most rows fill with it."""
    rows: list[list[str]] = []
    with suppress(csv.Error):  # the wrong separator trips over the first quoted cell
        rows.extend(
            islice(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), SAMPLED_ROWS)
        )
    rows = [cells for cells in rows if len(_trimmed(cells)) > 1]
    filled = Counter(len(_trimmed(cells)) for cells in rows)
    fit = max(Counter(map(len, rows)).values(), default=0)
    return fit, max(filled, key=lambda width: (filled[width], width), default=1)


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
