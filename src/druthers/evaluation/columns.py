"""Samples checked and reduced to columns of numbers. A text becomes a hash, and 0 stands for none."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from druthers.errors import InputError
from druthers.evaluation.answers import Floats, Mask
from druthers.evaluation.migrations import get_v1_prompt_id, may_have_v1_prompt_id
from druthers.keys import Column, Names
from druthers.readers.options import LOGGER, TARGETS, ReadOptions
from druthers.readers.sample_rows import get_response_key, make_missing_field_error
from druthers.readers.samples import (
    SampleBatch,
    find_mapped_fields,
    get_file_policy,
    get_prompt_ids,
    get_rows,
    normalize_name,
)
from druthers.readers.schema import infer_schema
from druthers.readers.score_values import read_numbers
from druthers.readers.table import RowErrors
from druthers.readers.values import as_text, list_fields, structured
from druthers.records import Location, as_json

LABEL_BATCH = "label_batch"
NO_VALUE = {"", "nan", "none", "null", "na", "n/a", "#n/a", "-inf", "-infinity"}
NAME_THE_JUDGE = (
    "Score the samples with `druthers judge`, or name the field with --field judge_score=NAME, "
    "or an exact reward with --field oracle_label=NAME"
)


class ColumnOptions(NamedTuple):
    read: ReadOptions
    by: Sequence[str] = ()
    logged: bool = False


@dataclass
class Columns:
    """Of one shard of a file."""

    batches: list[dict[str, Column]] = field(default_factory=list)
    names: Names = field(default_factory=Names)  # of policies, judges and slices
    found: set[str] = field(default_factory=set)  # the fields of --field and --by that some row has
    fields: str = ""  # of the first row
    unscored_fields: str = ""  # of the first row with neither a judge score nor a label
    errors: RowErrors = field(default_factory=list)
    lines: int = 0


def read_columns(batches: Iterable[SampleBatch], options: ColumnOptions) -> Columns:
    columns = Columns()
    for batch in batches:
        columns.lines = batch.last_line
        columns.errors += batch.errors
        if batch.samples:
            reader = _BatchReader(batch, options, columns.names)
            columns.batches.append(reader.read_columns())
            columns.found |= find_mapped_fields(batch, reader.schema)
            columns.found.update(filter(reader.has_values, options.by))
            columns.unscored_fields = columns.unscored_fields or reader.describe_first_unscored(
                columns.batches[-1]
            )
            columns.fields = columns.fields or list_fields(batch.samples[0].fields)
    return columns


def read_labels(given: Sequence[Any], file: str, lines: Sequence[int]) -> Floats:
    labels = _numbers(given, "oracle_label", "a number from 0 to 1, true or false", file, lines)
    return _within_unit(labels, "oracle_label", file, lines)


class _BatchReader:
    def __init__(self, batch: SampleBatch, options: ColumnOptions, names: Names) -> None:
        self.batch, self.options, self.names = batch, options, names
        self.file, self.lines, self.rows = batch.file, batch.lines, get_rows(batch)
        self.schema = infer_schema(self.rows, options.read)

    def read_columns(self) -> dict[str, Column]:
        samples, nulls = self.batch.samples, [None] * len(self.lines)
        # A score that is null or unreadable is a failure of the judge: missing, and never low.
        scores = read_numbers(self._get_values("judge_score") or nulls)
        responses = [get_response_key(sample).strip() if sample.has_response else None for sample in samples]
        policies, given_ids = self._get_policies(), self._get_values("prompt_id")
        has_group = "group" in self.options.read.mapping and np.array([bool(each.group) for each in samples])
        prompts = _hashed(self._read_prompt_ids(given_ids))
        columns = {
            "line": np.array(self.lines),
            "judged": np.array(self.schema.get_presence(self.rows, "judge_score")),
            "score": _within_unit(scores, "judge_score", self.file, self.lines),
            "label": read_labels(self._get_values("oracle_label") or nulls, self.file, self.lines),
            "policy": self._coded(policies, self._get_default_policy()),
            "names_policy": _given(policies or nulls),
            "prompt": prompts,
            "v1_prompt": prompts.copy(),
            "has_id": _given(given_ids or nulls) | has_group,
            "question": _hashed(self._read_questions()),
            "text": _hashed(responses),
            "length": np.log1p([len(text) if text else 0 for text in responses]),
            "judge": self._coded(self._get_values("judge")),
            **{f"by:{name}": self._coded(self._get_values(name)) for name in self.options.by},
        }
        columns["unscored"] = ~columns["judged"]
        if columns["unscored"].any():
            columns["unscored"] &= np.logical_not(self.schema.get_presence(self.rows, "oracle_label"))
        if errors := self._get_values("oracle_error"):
            columns["oracle_error"] = np.where(_given(errors), 1, np.nan)
        for name in ("draw_idx", LABEL_BATCH):
            if values := self._get_values(name):
                columns[name] = read_numbers(values)
        if not columns["has_id"].all() and may_have_v1_prompt_id(self.schema):
            columns["v1_prompt"] = _hashed(list(map(get_v1_prompt_id, samples)))
        return columns | self._log_ratios() if self.options.logged else columns

    def describe_first_unscored(self, columns: dict[str, Column]) -> str:
        return list_fields(self.rows[columns["unscored"].argmax()]) if columns["unscored"].any() else ""

    def has_values(self, name: str) -> bool:
        sources = self.schema.find_sources(name)
        return any(
            source.is_column or _given(list(map(source.get_value, self.rows))).any() for source in sources
        )

    def _get_values(self, name: str) -> list[Any] | None:
        return self.schema.get_column(self.rows, name)

    def _get_policies(self) -> list[Any] | None:
        """In logs, `target_policy` names a policy that did not write them."""
        if not self.options.logged:
            return self._get_values("policy")
        sources = [s for s in self.schema.find_sources("policy") if "target" not in s.name]
        return list(map(sources[0].get_value, self.rows)) if sources else None

    def _read_prompt_ids(self, given_ids: list[Any] | None) -> list[str]:
        prompt_ids = get_prompt_ids(self.batch, given_ids)
        if not all(prompt_ids):
            index = prompt_ids.index("")
            location = Location(self.file, self.lines[index])
            hint = "Give one or a `prompt`, or use --field prompt_id=NAME"
            raise make_missing_field_error(self.rows[index], location, "prompt_id", hint)
        return prompt_ids

    def _read_questions(self) -> list[str | None]:
        """What the rows with one prompt id should agree on. Policies may differ in their system prompts."""
        questions = self._texts(self._get_values("prompt") or [None] * len(self.rows))
        if None not in questions and "group" not in self.options.read.mapping:
            return questions
        return [
            sample.group or (as_json(sample.prompt) if question is None and sample.prompt else question)
            for sample, question in zip(self.batch.samples, questions, strict=True)
        ]

    def _get_default_policy(self) -> str:
        """Logged rows are the base policy's wherever they are given, unless their file names another."""
        file_policy = get_file_policy(self.file)
        is_log = f"{file_policy}_" not in Path(self.file).name and self.schema.has_field(LOGGER)
        return "base" if self.options.logged or is_log else file_policy

    def _log_ratios(self) -> dict[str, Column]:
        given = [structured(value) or {} for value in self._get_values(TARGETS) or ()]
        for line, value in zip(self.lines, given, strict=False):
            if type(value) is not dict:
                cause = f"`{TARGETS}` is {value!r:.40}, which names no policy"
                raise InputError(Location(self.file, line), cause, 'Give an object such as {"tuned": -12.5}')
        names = dict.fromkeys(name for value in given for name in value)
        targets = {name: [value.get(name) for value in given] for name in names}
        targets |= self.schema.get_flattened_columns(self.rows, TARGETS)
        logger = self._logprobs(self._get_values(LOGGER) or [None] * len(self.lines), LOGGER)
        return {
            f"target:{normalize_name(name)}": self._logprobs(values, f"{TARGETS}.{name}") - logger
            for name, values in targets.items()
        }

    def _logprobs(self, given: Sequence[Any], name: str) -> Floats:
        logprobs = _numbers(given, name, "a log-probability", self.file, self.lines)
        if (positive := logprobs > 0).any():
            value = logprobs[row := int(positive.argmax())]
            cause = f"`{name}` is {value:g}, and a log-probability is never positive"
            remedy = "It looks like a raw probability: take its natural logarithm"
            if value > 1:
                remedy = "Negate a loss, take the logarithm of a raw probability, or use `druthers logprobs`"
            raise InputError(Location(self.file, self.lines[row]), cause, remedy)
        return logprobs

    @staticmethod
    def _texts(values: Sequence[Any]) -> list[str | None]:
        return [v.strip() if type(v) is str else None if v is None else as_text(v) for v in values]

    def _coded(self, values: Sequence[Any] | None, otherwise: str | None = None) -> Column:
        if values is None:
            return np.full(len(self.lines), self._code(otherwise), np.uint64)
        texts = self._texts(values)
        codes = {text: self._code(text or otherwise) for text in dict.fromkeys(texts)}
        return np.fromiter(map(codes.__getitem__, texts), np.uint64, len(texts))

    def _code(self, name: str | None) -> int:
        return self.names[normalize_name(name)] if name else 0


def _given(values: Sequence[Any]) -> Mask:
    return np.array([value is not None for value in values])


def _hashed(texts: Sequence[str | None]) -> Column:
    return np.array([0 if text is None else xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)


def _numbers(given: Sequence[Any], name: str, wanted: str, file: str, lines: Sequence[int]) -> Floats:
    column = read_numbers(given, verdicts=name == "oracle_label")
    missing: Mask = np.isnan(column)
    if missing.sum() > given.count(None):
        for row in np.flatnonzero(missing).tolist():
            if str(given[row]).strip().lower() not in NO_VALUE:
                cause = f"`{name}` is {given[row]!r:.40}, which is not a number"
                raise InputError(Location(file, lines[row]), cause, f"Give {wanted}, or null for none")
    return column


def _within_unit(values: Floats, name: str, file: str, lines: Sequence[int]) -> Floats:
    if (outside := (values < 0) | (values > 1)).any():
        row = int(outside.argmax())
        remedy = "Divide a 0-10 scale by 10 and a 0-100 scale by 100, in every row. Delete any row of totals"
        raise InputError(Location(file, lines[row]), f"`{name}` is {values[row]:g}, outside 0-1", remedy)
    return values
