"""What `evaluate` reads, what it refuses, and how labels find their answers."""

import csv
import json

import numpy as np
import pytest
import scenarios as s

import druthers
from druthers.evaluation import table

ROWS = [row | {"prompt": f"Q{row['prompt_id']}"} for row in s.Scenario(gain=1).rows(s.paired(40, 120))]
UNLABELLED = [row | {"oracle_label": None} for row in ROWS]
LABELLED = [row for row in ROWS if row["oracle_label"]]
CLEAN = druthers.evaluate(ROWS)


def only(row, *names):
    return {name: row[name] for name in names}


def without(row, *names):
    return {name: value for name, value in row.items() if name not in names}


def logged_rows(count=200, labels=100):
    random = np.random.default_rng(0)
    answers = s.GOOD_JUDGE.logged(random, s.nested(labels, 0, count)(random), fresh=False)
    return [without(row, "policy") for row in s.as_rows(answers)]


@pytest.mark.parametrize(
    "name", ["{}_responses.jsonl", "{}.jsonl", "responses/{}.jsonl", "fresh_draws/{}.jsonl"]
)
def test_a_folder_in_any_of_cjes_layouts_reads_the_same(jsonl, tmp_path, name):
    for policy in ("base", "new"):
        rows = [row for row in ROWS if row["policy"] == policy]
        nested = [
            only(r, "prompt", "response") | {"metadata": only(r, "judge_score", "oracle_label")} for r in rows
        ]
        jsonl(nested, name.format(policy))
    assert druthers.evaluate(tmp_path) == CLEAN


def test_one_file_may_name_its_policies_as_cje_does(jsonl):
    rows = [without(row, "policy") | {"target_policy": row["policy"]} for row in ROWS]
    assert druthers.evaluate(jsonl(rows)) == CLEAN


def test_fields_take_other_names_and_paths():
    rows = [
        {"arm": r["policy"], "q": r["prompt"], "a": r["response"], "oracle_label": 0}
        | {"scores": {"judge": r["judge_score"]}, "human": r["oracle_label"]}
        for r in ROWS
    ]
    field = "policy=arm,prompt=q,response=a,judge_score=scores.judge,oracle_label=human"
    assert druthers.evaluate(rows, field=field) == CLEAN


def test_a_spreadsheet_with_its_own_spellings_reads_the_same(tmp_path):
    with (path := tmp_path / "sheet.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerows(
            [["Results"], [], ["Policy", "Prompt ID", "Response", "Judge Score", "Oracle Label"]]
        )
        for r in ROWS:
            numbers = (str(r[name] or "").replace(".", ",") for name in ("judge_score", "oracle_label"))
            writer.writerow([r["policy"], float(r["prompt_id"]), r["response"], *numbers])
    assert druthers.evaluate(path) == CLEAN


@pytest.mark.parametrize(
    "fields",
    [
        ("prompt_id",),
        ("prompt",),
        ("prompt_id", "response"),
        ("prompt_id", "prompt", "response", "judge_score"),  # CJE's probes repeat the whole row
    ],
)
def test_labels_in_files_of_their_own_join_by_policy_and_prompt(jsonl, fields):
    files = [
        jsonl(
            [only(r, *fields, "oracle_label") for r in LABELLED if r["policy"] == name], f"{name}_probe.jsonl"
        )
        for name in ("base", "new")
    ]
    result = druthers.evaluate([*files, jsonl(UNLABELLED)])
    assert result.policies["new"].labels == 40
    assert result.comparisons[0].low == pytest.approx(CLEAN.comparisons[0].low, abs=1e-3)


def test_a_label_names_one_draw_by_its_text_or_number_and_two_raters_are_averaged():
    draws = [
        {"prompt_id": n, "draw_idx": draw, "response": f"answer {draw}", "judge_score": score}
        for n in range(30)
        for draw, score in enumerate((0.1, 0.9))
    ]
    by_text = [{"prompt_id": n, "response": "answer 1\n", "oracle_label": 1} for n in range(30)]
    by_number = [{"prompt_id": n, "draw_idx": 1, "oracle_label": 0.5} for n in range(30)]
    low, high = druthers.evaluate(draws + by_text + by_number).policies["base"].calibration
    assert (low.labelled_prompts, high.labelled_prompts, high.mean_label) == (0, 30, 0.75)


def test_a_label_on_an_earlier_sample_does_not_pass_to_the_new_answer(jsonl):
    labels = [
        only(r, "policy", "prompt_id", "response", "oracle_label") | {"label_batch": 1} for r in LABELLED
    ]
    jsonl(labels, "judged.labels.jsonl")
    assert druthers.evaluate(jsonl(UNLABELLED, "judged.jsonl")) == CLEAN
    resampled = [row | {"response": "another"} if row["policy"] == "new" else row for row in UNLABELLED]
    result = druthers.evaluate(jsonl(resampled, "judged.jsonl"))
    assert (result.policies["new"].labels, result.ships) == (0, False)
    assert [(each.reason, each.rows) for each in result.skipped] == [("unmatched_label", 40)]


def test_a_placeholder_row_is_left_out_and_reported(jsonl):
    placeholder = {
        "prompt_id": "x",
        "target_policy": "new",
        "response": "Test",
        "metadata": {"judge_score": 0.7},
    }
    result = druthers.evaluate(path := jsonl([*ROWS, placeholder]))
    assert [(each.reason, each.first) for each in result.skipped] == [("placeholder", [f"{path}, line 241"])]
    assert (result.policies, result.comparisons) == (CLEAN.policies, CLEAN.comparisons)


def test_an_accent_is_one_name_however_it_is_composed():
    names = {"base": ["caf\u00e9", "cafe\u0301"], "new": ["new", "new"]}
    rows = [row | {"policy": names[row["policy"]][n % 2]} for n, row in enumerate(ROWS)]
    assert druthers.evaluate(rows, baseline="cafe\u0301").comparisons[0].low == CLEAN.comparisons[0].low


def test_one_id_for_two_prompts_is_pointed_out():
    (note,) = druthers.evaluate([*ROWS[:-1], ROWS[-1] | {"prompt": "Something else"}]).notes
    assert "differs between rows for 1 of the ids (see <rows>, line 240)" in note


def test_without_a_baseline_there_are_estimates_and_no_verdict():
    result = druthers.evaluate([row | {"policy": row["policy"] + "!"} for row in ROWS])
    assert (result.policies["new!"].estimate, result.ships) == (CLEAN.policies["new"].estimate, False)
    assert "--baseline" in result.notes[0]


def test_several_processes_read_what_one_does_and_name_the_same_line(jsonl, monkeypatch):
    monkeypatch.setattr(table, "PART_BYTES", 3000)
    monkeypatch.setattr(table, "processes_for", lambda size: 3)
    assert druthers.evaluate(jsonl(["", *ROWS])) == CLEAN
    (skipped,) = druthers.evaluate(jsonl(["", *ROWS, without(UNLABELLED[0], "prompt")])).skipped
    assert skipped.first[0].endswith("line 242")
    with pytest.raises(druthers.InputError, match="line 202: `judge_score` is 7"):
        druthers.evaluate(jsonl(["", *ROWS[:200], ROWS[0] | {"judge_score": 7}, *ROWS[200:]]))


ROW = {"policy": "base", "prompt_id": 1, "judge_score": 0.5}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no rows"),
        (None, {}, "nothing to read"),
        ([ROW, ROW | {"policy": "Base "}], {}, "line 2: the policies 'Base' and 'base' look like one"),
        ([ROW, ROW | {"judge_score": 7}], {}, "line 2: `judge_score` is 7, outside 0-1.*0-10 scale by 10"),
        ([ROW, ROW | {"oracle_label": -1}], {}, "line 2: `oracle_label` is -1, outside 0-1"),
        ([ROW | {"oracle_label": "so-so"}], {}, "line 1: `oracle_label` is 'so-so'"),
        ([ROW, {"prompt": "Q", "score": 1}], {}, r"line 2: no `judge_score` \(.*prompt, score.*--field"),
        ([{"prompt": "Q", "oracle_label": None}], {}, "line 1: no `judge_score`"),
        ([ROW, {"prompt_id": 2, "response": "A", "oracle_label": None}], {}, "line 2: no `judge_score`"),
        ([{"judge_score": 1}], {}, "line 1: no `prompt_id`"),
        ([ROW | {"judge_score": None}], {}, "no `judge_score` of base is a number"),
        ([ROW | {"policy": f"p{n}"} for n in range(101)], {}, "over 100 policies"),
        ([ROW], {"baseline": "old"}, "--baseline: no policy is called old.*one of: base"),
        ([ROW], {"by": "task"}, "--by: no row has `task`.*policy, prompt_id"),
        ([ROW | {"prompt_id": n} for n in range(101)], {"by": "prompt_id"}, "has 101 values"),
        ([ROW], {"field": "oracle_label=humen"}, "--field oracle_label: no row has `humen`"),
        ([ROW], {"alpha": 0.95}, "--alpha: 0.95 is not allowed"),
    ],
)
def test_bad_input_is_refused(rows, options, message):
    with pytest.raises(druthers.InputError, match=message):
        druthers.evaluate(rows, **options)


def test_a_file_of_labels_that_name_no_policy_is_refused_unless_there_is_only_one(jsonl):
    labels = jsonl([only(row, "prompt_id", "oracle_label") for row in LABELLED[:40]], "ratings.jsonl")
    assert druthers.evaluate([jsonl(UNLABELLED[:120]), labels]).policies["base"].labels == 40
    with pytest.raises(druthers.InputError, match=r"ratings\.jsonl, line 1: .*matches no scored answer"):
        druthers.evaluate([jsonl(UNLABELLED), labels])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_policy_logprob": 0.3}, "line 4: `base_policy_logprob` is 0.3.*raw probability"),
        ({"target_policy_logprobs": {"new": 12}}, r"line 4: `target_policy_logprobs\.new` is 12.*loss"),
        ({"target_policy_logprobs": -3}, "line 4: .*names no policy"),
        ({"base_policy_logprob": "timeout"}, "line 4: .*not a number"),
        ({"policy": "other"}, "line 4: the logs hold the policies 'base' and 'other'"),
    ],
)
def test_bad_logs_are_refused(change, message):
    rows = logged_rows()
    rows[3] |= change
    with pytest.raises(druthers.InputError, match=message):
        druthers.evaluate(logged=rows)


def test_rows_without_log_probabilities_are_counted_and_under_half_complete_is_refused():
    def lacking(count):
        rows = logged_rows()
        return rows[:-count] + [row | {"base_policy_logprob": None} for row in rows[-count:]]

    result = druthers.evaluate(logged=lacking(30))
    assert [(each.reason, each.rows, each.first[0]) for each in result.skipped] == [
        ("no_logprob", 30, "<rows>, line 171")
    ]
    assert (result.policies["new"].prompts, result.policies["new"].overlap.skipped_rows) == (170, 30)
    for fresh in (None, ROWS):
        with pytest.raises(druthers.InputError, match=r"line 91: only 45%.*druthers logprobs.*Direct mode"):
            druthers.evaluate(fresh, logged=lacking(110))


def test_one_target_without_log_probabilities_is_refused_alone():
    rows = logged_rows()
    rows[0]["target_policy_logprobs"]["late"] = -100
    _, new, late = druthers.evaluate(logged=rows).policies.values()
    assert (new.estimate > 0, late.estimate) == (True, None)
    assert "druthers logprobs" in late.note


def test_logs_read_the_same_from_a_flattened_table_and_with_their_labels_apart(jsonl, tmp_path):
    rows = logged_rows()
    clean = druthers.evaluate(logged=rows)
    labels = jsonl([only(row, "prompt_id", "oracle_label") for row in rows], "labels.jsonl")
    for spread in (True, False):
        with (path := tmp_path / "log.csv").open("w", newline="") as file:
            writer, targets = csv.writer(file), "target_policy_logprobs"
            names = ["response", "judge_score", "base_policy_logprob"]
            writer.writerow(["metadata.prompt_id", *names, targets + ".new" * spread])
            for row in rows:
                value = row[targets]["new"] if spread else json.dumps(row[targets])
                writer.writerow([row["prompt_id"], *(row[name] for name in names), value])
        assert druthers.evaluate(logged=[path, labels]) == clean
        assert druthers.evaluate(labels, logged=path).policies == clean.policies
