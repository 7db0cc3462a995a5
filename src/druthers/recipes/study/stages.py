"""Stages named by a hash of their inputs and settings, so that finished work is found again."""

import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from druthers.files import OutputFile
from druthers.models.served import OUTAGE
from druthers.progress import notice
from druthers.records import digest
from druthers.report.run_results import Stage

LARGE_BYTES = 2**26


class Made[Found](NamedTuple):
    path: Path
    result: Found | None  # none while a dry run has it still to do


class Stages:
    def __init__(self, folder: Path, dry: bool, before_work: Callable[[], None]) -> None:
        self._folder, self.dry, self._before_work = folder, dry, before_work
        self.log: dict[Path, Stage] = {}

    def run[Found](
        self,
        title: str,
        name: str,
        key: object,
        work: Callable[[Path], Found],
        kind: type[Found],
        judge_calls: int = 0,
    ) -> Made[Found]:
        """`name` is the output's, with {} for the hash of `key`, which must hold all that decides it."""
        path = self._folder / name.format(digest(key))
        receipt = OutputFile(path.with_suffix(".done"))
        result = _saved(receipt.path, kind) if path.exists() else None
        stage = Stage(title, str(path), result is not None, judge_calls * (result is None))
        stage = self.log.setdefault(path, stage)
        if result is None and not self.dry:
            self._before_work()
            notice(f"Stage {len(self.log)}: {title}.")
            started = time.perf_counter()
            result = work(path)
            stage.seconds += time.perf_counter() - started
            # After an outage it stays unfinished, so that the next run asks for what is missing.
            if getattr(result, "failed_calls", {}).keys().isdisjoint(OUTAGE):
                with receipt.staged() as scratch:
                    scratch.write_bytes(msgspec.json.encode(result))
        return Made(path, result)


def stamp(path: Path) -> str:
    """A hash of the contents. What a dry run has not made stands for itself by name."""
    if path.is_dir():
        files = (file for file in sorted(path.rglob("*")) if file.is_file())
        return digest([[str(file.relative_to(path)), stamp(file)] for file in files])
    if not path.exists():
        return str(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def named_stamp(name: str) -> object:
    """Of a judge or a model: its name, or what is in the file or folder that it names."""
    for path in map(Path, (name, name.removeprefix("schema:"), name.rpartition(":")[0] or name)):
        if os.path.isfile(path):
            return [name.replace(str(path), path.name), stamp(path)]
        if os.path.isdir(path):  # weights are too large to read on every run
            files = {file: file.stat() for file in sorted(path.glob("[!.]*")) if file.is_file()}
            return [s.st_mtime_ns if s.st_size > LARGE_BYTES else stamp(file) for file, s in files.items()]
    return name


def _saved[Found](receipt: Path, kind: type[Found]) -> Found | None:
    try:
        return msgspec.json.decode(receipt.read_bytes(), type=kind)
    except OSError, ValueError:
        return None
