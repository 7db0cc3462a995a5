"""Unpaired training rows: a prompt with its completion, a trajectory, or a conversation."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from druthers.errors import RowError
from druthers.readers.messages import read_messages, split_conversation, turns
from druthers.readers.preferences import is_duel, is_pair, make_sample, read_pair, read_prompt_messages
from druthers.readers.score_values import read_score
from druthers.readers.values import SHAPE_ERRORS, list_fields, number, plain_name, structured, to_row_error
from druthers.records import TEN, Group, Location, Message, Prompt, Row, Sample

RESPONSE_NAMES = ("completion", "turns", "response", "output")
CONVERSATION_NAMES = ("messages", "conversations")
LABEL_NAMES = ("label", "kto_tag")

type Target = Literal["imitation", "score", "label"]  # what the loss learns from a row


def read_demonstrations(
    rows: Iterable[tuple[Location, Row | RowError]], target: Target
) -> tuple[list[Group], Counter[str]]:
    """The samples of each prompt, and the number of rows dropped by reason."""
    groups, dropped = dict[Prompt, Group](), Counter[str]()
    for location, row in rows:
        if isinstance(row, RowError):
            raise row.at(location)
        try:
            examples = _read_examples({plain_name(name): value for name, value in row.items()}, target)
        except SHAPE_ERRORS as error:
            raise to_row_error(error).at(location) from None
        if not examples:
            dropped["undesirable"] += 1
        for sample, score in examples:
            if not (sample.prompt and str(sample.response).strip()):
                dropped["empty_side"] += 1
                continue
            group = groups.setdefault(sample.prompt, Group([]))
            group.samples.append(sample)
            group.scores.append(score)
    return list(groups.values()), dropped


def _read_examples(row: Row, target: Target) -> list[tuple[Sample, float | None]]:
    """A pair gives its chosen side to imitate, and both sides to label."""
    if row.get("loss_scale") not in (None, 1):
        raise RowError("`loss_scale` weights this row", "Delete it, and give turns a `weight` of 0 or 1")
    if is_pair(row) and not is_duel(row):
        chosen, rejected, _ = read_pair({"rejected": ""} | row if "chosen" in row else row)
        return [(chosen, 1.0), (rejected, 0.0)] if target == "label" else [(chosen, None)]
    sample = _read_sample(row, target)
    if target == "score":
        score = number(row.get("score"))
        if score is None or not TEN.low <= score <= TEN.high:
            hint = "Give pairs, or answers with a `score` from 0 to 10, as `druthers build` writes them"
            raise RowError(f"`score` is {row.get('score')!r:.40}", hint)
        return [(sample, score / TEN.high)]
    name = next((name for name in LABEL_NAMES if row.get(name) is not None), LABEL_NAMES[0])
    label = read_score(row.get(name))[0]
    if target == "label":
        if label not in (0, 1):
            hint = "Give true or false, as in the kto.jsonl of `druthers build`"
            raise RowError(f"`{name}` is {row.get(name)!r:.40}", hint)
        return [(sample, label)]
    if label == 0 and str(row[name]).strip().lower() != "false":
        cause = f"`{name}` is {row[name]!r:.40}, which may mark an undesirable response"
        raise RowError(cause, "Write false to leave the row out, or rename the field")
    return [] if label == 0 else [(sample, None)]


def _read_sample(row: Row, target: Target) -> Sample:
    """Assistant turns inside a prompt are context, and so are those that a marker excludes."""
    response_name = next((name for name in RESPONSE_NAMES if name in row), None)
    if response_name and (context := read_prompt_messages(row)):
        messages = turns(row[response_name] or "", "assistant")
        if context[-1:] != messages[-1:]:  # `messages` can hold the response too
            return make_sample(row, context, messages)
    conversation_name = next((name for name in CONVERSATION_NAMES if row.get(name)), None)
    if conversation_name is None:
        hint = "Give rows of prompt and completion, of task and turns, or of messages"
        raise RowError(f"no prompt with an answer (the row has: {list_fields(row)})", hint)
    messages = read_messages(structured(row[conversation_name]))
    start = _find_response_start(messages, row, target)
    return make_sample(row, messages[:start], messages[start:])


def _find_response_start(messages: list[Message], row: Row, target: Target) -> int:
    """SFT imitates every turn that has a prompt. A label is about the reply to the last user turn."""
    if row.get("mask_history"):  # LLaMA-Factory's setting, which `build` writes on rows that need it
        return max((index for index, turn in enumerate(messages) if turn.role == "assistant"), default=0)
    if target == "label":
        return len(split_conversation(messages, "turn")[0])
    has_input = (turn.role != "assistant" and bool(turn.content.strip()) for turn in messages)
    return next((index for index, flag in enumerate(has_input) if flag), 0)
