"""Inputs and outputs that are fsspec URLs. Commands work on a local mirror of them."""

import inspect
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from druthers.errors import InputError

MIRROR = Path(".druthers-mirror")  # in the working folder, so that a rerun finds its progress there
OUTPUTS = ("out", "pairs")
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)


def with_urls[**Options, Made](command: Callable[Options, Made]) -> Callable[Options, Made]:
    """For a command whose first parameter is its input."""
    source = next(iter(inspect.signature(command).parameters))

    @wraps(command)
    def mirrored(*arguments: Options.args, **options: Options.kwargs) -> Made:
        given = inspect.signature(command).bind(*arguments, **options).arguments
        urls = {name: given[name] for name in OUTPUTS if _is_url(given.get(name))}
        sources = [given[source]] if _is_url(given[source]) else given[source]
        with ExitStack() as stack:
            if isinstance(sources, list | tuple):
                if same := next((url for url in urls.values() if url in sources), None):
                    raise InputError(same, "the output would overwrite an input", "Choose another --out")
                given[source] = [
                    stack.enter_context(_fetched(each)) if _is_url(each) else each for each in sources
                ]
            given |= {name: stack.enter_context(_sent(url)) for name, url in urls.items()}
            result: Any = command(**given)  # type: ignore[call-arg]
        result.out = urls.get("out", result.out)
        return result  # type: ignore[no-any-return]

    return mirrored


def _is_url(value: object) -> bool:
    return isinstance(value, str) and bool(_URL.match(value))


@contextmanager
def _fetched(url: str) -> Iterator[Path]:
    """The copy is deleted afterwards."""
    store, path, mirror = _located(url, "in")
    _remove(mirror)
    try:
        with _reaching(url):
            folder = store.isdir(path)
            for file in store.find(path) if folder else [path]:
                target = _beneath(mirror, file.removeprefix(path)) if folder else mirror
                target.parent.mkdir(parents=True, exist_ok=True)
                store.get_file(file, os.fspath(target))
        yield mirror
    finally:
        _remove(mirror)


@contextmanager
def _sent(url: str) -> Iterator[Path]:
    """Every file goes up under a hidden name before any takes its own."""
    store, path, mirror = _located(url, "out")
    with _reaching(url):
        store.makedirs(path.rpartition("/")[0], exist_ok=True)
        taken = bool(store.isdir(path) and store.ls(path))
    if taken:
        raise InputError(url, "this folder is not empty", "Choose a new --out, or empty it")
    yield mirror
    files = [file for file in sorted(mirror.rglob("*")) if file.is_file()] if mirror.is_dir() else [mirror]
    targets = [f"{path}/{file.relative_to(mirror).as_posix()}".removesuffix("/.") for file in files]
    hidden = [f"{path.rpartition('/')[0]}/.{mirror.name}.{n}.part" for n in range(len(files))]
    with _reaching(url):
        for file, part in zip(files, hidden, strict=True):
            store.put_file(os.fspath(file), part)
        for part, target in zip(hidden, targets, strict=True):
            store.makedirs(target.rpartition("/")[0], exist_ok=True)
            store.mv(part, target)
    _remove(mirror)


def _located(url: str, side: str) -> tuple[Any, str, Path]:
    """The mirror's name leaves out any password or signature, since reports name their input files."""
    from fsspec import url_to_fs

    with _reaching(url):
        store, path = url_to_fs(url)
    return store, path, _beneath(MIRROR / side, _public(url).replace("://", "/"))


def _beneath(folder: Path, name: str) -> Path:
    return folder.joinpath(*(re.sub(r"[:\\]|^\.+$", "_", part) for part in name.split("/") if part))


def _public(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each store has errors of its own
        detail = f"{type(error).__name__}: {error}".replace(url, _public(url)).rstrip(".")
        remedy = "Check the address and your credentials, and that the store's fsspec package is installed"
        raise InputError(_public(url), f"it cannot be used ({detail:.200})", remedy) from None
