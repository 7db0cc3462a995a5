"""A row's whole input: the prompt with its system message, earlier turns, tools and retrieved context.

A field that changes the input and cannot be applied makes the row an error, so that none is ignored.
"""

from collections.abc import Sequence
from typing import Any

from druthers.errors import RowError
from druthers.readers.messages import are_messages, make_prompt, read_messages
from druthers.readers.schema import Schema
from druthers.readers.values import as_text, is_set, structured
from druthers.records import Message, Prompt, Row

INPUT_FIELDS = (
    "system",
    "history",
    "tools",
    "context",
    "media",
    "previous_response_id",
    "chat_template_kwargs",
)
CONTEXT_SEPARATOR = "\n\n"
PASSAGE_KEYS = ("text", "content", "page_content")


class PromptReader:
    """For the rows of one schema."""

    def __init__(self, schema: Schema) -> None:
        getters = {field: schema.make_list_getter(field) for field in INPUT_FIELDS}
        self._getters = {field: getter for field, getter in getters.items() if getter}
        self.has_inputs = bool(self._getters)

    def read_prompt(
        self, row: Row, messages: Sequence[Message], has_history: bool = False, later: Sequence[Message] = ()
    ) -> tuple[Prompt, str]:
        """The prompt that ends in `messages`, and the retrieved text that was inserted into it.

        `has_history` says that `messages` is a whole conversation. `later` is the response, whose tool
        results may be where the model saw the retrieved text.
        """
        if not self._getters:
            return make_prompt(messages), ""
        values = {field: next(filter(None, get(row)), None) for field, get in self._getters.items()}
        require_self_contained(values)
        if not has_history:
            messages = [*_read_history(values.get("history")), *messages]
        passages = _read_passages(values.get("context"))
        tool_results = [message for message in later if message.role == "tool"]
        messages, context = _insert_context(messages, passages, tool_results)
        return make_prompt(messages, values.get("system"), values.get("tools")), context


def require_self_contained(request: Row) -> None:
    """Refuse a request whose input is partly stored on a server, is not text, or is rendered another way."""
    if is_set(request.get("previous_response_id")):
        raise make_stored_state_error("previous_response_id")
    if is_set(structured(request.get("media"))):
        raise RowError("the row has an image, audio or video", "Keep to rows of text", "not_text")
    template_arguments = structured(request.get("chat_template_kwargs"))
    if template_arguments and template_arguments != {"enable_thinking": False}:
        cause = f"`chat_template_kwargs` is {template_arguments!r:.60}, which changes the rendered prompt"
        hint = "Set these variables in a template for --chat-template, and delete the field"
        raise RowError(cause, hint, "unsupported_field")


def make_stored_state_error(field: str) -> RowError:
    cause = f"`{field}` refers to input that a server stores and the log lacks"
    return RowError(cause, "Log the whole conversation with each request", "stored_state")


def _read_history(value: Any) -> list[Message]:
    """Messages, [question, answer] pairs, or else one user turn."""
    history = structured(value)
    if not history:
        return []
    if isinstance(history, list) and all(isinstance(pair, list) for pair in history):
        return [
            Message(role, as_text(text))
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return read_messages(history) if are_messages(history) else [Message("user", as_text(value))]


def _read_passages(value: Any) -> list[str]:
    """An object that is no document is the application's bookkeeping, and numbers are Ollama's token ids."""
    decoded = structured(value)
    if isinstance(decoded, dict):
        return [_read_document(decoded)] if _is_document(decoded) else []
    items = decoded if isinstance(decoded, list) else [value]
    passages = [_read_document(item) for item in items if isinstance(item, str | dict | list)]
    return [passage for passage in passages if passage.strip()]


def _is_document(item: Any) -> bool:
    return isinstance(item, dict) and any(isinstance(item.get(key), str) for key in PASSAGE_KEYS)


def _read_document(item: Any) -> str:
    if not _is_document(item):
        return as_text(item)
    text: str = next(item[key] for key in PASSAGE_KEYS if isinstance(item.get(key), str))
    return f"{item['title']}\n{text}" if item.get("title") else text


def _insert_context(
    messages: Sequence[Message], passages: list[str], tool_results: Sequence[Message]
) -> tuple[Sequence[Message], str]:
    """Put the passages before the last user message, unless the conversation already quotes one."""
    user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
    if not passages or not user_indices or not messages[user_indices[-1]].content.strip():
        return messages, ""
    inputs = [message.content for message in (*messages, *tool_results) if message.role != "assistant"]
    if any(passage.strip() in content for passage in passages for content in inputs):
        return messages, ""
    index, context = user_indices[-1], CONTEXT_SEPARATOR.join(passages)
    question = Message("user", context + CONTEXT_SEPARATOR + messages[index].content)
    return [*messages[:index], question, *messages[index + 1 :]], context
