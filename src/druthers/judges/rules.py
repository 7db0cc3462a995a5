"""Ready-made checkers: `regex:PATTERN`, `schema:FILE`, `exact:FIELD` and `tool_call:FIELD`.

The first three read the final text of an episode.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any
from unicodedata import normalize

import msgspec

from druthers.errors import InputError
from druthers.judges.checker import Checker
from druthers.readers.formats.spans import read_output
from druthers.readers.messages import (
    are_messages,
    make_response,
    parse_tagged_tool_calls,
    read_messages,
    read_tool_calls,
)
from druthers.readers.sample_rows import get_field, has_field, make_missing_field_error
from druthers.readers.values import as_text, structured
from druthers.records import (
    Message,
    Response,
    Row,
    Sample,
    ToolCall,
    as_json,
    as_transcript,
    digest,
    get_response_messages,
)


def regex(pattern: str) -> Checker:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError("--judge", f"{pattern} is no pattern ({error})", "Write it as for Python") from None

    def check(response: Any) -> bool:
        return bool(compiled.search(_read_final_text(response)))

    return Checker(check, f"regex:{pattern}", ["regex", pattern])


def schema(file: str) -> Checker:
    """The whole answer must be the JSON, as a program that parses it would need."""
    from jsonschema import SchemaError, exceptions, validators
    from referencing import Registry

    try:
        rules = msgspec.json.decode((path := Path(file)).read_text(encoding="utf-8-sig"), type=dict)
        (kind := validators.validator_for(rules)).check_schema(rules)
    except (OSError, ValueError, RecursionError, SchemaError) as error:
        cause = f"no JSON schema can be read here ({getattr(error, 'message', error)})"
        raise InputError(file, cause, "Give schema:FILE.json") from None
    validator = kind(rules, registry=Registry())  # empty, so that a `$ref` is never fetched

    def check(response: Any) -> tuple[bool, str]:
        try:
            fault = exceptions.best_match(
                validator.iter_errors(msgspec.json.decode(_read_final_text(response)))
            )
        except (msgspec.DecodeError, RecursionError) as error:
            return False, f"The answer must be JSON alone ({error})."
        return not fault, f"{fault.json_path}: {fault.message:.300}" if fault else ""

    checker = Checker(check, f"schema:{path.name} ({digest(rules)[:6]})", ["schema", rules])
    checker.files = [path]
    return checker


class FieldChecker(Checker):
    """Compares the response with a field of its row."""

    def __init__(self, kind: str, field: str, compare: Callable[[Response, Any], bool | None]) -> None:
        self._kind, self._field = kind, field

        def check(row: Row) -> bool | None:
            return compare(_read_response(row), get_field(row, field))

        super().__init__(check, f"{kind}:{field}", [kind, field])

    def seen(self, answer: Sample) -> object:
        if not has_field(answer.fields, self._field):
            hint = f"Name the expected value as {self._kind}:FIELD"
            raise make_missing_field_error(answer.fields, answer.location, self._field, hint)
        return [answer.response, get_field(answer.fields, self._field)]


def match_exactly(response: Response, expected: Any) -> bool | None:
    """Equal to `expected` or to any item of it, apart from case, spacing, a final period and JSON layout."""
    items = decoded if isinstance(decoded := structured(expected), list) else []
    accepted = {_normalize_text(value) for value in (expected, *items)} - {""}
    return (
        _normalize_text(as_transcript(get_response_messages(response)[-1:])) in accepted if accepted else None
    )


def match_tool_calls(response: Response, expected: Any) -> bool | None:
    """Equal by name and parsed arguments. The calls of one turn are parallel, so their order is free.

    `expected` is a call, a list of calls, or messages. Text or an empty list expects no call. A response of
    one turn is compared with the first turn of `expected`.
    """
    if expected is None:
        return None
    actual_turns = _list_calls_by_turn(get_response_messages(response))
    decoded = structured(expected)
    if isinstance(decoded, str):
        expected_turns = _list_calls_by_turn(get_response_messages(parse_tagged_tool_calls(decoded)))
    elif are_messages(decoded):
        expected_turns = _list_calls_by_turn(read_messages(decoded))
    else:
        expected_calls = list(map(_normalize_call, read_tool_calls(decoded)))
        if len(actual_turns) == 1:
            return actual_turns[0] == sorted(expected_calls)
        turn_ends = list(accumulate(map(len, actual_turns), initial=0))
        expected_turns = [sorted(expected_calls[start:end]) for start, end in pairwise(turn_ends)]
        return turn_ends[-1] == len(expected_calls) and actual_turns == expected_turns
    if len(actual_turns) == 1:
        return actual_turns == expected_turns[:1]
    return list(filter(None, actual_turns)) == list(filter(None, expected_turns))


def _read_response(row: Row) -> Response:
    response = row["response"]
    if isinstance(response, str):
        return parse_tagged_tool_calls(response) if row.get("tools") else response
    return make_response(read_output(response)[0])


def _read_final_text(value: Any) -> str:
    """A response that ends in a tool call has that call as its text."""
    response = value if isinstance(value, str) else make_response(read_output(value)[0])
    return as_transcript(get_response_messages(response)[-1:])


def _list_calls_by_turn(messages: Sequence[Message]) -> list[list[tuple[str, str]]]:
    return [sorted(map(_normalize_call, turn.tool_calls)) for turn in messages if turn.role == "assistant"]


def _normalize_call(call: ToolCall) -> tuple[str, str]:
    return call.name, _normalize_json(msgspec.json.decode(call.arguments))


def _normalize_json(value: Any) -> str:
    """With sorted keys, and 4 for 4.0."""
    whole_numbers = msgspec.json.Decoder(
        float_hook=lambda text: int(n) if (n := float(text)).is_integer() else n
    )
    return msgspec.json.encode(whole_numbers.decode(as_json(value)), order="sorted").decode()


def _normalize_text(value: Any) -> str:
    """A table may have turned 4 into 4.0."""
    if isinstance(decoded := structured(value), dict | list):
        value = _normalize_json(decoded)
    text = " ".join(normalize("NFC", as_text(value)).casefold().split()).removesuffix(".")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


RULES: dict[str, Callable[[str], Checker]] = {
    "regex": regex,
    "schema": schema,
    "exact": partial(FieldChecker, "exact", compare=match_exactly),
    "tool_call": partial(FieldChecker, "tool_call", compare=match_tool_calls),
}
