"""Writing that loses nothing: outputs appear whole, and inputs stay."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import gettempdir

import msgspec

from druthers.errors import FULL, InputError
from druthers.records import digest

PathLike = str | os.PathLike[str]


def write_jsonl(path: Path, rows: Iterable[object]) -> int:
    """Write one object a line, and return how many."""
    path.parent.mkdir(parents=True, exist_ok=True)
    encode, count = msgspec.json.Encoder().encode, 0
    with path.open("wb") as file:
        for row in rows:
            file.write(encode(row) + b"\n")
            count += 1
    return count


@contextmanager
def claimed(path: PathLike) -> Iterator[None]:
    """Refuse a second command on this machine that wants the same output. A kill ends the claim."""
    from filelock import FileLock, Timeout

    name = f"druthers-{digest([str(Path.home()), str(Path(path).resolve())])}.lock"
    try:
        held = FileLock(Path(gettempdir(), name), timeout=0, is_singleton=True).acquire()
    except Timeout:
        remedy = "Wait for it to end, or choose another --out"
        raise InputError(path, "another druthers command is writing this", remedy) from None
    with held:
        yield


@contextmanager
def _scratch(output: Path, beside: Path) -> Iterator[Path]:
    """Named after its output, so that the next run clears what a killed one left."""
    name = f".druthers-{digest(str(output.resolve()))}"
    with claimed(output):
        for folder in (beside, *beside.absolute().parents):
            shutil.rmtree(folder / name, ignore_errors=True)
        (scratch := _nearest_existing(beside) / name).mkdir(mode=0o700)
        try:
            yield scratch
        except OSError as error:
            if error.errno not in FULL:
                raise
            raise InputError(
                output, "there is no room to write it", "Free some space, and run the command again"
            ) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


class Output:
    """The named files of one folder, which a command replaces together or not at all.

    Make it before any slow work: that is when an unusable destination is refused.
    """

    def __init__(self, folder: PathLike, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
        self.folder, self.names = Path(folder), list(names)
        inputs = list(inputs)
        for target in (self.folder / name for name in self.names):
            if target.is_dir():
                raise InputError(target, "a folder is where a file must go", "Choose another --out")
            if target.exists() and any(target.samefile(source) for source in inputs):
                raise InputError(target, "the output would overwrite an input", "Choose another --out")
            _require_writable(target.parent)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield a scratch folder. On success its files move into place, and names not written are removed."""
        whole = self.folder / self.names[0] if len(self.names) == 1 else self.folder
        with _scratch(whole, self.folder) as scratch:
            yield scratch
            for name in self.names:
                written, target = Path(scratch, name), self.folder / name
                if written.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    written.replace(target)
                else:
                    target.unlink(missing_ok=True)


class OutputFile:
    """An `Output` of one file."""

    def __init__(self, path: PathLike, inputs: Iterable[Path] = ()) -> None:
        self.path = Path(path)
        self._output = Output(self.path.parent, [self.path.name], inputs)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield a scratch file, which on success moves into place."""
        with self._output.staged() as scratch:
            yield scratch / self.path.name


class NewFolder:
    """A folder that appears whole, with whatever files are written to it, and replaces nothing."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        _require_writable(self.path)
        if self.path.exists() and any(self.path.iterdir()):
            raise InputError(self.path, "this folder is not empty", "Choose a new --out, or empty it")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        with _scratch(self.path, self.path.absolute().parent) as scratch:
            (written := Path(scratch, "new")).mkdir()
            yield written
            self.path.parent.mkdir(parents=True, exist_ok=True)
            written.replace(self.path)


def _require_writable(folder: Path) -> None:
    parent = _nearest_existing(folder)
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(parent, "this is not a folder that can be written", "Choose another --out")


def _nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())
