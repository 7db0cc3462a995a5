"""OpenInference spans and their annotations, as Phoenix serves them or exports them from a data frame."""

from druthers.readers.formats.spans import Entries, get_finish_drop_reason, get_metadata, read_call
from druthers.readers.values import as_ids, at, nested, structured
from druthers.records import Row, Sample, Score, SpanRef

COLUMN = "attributes."
STANDARD_PREFIXES = ("gen_ai.", "llm.", "input.", "output.", "openinference.", "metadata")


def read_span(row: Row) -> Entries:
    columns = {name.removeprefix(COLUMN): value for name, value in row.items() if name.startswith(COLUMN)}
    attributes = _flat(structured(row.get("attributes")) or {}) | _flat(columns)
    link = SpanRef(
        "step", as_ids(at(row, "context.span_id")), as_ids(row.get("parent_id")), str(row.get("end_time"))
    )
    kind = row.get("span_kind") or attributes.get("openinference.span.kind")
    return [read_attributes(attributes, kind, link, row.get("status_code") == "ERROR")]


def read_attributes(attributes: Row, kind: object, link: SpanRef, failed: bool) -> Sample:
    link.kind = "call" if kind == "LLM" else "wrapper" if kind in ("CHAIN", "AGENT") else "step"
    return read_call(
        nested(attributes, "llm.input_messages") or attributes.get("input.value"),
        nested(attributes, "llm.output_messages") or attributes.get("output.value"),
        link,
        "failed_run" if failed else get_finish_drop_reason(_finish(attributes)),
        tools=[at(tool, "tool.json_schema") for tool in nested(attributes, "llm.tools") or ()],
        fields=get_metadata(nested(attributes, "metadata")) | get_custom_attributes(attributes),
    )


def get_custom_attributes(attributes: Row) -> Row:
    """The attributes that the application set, and not its instrumentation."""
    return {name: value for name, value in attributes.items() if not name.startswith(STANDARD_PREFIXES)}


def read_annotation(row: Row) -> Entries:
    value = at(row, "result.score")
    name, judge = str(row.get("annotation_name") or row["name"]), str(row["annotator_kind"])
    return [Score(as_ids(row["span_id"]), name, at(row, "result.label") if value is None else value, judge)]


def _finish(attributes: Row) -> object:
    """Older instrumentation leaves it only in the raw reply."""
    return attributes.get("llm.finish_reason") or at(
        attributes.get("output.value"), "choices.0.finish_reason"
    )


def _flat(tree: Row, prefix: str = "") -> Row:
    flat: Row = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        elif value is not None:
            flat[prefix + name] = value
    return flat
