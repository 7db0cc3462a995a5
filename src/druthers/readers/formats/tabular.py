"""Any table with one response a row, chat and ShareGPT conversations, and side files of scores."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from druthers.readers.formats.spans import Entries, get_finish_drop_reason, read_correction, read_output
from druthers.readers.messages import (
    are_messages,
    make_prompt,
    make_response,
    parse_tagged_tool_calls,
    read_messages,
    split_conversation,
    turns,
)
from druthers.readers.options import ReadOptions
from druthers.readers.prompts import PromptReader
from druthers.readers.schema import Schema
from druthers.readers.score_values import THUMB
from druthers.readers.values import as_ids, as_text, at, is_set, plain_name, structured
from druthers.records import (
    UNIT,
    Message,
    Response,
    Row,
    Sample,
    Scale,
    Score,
    SpanRef,
    get_response_messages,
)

# A later flag takes precedence.
FLAG_DROP_REASONS = {"judge_error": "judge_failure", "truncated": "truncated", "error": "failed_run"}
PROMPT_FIELDS = ("prompt", "messages", "system", "history", "tools")
# A conversation with one of these is a finished run, however it ends.
OUTCOME_FIELDS = ("score", "judge_score", "oracle_label", "thumb", "reward", "label")


class TableReader:
    """Reads the rows of one schema. It adds the mapped fields that it meets to `found_fields`."""

    def __init__(self, schema: Schema, options: ReadOptions, found_fields: set[str]) -> None:
        self._schema, self._options, self._found_fields = schema, options, found_fields
        self._prompt_reader = PromptReader(schema)
        self._get_prompt, self._get_response = schema.make_getter("prompt"), schema.make_getter("response")
        self._get_messages, self._get_group = schema.make_getter("messages"), schema.make_getter("group")
        self._get_finish_reasons = schema.make_list_getter("finish_reason")
        self._get_judges, self._get_ids = schema.make_list_getter("judge"), schema.make_list_getter("id")
        self._get_score, self._get_judge_score = (
            schema.make_getter("score"),
            schema.make_getter("judge_score"),
        )
        self._get_task_type = schema.make_getter("task_type")
        self._get_correction = schema.make_getter("correction")
        # A --score that omits the thumb is the user's choice, unless --field names the thumb too.
        reads_thumb = not options.weights or "thumb" in options.mapping
        self._get_thumb = schema.make_getter("thumb") if reads_thumb else None
        self._get_label = schema.make_getter("label")
        flags = ((schema.make_getter(field), reason) for field, reason in FLAG_DROP_REASONS.items())
        self._flags = [(getter, reason) for getter, reason in flags if getter]
        self._has_tools = schema.has_field("tools")
        self._has_outcome = any(map(schema.has_field, OUTCOME_FIELDS))
        # Text in `prompt` and `response` is then the whole sample.
        self._is_plain = not (self._prompt_reader.has_inputs or self._get_messages)
        self._replaced_keys = tuple(
            source.key
            for field in PROMPT_FIELDS
            if field == "messages" or field not in options.mapping
            for source in schema.find_sources(field)
            if source.is_column
        )
        is_remapped = any(field in options.mapping for field in (*PROMPT_FIELDS, "response", "context"))
        self._replaced_text_keys = self._replaced_keys if is_remapped else None
        is_evaluation_row = not options.required and schema.has_field("prompt_id")
        self._may_be_side_row = bool(self._get_ids) and not (self._get_prompt or is_evaluation_row)

    def __call__(self, row: Row) -> Entries:
        if len(self._found_fields) < len(self._options.mapping):
            self._found_fields.update(self._schema.find_mapped_fields([row]))
        prompt = self._get_prompt(row) if self._get_prompt else None
        response: Any = self._get_response(row) if self._get_response else None
        if self._is_plain and type(prompt) is str and prompt.strip() and type(response) in (str, Raw):
            sample = Sample(prompt, response, row, replaced_keys=self._replaced_text_keys)
        else:
            conversation = structured(self._get_messages(row)) if self._get_messages else None
            if not (self._get_response or conversation):
                if self._may_be_side_row and (entries := self._read_side_row(row)):
                    return entries
                if "response" in self._options.required:
                    raise self._schema.describe_missing(row, "response")
            if conversation and (are_messages(conversation) or prompt is None):
                sample = self._read_conversation(row, read_messages(conversation), response)
            else:
                sample = self._read_prompt_and_response(row, prompt, response)
        if self._get_finish_reasons and not sample.drop_reason:
            sample.drop_reason = get_finish_drop_reason(*self._get_finish_reasons(row))
        for get_flag, drop_reason in self._flags:
            if is_set(get_flag(row)):
                sample.drop_reason = drop_reason
        if self._get_group:
            sample.group = "".join(as_ids(self._get_group(row)))
        return self._read_run(sample, row) if self._options.reads_scores else [sample]

    def read_text_rows(self, rows: list[Row]) -> list[Sample] | None:
        """Unscored samples, read by column. None unless each row is just a prompt and a response."""
        if not (self._is_plain and self._get_prompt and self._get_response) or self._flags or self._get_group:
            return None
        prompts, responses = list(map(self._get_prompt, rows)), list(map(self._get_response, rows))
        if set(map(type, prompts + responses)) != {str} or not all(prompts) or any(map(str.isspace, prompts)):
            return None
        samples = list(
            map(
                partial(Sample, replaced_keys=self._replaced_text_keys), prompts, responses, rows, strict=True
            )
        )
        if self._get_finish_reasons:
            for sample in samples:
                sample.drop_reason = get_finish_drop_reason(*self._get_finish_reasons(sample.fields))
        return samples

    def list_raw_keys(self) -> tuple[str, ...]:
        """The response's key, if nothing needs to look inside the response."""
        options, sources = self._options, self._schema.find_sources("response")
        if len(sources) != 1 or not sources[0].is_column or "+" in options.mapping.get("response", ""):
            return ()
        paths = [*options.weights, *(path for field, path in options.mapping.items() if field != "response")]
        is_referenced = any(plain_name(sources[0].key) in plain_name(path) for path in paths)
        needs_text = self._get_correction or self._get_messages or self._has_tools
        return () if is_referenced or needs_text or options.score_scope == "episode" else (sources[0].key,)

    def _read_prompt_and_response(self, row: Row, prompt: Any, logged_response: Any) -> Sample:
        """The row itself says where the response begins, which only the scope `episode` overrides."""
        if prompt is None and "prompt" in self._options.required:
            raise self._schema.describe_missing(row, "prompt")
        sample = self._read_response(row, logged_response)
        later = () if type(sample.response) is not tuple else sample.response
        messages = turns(prompt, "user")
        sample.prompt, sample.context = self._prompt_reader.read_prompt(row, messages, later=later)
        sample.replaced_keys = self._replaced_text_keys
        if self._options.score_scope == "episode" and type(sample.prompt) is tuple and sample.response:
            conversation = [*sample.prompt, *get_response_messages(sample.response)]
            prompt_messages, response = split_conversation(conversation, "episode")
            if len(prompt_messages) < len(sample.prompt):
                sample.prompt, sample.response = make_prompt(prompt_messages), response
                sample.logged_response, sample.replaced_keys = None, self._replaced_keys
        return sample

    def _read_conversation(self, row: Row, messages: list[Message], logged_response: Any) -> Sample:
        sample = self._read_response(row, logged_response)
        if sample.has_response:
            if messages[-1].role == "assistant":  # the response again
                messages.pop()
            messages += get_response_messages(sample.response)
        scope = self._options.score_scope
        prompt_messages: Sequence[Message]
        response: Response
        is_open = self._options.reads_open_conversations and scope == "turn" and not self._has_outcome
        if (is_open and messages[-1].role != "assistant") or (sample.has_response and not sample.response):
            prompt_messages, response = messages[: len(messages) - sample.has_response], ""
        else:
            prompt_messages, response = split_conversation(messages, scope)
        later = messages[len(prompt_messages) :]
        prompt, context = self._prompt_reader.read_prompt(row, prompt_messages, has_history=True, later=later)
        return Sample(
            prompt,
            response,
            row,
            drop_reason=sample.drop_reason,
            context=context,
            has_response=sample.has_response or bool(later),
            replaced_keys=self._replaced_keys,
        )

    def _read_response(self, row: Row, value: Any) -> Sample:
        """A sample that still lacks its prompt."""
        if value is None:
            return Sample("", "", row, has_response=False)
        if type(value) is Raw:
            return Sample("", value, row)  # type: ignore[arg-type]  # `build` passes it on undecoded
        if isinstance(value, str):
            response = parse_tagged_tool_calls(value) if self._has_tools else value
            return Sample("", response, row, logged_response=value)
        messages, drop_reason = read_output(value)
        return Sample("", make_response(messages), row, drop_reason=drop_reason, logged_response=value)

    def _read_run(self, sample: Sample, row: Row) -> Entries:
        """The sample with its scores, after any drafts and before any correction."""
        sample.scores, sample.scale = self._read_scores(row)
        sample.dimensions = row
        if self._get_judges:
            sample.judge = _join_judge_names(self._get_judges(row))
        if self._get_task_type and (task_type := self._get_task_type(row)):
            sample.task_type = str(task_type).strip()
        if self._get_ids and (self._options.has_side_file or self._lacks_score(sample, row)):
            sample.link = SpanRef("call", as_ids(*self._get_ids(row)))
        run: Entries = [*_read_drafts(sample, row), sample] if "drafts" in row else [sample]
        if self._get_correction and (correction := self._get_correction(row)):
            run.append(
                Sample("", make_response(turns(correction, "assistant")), continues=True, corrects=True)
            )
        return run

    def _lacks_score(self, sample: Sample, row: Row) -> bool:
        if names := self._options.score_names:
            return any(name not in sample.scores and at(row, name) is None for name in names)
        return not sample.scores or None in sample.scores.values()

    def _read_scores(self, row: Row) -> tuple[Row, Scale | None]:
        """CJE's `judge_score` is always in [0, 1]."""
        scores: Row = {}
        scale = None
        judge_score = self._get_judge_score(row) if self._get_judge_score else None
        if judge_score is not None or (self._get_judge_score and not self._get_score):
            scores, scale = {"judge_score": judge_score}, UNIT
        elif self._get_score:
            value = structured(self._get_score(row))
            has_names = isinstance(value, dict) and value.keys().isdisjoint(("score", "value"))
            scores = value if has_names else {"score": value}
        elif self._get_label and isinstance(label := self._get_label(row), bool):
            scores = {THUMB: label}  # TRL's KTO label; beside a score, it could be the task's ground truth
        if self._get_thumb and (thumb := self._get_thumb(row)) is not None:
            scores = scores | {THUMB: thumb}
        return scores, scale

    def _read_side_row(self, row: Row) -> Entries:
        assert self._get_ids is not None
        names = self._options.score_names
        scores = self._read_scores(row)[0]
        scores |= {name: value for name in names if (value := at(row, name)) is not None}
        if not scores:  # an empty cell is a missing score, not an unreadable row
            scores = {name: None for name in names if name in row}
        targets = as_ids(*self._get_ids(row))[:1]  # a later one may be the score's own id
        judge = _join_judge_names(self._get_judges(row)) if self._get_judges else ""
        entries: Entries = [Score(targets, name, value, judge) for name, value in scores.items()]
        if self._get_correction and (correction := self._get_correction(row)):
            entries.append(read_correction(correction, targets))
        return entries


def _read_drafts(last: Sample, row: Row) -> list[Sample]:
    """The rounds before `last`, as `sample --revise` writes them. Other `drafts` are no run."""
    drafts = structured(row["drafts"])
    if type(drafts) is not list or not all(type(draft) is dict and "feedback" in draft for draft in drafts):
        return []
    last.round, last.continues = len(drafts) + 1, bool(drafts)
    return [
        replace(
            last,
            response=make_response(turns(draft["response"], "assistant")),
            scores={"judge_score": draft.get("judge_score")},
            dimensions=draft,
            judge=_join_judge_names([draft.get("judge")]),
            scale=UNIT,
            drop_reason=get_finish_drop_reason(draft.get("finish_reason")),
            round=round_number,
            continues=round_number > 1,
            feedback=as_text(draft["feedback"]),
            link=None,
        )
        for round_number, draft in enumerate(drafts, 1)
    ]


def _join_judge_names(names: list[Any]) -> str:
    return " ".join(as_text(name).strip().lower() for name in names if name)
