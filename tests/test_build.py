import tempfile
from itertools import permutations
from pathlib import Path

import pytest
from helpers import both_splits, drops, pairs, read, run
from hypothesis import given
from hypothesis import strategies as st

import druthers


def lab(first, first_score, second=None, final_score=None, **more):
    row = {
        "task": "T",
        "output_r1": first,
        "output_r2": second,
        "wiggum_r1_score": first_score,
        "final": "PASS",
    }
    dimensions = {"r1": {"depth": 2, "relevance": 9, "structure": 5}}
    return row | {"final_score": final_score or first_score, "wiggum_scores": dimensions, **more}


def harness(*rounds, **more):
    log = [
        {"content": text, "score": score, "dims": {"depth": 5}, "feedback": f"On {text:.9}"}
        for text, score in rounds
    ]
    scores = [score for _, score in rounds]
    return {
        "task": "T",
        "final_content": rounds[0][0],
        "wiggum_scores": scores,
        "wiggum_eval_log": log,
        **more,
    }


LAB = [lab("weak", 6, "good", 9), lab("weak", 6.2, "good", 8), lab("fine", 8.7), lab("poor", 3, final="FAIL")]


def test_the_bare_rules_match_a_count_by_hand(out):
    result = druthers.build(LAB, out=out, no_clean=True)
    # Finals of 9, 8, 8.7 and 3 make six pairs, of which 9 over 8.7 is too close.
    assert result.rows == {"train": {"sft": 3, "dpo": 7, "kto": 4, "reward": 4, "trajectory": 2}}
    assert result.to_dict()["pairs"]["by_source"] == {"crossrun": 5, "revision": 2}
    gaps = [1, 6, 0.7, 5, 5.7, 3, 1.8]
    expected = {"min": 0.7, "max": 6, "mean": sum(gaps) / 7, "median": 3}
    assert result.to_dict()["pairs"]["score_gaps"] == pytest.approx(expected)
    assert ("good", "good") in pairs(out)


def test_cleaning_merges_repeats_at_their_mean_score(out):
    result = druthers.build(LAB, out=out)
    rewards = {row["completion"]: row["score"] for row in read(out / "reward.jsonl")}
    assert rewards == {"weak": 6.1, "good": 8.5, "fine": 8.7, "poor": 3}
    assert pairs(out) == [
        ("fine", "poor"),
        ("fine", "weak"),
        ("good", "poor"),
        ("good", "weak"),
        ("weak", "poor"),
    ]
    assert result.dropped == {"duplicate": 2}
    (trajectory,) = read(out / "trajectory.jsonl")
    request = "Revise your answer to improve its depth and structure."
    assert [turn["content"] for turn in trajectory["turns"]] == ["weak", request, "good"]


def test_a_harness_run_that_got_worse_teaches_its_best_round(out):
    druthers.build([harness(("one", 6), ("two", 9), ("three", 7), ("x" * 8000, 10), final="PASS")], out=out)
    assert [row["completion"] for row in read(out / "sft.jsonl")] == ["two"]
    assert pairs(out) == [("three", "one"), ("two", "one"), ("two", "three")]
    assert [turn["content"] for turn in read(out / "trajectory.jsonl")[0]["turns"]] == [
        "one",
        "On one",
        "two",
    ]
    assert drops(out) == [(1, "truncated")]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([run("a", 8.2), run("b", 7.7)], {}),
        ([run("a", "10"), run("b", "9.5")], {}),
        ([run("a", 0.82), run("b", 0.77)], {}),
        ([run("a", 82), run("b", 77)], {"scale": 100}),
        ([run("a", 4.2), run("b", 4)], {"scale": "1-5"}),
        ([run("a", None, judge_score=0.82), run("b", None, metadata={"judge_score": 0.77})], {}),
    ],
)
def test_a_gap_of_exactly_the_threshold_is_a_pair_on_any_scale(rows, options, out):
    druthers.build(rows, out=out, **options)
    assert [(row["chosen"], row["score_delta"]) for row in read(out / "dpo.jsonl")] == [("a", 0.5)]


def test_unusable_answers_are_listed_with_their_line_and_reason(jsonl, out):
    rows = [run("a", 9), run("b", 2), run(None, 9), run(" ", 1), run("c", float("nan")), run("d", "n/a")]
    rows += [run("e", 1, finish_reason="length"), run("f", 0, error="timeout"), {"event": "start"}]
    path = jsonl([*rows, lab("g", 0, wiggum_scores={})])
    path.write_text(path.read_text() + '{"prompt": "Q", "resp')
    druthers.build(path, out=out)
    assert pairs(out) == [("a", "b")]
    reasons = ["empty_output"] * 2 + ["no_score"] * 2 + ["truncated", "failed_run", "unreadable_row"]
    assert drops(out) == list(enumerate([*reasons, "judge_failure", "torn_line"], 3))


def test_no_pair_crosses_judges_or_system_prompts(out):
    rows = [run("a", 9, judge="kind"), run("b", 4, judge="stern"), run("c", 2, judge="stern")]
    druthers.build([*rows, run("d", 10, judge="stern", system="Rhyme.")], out=out)
    (row,) = both_splits(out, "dpo")
    assert row["prompt"] == [{"role": "user", "content": "Q"}]
    assert (row["chosen"][0]["content"], row["rejected"][0]["content"]) == ("b", "c")


def test_the_cap_keeps_the_widest_gaps(out):
    result = druthers.build([run(f"answer {n}", n / 10) for n in range(101)], out=out, max_pairs=3)
    assert "--max-pairs" in result.notes[-1]
    assert [row["score_delta"] for row in read(out / "dpo.jsonl")] == [10, 9.9, 9.9]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "there are no rows"),
        (["{broken", "{also"], "line 1: not valid JSON"),
        (["[" * 100_000], "line 1: the JSON is nested too deeply"),
        (
            [{"question": "Q"}],
            "line 1: no field `prompt` or `response`.*has: question.*--field prompt=question",
        ),
        ([run("a", None)], "line 1: no row is usable.*`score`"),
        ([run("a", 5), run("b", 2)], "could be out of 5 or of 10.*--scale"),
        ([run("a", 9), run("b", 85)], "line 2: the score 85 is outside 0-10"),
        ([run("a", 6), run("b", 6)], "no usable pair"),
    ],
)
def test_bad_input_leaves_the_last_output_as_it_was(rows, message, jsonl, out):
    druthers.build([run("a", 9), run("b", 1)], out=out)
    before = {file: file.is_file() and file.read_bytes() for file in out.glob("**/*")}
    with pytest.raises(druthers.InputError, match=message):
        druthers.build(jsonl(rows), out=out)
    assert {file: file.is_file() and file.read_bytes() for file in out.glob("**/*")} == before


def test_a_rebuild_leaves_no_stale_validation_rows(out):
    rows = [run(text, score, f"Q{n}") for n in range(10) for text, score in (("a", 9), ("b", 1))]
    assert druthers.build(rows, out=out).rows["validation"]["dpo"] == 1
    druthers.build(rows, out=out, no_clean=True)
    assert not list(out.glob("validation/*"))


QUESTIONS = st.sampled_from(["Why?", "why", " WHY ?", "How so?", "how  so", "Who?", "When?"])


@given(
    st.lists(st.tuples(QUESTIONS, st.sampled_from(["a", "a ", "b", "c"]), st.integers(0, 10)), max_size=25)
)
def test_pairs_are_exactly_those_of_the_mean_scores_and_no_question_leaks(entries):
    entries.append(("Why?", "z", 10))
    scores = {}
    for prompt, text, score in entries:
        scores.setdefault((prompt, text.strip()), []).append(score)
    means = {answer: sum(found) / len(found) for answer, found in scores.items()}
    expected = [
        (*a, b[1]) for a, b in permutations(means, 2) if a[0] == b[0] and means[a] - means[b] > 0.5 - 1e-9
    ]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        druthers.build([run(text, score, prompt) for prompt, text, score in entries], out=out, validation=0.5)
        found = [
            (row["prompt"], row["chosen"].strip(), row["rejected"].strip()) for row in both_splits(out, "dpo")
        ]
        train, validation = (
            {row["prompt"].strip().lower()[:3] for row in read(path)}
            for path in sorted(out.glob("**/reward.jsonl"))
        )
    assert sorted(found) == sorted(expected)
    assert not train & validation


def test_a_folder_of_the_users_own_is_not_written_over(out):
    out.mkdir()
    (out / "README.md").write_text("Mine.")
    with pytest.raises(druthers.InputError, match=r"README\.md: build would replace this file"):
        druthers.build([run("a", 9), run("b", 1)], out=out)
    assert (out / "README.md").read_text() == "Mine."


def test_an_earlier_build_inside_the_log_folder_is_not_read_as_a_log(jsonl, tmp_path):
    jsonl([run("a", 9), run("b", 1)], "2026/01/runs.jsonl")
    first, second = (druthers.build(tmp_path, out=tmp_path / "data").to_dict() for _ in range(2))
    assert first == second
    assert (first["runs"], first["dropped"]) == (2, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairing": "best-worst", "max_pairs": 3}, "one or the other"),
        ({"pairing": "random"}, "all or best-worst or length-balanced"),
        ({"similarity": 0.8}, "--group-by meaning too"),
        ({"no_clean": True, "validation": 0.2}, "one or the other"),
        ({"field": "colour=red"}, "ROLE is one of prompt, response"),
        ({"field": "system=persona"}, "no row has `persona`"),
        ({"score": "helpfulness"}, "no row .* has `helpfulness`.*score, prompt"),
        ({"score": "score=0"}, "a weight other than 0"),
        ({"scale": "tone=1-5"}, "no score or judge is named `tone`"),
    ],
)
def test_an_option_that_could_not_take_effect_is_refused(options, message, out):
    with pytest.raises(druthers.InputError, match=message):
        druthers.build([run("a", 9), run("b", 1)], out=out, **options)
