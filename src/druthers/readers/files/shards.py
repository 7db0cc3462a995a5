"""Telling containers apart by their content, and cutting large ones into parts for several processes."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from druthers.errors import FileError, RowError
from druthers.readers.files import binary, csv, json_lines, json_stream
from druthers.readers.files.json_lines import Decode, Numbered

HEAD = 2**13
SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".eval"}
COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd")
# An array, a first object that goes on past its line or ends in a comma, or a lone carriage return.
NOT_ONE_A_LINE = re.compile(r'\[\s*[\[\]{]|\{\s*\n|\{.*[^}\s]\s*\n[ \t"]|\{.*\},\r?\n|\{.*\}\r[^\n]')


class Part(NamedTuple):
    """A range of a file's bytes, row groups or archive members. Its rows are numbered from 1."""

    path: Path
    start: int = 0
    stop: int = sys.maxsize


def suffix_of(path: Path) -> str:
    """Beneath any compression."""
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in COMPRESSED_SUFFIXES else name).suffix


def parts_of(path: Path, size: int) -> list[Part]:
    """Parts of about `size` bytes, where the container can be entered in the middle."""
    total = path.stat().st_size
    if total <= size:
        return [Part(path)]
    with path.open("rb") as file:
        kind = _kind(file.read(HEAD), path)
    units = total if kind == "lines" else binary.count_units(path, kind)
    step = max(1, units * size // total)
    return [Part(path, start, start + step) for start in range(0, units, step)] or [Part(path)]


def read_part(part: Part, decode: Decode = msgspec.json.decode) -> Iterator[Numbered]:
    """Each row or what is wrong with it, by line. Nothing follows a `FileError`."""
    line = 0
    try:
        with part.path.open("rb", buffering=2**18) as file:
            for line, row in _rows(file, part, decode):
                yield line, row
    except EOFError:
        yield line + 1, RowError("the compressed file ends too early", "Copy it again", "torn_line")
    except (gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        yield (
            line + 1,
            FileError(f"the compressed data is damaged ({error})", "Copy or export the file again"),
        )
    except UnicodeError:
        remedy = 'Save the file as UTF-8 (in a spreadsheet, "CSV UTF-8")'
        yield line + 1, FileError("the text is not valid UTF-8, here or further on", remedy)
    except FileError as error:
        yield line + 1, error


def _rows(file: Any, part: Part, decode: Decode) -> Iterator[Numbered]:
    kind = _kind(head := file.peek(HEAD)[:HEAD], part.path)
    if kind in ("gzip", "zstd"):
        file = gzip.open(file) if kind == "gzip" else zstd.open(file)  # noqa: SIM115  the caller closes it
        kind = _kind(head := file.peek(HEAD)[:HEAD], part.path)
    if kind == "lines":
        return json_lines.read_lines(file, part.start, part.stop, decode)
    if kind in binary.READERS:
        return binary.READERS[kind](file, part.start, part.stop)
    text = io.TextIOWrapper(file, json.detect_encoding(head))
    return csv.read_csv(text) if kind == "csv" else json_stream.read_values(text)


def _kind(head: bytes, path: Path) -> str:
    magic = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"PAR1": "parquet"}
    if kind := next((kind for start, kind in magic.items() if head.startswith(start)), None):
        return kind
    encoding, suffix = json.detect_encoding(head), suffix_of(path)
    text = re.sub(rf"\A(?:\s*{json_stream.REMARK})*\s*", "", head.decode(encoding, "replace"))
    named_json = suffix in (".json", ".jsonl", ".ndjson")
    if not (text.startswith("{") or NOT_ONE_A_LINE.match(text) or (named_json and "{" in text)):
        return "lines" if named_json and not re.match(r".{,80}[,;\t].{,400}\n", text) else "csv"
    one_long_line = suffix == ".json" and "\n" not in text
    return "values" if one_long_line or NOT_ONE_A_LINE.match(text) or "utf-8" not in encoding else "lines"
