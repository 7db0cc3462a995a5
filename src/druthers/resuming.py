"""Slow or paid work, saved under content keys as it arrives, so that none of it is done twice."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from druthers.files import OutputFile, PathLike, write_jsonl
from druthers.progress import notice, progress
from druthers.records import Missing

Results = Iterator[tuple[str, Any]]  # under their jobs' keys, in any order

CACHE = ".druthers-cache"


class Journal:
    """Results by key, in a file that only grows."""

    def __init__(self, path: Path) -> None:
        self.path, self.reused = path, 0

    @cached_property
    def saved(self) -> dict[str, Any]:
        saved: dict[str, Any] = {}
        for line in self.path.read_bytes().split(b"\n") if self.path.exists() else ():
            with suppress(ValueError):  # a kill tears the last entry, which is then done again
                saved.update(msgspec.json.decode(line))
        return saved

    def save(self, results: Results) -> Results:
        """Pass each on once it is written. A `Missing` is not saved, so that a rerun tries it again."""
        with ExitStack() as stack:
            file = None
            for key, result in results:
                if not isinstance(result, Missing):
                    if file is None:
                        self.path.parent.mkdir(parents=True, exist_ok=True)
                        file = stack.enter_context(self.path.open("ab"))
                    file.write(b"\n" + msgspec.json.encode({key: result}))
                    file.flush()
                    self.saved[key] = result
                yield key, result

    def complete[Job](
        self, jobs: Mapping[str, Job], work: Callable[[dict[str, Job]], Results], title: str
    ) -> dict[str, Any]:
        """Every job's result. `work` gets only the jobs that have none yet, and no call if there are none."""
        found = {key: self.saved[key] for key in jobs if key in self.saved}
        if found:
            self.reused += len(found)
            notice(f"{title}: {len(found):,} of {len(jobs):,} are already in {self.path}")
        if waiting := {key: job for key, job in jobs.items() if key not in found}:
            with progress(title, len(waiting)) as advance:
                for key, result in self.save(work(waiting)):
                    found[key] = result
                    advance(1, "")
        return found


class Journals:
    """What was paid for is kept for every output in a folder. The rest is kept until this one is whole."""

    def __init__(self, out: PathLike) -> None:
        self.path = Path(out)
        self.cache = Journal(self.path.with_name(CACHE))
        self.progress = Journal(self.path.with_name(f".{self.path.name}.progress"))

    def of(self, paid: bool) -> Journal:
        return self.cache if paid else self.progress

    @property
    def reused(self) -> int:
        return self.cache.reused + self.progress.reused

    def finished(self) -> None:
        self.progress.path.unlink(missing_ok=True)


class ResumableFile(Journals):
    """A JSONL output with its journals."""

    def __init__(self, path: PathLike, inputs: Iterable[Path]) -> None:
        self._output = OutputFile(path, inputs)
        super().__init__(path)

    def finish(self, rows: Iterable[object]) -> None:
        with self._output.staged() as scratch:
            write_jsonl(scratch, rows)
        self.finished()
