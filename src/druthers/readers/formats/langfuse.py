"""Langfuse's traces, observations and scores: batch exports, API pages and the download of one trace."""

from druthers.readers.formats.spans import Entries, get_metadata, read_call, read_correction
from druthers.readers.values import as_ids, structured
from druthers.records import Row, Score, SpanRef

# Any other list on a trace is a score, under its name.
TRACE_LISTS = ("input", "output", "metadata", "tags", "comments", "scores", "corrections", "observations")


def records_of(download: Row) -> list[Row]:
    """The observations beside the trace have their text, and those inside it may not."""
    trace = download.get("trace", download)
    inner = [
        *(download["observations"] or ()),
        *(trace.get("scores") or ()),
        *(trace.get("corrections") or ()),
    ]
    alone = {name: value for name, value in trace.items() if name != "observations"}
    return [{"bookmarked": False} | alone, *(record for record in inner if isinstance(record, dict))]


def read_trace(row: Row) -> Entries:
    ids = as_ids(row["id"])
    entries: Entries = [
        read_call(
            row["input"], row["output"], SpanRef("wrapper", ids), fields=get_metadata(row.get("metadata"))
        )
    ]
    for name, cell in row.items():
        if name not in TRACE_LISTS and isinstance(values := structured(cell), list):
            entries += [Score(ids, name, value, summary=True) for value in values]
    return entries


def read_observation(row: Row) -> Entries:
    link = SpanRef(
        "step",
        as_ids(row["id"]),
        as_ids(row.get("parentObservationId"), row["traceId"]),
        str(row["startTime"]),
    )
    if row["type"] in ("GENERATION", "AGENT", "CHAIN"):
        link.kind = "call" if row["type"] == "GENERATION" else "wrapper"
    given = structured(row.get("input"))
    # The LangChain integration lists the tools on offer as turns.
    listed = (
        [turn.get("content") for turn in given if isinstance(turn, dict)] if isinstance(given, list) else []
    )
    tools = [tool for tool in listed if isinstance(tool, dict) and tool.get("type") == "function"]
    drop_reason = "failed_run" if row.get("level") == "ERROR" else None
    return [
        read_call(
            given, row.get("output"), link, drop_reason, tools=tools, fields=get_metadata(row.get("metadata"))
        )
    ]


def read_score(row: Row) -> Entries:
    targets = as_ids(row.get("observationId") or row["traceId"])
    if row["dataType"] == "CORRECTION":
        return [
            read_correction(row.get("longStringValue") or row.get("stringValue") or row["value"], targets)
        ]
    # A category without a configuration has the number 0, whatever its word.
    unmapped = row["dataType"] == "CATEGORICAL" and not row.get("configId")
    value = row.get("stringValue") if unmapped else row.get("value")
    return [Score(targets, str(row["name"]), value, str(row.get("source") or ""))]
