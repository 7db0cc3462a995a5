"""Which format a row is in, told from its field names."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from druthers.readers.files.json_lines import Decode
from druthers.readers.files.raw_json import row_decoder
from druthers.readers.formats import (
    inspect_ai,
    langfuse,
    langsmith,
    openai_batch,
    openinference,
    otel,
    promptfoo,
    revisions,
)
from druthers.readers.formats.spans import Entries, apply_score_scope, set_group
from druthers.readers.formats.tabular import TableReader
from druthers.readers.messages import are_messages
from druthers.readers.options import ReadOptions
from druthers.readers.schema import Schema, find_metadata_key, get_object, list_metadata_keys
from druthers.readers.values import plain_name
from druthers.records import Row, Sample

type Reader = Callable[[Row], Entries]
type Opener = Callable[[Row], list[Row] | None]

# Objects that hold many records, by the fields that they all have.
ENVELOPES: list[tuple[set[str], Opener]] = [
    ({"eval", "plan"}, inspect_ai.samples_of),
    *(({name}, otel.records_of) for name in otel.ENVELOPES),
    ({"trace", "observations"}, langfuse.records_of),
    ({"timestamp", "input", "output", "observations", "scores"}, langfuse.records_of),
    ({"post", "patch"}, langsmith.runs_of),
]
# In order: the later signs are the weaker ones.
FORMATS: list[tuple[set[str], Reader]] = [
    ({"epoch", "messages", "output"}, inspect_ai.read_sample),
    ({"prompt", "provider", "success", "namedScores"}, promptfoo.read_result),
    ({"prompt", "gradingResult"}, promptfoo.read_result),
    ({"otlp"}, otel.read_record),
    ({"context", "attributes"}, openinference.read_span),
    ({"context.span_id", "span_kind"}, openinference.read_span),
    ({"span_id", "annotator_kind"}, openinference.read_annotation),
    ({"bookmarked", "input", "output"}, langfuse.read_trace),
    ({"traceId", "dataType"}, langfuse.read_score),
    ({"traceId", "type", "startTime"}, langfuse.read_observation),
    ({"run_type", "inputs"}, langsmith.read_run),
    ({"run_id", "key"}, langsmith.read_feedback),
    ({"custom_id", "body"}, openai_batch.read_request),
    ({"custom_id", "response"}, openai_batch.read_reply),
    *(({"task", name}, revisions.read_rounds) for name in ("wiggum_scores", "output_r1", "final")),
]
PROMPTFOO_ONLY = ("named_scores", "grading_result")  # its results have a `prompt` and a `response` too
LONG_LINE, MOST_DECODERS = 500, 16  # past these, a decoder of its own does not repay its making

_decode = msgspec.json.Decoder().decode


# These formats log whole conversations, which --score-scope splits. The others log a prompt and its response.
CONVERSATION_READERS = (
    inspect_ai.read_sample,
    otel.read_record,
    openinference.read_span,
    langfuse.read_trace,
    langfuse.read_observation,
    langsmith.read_run,
)


class Format(NamedTuple):
    read: Reader
    open: Opener | None = None
    raw_keys: tuple[str, ...] = ()  # the fields that the reader passes on without looking inside
    is_table: bool = False


class FormatDetector:
    """Rows with the same keys share a format, so each tuple of keys is examined once."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self.found_fields: set[str] = set()  # of those that --field maps
        self.get_format = lru_cache(maxsize=1024)(self._detect_format)
        self._get_table_reader = lru_cache(maxsize=1024)(self._make_table_reader)
        self._decoders: dict[tuple[str, ...], Decode | None] = {}
        self._decoder: Decode | None = None

    def decode(self, line: bytes) -> Any:
        """A line of JSON. If it has the keys of the line before, its responses stay undecoded."""
        if self._decoder:
            try:
                return self._decoder(line)
            except ValueError:
                self._decoder = None
        row = _decode(line)
        if len(line) > LONG_LINE and type(row) is dict:
            self._decoder = self._get_decoder(tuple(row))
        return self._decoder(line) if self._decoder else row

    def read_text_rows(self, rows: list[Row]) -> list[Sample] | None:
        """Many plain table rows at once, which is several times as fast. None if any row is not plain."""
        key_tuples = set(map(tuple, rows))
        if not all(self.get_format(keys).is_table for keys in key_tuples):
            return None
        keys = tuple(sorted(set[str]().union(*key_tuples)))
        return self._get_table_reader(keys, list_metadata_keys(rows, keys)).read_text_rows(rows)

    def _get_decoder(self, keys: tuple[str, ...]) -> Decode | None:
        if keys not in self._decoders and len(self._decoders) < MOST_DECODERS:
            raw_keys = self.get_format(keys).raw_keys
            self._decoders[keys] = row_decoder(keys, raw_keys) if raw_keys else None
        return self._decoders.get(keys)

    def _make_table_reader(self, keys: tuple[str, ...], metadata_keys: tuple[str, ...]) -> TableReader:
        return TableReader(Schema(keys, self._options, metadata_keys), self._options, self.found_fields)

    def _detect_format(self, keys: tuple[str, ...]) -> Format:
        schema, table_reader = Schema(keys, self._options), self._get_table_reader(keys, ())
        names, read_table = schema.keys_by_name.keys(), self._adapt_to_metadata(keys, table_reader)
        is_mapped = any(
            schema.has_field(name) for name in ("prompt", "messages") if name in self._options.mapping
        )
        is_evaluated = schema.has_field("prompt_id") and not names.isdisjoint(("judge_score", "oracle_label"))
        if is_mapped or is_evaluated or ("prompt" in names and names.isdisjoint(PROMPTFOO_ONLY)):
            return Format(read_table, None, table_reader.list_raw_keys(), is_table=True)
        for signature, opener in ENVELOPES:
            if signature.issubset(keys):
                return Format(read_table, opener)
        for signature, reader in FORMATS:
            if signature.issubset(keys):
                raw_keys = tuple(filter(revisions.ROUND_TEXT.fullmatch, keys))
                return Format(self._apply_options(reader), None, raw_keys)
            if signature <= names:
                return Format(_with_plain_names(self._apply_options(reader)))
        is_table = any(map(schema.has_field, ("prompt", "response", "messages", "prompt_id")))
        return Format(read_table, None if is_table else _only_list)

    def _adapt_to_metadata(self, keys: tuple[str, ...], table_reader: TableReader) -> Reader:
        """Rows with the same keys can still have different fields in `metadata`."""
        if (metadata_key := find_metadata_key(keys)) is None:
            return table_reader
        return lambda row: self._get_table_reader(keys, tuple(get_object(row, metadata_key)))(row)

    def _apply_options(self, reader: Reader) -> Reader:
        """Add --score-scope and --field group to the reader of a tool's format."""
        scope, group_path = self._options.score_scope, self._options.mapping.get("group")
        is_conversation = reader in CONVERSATION_READERS
        if not (is_conversation or group_path):
            return reader

        def read_entries(row: Row) -> Entries:
            entries = reader(row)
            for sample in entries:
                if isinstance(sample, Sample):
                    if is_conversation:
                        apply_score_scope(sample, scope)
                    if group_path and set_group(sample, row, group_path):
                        self.found_fields.add("group")
            return entries

        return read_entries


def _with_plain_names(reader: Reader) -> Reader:
    return lambda row: reader({plain_name(name): value for name, value in row.items()})


def _only_list(row: Row) -> list[Row] | None:
    """A page of an API, promptfoo's output, or any other object around one list of rows."""
    if isinstance(results := row.get("results"), dict) and isinstance(results.get("results"), list):
        return list(results["results"])
    lists = [
        value for value in row.values() if isinstance(value, list) and all(type(v) is dict for v in value)
    ]
    is_envelope = len(lists) == 1 and (lists[0] or "data" in row) and "id" not in row
    return lists[0] if is_envelope and not are_messages(lists[0]) else None
