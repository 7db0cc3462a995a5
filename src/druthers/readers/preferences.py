"""Preference rows as TRL, OpenAI, LLaMA-Factory, Axolotl and public datasets shape them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from os.path import commonprefix
from typing import NamedTuple

from druthers.errors import RowError
from druthers.readers.messages import REMEDY, are_messages, make_response, read_messages, turns
from druthers.readers.options import ReadOptions
from druthers.readers.prompts import PromptReader
from druthers.readers.schema import Schema
from druthers.readers.values import (
    SHAPE_ERRORS,
    as_text,
    list_fields,
    number,
    plain_name,
    structured,
    to_row_error,
)
from druthers.records import Group, Location, Message, Preference, Prompt, Response, Row, Sample

SIDES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
PAIR_NAMES = {"chosen", "preferred_output", "rejected_response", "rejected_messages"}
SPELLED_SIDES: dict[str, int | None] = {
    **{"a": 1, "b": -1, "tie": 0, "tie_(bothbad)": 0, "draw": 0},
    **dict.fromkeys(("", "null", "none", "nan", "n/a", "cycle")),
}
SCORE_NAMES = ("score_{}", "{}_score", "{}_rating", "{}_reward")
# Anthropic's HH data writes the whole conversation into each side, with these markers.
TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


type _ScoredPair = tuple[Sample, Sample, float | None, float]  # with the score delta and the margin


class Pair(NamedTuple):
    """The prompts differ only where two attempts at one task open differently."""

    chosen: Sample
    rejected: Sample
    row: Row  # under plain names


def is_pair(row: Row | RowError) -> bool:
    return isinstance(row, dict) and (is_duel(row) or not PAIR_NAMES.isdisjoint(map(plain_name, row)))


def is_duel(row: Row) -> bool:
    """Two answers `a` and `b`, in no order of merit."""
    return {"a", "b"} <= (names := set(map(plain_name, row))) and names.isdisjoint(("response", "chosen"))


def read_side(value: object, name: str) -> int | None:
    """1 for `a`, −1 for `b`, 0 for a tie."""
    spelled = plain_name(as_text(value)).removeprefix("model_").removeprefix("response_")
    if spelled not in SPELLED_SIDES:
        raise RowError(f"`{name}` is {value!r:.40}", "Give a, b or tie, or null for none")
    return SPELLED_SIDES[spelled]


def read_pairs(rows: Iterable[tuple[Location, Row | RowError]]) -> Iterator[tuple[Location, Pair | RowError]]:
    for place, row in rows:
        try:
            yield (
                place,
                row if isinstance(row, RowError) else read_pair(_decided(row) if is_duel(row) else row),
            )
        except SHAPE_ERRORS as error:
            yield place, to_row_error(error)


def read_groups(rows: Iterable[tuple[Location, Row | RowError]]) -> tuple[list[Group], Counter[str]]:
    """The groups, and the number of pairs dropped by reason. A repeated pair keeps its extra weight.

    Two prompts are in one group if any pair compares their responses.
    """
    pairs, dropped = list[_ScoredPair](), Counter[str]()
    for location, pair in read_pairs(rows):
        if isinstance(pair, RowError):
            if pair.reason != "no_preference":
                raise pair.at(location)
            dropped[pair.reason] += 1
            continue
        responses = [_strip_response(side.response) for side in (pair.chosen, pair.rejected)]
        if not all(responses):
            dropped["empty_side"] += 1
        elif responses[0] == responses[1] and pair.chosen.prompt == pair.rejected.prompt:
            dropped["identical_sides"] += 1
        else:
            margin = number(pair.row.get("margin")) or 0
            pairs.append((pair.chosen, pair.rejected, score_gap(pair.row), margin))
    return _group_pairs(pairs), dropped


def _group_pairs(pairs: list[_ScoredPair]) -> list[Group]:
    parents: dict[Prompt, Prompt] = {}

    def find_root(prompt: Prompt) -> Prompt:
        while (parent := parents.get(prompt)) is not None:
            prompt = parent
        return prompt

    for chosen, rejected, _, _ in pairs:
        chosen_root, rejected_root = find_root(chosen.prompt), find_root(rejected.prompt)
        if chosen_root != rejected_root:
            parents[rejected_root] = chosen_root
    groups: dict[Prompt, Group] = {}
    sample_indices: dict[tuple[Prompt, Response], int] = {}
    for chosen, rejected, score_delta, margin in pairs:
        group, indices = groups.setdefault(find_root(chosen.prompt), Group([])), []
        for sample in (chosen, rejected):
            indices.append(sample_indices.setdefault((sample.prompt, sample.response), len(group.samples)))
            if indices[-1] == len(group.samples):
                group.samples.append(sample)
        group.pairs.append(Preference(indices[0], indices[1], score_delta, margin))
    return list(groups.values())


def _strip_response(response: Response) -> Response:
    return response.strip() if isinstance(response, str) else response


def score_gap(row: Row) -> float | None:
    for pattern in SCORE_NAMES:
        chosen, rejected = (
            number(row.get(pattern.format("chosen"))),
            number(row.get(pattern.format("rejected"))),
        )
        if chosen is not None and rejected is not None:
            return round(chosen - rejected, 9)
    return number(row.get("score_delta", row.get("margin")))


def _decided(duel: Row) -> Row:
    """By its label or, without one, by what the judges preferred."""
    row = {plain_name(name): value for name, value in duel.items()}
    side = read_side(row.get("label"), "label")
    if not (side := read_side(row.get("preferred"), "preferred") if side is None else side):
        raise RowError("neither `a` nor `b` is preferred", "Give the row a `label`", "no_preference")
    return row | dict(zip(SIDES[0], [row["a"], row["b"]][::side], strict=True))


def read_pair(logged: Row) -> Pair:
    row = _convert_swift_pair({plain_name(name): value for name, value in logged.items()})
    names = next((names for names in SIDES if names[0] in row), SIDES[0])
    if missing := [name for name in names if name not in row]:
        remedy = "Give rows of prompt, chosen and rejected; `druthers build` makes them from a log"
        raise RowError(f"no `{missing[0]}` (the row has: {list_fields(logged)})", remedy)
    request = structured(row["input"]) if names == SIDES[1] else row
    shared_messages = read_prompt_messages(request)
    values = [row[name] for name in names]
    if not shared_messages and all(isinstance(value, str) for value in values):
        if all(TRANSCRIPT_TURN.match(value) for value in values):
            values = list(map(_transcript, values))
        elif "prompt" not in row:  # TRL's implicit prompt
            prefix = re.sub(r"\s*\S*\Z", "", commonprefix(values))
            shared_messages, values = [Message("user", prefix)], [value[len(prefix) :] for value in values]
    sides = [_read_side_messages(value, name) for value, name in zip(values, names, strict=True)]
    if _are_whole_conversations(shared_messages, sides):  # as in many public datasets
        is_shared = (first == second for first, second in zip(sides[0][:-1], sides[1][:-1], strict=False))
        prefix_length = sum(takewhile(bool, is_shared))
        shared_messages, sides = sides[0][:prefix_length], [side[prefix_length:] for side in sides]
    chosen, rejected = (make_sample(request, shared_messages, side) for side in sides)
    if not (chosen.prompt and rejected.prompt):
        remedy = "Give every row a `prompt` that is not empty"
        raise RowError(f"no `prompt` (the row has: {list_fields(logged)})", remedy)
    return Pair(chosen, rejected, row)


def read_prompt_messages(row: Row) -> list[Message]:
    """The prompt of a training row, whose keys are plain names."""
    if prompt := row.get("prompt") or row.get("question") or row.get("query") or row.get("task"):
        return turns(prompt, "user")
    if messages := row.get("messages") or row.get("conversations"):
        return read_messages(structured(messages))
    alpaca = "\n".join(as_text(row[name]) for name in ("instruction", "input") if row.get(name))
    return [Message("user", alpaca)] if alpaca else []


def make_sample(row: Row, context: Sequence[Message], messages: Sequence[Message]) -> Sample:
    """The response begins at the first trained assistant turn of `messages`, which follow `context`."""
    is_target = (message.role == "assistant" and message.is_target for message in messages)
    start = next((index for index, flag in enumerate(is_target) if flag), len(messages))
    prompt_messages, later = [*context, *messages[:start]], messages[start:]
    has_history = any(message.role == "assistant" for message in prompt_messages)
    prompt, _ = _get_prompt_reader(tuple(row)).read_prompt(row, prompt_messages, has_history, later)
    return Sample(prompt, make_response(later))


@lru_cache(maxsize=256)
def _get_prompt_reader(keys: tuple[str, ...]) -> PromptReader:
    return PromptReader(Schema(keys, ReadOptions()))


def _convert_swift_pair(row: Row) -> Row:
    """In ms-swift, `messages` is the chosen conversation, and `rejected_response` replaces its last reply."""
    if "chosen" in row or not ("rejected_response" in row or "rejected_messages" in row):
        return row
    if not (messages := structured(row.get("messages"))):
        return row | {"chosen": row.get("response"), "rejected": row.get("rejected_response")}
    if rejected_messages := structured(row.get("rejected_messages")):
        return row | {"messages": None, "chosen": messages, "rejected": rejected_messages}
    start = max(index for index, message in enumerate(messages) if message["role"] == "user") + 1
    return row | {
        "messages": messages[:start],
        "chosen": messages[start:],
        "rejected": row["rejected_response"],
    }


def _read_side_messages(value: object, name: str) -> list[Message]:
    if value and isinstance(value, list | dict) and not are_messages(value):
        raise RowError(f"`{name}` is neither text nor chat messages", REMEDY)
    messages = turns("" if value == [] else value, "assistant")
    if all(message.role != "assistant" for message in messages):
        raise RowError(f"`{name}` ends with a {messages[-1].role} turn", "End it with the answer")
    return messages


def _are_whole_conversations(prompt: list[Message], sides: list[list[Message]]) -> bool:
    """Whether each side repeats the prompt, and does not continue it."""
    if not prompt:
        return True
    if all(side[0].role == "assistant" for side in sides):
        return False
    if all(side[: len(prompt)] == prompt for side in sides):
        return True
    if prompt[-1].role != "user":
        return False
    if len(prompt) > 1 or any(side[0].role == "assistant" for side in sides):
        raise RowError("`prompt` and the sides hold different turns", "Keep the turns in one of them")
    return True


def _transcript(text: str) -> list[Row]:
    _, *parts = TRANSCRIPT_TURN.split(text)
    return [{"role": role, "content": content} for role, content in zip(parts[::2], parts[1::2], strict=True)]
