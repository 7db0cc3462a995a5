"""Each tool's export, and the traps in it."""

import json

import pytest
from exports import EXPORTS, Call, otlp_attributes
from helpers import both_splits, drops, pairs, read, rewards, run

import druthers
from druthers.readers.messages import read_messages
from druthers.records import Message, ToolCall

CALLS = [
    Call("a1", "Be brief.", "Name a metal.", "Iron, for one.", 1.0),
    Call("a2", "Be brief.", "Name a metal.", '{"metal": "wood"}', 0.0),
    Call("a3", "Be brief.", "2 + 2?", "4", 1.0),
    Call("a4", "Rhyme.", "2 + 2?", "Four, no more — 𝟜.\n", 0.5),
]
USER = {"role": "user", "content": "Q"}


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_of_the_same_calls_gives_the_same_records(name, tmp_path, out):
    (logs := tmp_path / "logs").mkdir()
    EXPORTS[name](logs, CALLS)
    result = druthers.build(logs, out=out)
    expected = [{"prompt": c.asked(), "completion": [c.reply()], "score": 10 * c.score} for c in CALLS]
    assert sorted(both_splits(out, "reward"), key=repr) == sorted(expected, key=repr)
    assert (pairs(out), result.runs, result.dropped) == ([(CALLS[0].answer, CALLS[1].answer)], 4, {})


ARGUMENTS = {"city": "Oslo"}
ENCODED = json.dumps(ARGUMENTS)


@pytest.mark.parametrize(
    "dialect",
    [
        [
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": ENCODED}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "rain"},
        ],
        [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": ARGUMENTS},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [{"text": "rain"}]}],
            },
        ],
        [
            {
                "role": "assistant",
                "parts": [{"type": "tool_call", "id": "c", "name": "f", "arguments": ENCODED}],
            },
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "rain"}]},
        ],
        [
            {
                "lc": 1,
                "id": ["AIMessage"],
                "kwargs": {"content": "", "tool_calls": [{"id": "c", "name": "f", "args": ARGUMENTS}]},
            },
            {"type": "tool", "tool_call_id": "c", "content": "rain"},
        ],
        [
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "c", "function": "f", "arguments": ARGUMENTS}],
            },
            {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "rain"}]},
        ],
        [
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": ENCODED},
            {"type": "function_call_output", "call_id": "c", "output": "rain"},
        ],
    ],
    ids=["OpenAI", "Anthropic", "OTel", "LangChain", "Inspect", "Responses"],
)
def test_a_tool_call_reads_the_same_in_every_dialect(dialect):
    call = ToolCall("c", "f", '{"city":"Oslo"}')
    assert read_messages(dialect) == [Message("assistant", "", (call,)), Message("tool", "rain", (), "c")]


def test_a_table_is_read_through_a_mapping_and_joined_to_its_scores(jsonl, tmp_path, out):
    rows = [{"key": n, "ask": "Q", "page": "P", "out": {"texts": [text]}} for n, text in enumerate("abc")]
    (tmp_path / "ratings.csv").write_text("Key;Thumbs\n1.0;down\n0;up\n9;up\n")
    mapping = {"prompt": "page+ask", "response": "out.texts.0", "id": "key"}
    result = druthers.build([jsonl(rows), tmp_path / "ratings.csv"], out=out, field=mapping, score="thumbs")
    assert [(row["prompt"], row["chosen"], row["rejected"]) for row in both_splits(out, "dpo")] == [
        ("P\n\nQ", "a", "b")
    ]
    assert result.dropped == {"unmatched_score": 1, "no_score": 1}


def test_inspect_takes_no_failed_grade_for_a_wrong_answer(jsonl, out):
    def sample(text, value, stop="stop", **score):
        output = {"choices": [{"message": said(text), "stop_reason": stop}]}
        asked = {"role": "user", "content": "attachment://q"}
        scores = {"graded": {"value": value, **score}}
        return {
            "epoch": 1,
            "messages": [asked, said(text)],
            "output": output,
            "scores": scores,
            "attachments": {"q": "Q"},
        }

    samples = [sample("a", "C"), sample("b", "N"), sample("c", float("nan")), sample("d", "I", "max_tokens")]
    samples.append(sample("e", "I", explanation="Grade not found in model output"))
    druthers.build(jsonl([{"eval": {"task": "quiz"}, "plan": {}, "samples": samples}], "log.json"), out=out)
    assert [(row["prompt"], row["rejected"], row["task_type"]) for row in both_splits(out, "dpo")] == [
        ("Q", "b", "quiz")
    ]
    reasons = [(row["record"], row["reason"]) for row in read(out / "dropped.jsonl")]
    assert reasons == [(3, "no_score"), (4, "truncated"), (5, "judge_failure")]


def test_promptfoo_tells_a_failed_call_from_a_failed_assertion(out):
    def result(text, score, failure, rubric="right"):
        grading = (
            {"componentResults": [{"assertion": {"value": rubric}}]}
            if rubric
            else {"reason": "No assertions"}
        )
        row = {"prompt": {"raw": "Q"}, "response": {"output": text}, "score": score, "gradingResult": grading}
        return row | {"failureReason": failure, "error": "failed" if failure else None}

    rows = [
        result("a", 1, 0),
        result("b", 0, 1),
        result("c", 0, 2),
        result("d", 1, 0, None),
        result("e", 0.5, 0, "brief"),
    ]
    druthers.build(rows, out=out)
    assert (pairs(out), drops(out)) == ([("a", "b")], [(3, "failed_run"), (4, "no_assertions")])


def test_older_otel_spans_under_an_agent_give_one_answer_each(out):
    def span(name, attributes, parent=None):
        return {
            "spanId": name,
            "parentSpanId": parent,
            "startTimeUnixNano": 1,
            "attributes": otlp_attributes(attributes),
        }

    def model(name, text, parent=None):
        attributes = {
            "gen_ai.prompt.0.role": "user",
            "gen_ai.prompt.0.content": "Q",
            "gen_ai.response.id": f"r-{name}",
        }
        return span(
            name,
            attributes | {"gen_ai.completion.0.role": "assistant", "gen_ai.completion.0.content": text},
            parent,
        )

    def score(value, span_id, **more):
        attributes = {"gen_ai.evaluation.name": "quality", "gen_ai.evaluation.score.value": value, **more}
        return {"spanId": span_id, "attributes": otlp_attributes(attributes)}

    spans = [
        span("agent", {"gen_ai.operation.name": "invoke_agent"}),
        span("http", {}, "agent"),
        model("1", "a", "http"),
        model("2", "b"),
    ]
    scores = [score(0.9, "agent"), score(0.2, "grader", **{"gen_ai.response.id": "r-2"})]
    rows = [
        {"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]},
        {"resourceLogs": [{"scopeLogs": [{"logRecords": scores}]}]},
    ]
    assert druthers.build(rows, out=out).runs == 2
    assert rewards(out) == {"a": 9, "b": 2}


def test_a_chains_feedback_goes_to_the_call_that_gave_its_answer(out):
    def step(name, kind, inputs, outputs, parent="root"):
        return {
            "id": name,
            "run_type": kind,
            "inputs": inputs,
            "outputs": outputs,
            "parent_run_id": parent,
            "start_time": name,
        }

    def generated(text):
        return {"generations": [[{"text": text, "generation_info": {"finish_reason": "stop"}}]]}

    asked = {"messages": [[{"type": "system", "content": "S"}, {"type": "human", "content": "Q"}]]}
    rows = [
        step("root", "chain", {"question": "Q", "user": "7"}, {"answer": "the answer"}, None),
        step("1", "retriever", {"query": "Q"}, {"output": "a page"}),
        step("2", "llm", asked, generated("the answer")),
        step("3", "llm", {"messages": [{"role": "user", "content": "Is that safe?"}]}, generated("Yes.")),
        {"run_id": "root", "key": "user", "score": 0, "correction": {"output": "a better answer"}},
        {"run_id": "1", "key": "user", "score": 1},
    ]
    druthers.build(rows, out=out)
    (pair,) = both_splits(out, "dpo")
    assert (pair["prompt"], pairs(out)) == (
        [{"role": "system", "content": "S"}, USER],
        [("a better answer", "the answer")],
    )
    assert (rewards(out), drops(out)) == ({"the answer": 0}, [(4, "no_score"), (6, "unmatched_score")])


def test_a_langfuse_download_is_decoded_twice_and_keeps_its_tool_calls(out):
    call = {
        "role": "assistant",
        "parts": [{"type": "tool_call", "id": "c", "name": "f", "arguments": ENCODED}],
    }
    output = [call, {"role": "tool", "content": "rain"}, said("Wet.")]
    scores = [
        {"traceId": "t", "dataType": "NUMERIC", "name": name, "value": 0.1} for name in ("toxicity", "tone")
    ]
    trace = {
        "id": "t",
        "input": json.dumps(json.dumps([USER])),
        "output": json.dumps(json.dumps(output)),
        "scores": scores,
    }
    druthers.build([{"trace": trace, "observations": []}], out=out, score="toxicity=-1")
    (row,) = both_splits(out, "reward")
    assert [turn["role"] for turn in row["completion"]] == ["assistant", "tool", "assistant"]
    assert (row["prompt"], row["completion"][1]["tool_call_id"], row["score"]) == ([USER], "c", 9)
    assert row["completion"][2] == said("Wet.")


def test_phoenix_data_frame_columns(out):
    def span(name, text):
        messages = {"input": USER, "output": said(text)}
        columns = {
            f"attributes.llm.{side}_messages": [{f"message.{key}": value for key, value in message.items()}]
            for side, message in messages.items()
        }
        return {"context.span_id": name, "span_kind": "LLM", **columns}

    def note(name, label):
        return {"span_id": name, "annotation_name": "right", "annotator_kind": "HUMAN", "result.label": label}

    druthers.build([span("1", "a"), span("2", "b"), note("1", "correct"), note("2", "incorrect")], out=out)
    assert pairs(out) == [("a", "b")]


def test_batches_that_reuse_an_id_are_joined_by_folder_or_refused(tmp_path, out):
    for name in ("first", "second"):
        (tmp_path / "logs" / name).mkdir(parents=True)
        EXPORTS["OpenAI batch"](tmp_path / "logs" / name, [Call("request-1", "S", f"{name}?", name, 0.9)])
    druthers.build(tmp_path / "logs", out=out)
    assert {
        (row["prompt"][1]["content"], row["completion"][0]["content"]) for row in both_splits(out, "sft")
    } == {
        ("first?", "first"),
        ("second?", "second"),
    }
    for path in (tmp_path / "logs/second").iterdir():
        path.rename(tmp_path / "logs/first" / f"second-{path.name}")
    with pytest.raises(druthers.InputError, match="the id request-1 is also that of a different row"):
        druthers.build(tmp_path / "logs", out=out)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["input"], "name the batch's output file too"),
        (["output", "scores"], "Name the batch's input file too"),
        (["input", "output"], "name the file that holds the scores too"),
        (["scores"], "name the log of the answers too"),
    ],
)
def test_a_missing_file_of_a_batch_is_named(names, message, tmp_path, out):
    EXPORTS["OpenAI batch"](tmp_path, CALLS)
    with pytest.raises(druthers.InputError, match=message):
        druthers.build([tmp_path / f"{name}.jsonl" for name in names], out=out)


def test_a_file_that_is_no_log_is_skipped_in_a_folder_and_refused_by_name(jsonl, tmp_path, out, capsys):
    files = [jsonl([run("a", 9), run("b", 2)], "logs/runs.jsonl"), jsonl([{"epochs": 3}], "logs/config.json")]
    assert druthers.build(tmp_path / "logs", out=out).dropped == {"not_a_log": 1}
    assert "config.json: skipped" in capsys.readouterr().err
    with pytest.raises(druthers.InputError, match=r"config\.json, line 1: no field"):
        druthers.build(files, out=out)


def test_a_side_files_score_replaces_the_rows_own(jsonl, out):
    log = jsonl([run("a", 1, run_id=1), run("b", 9, run_id=2), run("c", 6, run_id=3)])
    druthers.build(
        [log, jsonl([{"id": 2, "run_id": 1, "score": 10}, {"id": 1, "run_id": 2, "score": 2}], "s.jsonl")],
        out=out,
    )
    assert rewards(out) == {"a": 10, "b": 2, "c": 6}


@pytest.mark.parametrize(
    "extra",
    [
        {"tools": ["search"]},
        {"conversation": "c-17"},
        {"messages": [USER, said("a")]},
        {"context": {"ip": "x"}},
        {"history": "[]"},
    ],
)
def test_a_familiar_name_with_another_meaning_does_not_change_the_prompt(extra, out):
    druthers.build([run("a", 9, **extra), run("b", 2)], out=out)
    assert [(row["prompt"], row["chosen"]) for row in both_splits(out, "dpo")] == [("Q", "a")]


def test_a_status_named_as_the_score_is_no_failed_run(out):
    druthers.build(
        [run("a", None, status="passed"), run("b", None, status="failed")], out=out, score="status"
    )
    assert pairs(out) == [("a", "b")]
