"""Binary containers: Parquet tables, and Inspect's `.eval` archives. A row's position stands for its line."""

import zipfile
import zlib
from collections.abc import Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from druthers.errors import FileError, RowError
from druthers.readers.files.json_lines import MAX_VALUE_BYTES, Numbered, parse
from druthers.records import Row

INSPECT_HEADERS = ("header.json", "_journal/start.json")


def read_parquet(file: IO[bytes], start: int, stop: int) -> Iterator[Numbered]:
    with _parquet(file) as table:
        batches = table.iter_batches(256, range(table.num_row_groups)[start:stop], use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
        yield from enumerate(rows, 1)


def read_inspect(file: IO[bytes], start: int, stop: int) -> Iterator[Numbered]:
    """Each sample, with the header's `eval` beside it."""
    with _zip(file) as archive:
        names = set(archive.namelist())
        header = next((_member(archive, name) for name in INSPECT_HEADERS if name in names), None)
        if not isinstance(header, dict):
            remedy = 'Unpack it; or, if it is a workbook, save the sheet as "CSV UTF-8"'
            raise FileError("this ZIP file is not an Inspect log", remedy)
        for number, name in enumerate(_samples(archive)[start:stop], 1):
            sample = _member(archive, name)
            yield number, sample | {"eval": header.get("eval")} if isinstance(sample, dict) else sample


READERS = {"parquet": read_parquet, "zip": read_inspect}


def count_units(path: Path, kind: str) -> int:
    """The row groups or samples. Zero for any other file, and for one whose fault its reader will report."""
    with suppress(FileError), path.open("rb") as file:
        if kind == "parquet":
            with _parquet(file) as table:
                return int(table.num_row_groups)
        if kind == "zip":
            with _zip(file) as archive:
                return len(_samples(archive))
    return 0


def _samples(archive: Any) -> list[str]:
    """A retried sample is in the archive twice, and reading by name gives the later one."""
    return list(dict.fromkeys(n for n in archive.namelist() if n.startswith("samples/") and n[-1] != "/"))


def _member(archive: Any, name: str) -> Row | RowError | None:
    if archive.getinfo(name).file_size > MAX_VALUE_BYTES:
        raise FileError(f"{name} is over 1 GiB", "Log less per sample")
    data = archive.read(name)
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(data, type=dict)
    return next(iter(parse(data)), None)


@contextmanager
def _parquet(file: IO[bytes]) -> Iterator[Any]:
    import pyarrow.parquet  # a fifth of a second that other files need not pay

    try:
        yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise FileError(f"the Parquet file is damaged ({error})", "Copy or export it again") from None


@contextmanager
def _zip(file: IO[bytes]) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except (zipfile.BadZipFile, RuntimeError, OSError, ValueError, zlib.error, ZstdError) as error:
        raise FileError(
            f"the ZIP file is damaged or unfinished ({error})", "Copy or export it again"
        ) from None
