"""What the tracing formats share: a logged input and output, in whatever form, as a sample."""

from typing import Any

from xxhash import xxh3_64_intdigest

from druthers.readers.messages import (
    are_messages,
    make_prompt,
    make_response,
    read_messages,
    split_conversation,
)
from druthers.readers.prompts import make_stored_state_error, require_self_contained
from druthers.readers.values import SHAPE_ERRORS, as_ids, as_text, at, structured
from druthers.records import Message, Row, Sample, Score, SpanRef, as_messages, get_response_messages

Entries = list[Sample | Score]

_FINISHES = {
    "truncated": (
        "length",
        "max_tokens",
        "max_output_tokens",
        "model_length",
        "incomplete",
        "truncated",
        "max_turns",
    ),
    "failed_run": ("error", "failed", "timeout", "cancelled", "abort", "content_filter", "safety"),
}
FINISH_DROP_REASONS = {
    finish: drop_reason for drop_reason, finishes in _FINISHES.items() for finish in finishes
}
FINISH_NAMES = ("finish_reason", "stop_reason", "done_reason", "status")
ANSWER_NAMES = ("output", "answer", "response", "result", "text", "content", "completion")


def get_finish_drop_reason(*finishes: Any) -> str | None:
    if finishes == ("stop",):
        return None
    return next(
        filter(None, (FINISH_DROP_REASONS.get(str(finish).strip().lower()) for finish in finishes)), None
    )


def read_call(
    given: Any,
    returned: Any,
    link: SpanRef,
    drop_reason: str | None = None,
    system: Any = None,
    tools: Any = None,
    fields: Row | None = None,
) -> Sample:
    """A wrapper's input and output are whatever the application passed, so they may be unreadable."""
    fields = fields or {}
    if link.kind == "step":
        return Sample("", "", fields, link=link)
    try:
        request = structured(given)
        if isinstance(request, dict):
            system = system or request.get("system") or request.get("instructions")
            tools = tools or request.get("tools") or request.get("functions")
            if link.kind != "wrapper":
                _require_complete_request(request)
        asked, (answered, ending) = _input(request, given), read_output(returned, link.kind != "call")
    except SHAPE_ERRORS:
        if link.kind != "wrapper":
            raise
        return Sample("", "", fields, drop_reason=drop_reason, link=link)
    if any(message.role == "user" for message in answered):  # a graph returns the whole conversation
        asked = [message for message in asked if message.role == "system" != answered[0].role]
    if len(answered) > 1 and all(message.role == "assistant" for message in answered):
        ending, answered = "several_answers", answered[-1:]
    start = next((index for index, turn in enumerate(answered) if turn.role == "assistant"), len(answered))
    prompt = make_prompt([*asked, *answered[:start]], system, tools)
    return Sample(
        prompt, make_response(answered[start:]), fields, drop_reason=drop_reason or ending, link=link
    )


def read_correction(value: Any, targets: tuple[str, ...]) -> Sample:
    response = split_conversation(read_output(value, unwrap=True)[0], "turn")[1]
    return Sample("", response, corrects=True, link=SpanRef("correction", targets))


def apply_score_scope(sample: Sample, scope: str) -> None:
    """Move the boundary between prompt and response to where a score of this `scope` begins."""
    if sample.corrects or not sample.response:
        return
    has_earlier_turn = type(sample.prompt) is tuple and any(
        turn.role == "assistant" for turn in sample.prompt
    )
    if sample.prompt and (has_earlier_turn or type(sample.response) is tuple):
        conversation = [*as_messages(sample.prompt), *get_response_messages(sample.response)]
        prompt_messages, sample.response = split_conversation(conversation, scope)
        sample.prompt = make_prompt(prompt_messages)
    if sample.link:
        messages = get_response_messages(sample.response)
        sample.link.turn_keys = tuple(_hash_turn(turn) for turn in messages if turn.role == "assistant")


def set_group(sample: Sample, row: Row, path: str) -> bool:
    """Take `sample.group` from the record or its metadata. Returns whether either has `path`."""
    sample.group = "".join(as_ids(at(sample.fields, path)) or as_ids(at(row, path)))
    if sample.link:
        sample.link.group = sample.group
    return bool(sample.group)


def get_metadata(value: Any) -> Row:
    metadata = structured(value)
    return metadata if isinstance(metadata, dict) else {}


def _hash_turn(message: Message) -> int:
    calls = "".join(call.name + call.arguments for call in message.tool_calls)
    return xxh3_64_intdigest((message.content.strip() + calls).encode())


def _require_complete_request(request: Row) -> None:
    """The Responses API can take a stored conversation or a stored prompt by its id."""
    require_self_contained(request)
    if "model" in request:
        if request.get("conversation") and not are_messages(request["conversation"]):
            raise make_stored_state_error("conversation")
        if isinstance(request.get("prompt"), dict) and "id" in request["prompt"]:
            raise make_stored_state_error("prompt.id")


def _input(value: Any, logged: Any) -> list[Message]:
    if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], dict):  # a batch of one
        value = logged = value[0]
    if are_messages(value):
        return read_messages(value)
    if not isinstance(value, dict):
        return [Message("user", value if isinstance(value, str) else as_text(logged))]
    if "messages" in value or "model" in value:
        inner = value.get("messages") or value.get("input") or value.get("prompt")
    else:  # with several arguments, nothing says which of them the model saw
        arguments = [argument for argument in value.values() if argument]
        inner = arguments[0] if len(arguments) == 1 else None
    return [Message("user", inner)] if isinstance(inner, str) else _input(inner, inner)


def read_output(logged: Any, unwrap: bool = False) -> tuple[list[Message], str | None]:
    """The messages, and any drop_reason that their finish reason shows. With `unwrap`, {"answer": x} is x."""
    value = structured(logged)
    if isinstance(value, dict):
        if (choices := value.get("choices", value.get("generations"))) is not None:
            choices = choices[0] if choices and isinstance(choices[0], list) else choices
            messages = [
                m for choice in choices for m in read_output(choice.get("message") or choice["text"])[0]
            ]
            ends = [c.get(name) for c in choices for name in FINISH_NAMES]
            ends += [(c.get("generation_info") or {}).get("finish_reason") for c in choices]
            return messages, get_finish_drop_reason(*ends)
        for name in ("messages", "output"):
            if not are_messages(value) and are_messages(value.get(name)):
                return read_output(value[name])[0], get_finish_drop_reason(value.get("status"))
    if are_messages(value):
        last = value[-1] if isinstance(value, list) else value
        ends = [
            each.get(name) for each in (last, last.get("response_metadata") or {}) for name in FINISH_NAMES
        ]
        return read_messages(value), get_finish_drop_reason(*ends)
    if unwrap and isinstance(value, dict):
        value = logged = next((value[name] for name in ANSWER_NAMES if value.get(name)), value or None)
    return [
        Message("assistant", value if isinstance(value, str) else as_text(None if value == {} else logged))
    ], None
