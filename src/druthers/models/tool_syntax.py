"""The syntax of tool calls, derived from how a chat template renders one probe call.

The arguments are a JSON object, a Python call's keywords, or values between tags.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple

from druthers.records import Row, ToolCall, as_json

PROBE_ARGUMENTS = {"first_key": "first_value", "second_key": 7}
PROBE_CALL = ToolCall("probeid00", "probe_function", as_json(PROBE_ARGUMENTS))
NAME_PATTERN = r"(?P<name>[\w.-]+)"
JSON_CONSTANTS = {"true": True, "false": False, "null": None}

# Takes the text, the arguments' offset and the tool's JSON schema. Returns the arguments and their end.
type ReadArguments = Callable[[str, int, Row], tuple[Any, int]]


class CallSyntax(NamedTuple):
    first_call: re.Pattern[str]  # up to the arguments
    later_call: re.Pattern[str]  # looser, since templates separate calls in many ways
    read_arguments: ReadArguments

    def parse(self, text: str, tools: list[Row]) -> tuple[str, list[ToolCall]]:
        """The text before the first call, and the calls. Malformed arguments raise an exception."""
        functions = [tool["function"] for tool in tools if "function" in tool]
        schemas = {function["name"]: function.get("parameters", {}) for function in functions}
        first_match = match = self.first_call.search(text)
        calls = []
        while match:
            arguments, end = self.read_arguments(text, match.end(), schemas.get(match["name"], {}))
            calls.append(ToolCall("", match["name"], as_json(arguments)))
            match = self.later_call.search(text, end)
        return text[: first_match.start()] if first_match else text, calls


def derive_syntaxes(probe_text: str) -> Iterator[CallSyntax]:
    """Candidates, of which the caller keeps the first that reads `probe_text` back."""
    opening, _, rest = probe_text.partition(PROBE_CALL.name)
    layout = re.fullmatch(r"(.*?)first_key(.*?)first_value(.*?)second_key.*?7(.*)", rest, re.DOTALL)
    if layout is None:
        return
    before_key, before_value, between_arguments, closing = layout.groups()

    def make_syntax(after_name: str, read_arguments: ReadArguments, later_opening: str = "") -> CallSyntax:
        ending = NAME_PATTERN + r"\s*" + _to_pattern(after_name)
        patterns = (re.compile(_to_pattern(start) + ending) for start in (opening, later_opening))
        return CallSyntax(next(patterns), next(patterns), read_arguments)

    if "{" in before_key:
        yield make_syntax(before_key.rpartition("{")[0], _read_json_arguments)
    if before_key == "(":
        yield make_syntax("(", _read_python_arguments)
    value_end = re.match(r"\s*<[^<>]*>", commonprefix([between_arguments, closing]))
    if value_end:
        key_start = between_arguments.removeprefix(value_end[0]).strip()
        argument = (
            rf"\s*{re.escape(key_start)}([\w.-]+){re.escape(before_value)}(.*?){re.escape(value_end[0])}"
        )
        read_arguments = partial(_read_tagged_arguments, re.compile(argument, re.DOTALL))
        yield make_syntax(before_key.removesuffix(key_start), read_arguments, opening[opening.rfind("<") :])


def _read_json_arguments(text: str, start: int, schema: Row) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, start)


def _read_python_arguments(text: str, start: int, schema: Row) -> tuple[Any, int]:
    """The call ends at the first parenthesis at which it parses, since a string may hold others."""
    for parenthesis in re.compile(r"\)").finditer(text, start):
        with suppress(SyntaxError):
            call = ast.parse(f"f({text[start : parenthesis.end()]}", mode="eval").body
            if not isinstance(call, ast.Call) or call.args:
                break
            return {
                keyword.arg: _evaluate_literal(keyword.value) for keyword in call.keywords
            }, parenthesis.end()
    raise ValueError("the call does not end in keyword arguments")


def _evaluate_literal(node: ast.expr) -> Any:
    """Templates write nested values as JSON, whose constants are names to Python."""

    class ReplaceConstants(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.Constant:
            return ast.Constant(JSON_CONSTANTS[name.id])

    return ast.literal_eval(ReplaceConstants().visit(node))


def _read_tagged_arguments(argument: re.Pattern[str], text: str, start: int, schema: Row) -> tuple[Any, int]:
    """Tags do not show a value's type, so it is JSON unless the schema says that it is a string."""
    arguments: Row = {}
    while match := argument.match(text, start):
        name, value = match.groups()
        arguments[name], start = value, match.end()
        if schema.get("properties", {}).get(name, {}).get("type") != "string":
            with suppress(ValueError):
                arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
    return arguments, start


def _to_pattern(literal: str) -> str:
    """A pattern for `literal` with any white space and any call id."""
    parts = [r"\s*".join(map(re.escape, "".join(part.split()))) for part in literal.split(PROBE_CALL.id)]
    return r"\s*[\w-]*\s*".join(parts) + r"\s*"
