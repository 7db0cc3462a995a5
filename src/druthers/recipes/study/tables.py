"""Checking a TOML table against the types that its keys take, with errors that name the key."""

import inspect
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from types import NoneType
from typing import Any, get_args, get_type_hints

import msgspec

from druthers.errors import InputError
from druthers.records import Row

PLAIN = {int, float, str, bool, NoneType}


def checked(table: object, types: Mapping[str, Any], key: str) -> Row:
    """`key` is the table's own, and empty at the top. Each value comes back as its type."""
    if not isinstance(table, dict):
        raise InputError(key, f"{table!r:.40} is not a table", f"Write [{key}], with its keys beneath")
    values = {}
    for name, value in table.items():
        if name not in types:
            near = get_close_matches(name.lower().replace("-", "_"), types, 1)
            remedy = f"Use {near[0]}, if that is meant" if near else f"Use one of: {', '.join(types)}"
            raise InputError(joined(key, name), "there is no such key here", remedy)
        try:
            values[name] = msgspec.convert(value, types[name])
        except msgspec.ValidationError as error:
            wanted = str(error).replace(" | null", "").replace("`", "")
            raise InputError(
                joined(key, name), f"{value!r:.40} is not allowed ({wanted})", "Correct it"
            ) from None
    return values


def option_types(command: Callable[..., Any], without: Container[str]) -> dict[str, Any]:
    """An option that takes more than plain values is a text or a list of them, as on the command line."""
    hints = get_type_hints(command)
    return {
        name: hints[name] if set(get_args(hints[name]) or [hints[name]]) <= PLAIN else str | list[str]
        for name in defaults(command)
        if name not in without
    }


def defaults(command: Callable[..., Any]) -> Row:
    parameters = inspect.signature(command).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


@contextmanager
def under(*tables: tuple[str, Container[str]]) -> Iterator[None]:
    """Reword a command's error about an option as one about its key, in the last table with it."""
    try:
        yield
    except InputError as error:
        name = _as_keys(error.where)
        key = next((key for key, table in reversed(tables) if name in table), tables[-1][0])
        if name == error.where:
            raise InputError(f"{key}: {name}", error.cause, error.remedy) from None
        raise InputError(joined(key, name), _as_keys(error.cause), _as_keys(error.remedy)) from None


def joined(table: str, name: str) -> str:
    return f"{table}.{name}" if table else name


def _as_keys(text: str) -> str:
    return re.sub(r"(?<![\w-])--?([a-z][a-z-]*)", lambda match: match[1].replace("-", "_"), text)
