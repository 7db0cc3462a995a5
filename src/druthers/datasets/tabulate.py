"""A batch of samples as rows of the table: masked, hashed, and with their texts sent to the spool."""

from operator import ne
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from druthers.datasets.identity import (
    answer_bytes,
    ending_of,
    prompt_key,
    question_key,
    undecoded_ending,
)
from druthers.datasets.secrets import may_hold_secret, redact, redact_message
from druthers.datasets.spool import Spool
from druthers.keys import Names
from druthers.readers.columns import (
    BLANK,
    CHAT,
    DIALOGUE,
    TEXT,
    TOOL_USE,
    TOOLS_OFFERED,
    Table,
    create_table,
    get_attributes,
)
from druthers.records import TOOLS, Prompt, Sample, get_target_indices

_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_ROLE_FORMS = {"assistant": DIALOGUE, TOOLS: TOOLS_OFFERED, "tool": TOOL_USE}


def tabulate(samples: list[Sample], task_types: Names, spool: Spool, clean: bool) -> Table:
    """The location, judge and score are the caller's to fill."""
    table, task_type_names = create_table(samples), get_attributes(samples, "task_type")
    codes = {name: task_types[redact(name) if clean else name] for name in set(task_type_names)}
    table["task_type"] = list(map(codes.__getitem__, task_type_names))
    _add_answers(table, get_attributes(samples, "response"), spool, clean)
    _add_prompts(table, get_attributes(samples, "prompt"), spool, clean)
    table["has_context"] = list(map(bool, get_attributes(samples, "context")))
    feedback = get_attributes(samples, "feedback")
    if distinct := [text for text in dict.fromkeys(feedback) if text]:
        spans = spool.add([_encode(redact(text) if clean else text) for text in distinct])
        position = {text: n for n, text in enumerate(distinct)}
        table["feedback_text"] = spans[[position.get(text, 0) for text in feedback]]
    return table


def _add_answers(table: Table, answers: list[Any], spool: Spool, clean: bool) -> None:
    """An undecoded answer stays so, unless it may hold a secret or its ending cannot be read as it is."""
    texts = [bytes(answer) if type(answer) is Raw else b"" for answer in answers]
    endings = [
        undecoded_ending(text) if text and clean and not may_hold_secret(text) else 0 for text in texts
    ]
    table["undecoded"] = undecoded = list(map(bool, endings if clean else texts))
    keys, forms = list(map(xxh3_64_intdigest, texts)), [TEXT] * len(answers)
    table["target_turn_count"] = 1
    for row in np.flatnonzero(np.logical_not(undecoded)).tolist():
        answer = _decode(texts[row]) if texts[row] else answers[row]
        texts[row] = _encode(answer)
        if clean and may_hold_secret(texts[row]):
            masked = redact(answer) if isinstance(answer, str) else tuple(map(redact_message, answer))
            table["masked"][row], answer, texts[row] = masked != answer, masked, _encode(masked)
        data = answer_bytes(answer)
        keys[row], endings[row] = xxh3_64_intdigest(data), ending_of(data) if clean else 0
        if isinstance(answer, str):
            forms[row] = TEXT if data else BLANK
        else:
            forms[row], target_count = _form(answer), len(get_target_indices(answer))
            table["target_turn_count"][row] = target_count
            table["context_turn_count"][row] = _count_assistant_turns(answer) - target_count
    table["answer"], table["ending"], table["answer_form"] = keys, endings, forms
    table["answer_text"] = spool.add(texts)


def _add_prompts(table: Table, prompts: list[Prompt], spool: Spool, clean: bool) -> None:
    position: dict[Prompt, int] = {}
    rows = np.array([position.setdefault(prompt, len(position)) for prompt in prompts])
    # As logged: prompts that differ only in a secret are not one prompt.
    table["prompt"] = np.array(list(map(prompt_key, position)), np.uint64)[rows]
    shown = list(position)
    texts = list(map(_encode, shown))
    if clean and may_hold_secret(b"\n".join(texts)):
        logged, shown = (
            shown,
            [redact(p) if isinstance(p, str) else tuple(map(redact_message, p)) for p in shown],
        )
        table["masked"] |= np.array(list(map(ne, logged, shown, strict=True)))[rows]
        texts = list(map(_encode, shown))
    if clean:
        table["question"] = np.array(list(map(question_key, shown)), np.uint64)[rows]
    table["prompt_form"] = np.array(list(map(_form, shown)))[rows]
    if table["prompt_form"].max() >= DIALOGUE:
        table["context_turn_count"] += np.array(list(map(_count_assistant_turns, shown)))[rows]
    table["prompt_text"] = spool.add(texts)[rows]


def _form(prompt: Prompt) -> int:
    if isinstance(prompt, str):
        return TEXT if prompt else BLANK
    if any(message.tool_calls or not message.is_target for message in prompt):
        return TOOL_USE
    return max(_ROLE_FORMS.get(message.role, CHAT) for message in prompt)


def _count_assistant_turns(prompt: Prompt) -> int:
    return 0 if isinstance(prompt, str) else sum(message.role == "assistant" for message in prompt)
