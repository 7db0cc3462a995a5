import pytest
from helpers import read

import druthers

ROWS = [{"prompt": "2+2?", "response": answer, "expected": "4"} for answer in ("4", "five", "6")]


@pytest.fixture
def run(tmp_path):
    def judged(source, rows=ROWS):
        (tmp_path / "checks.py").write_text(source)
        result = druthers.judge(rows, judge=f"{tmp_path}/checks.py:check", out=tmp_path / "out.jsonl")
        return result, read(tmp_path / "out.jsonl")

    return judged


@pytest.mark.parametrize(
    "source",
    [
        "def check(prompt, response): return prompt == '2+2?' and response == '4'",
        "def check(expected, response, /, margin=0): return float(response == expected) + margin",
        "def check(row): return int(row.pop('response') == row['expected'])",
    ],
)
def test_parameters_receive_the_fields_that_they_name(run, source):
    result, rows = run(source)
    assert rows == [
        row | {"judge": "checks.py:check", "judge_score": s} for row, s in zip(ROWS, (1, 0, 0), strict=True)
    ]
    assert result.mean_score == pytest.approx(1 / 3)


def test_a_failure_is_missing_and_never_low_or_stale(run, capsys):
    stale = [row | {"metadata": {"judge_score": 0.9}} for row in ROWS]
    result, rows = run("def check(response): return {4: 1.0}.get(int(response))", stale)
    assert [(row["judge_score"], row["metadata"]) for row in rows] == [(1, {}), (None, {}), (None, {})]
    assert rows[1]["judge_error"].startswith("ValueError")
    assert (result.failures, result.mean_score) == (2, 1)
    assert "line 2: the judge failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def check(response): return 7", "line 1: checks.py:check returned 7"),
        ("def check(response): return 'good'", "returned 'good'"),
        ("def check(response): return 1 / 0", "scored no row.*ZeroDivisionError"),
        ("def check(text): return 1", r"no `text` \(the row has: prompt, response, expected\)"),
        ("def other(response): return 1", r"no function `check` \(it has: other\)"),
        ("\ndef check(:", "checks.py, line 2: it fails on import"),
        ("\n\nimport not_installed", "checks.py, line 3: it fails on import"),
        ("async def check(response): return 1", "async"),
    ],
)
def test_a_bad_judge_is_refused(run, source, message, tmp_path):
    with pytest.raises(druthers.InputError, match=message):
        run(source)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(("edit", "scores"), [("", [1, 0.5, 0.5]), ("# edited", [0.5, 0.5, 0.5])])
def test_a_killed_run_resumes_unless_the_judge_changed(run, edit, scores, monkeypatch):
    source = """
import os
def check(response):
    if os.environ["ATTEMPT"] == "1" and response == "five":
        raise KeyboardInterrupt
    return 1 / int(os.environ["ATTEMPT"])
"""
    monkeypatch.setenv("ATTEMPT", "1")
    with pytest.raises(KeyboardInterrupt):
        run(source)
    monkeypatch.setenv("ATTEMPT", "2")
    assert [row["judge_score"] for row in run(source + edit)[1]] == scores


@pytest.mark.parametrize(
    ("judge", "responses", "scores"),
    [
        (r"regex:^\d+$", ["4", "It is 4"], [1, 0]),
        ("exact:expected", [" 4. ", "44", "4.0", "FOUR", ""], [1, 0, 1, 1, 0]),
        ("schema:s.json", ['{"n": 1}', '{"n": "1"}', '```{"n": 1}```', '{"n": NaN}'], [1, 0, 0, 0]),
    ],
)
def test_ready_made_checkers(judge, responses, scores, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.json").write_text('{"type": "object", "properties": {"n": {"type": "number"}}}')
    druthers.judge([{"response": text, "expected": [4, "Four"]} for text in responses], judge=judge, out=out)
    assert [row["judge_score"] for row in read(out)] == scores


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"judge": "regex:("}, "is no pattern"),
        ({"judge": "schema:gone.json"}, "no JSON schema"),
        ({"judge": "exact:answer"}, "line 1: no `answer`"),
        ({"judge": "what is this"}, "is not a judge"),
        ({"judge": []}, "no judge is named"),
        ({"judge": "regex:4", "rubric": "r.txt"}, "only when a judge is a language model"),
        ({"judge": "regex:4", "baseline": "old"}, "no policy is called old"),
        ({"judge": "m@http://127.0.0.1:1/v1", "rubric": "gone.txt"}, "gone.txt: it cannot be read"),
    ],
)
def test_bad_options_are_refused(options, message, out):
    with pytest.raises(druthers.InputError, match=message):
        druthers.judge(ROWS, out=out, **options)


def test_the_input_is_never_overwritten(jsonl):
    path = jsonl(ROWS)
    with pytest.raises(druthers.InputError, match="overwrite an input"):
        druthers.judge(path, judge=lambda response: 1, out=path)
    assert read(path) == ROWS


def test_policies_named_by_their_files_stay_apart(jsonl, tmp_path):
    files = [jsonl(ROWS[:1], f"{policy}_responses.jsonl") for policy in ("base", "new")]
    druthers.judge(files, judge=lambda response: 1, out=tmp_path / "out.jsonl")
    assert [row["policy"] for row in read(tmp_path / "out.jsonl")] == ["base", "new"]


def test_headers_may_be_typed_in_any_case(tmp_path, out):
    (sheet := tmp_path / "s.csv").write_text("Policy,PROMPT,Response,Reference,My Note\nnew,Q,Oslo,oslo,x\n")
    druthers.judge(sheet, judge="exact:reference", out=out)
    expected = {"policy": "new", "prompt": "Q", "judge_score": 1, "My Note": "x"}
    assert expected.items() <= read(out)[0].items()
