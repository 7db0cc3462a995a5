"""JSON that is not one row a line: arrays, indented objects, and huge objects around a list of records.

Only one record is held at a time.
"""

import re
from collections.abc import Iterator
from typing import IO, Any

from druthers.errors import FileError, RowError
from druthers.readers.files.json_lines import MAX_VALUE_BYTES, REPAIR, Numbered, as_row, next_value, not_json
from druthers.records import Row

BLOCK = 2**22
# An object larger than a block is read field by field, and a list under one of these names item by item.
RECORD_LISTS = ("samples", "results", "data", "runs", "resourceSpans", "resourceLogs", "batches")

REMARK = r"(?:```|//|#).*"  # a fence or a comment, as around JSON that was pasted
_BETWEEN_ROWS = re.compile(rf"(?:[\s\ufeff,\]]+|\[(?!\s*\[)|{REMARK})*+")
_BETWEEN_FIELDS = re.compile(r"[\s,:]*")


class _Broken(Exception):
    """The text at the cursor is not JSON."""

    def __init__(self, error: ValueError, line: int, at_the_end: bool) -> None:
        self.cause, self.line, self.at_the_end = not_json(error), line, at_the_end


class _Cursor:
    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._at = file, "", 0
        self.line = 1
        self.indent: str | None = ""  # None when something else is before the cursor on its line

    def skip(self, pattern: re.Pattern[str]) -> str:
        """Returns the next character, which is empty at the end of the file."""
        while (
            (match := pattern.match(self._text, self._at)) and match.end() == len(self._text) and self._fill()
        ):
            pass
        self._move(match.end() if match else self._at)
        return self._text[self._at : self._at + 1]

    def step(self) -> None:
        self._move(self._at + 1)

    def value(self, most: int = MAX_VALUE_BYTES) -> Any:
        """Raises OverflowError, and stays where it is, when the value has more than `most` characters."""
        while True:
            try:
                value, end = next_value(self._text, self._at)
            except ValueError as error:
                stopped = getattr(error, "pos", self._at)
                cut_short = len(self._text) - stopped < 16 or str(error).startswith("Unterminated")
                if cut_short and len(self._text) - self._at > most:
                    raise OverflowError from None
                if not (cut_short and self._fill()):
                    raise _Broken(
                        error, self.line + self._text.count("\n", self._at, stopped), cut_short
                    ) from None
            else:
                if end < len(self._text) or not self._fill():  # a number may go on in the next block
                    self._move(end)
                    return value

    def find_row(self, indent: str) -> bool:
        """Go to the next object that opens a line at this indent."""
        while (found := self._text.find(f"\n{indent}{{", self._at)) < 0:
            self._move(max(self._at, len(self._text) - len(indent) - 1))
            if not self._fill():
                return False
        self._move(found)
        return True

    def _move(self, to: int) -> None:
        if (feed := self._text.rfind("\n", self._at, to)) >= 0:
            self.line, self.indent = self.line + self._text.count("\n", self._at, to), ""
        passed = self._text[max(self._at, feed + 1) : to]
        self.indent = None if self.indent is None or passed.strip() else self.indent + passed
        self._at = to

    def _fill(self) -> bool:
        more = self._file.read(max(BLOCK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def read_values(file: IO[str]) -> Iterator[Numbered]:
    cursor, rows_indent = _Cursor(file), None
    while opening := cursor.skip(_BETWEEN_ROWS):
        line, indent = cursor.line, cursor.indent
        try:
            try:
                yield line, as_row(cursor.value(BLOCK if opening == "{" else MAX_VALUE_BYTES))
            except OverflowError:
                indent = rows_indent = None
                yield from _records(cursor) if opening == "{" else [(line, _too_large())]
            rows_indent = indent
        except OverflowError:
            yield cursor.line, _too_large()
            return
        except _Broken as broken:
            # An indented first row is in an array. One at the margin may be the whole document.
            indent, start = indent or rows_indent, cursor.line
            if indent is not None and cursor.find_row(indent):
                yield line, RowError(broken.cause, REPAIR)
                continue
            if broken.at_the_end or indent is not None:
                yield start, RowError(broken.cause, REPAIR, "torn_line")
            else:
                yield broken.line, FileError(broken.cause, REPAIR)
            return


def _records(cursor: _Cursor) -> Iterator[tuple[int, Row]]:
    """The object once for each record: the fields before the list, and the list with that record alone."""
    line, fields, split = cursor.line, dict[str, Any](), False
    cursor.step()
    while cursor.skip(_BETWEEN_FIELDS) != "}":
        name, opening = str(cursor.value()), cursor.skip(_BETWEEN_FIELDS)
        if name == "results" and opening == "{" and "evalId" in fields:  # promptfoo's list is one level down
            split = True
            yield from ((at, fields | {name: inner}) for at, inner in _records(cursor))
        elif name in RECORD_LISTS and opening == "[" and "id" not in fields and "prompt" not in fields:
            split = True
            cursor.step()
            while cursor.skip(_BETWEEN_FIELDS) != "]":
                yield cursor.line, fields | {name: [cursor.value()]}
            cursor.step()
        else:
            fields[name] = cursor.value()
    cursor.step()
    if not split:
        yield line, fields


def _too_large() -> FileError:
    return FileError("one JSON value is over 1 GiB", "Export it as JSONL, or in parts")
