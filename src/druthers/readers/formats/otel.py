"""OpenTelemetry spans and log events in OTLP's JSON, under the GenAI conventions, current and older."""

from typing import Any

from druthers.readers.formats import openinference
from druthers.readers.formats.spans import Entries, get_finish_drop_reason, read_call
from druthers.readers.values import as_ids, nested, structured
from druthers.records import Row, Score, SpanRef

ENVELOPES = ("resourceSpans", "resourceLogs", "batches")
SCOPES = ("scopeSpans", "scopeLogs", "instrumentationLibrarySpans")
MODEL_OPERATIONS = ("chat", "text_completion", "generate_content")


def records_of(export: Row) -> list[Row]:
    resources = [resource for name in ENVELOPES for resource in export.get(name) or ()]
    scopes = [scope for resource in resources for name in SCOPES for scope in resource.get(name) or ()]
    return [
        {"otlp": record} for scope in scopes for record in scope.get("spans") or scope.get("logRecords") or ()
    ]


def read_record(row: Row) -> Entries:
    record = row["otlp"]
    attributes, span_id = _attributes(record), record.get("spanId")
    events = [attributes, *map(_attributes, record.get("events") or ())]
    entries: Entries = [_score(event, span_id) for event in events if "gen_ai.evaluation.name" in event]
    for event in events[1:]:
        if "gen_ai.input.messages" in event:
            attributes = event | attributes
    given = attributes.get("gen_ai.input.messages") or nested(attributes, "gen_ai.prompt")
    if not given and "startTimeUnixNano" not in record:
        return entries  # the application's other log records
    failed = "error.type" in attributes or (record.get("status") or {}).get("code") in (
        2,
        "STATUS_CODE_ERROR",
    )
    operation = attributes.get("gen_ai.operation.name")
    link = SpanRef(
        "call"
        if operation in MODEL_OPERATIONS or (given and not operation)
        else "wrapper"
        if given
        else "step",
        as_ids(span_id, attributes.get("gen_ai.response.id")),
        as_ids(record.get("parentSpanId")),
        str(record.get("endTimeUnixNano") or record.get("timeUnixNano")),
    )
    if kind := attributes.get("openinference.span.kind"):
        return [*entries, openinference.read_attributes(attributes, kind, link, failed)]
    finishes = structured(attributes.get("gen_ai.response.finish_reasons")) or []
    sample = read_call(
        given,
        attributes.get("gen_ai.output.messages") or nested(attributes, "gen_ai.completion"),
        link,
        "failed_run"
        if failed
        else get_finish_drop_reason(*(finishes if isinstance(finishes, list) else [finishes])),
        structured(attributes.get("gen_ai.system_instructions")),
        attributes.get("gen_ai.tool.definitions") or nested(attributes, "llm.request.functions"),
        openinference.get_custom_attributes(attributes),
    )
    return [*entries, sample]


def _score(event: Row, span_id: Any) -> Score:
    """The response's id comes first, because the span may be the grader's own."""
    value = event.get("gen_ai.evaluation.score.value", event.get("gen_ai.evaluation.score.label"))
    targets = as_ids(event.get("gen_ai.response.id"), span_id)
    return Score(targets, str(event["gen_ai.evaluation.name"]), None if "error.type" in event else value)


def _attributes(holder: Row, name: str = "attributes") -> Row:
    return {item["key"]: _value(item.get("value") or {}) for item in holder.get(name) or ()}


def _value(value: Row) -> Any:
    for kind, inner in value.items():
        if kind == "arrayValue":
            return [_value(item) for item in inner.get("values") or ()]
        return _attributes(inner, "values") if kind == "kvlistValue" else inner
    return None
