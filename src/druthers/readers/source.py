"""Rows with their file and line, from files, folders of them, or dicts in memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from druthers.errors import FileError, InputError, RowError
from druthers.files import PathLike
from druthers.readers.files.json_lines import TOO_DEEP, Numbered
from druthers.readers.files.shards import SUFFIXES, Part, read_part, suffix_of
from druthers.records import Location, Row

IN_MEMORY = "<rows>"

Source = PathLike | Iterable[PathLike | Mapping[str, Any]]


def jsonl_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.jsonl"))


def data_files(folder: Path) -> list[Path]:
    """Every file of a known container in the folder and beneath it, except hidden ones."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(parent, name) for name in sorted(names) if not name.startswith((".", "~$"))]
    return [path for path in found if suffix_of(path) in SUFFIXES]


class Rows:
    """The rows of a source. Missing files are refused at once, and a broken row when it is reached."""

    def __init__(self, source: Source, in_folder: Callable[[Path], list[Path]] = jsonl_files) -> None:
        self.files: list[Path] = []
        self.named: list[Path] = []
        items = iter([source] if isinstance(source, str | os.PathLike) else source)
        self._dicts: Iterable[object] = ()
        for item in items:
            if not isinstance(item, str | os.PathLike):
                self._dicts = chain([item], items)  # read once, so a generator's rows are never all in memory
                break
            self.named.append(path := Path(item))
            if not path.exists():
                raise InputError(path, "no such file or folder", "Check the path")
            if not (found := in_folder(path) if path.is_dir() else [path]):
                raise InputError(path, "the folder holds no file to read", "Name the file itself")
            self.files += found
        self.files = list({file.resolve(): file for file in self.files}.values())
        self.name = ", ".join(map(str, self.named)) or IN_MEMORY

    def __iter__(self) -> Iterator[tuple[Location, Row]]:
        for place, row in self.with_faults():
            if isinstance(row, RowError):
                raise row.at(place)
            yield place, row

    def with_faults(self) -> Iterator[tuple[Location, Row | RowError]]:
        files = ((str(file), read_part(Part(file))) for file in self.files)
        for name, rows in chain(files, [(IN_MEMORY, self.in_memory())]):
            yield from ((Location(name, line), row) for line, row in rows if row is not None)

    def peek_memory(self, count: int) -> Iterator[Numbered]:
        """The first `count` rows in memory, which can then be read again."""
        remaining = iter(self._dicts)
        first_rows = list(islice(remaining, count))
        self._dicts = chain(first_rows, remaining)
        return self._normalize(first_rows)

    def in_memory(self) -> Iterator[Numbered]:
        return self._normalize(self._dicts)

    @staticmethod
    def _normalize(dicts: Iterable[object]) -> Iterator[Numbered]:
        """Through JSON, so that NumPy numbers and NaN read exactly as a file's would."""
        encode, decode = msgspec.json.Encoder(enc_hook=_plain_value).encode, msgspec.json.Decoder(dict).decode
        for number, row in enumerate(dicts, 1):
            try:
                yield number, decode(encode(row))
            except RecursionError:
                yield number, FileError(*TOO_DEEP)
            except (TypeError, ValueError) as error:
                yield number, RowError(f"not a JSON row ({error})", "Give dicts of JSON values")


def _plain_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):  # a data frame's timestamps
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}")
