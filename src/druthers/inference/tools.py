"""The functions of a user's Python file as tools: their JSON schemas, and running a model's calls."""

import asyncio
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import msgspec

from druthers.errors import InputError
from druthers.records import Row, ToolCall
from druthers.user_code import describe_exception, load_module

ROW_PARAMETER = "row"  # receives the episode's own copy of its row, and is hidden from the model
HINT = "Give a Python file whose public functions are the tools, with type hints and docstrings"
_ARGUMENT_SECTION = re.compile(r"^(?:Args|Arguments|Parameters):\s*$", re.MULTILINE)


class ToolResult(NamedTuple):
    content: str
    is_error: bool


class Toolbox:
    """The functions that the file's `__all__` names or, without one, the public ones that it defines."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(path, "no such file", HINT)
        module = load_module(path, path.read_bytes())
        defined = [
            name
            for name, value in vars(module).items()
            if getattr(value, "__module__", "") == module.__name__
        ]
        names = getattr(module, "__all__", [name for name in defined if not name.startswith("_")])
        members = {name: getattr(module, name, None) for name in names}
        self.functions: dict[str, Callable[..., Any]] = {
            name: member
            for name, member in members.items()
            if callable(member) and not inspect.isclass(member)
        }
        if not self.functions:
            raise InputError(path, "it defines no public function", HINT)
        self.path, self.schemas = path, []
        for name, function in self.functions.items():
            try:
                self.schemas.append(describe_function(name, function))
            except (NameError, TypeError) as error:
                cause = f"the type hints of `{name}` have no JSON schema ({error})"
                raise InputError(path, cause, "Use str, int, float, bool, list, dict or Literal") from None

    def call(self, call: ToolCall, row: Row) -> ToolResult:
        """An exception, an unknown tool or a wrong argument becomes the result, for the model to read."""
        try:
            value = self._invoke(call, row)
            content = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()
        except (Exception, SystemExit) as error:
            return ToolResult(f"Error: {describe_exception(error)}", is_error=True)
        return ToolResult(content, is_error=False)

    def _invoke(self, call: ToolCall, row: Row) -> Any:
        if call.name not in self.functions:
            raise LookupError(f"there is no tool named {call.name}")
        function, arguments = self.functions[call.name], msgspec.json.decode(call.arguments)
        if not isinstance(arguments, dict):
            raise TypeError("the arguments must be a JSON object")
        if ROW_PARAMETER in inspect.signature(function).parameters:
            arguments[ROW_PARAMETER] = row
        value = function(**arguments)
        return asyncio.run(value) if inspect.iscoroutine(value) else value


def describe_function(name: str, function: Callable[..., Any]) -> Row:
    """OpenAI's tool definition, from the signature and a docstring with an optional `Args:` section."""
    summary, *sections = _ARGUMENT_SECTION.split(inspect.getdoc(function) or "", maxsplit=1)
    hints, properties, required = get_type_hints(function), {}, []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == ROW_PARAMETER or parameter.kind in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        ):
            continue
        schema = _describe_type(hints.get(parameter.name, Any))
        documented = re.search(rf"^\s+{parameter.name}(?: \(.*?\))?: *(.+)", "".join(sections), re.MULTILINE)
        properties[parameter.name] = schema | {"description": documented[1]} if documented else schema
        if parameter.default is parameter.empty:
            required.append(parameter.name)
    parameters = {"type": "object", "properties": properties, "required": required}
    definition = {"name": name, "description": summary.strip() or name, "parameters": parameters}
    return {"type": "function", "function": definition}


def _describe_type(annotation: Any) -> Row:
    """Arguments arrive as plain JSON values, so a class is refused."""
    schema = msgspec.json.schema(annotation)
    if "$defs" in schema:
        raise TypeError(f"{annotation} is a class")
    if "enum" in schema and all(isinstance(value, str) for value in schema["enum"]):
        schema = {"type": "string"} | schema  # chat templates expect a type
    return schema
