"""The same scored calls, written as each tool exports them. The reader benchmark and the tests use these."""

import csv
import gzip
import json
import zipfile
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from synthetic import write_lines


class Call(NamedTuple):
    id: str
    system: str
    question: str
    answer: str
    score: float  # in [0, 1]

    def asked(self) -> list[dict[str, str]]:
        return [{"role": "system", "content": self.system}, {"role": "user", "content": self.question}]

    def reply(self) -> dict[str, str]:
        return {"role": "assistant", "content": self.answer}

    def completion(self) -> dict[str, Any]:
        return {"choices": [{"message": self.reply(), "finish_reason": "stop"}]}

    def row(self) -> dict[str, Any]:
        return {"system": self.system, "prompt": self.question, "response": self.answer, "score": self.score}


def table_csv(folder: Path, calls: list[Call]) -> None:
    with (folder / "runs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([calls[0].row(), *(call.row().values() for call in calls)])


def sharegpt(folder: Path, calls: list[Call]) -> None:
    def turns(call: Call) -> list[dict[str, str]]:
        return [{"from": "human", "value": call.question}, {"from": "gpt", "value": call.answer}]

    rows = [{"conversations": turns(c), "system": c.system, "score": c.score} for c in calls]
    (folder / "runs.json").write_text(json.dumps(rows, indent=2))


def _inspect_sample(call: Call) -> dict[str, Any]:
    scores = {"graded": {"value": {1: "C", 0.5: "P", 0: "I"}.get(call.score, call.score)}}
    messages = [*call.asked(), call.reply()]
    return {"id": call.id, "epoch": 1, "messages": messages, "output": call.completion(), "scores": scores}


def inspect_json(folder: Path, calls: list[Call]) -> None:
    log = {"eval": {"task": "quiz"}, "plan": {}, "samples": list(map(_inspect_sample, calls))}
    (folder / "log.json").write_text(json.dumps(log, indent=2))


def inspect_eval(folder: Path, calls: list[Call]) -> None:
    with zipfile.ZipFile(folder / "log.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        for call in calls:
            archive.writestr(f"samples/{call.id}_epoch_1.json", json.dumps(_inspect_sample(call)))
        archive.writestr("header.json", json.dumps({"eval": {"task": "quiz"}}))


def promptfoo(folder: Path, calls: list[Call]) -> None:
    grading = {"componentResults": [{"assertion": {"type": "llm-rubric", "value": "Is right."}}]}
    results = [
        {"prompt": {"raw": json.dumps(c.asked())}, "response": {"output": c.answer}, "score": c.score}
        | {"gradingResult": grading, "failureReason": int(c.score < 1)}
        for c in calls
    ]
    (folder / "output.json").write_text(
        json.dumps({"evalId": "e", "results": {"results": results}}, indent=2)
    )


def otlp_attributes(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    kinds = {str: "stringValue", float: "doubleValue", int: "intValue"}
    return [{"key": key, "value": {kinds[type(value)]: value}} for key, value in attributes.items()]


def otel(folder: Path, calls: list[Call]) -> None:
    def said(role: str, text: str) -> str:
        return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])

    def span(call: Call) -> dict[str, Any]:
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": call.system}]),
            "gen_ai.input.messages": said("user", call.question),
            "gen_ai.output.messages": said("assistant", call.answer),
        }
        return {"spanId": call.id, "startTimeUnixNano": "1", "attributes": otlp_attributes(attributes)}

    def event(call: Call) -> dict[str, Any]:
        attributes = {"gen_ai.evaluation.name": "quality", "gen_ai.evaluation.score.value": call.score}
        return {"spanId": call.id, "attributes": otlp_attributes(attributes)}

    exports = [calls[start : start + 100] for start in range(0, len(calls), 100)]
    spans = ({"resourceSpans": [{"scopeSpans": [{"spans": list(map(span, each))}]}]} for each in exports)
    logs = ({"resourceLogs": [{"scopeLogs": [{"logRecords": list(map(event, each))}]}]} for each in exports)
    write_lines(folder / "traces.jsonl", spans)
    write_lines(folder / "logs.jsonl", logs)


def openinference(folder: Path, calls: list[Call]) -> None:
    def span(call: Call) -> dict[str, Any]:
        attributes = {
            f"llm.{side}_messages.{n}.message.{key}": value
            for side, messages in (("input", call.asked()), ("output", [call.reply()]))
            for n, message in enumerate(messages)
            for key, value in message.items()
        }
        return {"context": {"span_id": call.id}, "span_kind": "LLM", "attributes": attributes}

    notes = [
        {"span_id": c.id, "name": "quality", "annotator_kind": "LLM", "result": {"score": c.score}}
        for c in calls
    ]
    write_lines(folder / "spans.jsonl", map(span, calls))
    (folder / "annotations.json").write_text(json.dumps({"data": notes, "next_cursor": None}))


def langfuse(folder: Path, calls: list[Call]) -> None:
    traces = (
        {"id": c.id, "bookmarked": False, "input": json.dumps(c.asked()), "output": json.dumps(c.reply())}
        for c in calls
    )
    write_lines(folder / "traces.jsonl", traces)
    scores = ({"traceId": c.id, "name": "quality", "dataType": "NUMERIC", "value": c.score} for c in calls)
    write_lines(folder / "scores.jsonl", scores)


def langsmith(folder: Path, calls: list[Call]) -> None:
    """The feedback is on a chain, and the messages on the model call beneath it."""

    def runs(c: Call) -> list[dict[str, Any]]:
        chain = {"id": c.id, "run_type": "chain", "inputs": {"question": c.question}}
        model = {"id": f"{c.id}-llm", "run_type": "llm", "inputs": {"messages": c.asked()}}
        return [
            chain | {"outputs": {"output": c.answer}, "parent_run_id": None},
            model | {"outputs": c.completion(), "parent_run_id": c.id},
        ]

    write_lines(folder / "runs.jsonl", (run for call in calls for run in runs(call)))
    write_lines(
        folder / "feedback.jsonl", ({"run_id": c.id, "key": "quality", "score": c.score} for c in calls)
    )


def openai_batch(folder: Path, calls: list[Call]) -> None:
    replies = (
        {"id": "batch", "custom_id": c.id, "response": {"status_code": 200, "body": c.completion()}}
        for c in reversed(calls)
    )
    write_lines(folder / "input.jsonl", ({"custom_id": c.id, "body": {"messages": c.asked()}} for c in calls))
    write_lines(folder / "output.jsonl", replies)
    write_lines(folder / "scores.jsonl", ({"custom_id": c.id, "score": c.score} for c in calls))


EXPORTS: dict[str, Callable[[Path, list[Call]], object]] = {
    "JSONL": lambda folder, calls: write_lines(folder / "runs.jsonl", map(Call.row, calls)),
    "JSONL, gzip": lambda folder, calls: write_lines(
        folder / "runs.jsonl.gz", map(Call.row, calls), gzip.open
    ),
    "JSONL, zstd": lambda folder, calls: write_lines(
        folder / "runs.jsonl.zst", map(Call.row, calls), zstd.open
    ),
    "CSV": table_csv,
    "Parquet": lambda folder, calls: pq.write_table(
        pa.Table.from_pylist(list(map(Call.row, calls))), folder / "runs.parquet", row_group_size=2000
    ),
    "chat": lambda folder, calls: write_lines(
        folder / "runs.jsonl", ({"messages": [*c.asked(), c.reply()], "score": c.score} for c in calls)
    ),
    "ShareGPT array": sharegpt,
    "Inspect .json": inspect_json,
    "Inspect .eval": inspect_eval,
    "promptfoo": promptfoo,
    "OTel GenAI": otel,
    "OpenInference": openinference,
    "Langfuse": langfuse,
    "LangSmith": langsmith,
    "OpenAI batch": openai_batch,
}
