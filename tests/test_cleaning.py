"""What must not reach a dataset, and what must not be paired."""

import json
import tempfile
import unicodedata
from pathlib import Path

import pytest
from helpers import both_splits, drops, pairs, rewards, run
from hypothesis import given, settings
from hypothesis import strategies as st

import druthers
from druthers.datasets.secrets import may_hold_secret, redact

SECRET = "made0up1" * 5


@pytest.mark.parametrize(
    "template",
    [
        "use sk-{}",
        "token ghp_{}",
        "密钥是hf_{}。",
        "Authorization: Bearer {}",
        "DB_PASSWORD={}",
        "eyJ" + "h" * 300 + ".eyJzdWIiOiIx.{}",
        "postgres://app:{}@db/main",
        '{{"body": "{{\\"api_key\\": \\"{}\\"}}"}}',
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_credentials_reach_no_file(template, jsonl, out):
    text = template.format(SECRET)
    call = {"function": {"name": "send", "arguments": json.dumps({"note": text, "token": SECRET})}}
    history = [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": [call]}]
    history.append({"role": "tool", "content": text})
    shared = {
        "system": text,
        "task_type": text,
        "history": history,
        "tools": [{"name": "send", "description": text}],
    }
    rows = [run("b " * 300, 1, text, **shared), run(f"So: {text} {'and so on ' * 60}", 9, text, **shared)]
    druthers.build(jsonl([*rows, run("c", 5, text, **shared, correction=text)]), out=out)
    assert len(pairs(out)) == 4
    assert not any(SECRET in file.read_text() for file in out.glob("**/*.*"))


def test_what_only_looks_like_a_credential_stays():
    text = f"Commit {'ab12' * 10} of task-scheduler-for-2-long-queues sets api_key = os.environ['KEY2']."
    text += " See sk-learn-compatible-estimators, token = tokenizer2(text) and https://host:8080/a@b."
    assert redact(text) == text


@pytest.mark.parametrize(
    "twin", ["café\nau lait ", "café\r\nau lait", "cafe\u0301  \nau lait", "\ufeffcafé\nau lait\n"]
)
def test_texts_that_read_the_same_are_one_answer(twin, out):
    druthers.build([run("café\nau lait", 9), run(twin, 3), run("tea", 1)], out=out)
    assert pairs(out) == [("café\nau lait", "tea")]
    assert rewards(out) == {"café\nau lait": 6, "tea": 1}


@pytest.mark.parametrize(
    "other",
    [
        {"system_prompt": "Rhyme."},
        {"history": [["Hello", "Hi"]]},
        {"tools": [{"name": "search"}]},
        {"context": "A retrieved page."},
        {"image": "cat.png"},
        {"judge_model": "lenient"},
        {"rubric": "v2"},
    ],
)
def test_answers_to_another_input_or_under_another_judge_are_not_rivals(other, out):
    druthers.build([run("a", 9), run("b", 2), run("c", 6, **other)], out=out)
    assert pairs(out) == [("a", "b")]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (run("c", -1), "judge_failure"),
        (run("c", "fail"), "judge_failure"),
        (run("c", False), "judge_failure"),
        (run("c", 0, judge_error="timed out"), "judge_failure"),
        (run("c", 1, status="Timeout"), "failed_run"),
        (run("c", 1, stop_reason="max_tokens"), "truncated"),
        (run("\u200b\u00a0", 1), "empty_output"),
        (run("c", "1e999"), "no_score"),
        (run("c", 1, prompt=" "), "no_prompt"),
        (run("c", 1, prompt=[{"role": "user", "content": [{"type": "image_url"}]}]), "not_text"),
    ],
)
def test_a_failure_is_never_a_bad_answer(row, reason, out):
    druthers.build([run("a", 9), run("b", 2), row], out=out)
    assert (rewards(out), drops(out)) == ({"a": 9, "b": 2}, [(3, reason)])


def test_a_pair_that_another_judge_reverses_is_left_out(out):
    first = [run(text, score, judge="one") for text, score in (("a", 9), ("b", 6), ("c", 1))]
    druthers.build([*first, run("a", 6, judge="two"), run("b", 9, judge="two")], out=out)
    assert pairs(out) == [("a", "c"), ("b", "c")]


def test_tool_call_ids_do_not_make_two_conversations_differ(out):
    def conversation(call_id, result, answer, score):
        call = {"id": call_id, "function": {"name": "add", "arguments": '{"a": 1}'}}
        steps = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
        return {
            "messages": [{"role": "user", "content": "Q"}, *steps, {"role": "assistant", "content": answer}],
            "score": score,
        }

    rows = [conversation("x", "2", "a", 9), conversation("y", "2", "b", 2), conversation("z", "3", "c", 6)]
    final_turns = [
        {"prompt": row["messages"][:-1], "response": row["messages"][-1:], "score": row["score"]}
        for row in rows
    ]
    druthers.build(final_turns, out=out)
    assert pairs(out) == [("a", "b")]
    assert both_splits(out, "dpo")[0]["prompt"][1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert druthers.build([rows[0], conversation("y", "2", "a", 7)], out=out).dropped == {"duplicate": 1}


PIECES = [
    "token",
    "api_key",
    " is ",
    "=",
    ": ",
    '"',
    "\\",
    "\n",
    "/",
    "é",
    "密",
    " ",
    "://",
    "@",
    "u:",
    "Bearer ",
    "sk-",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*PIECES, "ab12", SECRET, f"hf_{SECRET}"]), max_size=7), st.booleans())
def test_a_secret_is_seen_in_undecoded_json_too(pieces, escaped):
    text = "".join(pieces)
    encoded = json.dumps(text, ensure_ascii=escaped)
    for spelling in (encoded, encoded.replace("/", "\\/").replace("=", "\\u003d")):
        assert may_hold_secret(spelling.encode()) or redact(text) == text


SPELLINGS = [
    str,
    lambda text: f"{text} \n",
    lambda text: text.replace("\n", " \r\n"),
    lambda text: unicodedata.normalize("NFD", text),
]


@given(
    st.lists(
        st.tuples(st.sampled_from("ABC"), st.sampled_from(SPELLINGS), st.booleans()), min_size=1, max_size=6
    ),
    st.sampled_from(["", "so it goes\n" * 20, "só it goes\n" * 20, "如此\n" * 99]),
)
def test_long_answers_merge_exactly_when_they_are_the_same(answers, ending):
    rows = [
        (spell(f"{start} naïve / {'long ' * 120}\n{ending}"), escaped) for start, spell, escaped in answers
    ]
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps(run(text, 9), ensure_ascii=escaped) for text, escaped in rows)
        (log := Path(folder, "log.jsonl")).write_text("\n".join(lines), encoding="utf-8")
        druthers.build(log, out=Path(folder, "out"))
        kept = [row["completion"][0] for row in both_splits(Path(folder, "out"), "reward")]
    assert sorted(kept) == sorted({start for start, _, _ in answers})


def test_a_row_of_totals_does_not_set_the_scale(out):
    druthers.build([run("a", 9), run("b", 7), run(None, 16, "Total")], out=out)
    assert (rewards(out), drops(out)) == ({"a": 9, "b": 7}, [(3, "empty_output")])


@pytest.mark.parametrize("seed", range(8))
def test_an_opening_that_most_conversations_share_stays_in_training(seed, out):
    asked = [(f"Q{n}", [["Hi", "Hello"]] if n > 3 else []) for n in range(20)]
    rows = [
        run(text, score, prompt, history=history)
        for prompt, history in asked
        for text, score in (("a", 9), ("b", 1))
    ]
    assert druthers.build(rows, out=out, validation=0.4, seed=seed).rows["validation"]["dpo"] == 2
