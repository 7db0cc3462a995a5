"""Tool calls in a local model's output, in the syntax that its chat template renders.

A probe call is rendered with the template, and the first parser that reads it back is used: the model's
response template in transformers, or else a pattern derived from the probe itself.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from transformers.cli.serving.utils import get_response_template

from druthers.errors import InputError
from druthers.models.chat import ChatFormat
from druthers.models.tool_syntax import PROBE_ARGUMENTS, PROBE_CALL, CallSyntax, derive_syntaxes
from druthers.records import TOOLS, Message, Row, ToolCall, as_json

PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_CALL.name,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {
                "first_key": {"type": "string", "description": "A text."},
                "second_key": {"type": "integer", "description": "A number."},
            },
            "required": list(PROBE_ARGUMENTS),
        },
    },
}
PROBE_PROMPT = (Message(TOOLS, as_json([PROBE_TOOL])), Message("user", "Call the probe."))

# Takes the prompt's ids, the output's ids and the tools. Returns the text before the calls, and the calls.
type Parse = Callable[[Sequence[int], Sequence[int], list[Row]], tuple[str, list[ToolCall]]]


class ToolCallParser:
    def __init__(self, chat: ChatFormat, config: Any) -> None:
        self._tokenizer = tokenizer = chat.tokenizer
        (probe,) = chat.tokenize_generated(PROBE_PROMPT, (Message("assistant", "", (PROBE_CALL,)),), True)
        prompt_ids, output_ids = probe.ids[: probe.start], probe.ids[probe.start :]
        # Some models end a call with another token than a text.
        last_token = tokenizer.added_tokens_decoder.get(output_ids[-1])
        self.stop_ids = [output_ids[-1]] if last_token and last_token.special else []
        probe_text = tokenizer.decode(output_ids)
        for self._parse in _iter_parsers(tokenizer, config, probe_text):
            message = self.parse(prompt_ids, output_ids[: len(output_ids) - len(self.stop_ids)], [PROBE_TOOL])
            calls = [(call.name, call.arguments) for call in message.tool_calls] if message else []
            if calls == [(PROBE_CALL.name, PROBE_CALL.arguments)]:
                return
        cause = f"the tool-call syntax of its chat template cannot be parsed ({probe_text!r:.120})"
        hint = "Serve the model with a tool parser and name it as NAME@URL, or give another --chat-template"
        raise InputError(tokenizer.name_or_path, cause, hint)

    def parse(self, prompt_ids: Sequence[int], output_ids: Sequence[int], tools: list[Row]) -> Message | None:
        """`output_ids` lack their stop token. None if they hold no call, or a malformed one."""
        try:
            text, calls = self._parse(prompt_ids, [*output_ids, *self.stop_ids], tools)
        except ValueError, LookupError, SyntaxError, TypeError, RecursionError:
            return None
        content = self._tokenizer.decode(
            self._tokenizer.encode(text, add_special_tokens=False), skip_special_tokens=True
        )
        return Message("assistant", content.strip(), tuple(calls)) if calls else None


def _iter_parsers(tokenizer: Any, config: Any, probe_text: str) -> Iterator[Parse]:
    if response_template := get_response_template(tokenizer, config):
        yield partial(_parse_with_response_template, tokenizer, response_template)
    for syntax in derive_syntaxes(probe_text):
        yield partial(_parse_with_syntax, tokenizer, syntax)


def _parse_with_response_template(
    tokenizer: Any, template: Row, prompt_ids: Sequence[int], output_ids: Sequence[int], tools: list[Row]
) -> tuple[str, list[ToolCall]]:
    parsed = tokenizer.parse_response(list(output_ids), template, prefix=list(prompt_ids), tools=tools)
    functions = [call["function"] for call in parsed.get("tool_calls") or ()]
    calls = [ToolCall("", str(each["name"]), as_json(each.get("arguments") or {})) for each in functions]
    return parsed.get("content") or "", calls


def _parse_with_syntax(
    tokenizer: Any, syntax: CallSyntax, prompt_ids: Sequence[int], output_ids: Sequence[int], tools: list[Row]
) -> tuple[str, list[ToolCall]]:
    return syntax.parse(tokenizer.decode(output_ids), tools)
