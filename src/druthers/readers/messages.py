"""Chat messages in every dialect, read as one: OpenAI, Anthropic, ShareGPT, LangChain, Inspect and OTel."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from druthers.errors import RowError
from druthers.readers.values import as_text, structured
from druthers.records import TOOLS, Message, Prompt, Response, Row, ToolCall, as_json

_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "ai", "model", "bot", "chatgpt", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_call_output", "tool_response"),
}
ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
REMEDY = 'Give text, or a list of {"role": ..., "content": ...}'
# How OpenAI, Axolotl and ms-swift say whether a message is trained on.
TARGET_MARKERS = frozenset(("weight", "train", "training", "loss", "loss_scale"))
PARTIAL_TARGET_MARKERS = frozenset(("train_detail", "training_detail"))
_TOOL_CALL_BLOCK = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_messages(value: Any) -> list[Message]:
    """One message, or a list of them."""
    messages: list[Message] = []
    for item in value if isinstance(value, list) else [value]:
        if type(item) is not dict and type(item := structured(item)) is not dict:
            raise RowError(f"a {type(item).__name__} where a chat message was expected", REMEDY)
        role, content = item.get("role"), item.get("content")
        if len(item) == 2 and role in ("system", "user", "assistant") and type(content) is str:
            messages.append(Message(role, content))
            continue
        for message in _read(item):
            if message.tool_calls and not message.content and messages and messages[-1].role == "assistant":
                previous = messages.pop()  # one turn, which some logs give as one item per call
                calls, is_target = previous.tool_calls + message.tool_calls, previous.is_target
                message = Message("assistant", previous.content, calls, "", is_target and message.is_target)
            messages.append(message)
    return messages


def are_messages(value: Any) -> bool:
    first = structured(value[0]) if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    message = _unwrapped(first)
    has_body = not message.keys().isdisjoint(
        ("content", "contents", "parts", "value", "tool_calls", "call_id")
    )
    return (has_body and _spelled_role(message) in ROLES) or message.get("type") in REASONING_PARTS


def make_prompt(messages: Sequence[Message], system: Any = None, tools: Any = None) -> Prompt:
    """The whole input. A lone user message is the same prompt as its text, and no question is no prompt."""
    for message in messages:
        if message.role in ("user", "system") and message.content and not message.content.isspace():
            break
    else:
        return ""
    if len(messages) > 1:  # all of a prompt is context, so a marker would only change its hash
        messages = [turn if turn.is_target else replace(turn, is_target=True) for turn in messages]
    if system and messages[0].role != "system":
        parts = system if isinstance(system, list) else as_text(system)
        messages = [*read_messages({"role": "system", "content": parts}), *messages]
    if tools and isinstance(listed := structured(tools), list):
        # Bare names say which tools a run used, and are no part of its input.
        offered = [_tool(tool) for tool in map(structured, listed) if isinstance(tool, dict)]
        messages = [Message(TOOLS, as_text(offered)), *messages] if offered else messages
    if len(messages) == 1 and messages[0].role == "user":
        return messages[0].content
    return _with_call_ids(messages) if len(messages) > 2 else tuple(messages)


def make_response(messages: Sequence[Message]) -> Response:
    """The messages through the last trained assistant turn, after which nothing is the model's work."""
    end = len(messages)
    while end and not (messages[end - 1].role == "assistant" and messages[end - 1].is_target):
        end -= 1
    if end == 0:
        return ""
    if end == 1 and not messages[0].tool_calls:
        return messages[0].content
    return _with_call_ids(messages[:end], "answer")


def split_conversation(messages: Sequence[Message], scope: str) -> tuple[Sequence[Message], Response]:
    """The prompt's messages, and the response that a score of this `scope` covers.

    A `turn` follows the last user message that has a reply. An `episode` follows the first one, so that an
    agent's greeting is context. Without a reply in scope, the response is empty.
    """
    last_user_index, start = -1, None
    for index, message in enumerate(messages):
        if message.role == "user":
            last_user_index = index
        elif message.role == "assistant" and message.is_target:
            starts_new_turn = start is not None and start < last_user_index
            is_first_reply = starts_new_turn and all(turn.role != "user" for turn in messages[:start])
            if start is None or (starts_new_turn and scope == "turn") or is_first_reply:
                start = index
    if start is None:
        return messages, ""
    return messages[:start], make_response(messages[start:])


def turns(value: Any, role: str) -> list[Message]:
    """Messages or content parts. A string is one turn of text, even if it holds JSON."""
    if isinstance(value, str):
        return [Message(role, value)]
    if are_messages(value):
        return read_messages(value)
    if isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value):
        return read_messages({"role": role, "content": value})
    if role == "user" and isinstance(value, list | dict) and value:
        raise RowError(
            "the prompt is neither text nor chat messages", f"{REMEDY}, or name a part of it with --field"
        )
    return [Message(role, as_text(value) if value or role != "user" else "")]


def decode_messages(text: str) -> Any:
    """The chat messages whose JSON is `text`, or else `text`. For formats that can hold only strings."""
    if text.startswith(("[{", "[\n", "[ ")) and are_messages(decoded := structured(text)):
        return decoded
    return text


def read_tool_calls(value: Any) -> tuple[ToolCall, ...]:
    """One call or a list of calls, in any dialect."""
    return tuple(map(_call, value if isinstance(value, list) else [value]))


def parse_tagged_tool_calls(text: str) -> Response:
    """Text in which a server left `<tool_call>` blocks unparsed. If one is malformed, it all stays text."""
    calls = list(map(structured, _TOOL_CALL_BLOCK.findall(text)))
    if not calls or not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        return text
    content = _TOOL_CALL_BLOCK.sub("", text).strip()
    return make_response([Message("assistant", content, read_tool_calls(calls))])


def _unwrapped(item: Row) -> Row:
    """OpenInference and LangChain put the message one level down."""
    if isinstance(inner := item.get("message") or item.get("kwargs") or item.get("data"), dict):
        path = item.get("id")
        return {"type": path[-1] if isinstance(path, list) else item.get("type")} | inner
    return item


def _spelled_role(item: Row) -> str:
    role = str(item.get("role") or item.get("from") or item.get("type")).strip().lower()
    return role.removesuffix("chunk").removesuffix("message")


def _read(item: Row) -> Iterator[Message]:
    item = _unwrapped(item)
    if (spelled := _spelled_role(item)) in REASONING_PARTS:
        return
    if spelled not in ROLES:
        raise RowError(
            f"a message has the unknown role `{spelled:.40}`", "Use system, user, assistant or tool"
        )
    bodies = (item.get(name) for name in ("content", "contents", "parts", "value", "output", "refusal"))
    role, body = ROLES[spelled], next((body for body in bodies if body is not None), None)
    calls = item.get("tool_calls") or (item.get("additional_kwargs") or {}).get("tool_calls")
    calls = structured(calls or item.get("function_call")) or []
    if spelled in ("function_call", "tool_call"):
        calls, body = structured(body) or item, None
    calls = list(calls) if isinstance(calls, list) else [calls]
    if role == "tool" and isinstance(body, dict) and body.get("type") == "function":
        return  # Langfuse lists the tools on offer among the turns
    texts, results = [], []
    for part in body if isinstance(body, list) else [as_text(body)]:
        part = part.get("message_content", part) if isinstance(part, dict) else {"text": part}
        kind = part.get("type")
        if len(part) > 2 and not _is_target(part, role):
            raise _unsupported_marker("a part of a message is marked as not trained")
        if kind in ("tool_call", "tool_use"):
            calls.append(part)
        elif kind in ("tool_call_response", "tool_result"):
            result = next((part[name] for name in ("response", "result", "content") if name in part), None)
            results.append(
                Message("tool", _text_of(result), (), part.get("tool_use_id") or part.get("id") or "")
            )
        elif (
            kind in TEXT_PARTS
            and (text := part.get("text", part.get("content", part.get("refusal")))) is not None
        ):
            texts.append(as_text(text))
        elif role == "tool":
            texts.append(as_text(part))
        elif kind not in REASONING_PARTS:
            raise RowError(
                f"a message holds `{kind or 'other'!s:.40}` content", "Keep to rows of text", "not_text"
            )
    yield from results
    if texts or not results:
        distinct = dict.fromkeys(map(_call, calls))  # LangChain gives a call both as a part and in the list
        call_id = item.get("tool_call_id") or item.get("call_id") if role == "tool" else None
        yield Message(role, "\n".join(texts), tuple(distinct), str(call_id or ""), _is_target(item, role))


def _is_target(item: Row, role: str) -> bool:
    """False for an assistant turn that is marked as context. A marker that cannot be applied is refused."""
    for name in PARTIAL_TARGET_MARKERS.intersection(item):
        if item[name]:
            raise _unsupported_marker(f"`{name}` trains on a part of a message")
    markers = {name: item[name] for name in TARGET_MARKERS.intersection(item) if item[name] is not None}
    for name, value in markers.items():
        if role != "assistant" and value is True:
            raise _unsupported_marker(f"`{name}` asks to train on a {role} turn")
        if role == "assistant" and value not in (0, 1):
            raise _unsupported_marker(f"`{name}` is {value!r:.40} on an assistant turn")
    return role != "assistant" or all(markers.values())


def _unsupported_marker(cause: str) -> RowError:
    return RowError(cause, "Mark whole assistant turns, with a `weight` of 0 or 1", "unsupported_field")


def _text_of(result: Any) -> str:
    if isinstance(result, list) and all(isinstance(part, dict) and "text" in part for part in result):
        return "\n".join(as_text(part["text"]) for part in result)
    return as_text(result)


def _call(call: Row) -> ToolCall:
    call = call.get("tool_call", call)
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments: Any = next(
        (function[name] for name in ("arguments", "args", "input", "kwargs") if function.get(name)), {}
    )
    # Arguments that are not JSON are the model's own mistake, and are kept as a JSON string.
    return ToolCall(
        str(call.get("call_id") or call.get("id") or ""),
        str(function.get("name") or call["function"]),
        as_json(structured(arguments)),
    )


def _tool(tool: Row) -> Row:
    function = tool.get("function") or tool
    schema = structured(function.get("parameters") or function.get("input_schema"))
    described = {
        "name": function.get("name"),
        "description": function.get("description"),
        "parameters": schema,
    }
    if not described["name"]:  # a service's built-in tool
        return tool
    return {"type": "function", "function": {key: value for key, value in described.items() if value}}


def _with_call_ids(messages: Sequence[Message], stem: str = "call") -> tuple[Message, ...]:
    """Where the log has no ids, each result is taken to answer the oldest open call."""
    named, waiting = [], list[str]()
    for position, message in enumerate(messages):
        if message.tool_calls:
            calls = tuple(
                replace(call, id=call.id or f"{stem}_{position}_{n}")
                for n, call in enumerate(message.tool_calls)
            )
            message, waiting = replace(message, tool_calls=calls), [call.id for call in calls]
        elif message.role == "tool" and waiting and not message.tool_call_id:
            message = Message("tool", message.content, (), waiting.pop(0))
        named.append(message)
    return tuple(named)
