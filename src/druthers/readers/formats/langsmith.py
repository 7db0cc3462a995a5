"""LangSmith's runs and feedback. Feedback on a chain belongs to the model call that gave its answer."""

from druthers.readers.formats.spans import Entries, get_metadata, read_call, read_correction
from druthers.readers.prompts import require_self_contained
from druthers.readers.values import as_ids, at, structured
from druthers.records import Row, Score, SpanRef


def runs_of(upload: Row) -> list[Row]:
    """The SDK posts a run when it starts, and patches in its output."""
    runs = {run["id"]: run for run in upload["post"] or ()}
    for patch in upload["patch"] or ():
        runs[patch["id"]] = runs.get(patch["id"], {}) | {key: value for key, value in patch.items() if value}
    return list(runs.values())


def read_run(row: Row) -> Entries:
    ids, kind = as_ids(row["id"]), row["run_type"]
    # An export may leave out the steps between a call and its root, whose id is the trace's.
    parents = as_ids(row.get("parent_run_id"), row.get("trace_id"))
    link = SpanRef("step", ids, parents, str(row.get("start_time")))
    if kind in ("llm", "chain"):
        link.kind = "call" if kind == "llm" else "wrapper"
    extra = structured(row.get("extra")) or {}
    parameters = extra.get("invocation_params") or {}
    require_self_contained(parameters)
    tools = parameters.get("tools")
    drop_reason = "failed_run" if row.get("error") else None
    entries: Entries = [
        read_call(
            row["inputs"],
            row.get("outputs"),
            link,
            drop_reason,
            tools=tools,
            fields=get_metadata(extra.get("metadata")),
        )
    ]
    for key, stats in (structured(row.get("feedback_stats")) or {}).items():
        if stats and stats.get("avg") is not None:
            entries.append(Score(ids, key, stats["avg"], summary=True))
    return entries + [entry for child in row.get("child_runs") or () for entry in read_run(child)]


def read_feedback(row: Row) -> Entries:
    targets, value = as_ids(row["run_id"]), row.get("score")
    correction = structured(row.get("correction"))
    if isinstance(correction, dict) and "score" in correction:  # a reviewer overruled the grader
        value, correction = correction["score"], None
    entries: Entries = [read_correction(correction, targets)] if correction else []
    if (value := row.get("value") if value is None else value) is not None:
        entries.append(Score(targets, str(row["key"]), value, str(at(row, "feedback_source.type") or "")))
    return entries
