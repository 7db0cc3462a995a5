"""A user's Python function as a judge."""

import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import msgspec

from druthers.errors import InputError
from druthers.judges.kinds import Judgement, Scorer
from druthers.readers.sample_rows import get_field, has_field, make_missing_field_error
from druthers.records import (
    Location,
    Missing,
    Row,
    Sample,
    digest,
    get_response_messages,
    to_field,
    without_tools,
)
from druthers.user_code import describe_exception, load_module

NAME_A_FUNCTION = "Name a Python function as path.py:function"


class Checker(Scorer):
    """A function that returns a number in [0, 1], True or False, or None when it cannot tell.

    It may return a pair, of that and some written feedback.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None, version: object = None) -> None:
        self.name, self._function = name or getattr(function, "__name__", type(function).__name__), function
        # Without a version, a function's saved scores cannot be trusted by a later run.
        self.version = version or os.urandom(8).hex()
        if inspect.iscoroutinefunction(function):
            raise InputError(self.name, "the judge is async", "Wrap it in a function that calls asyncio.run")
        parameters = inspect.signature(function).parameters.values()
        self._parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

    def seen(self, answer: Sample) -> object:
        self._bind(answer.fields, answer)
        return answer.fields

    def scores(self, answers: Mapping[str, Sample]) -> Iterator[tuple[str, Judgement | Missing]]:
        with redirect_stdout(sys.stderr):
            for key, sample in answers.items():
                try:
                    row_copy = msgspec.json.decode(msgspec.json.encode(sample.fields))
                    value = self._bind(row_copy, sample)()
                except Exception as error:
                    yield key, Missing("error", describe_exception(error))
                else:
                    yield key, self._judgement(value, sample.location)

    def _judgement(self, returned: Any, place: Location) -> Judgement | Missing:
        value, feedback = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, "")
        try:
            score = math.nan if value is None else float(value)
        except TypeError, ValueError:
            score = math.inf
        if score < 0 or score > 1:
            remedy = (
                "Return a number from 0 to 1 (divide a 0-10 score by 10), True or False, or None for no score"
            )
            raise InputError(place, f"{self.name} returned {value!r:.60}", remedy)
        if math.isnan(score):
            return Missing("no_score", f"it returned {value}")
        return {"score": score, "feedback": str(feedback)} if feedback else {"score": score}

    def _bind(self, row: Row, sample: Sample) -> Callable[[], Any]:
        """The call for one row. A parameter gets the field of its name, and `row` gets them all."""
        values = {p.name: get_field(row, p.name) for p in self._parameters if has_field(row, p.name)}
        values |= {p.name: row for p in self._parameters if p.name in ("row", "sample")}
        if "messages" not in values and any(p.name == "messages" for p in self._parameters):
            prompt_messages, _ = without_tools(sample.prompt)
            values["messages"] = to_field((*prompt_messages, *get_response_messages(sample.response)))
        unfilled = [p.name for p in self._parameters if p.default is p.empty and p.name not in values]
        if unfilled or not values:
            remedy = (
                f"Name the parameters of {self.name} after fields, as in (prompt, response), or take (row)"
            )
            raise make_missing_field_error(
                row, sample.location, unfilled[0] if unfilled else "parameter that names a field", remedy
            )
        by_position = [values.pop(p.name, p.default) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        return lambda: self._function(*by_position, **values)


def checker_in_file(judge: str) -> Checker:
    file, _, name = judge.rpartition(":")
    if not (file and name.isidentifier()):
        raise InputError("--judge", f"{judge} is not a judge", NAME_A_FUNCTION)
    if not (path := Path(file)).is_file():
        raise InputError(path, "no such file", NAME_A_FUNCTION)
    source = path.read_bytes()
    checker = Checker(_load(path, source, name), f"{path.name}:{name}", digest([name, source]))
    checker.files = [path]
    return checker


def _load(file: Path, source: bytes, name: str) -> Callable[..., Any]:
    module = load_module(file, source)
    if not callable(getattr(module, name, None)):
        names = ", ".join(found for found, value in vars(module).items() if inspect.isfunction(value))
        raise InputError(file, f"no function `{name}` (it has: {names or 'none'})", NAME_A_FUNCTION)
    function: Callable[..., Any] = getattr(module, name)
    return function
