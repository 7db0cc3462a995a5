"""Samples as the rows that commands write and that checkers receive."""

from collections.abc import Container
from functools import lru_cache
from typing import Any

from druthers.errors import InputError
from druthers.readers.options import FIELD_NAMES, LOGGER, TARGETS, ReadOptions
from druthers.readers.schema import Schema
from druthers.readers.values import as_text, list_fields, plain_name
from druthers.records import Location, Prompt, Row, Sample, as_messages, to_field, without_tools

JUDGMENT_FIELDS = (
    "judge",
    "judge_score",
    "judge_error",
    "judge_feedback",
    "judge_dimensions",
    "judge_scores",
)
# What a row may say about its response, which would be false of another response to its prompt.
RESPONSE_FIELDS = {
    *("response", "completion", "chosen", "rejected", "score_delta", "temperature", "adapter", "feedback"),
    *("finish_reason", "drafts", "draw_idx", "model", "policy", "verdicts", "preferred"),
    *("logprob_temperature", "training_judge", "oracle", "oracle_error", "reward"),
    *(*JUDGMENT_FIELDS, "oracle_label", LOGGER, TARGETS),
}
# Under any of their names, these would give a new response the old one's score or status.
OUTCOME_NAMES = {
    name
    for field in ("score", "thumb", "correction", "truncated", "error", "policy")
    for name in FIELD_NAMES[field]
} | {"stop_reason", "done_reason"}
TEXT_FIELDS = ("prompt", "response", "messages", "system", "history", "tools", "context", "media")
_STANDARD_NAMES = {"prompt", "prompt_id", "system", "tools", "reference", "context", *FIELD_NAMES["policy"]}
_STANDARD_NAMES |= {*RESPONSE_FIELDS, "score"}


def to_row(sample: Sample, schema: Schema, options: ReadOptions) -> Row:
    """A row that reads as `sample` without any option, and keeps the user's other fields."""
    row = sample.fields
    if sample.replaced_keys is not None:
        row = {key: value for key, value in row.items() if key not in sample.replaced_keys}
    row = dict(zip(_standardize_keys(tuple(row)), row.values(), strict=True))
    for field in options.mapping.keys() - {*TEXT_FIELDS, "group"}:
        getter = schema.make_getter(field)
        if getter and (value := getter(sample.fields)) is not None:
            row[field] = value
    if sample.replaced_keys is not None:
        row |= to_prompt_fields(sample.prompt) if sample.prompt else {}
        if sample.has_response:
            row["response"] = get_response_field(sample)
        if sample.is_truncated:
            row["finish_reason"] = "length"
        elif sample.drop_reason == "failed_run":
            row["finish_reason"] = "error"
    if sample.group:
        row["prompt_id"] = sample.prompt_id
    return row


def to_prompt_fields(prompt: Prompt) -> Row:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    messages, tools = without_tools(as_messages(prompt))
    return {"prompt": to_field(messages), "tools": tools} if tools else {"prompt": to_field(messages)}


def get_response_field(sample: Sample) -> Any:
    return to_field(sample.response) if sample.logged_response is None else sample.logged_response


def get_response_key(sample: Sample) -> str:
    """The text by which a stored label names this response."""
    if type(sample.response) is str and sample.logged_response is None:
        return sample.response
    return as_text(get_response_field(sample))


def get_field(row: Row, name: str) -> Any:
    """A field from the top level or, as CJE also allows, from `metadata`."""
    value = row.get(name)
    if value is None and isinstance(metadata := row.get("metadata"), dict):
        return metadata.get(name)
    return value


def has_field(row: Row, name: str) -> bool:
    """Whether the field is there at all, even as null."""
    return name in row or (isinstance(metadata := row.get("metadata"), dict) and name in metadata)


def remove_fields(row: Row, names: Container[str]) -> Row:
    """A copy without `names`, also in `metadata`, where `get_field` would still find them."""
    remaining = {name: value for name, value in row.items() if name not in names}
    if isinstance(remaining.get("metadata"), dict):
        remaining["metadata"] = remove_fields(remaining["metadata"], names)
    return remaining


def remove_response_fields(row: Row) -> Row:
    row = remove_fields(row, RESPONSE_FIELDS)
    return {key: value for key, value in row.items() if plain_name(key) not in OUTCOME_NAMES}


def make_missing_field_error(row: Row, location: Location, name: str, hint: str) -> InputError:
    return InputError(location, f"no `{name}` (the row has: {list_fields(row)})", hint)


@lru_cache
def _standardize_keys(keys: tuple[str, ...]) -> list[str]:
    """`Prompt` and `FINISH REASON` get their standard spelling. The user's own fields keep their names."""
    names = list(map(plain_name, keys))
    return [
        name if name in _STANDARD_NAMES and names.count(name) == 1 else key
        for name, key in zip(names, keys, strict=True)
    ]
