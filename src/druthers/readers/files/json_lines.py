"""JSON rows, one a line."""

import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from druthers.errors import FileError, RowError
from druthers.records import Row

MAX_LINE_BYTES, MAX_VALUE_BYTES = 64 * 2**20, 2**30
REPAIR = "Repair or delete it: each row must be one JSON object"
TOO_DEEP = ("the JSON is nested too deeply", "Flatten or delete it: 500 levels are read")

Numbered = tuple[int, Row | RowError | None]  # None is a blank line
Decode = Callable[[bytes], Any]

# Python writes a failed score as a bare NaN, which strict JSON lacks. It reads as null.
_lenient = json.JSONDecoder(parse_constant=lambda _: None, strict=False)
_NOT_PADDING = re.compile(r"[^\s\ufeff\0]")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_lines(file: IO[bytes], start: int, stop: int, decode: Decode) -> Iterator[Numbered]:
    """The lines that begin from byte `start` to before `stop`."""
    position, number = start, 0
    if start:
        file.seek(start - 1)
        position += len(file.readline(MAX_LINE_BYTES + 1)) - 1
    while position < stop and (line := file.readline(MAX_LINE_BYTES + 1)):
        position, number = position + len(line), number + 1
        if len(line) > MAX_LINE_BYTES:
            raise FileError("the line is over 64 MiB", "Write one JSON object per line")
        try:
            row = decode(line)
        except ValueError, RecursionError:
            row = None
        if type(row) is dict:
            yield number, row
        else:
            yield from ((number, found) for found in [None, *parse(line)])


def parse(data: bytes) -> list[Row | RowError]:
    """The slow way. Joining files that lack a last line feed leaves two rows on one line."""
    rows: list[Row | RowError] = []
    reason = "unreadable_row" if data.endswith(b"\n") else "torn_line"
    try:
        text, end = data.decode(), 0
        while opening := _NOT_PADDING.search(text, end):
            value, end = next_value(text, opening.start())
            rows.append(as_row(value))
    except UnicodeError:
        rows.append(RowError("the text is not valid UTF-8", "Save the file as UTF-8", reason))
    except ValueError as error:
        rows.append(RowError(not_json(error), REPAIR, reason))
    return rows


def next_value(text: str, start: int) -> tuple[Any, int]:
    """The value that begins there, and where it ends."""
    try:
        value, end = _lenient.raw_decode(text, start)
        if _SURROGATE.search(text, start, end):  # half an emoji has no UTF-8, so it becomes U+FFFD
            halves = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
            value = json.loads(halves.decode("utf-16", "replace"))
    except RecursionError:
        raise FileError(*TOO_DEEP) from None
    return value, end


def as_row(value: object) -> Row | RowError:
    if isinstance(value, dict):
        return value
    return RowError(f"a JSON {type(value).__name__} where an object was expected", REPAIR)


def not_json(error: ValueError) -> str:
    detail = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return f"not valid JSON ({detail})"
