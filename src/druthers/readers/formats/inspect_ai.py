"""Inspect's evaluation logs. Each epoch of a sample is a run."""

from typing import Any

from druthers.readers.formats.spans import Entries, get_metadata, read_output
from druthers.readers.messages import make_prompt, make_response, read_messages
from druthers.readers.values import at
from druthers.records import Row, Sample

GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
ATTACHED = "attachment://"


def samples_of(log: Row) -> list[Row]:
    return [sample | {"eval": log["eval"]} for sample in log.get("samples") or ()]


def read_sample(row: Row) -> Entries:
    """`messages` has what solvers added to the input. `output` is the answer that was graded."""
    header, attachments = row.get("eval") or {}, row.get("attachments") or {}
    messages = read_messages([_attached(message, attachments) for message in row["messages"]])
    choices = [_attached(choice, attachments) for choice in (row.get("output") or {}).get("choices") or ()]
    answered, drop_reason = read_output({"choices": choices[:1]})
    assistant_indices = [index for index, message in enumerate(messages) if message.role == "assistant"]
    before = messages[: assistant_indices[-1]] if assistant_indices else messages
    scores: Row = {}
    unparsed = False
    for scorer, score in (row.get("scores") or {}).items():
        value = score.get("value")
        if str(score.get("explanation")).startswith("Grade not found"):  # which older versions mark as wrong
            value, unparsed = None, True
        named = (
            {f"{scorer}.{key}": each for key, each in value.items()}
            if isinstance(value, dict)
            else {scorer: value}
        )
        scores |= {
            name: GRADES.get(each, each) if isinstance(each, str) else each for name, each in named.items()
        }
    if unparsed and all(value is None for value in scores.values()):
        drop_reason = drop_reason or "judge_failure"
    if row.get("error") or row.get("limit"):
        drop_reason = "failed_run" if row.get("error") else "truncated"
    model = header.get("model", "")
    # Without a grader role, a model-graded scorer asks the model under test, unless its options name another.
    graders = [at(header, "model_roles.grader.model")]
    if not graders[0]:
        scorers = header.get("scorers") or ()
        graders = [at(each, "options.model") or model for each in scorers if "model_graded" in each["name"]]
    sample = Sample(
        make_prompt(before, tools=_tools(row)),
        make_response(answered),
        get_metadata(row.get("metadata")) | {name: row[name] for name in ("id", "target") if name in row},
        scores,
        judge=" ".join(map(str, graders)),
        task_type=str(header.get("task") or "unknown"),
        drop_reason=drop_reason,
    )
    return [sample]


def _tools(row: Row) -> Any:
    """Only the model events say which tools were on offer."""
    return next((event["tools"] for event in row.get("events") or () if event.get("tools")), None)


def _attached(value: Any, attachments: Row) -> Any:
    if isinstance(value, str):
        return attachments.get(value[len(ATTACHED) :], value) if value.startswith(ATTACHED) else value
    if not attachments or not isinstance(value, list | dict):
        return value
    if isinstance(value, list):
        return [_attached(item, attachments) for item in value]
    return {key: _attached(item, attachments) for key, item in value.items()}
