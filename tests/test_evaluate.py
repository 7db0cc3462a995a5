from dataclasses import replace

import numpy as np
import pytest
import scenarios as s
from hypothesis import given
from hypothesis import strategies as st

import druthers
from druthers.evaluation.calibration import answer_features, predict_labels

BETTER, WORSE = s.Scenario(gain=1), s.Scenario(gain=-1)
SMALL = s.paired(40, 200)


def only_comparison(rows):
    (comparison,) = druthers.evaluate(rows, baseline="base").comparisons
    return comparison


def test_a_real_gain_ships_a_real_loss_holds_and_a_gamed_judge_does_not_ship():
    assert only_comparison(BETTER.rows(SMALL)).verdict == "ship"
    assert only_comparison(WORSE.rows(SMALL)).verdict == "hold"
    gamed = druthers.evaluate(s.GAMED_JUDGE.rows(s.paired(150)))
    assert gamed.policies["new"].judge_mean > gamed.policies["base"].judge_mean
    assert gamed.comparisons[0].verdict == "hold"


@pytest.mark.parametrize(
    ("labelled", "basis", "wanted"),
    [
        (s.paired(0, 200), "judge_only", "20 more of new and 20 more of base"),
        (s.nested(100, 0, 200), "borrowed", "20 more of new."),
        (s.nested(100, 12, 200), "own_labels", "8 more of new."),
    ],
)
def test_too_few_labels_never_ship(labelled, basis, wanted):
    result = druthers.evaluate(BETTER.rows(labelled))
    assert (result.policies["new"].basis, result.comparisons[0].verdict) == (basis, "undecided")
    assert result.comparisons[0].low > 0
    assert wanted in result.comparisons[0].reason


def test_a_calibration_is_not_borrowed_outside_its_range_or_from_another_judge():
    far = s.Scenario(gain=-5).rows(s.nested(100, 0))
    other_judge = [row | {"judge": row["policy"]} for row in s.GOOD_JUDGE.rows(s.nested(100, 0))]
    for rows, cause in ((far, "outside the labelled range"), (other_judge, "do not share one judge")):
        result = druthers.evaluate(rows).to_dict()
        assert result["policies"]["new"]["estimate"] is result["comparisons"][0]["difference"] is None
        assert cause in result["comparisons"][0]["reason"]


def test_labels_on_the_best_looking_answers_cannot_ship():
    rows = s.Scenario().rows(s.paired(300, 300))
    picked = [
        r | {"oracle_label": None} if r["policy"] == "new" and r["judge_score"] < 0.9 else r for r in rows
    ]
    found = only_comparison(picked)
    assert found.verdict == "undecided"
    assert "not a random sample" in found.reason
    assert "20 of new in place of its present ones" in found.reason


@pytest.mark.parametrize(("lost", "verdict"), [(2, "ship"), (60, "undecided")])
def test_failed_and_missing_rows_are_counted_and_block_a_verdict_that_they_could_reverse(lost, verdict):
    rows = BETTER.rows(SMALL)
    failed = druthers.evaluate(rows[:-lost] + [row | {"judge_score": None} for row in rows[-lost:]])
    missing = druthers.evaluate(rows[:-lost])
    assert failed.policies["new"].judge_failures == missing.policies["new"].missing_prompts == lost
    assert failed.policies["new"].estimate == missing.policies["new"].estimate
    assert failed.comparisons[0].verdict == missing.comparisons[0].verdict == verdict


def test_more_policies_share_the_error_rate():
    rows = BETTER.rows(SMALL)
    twin = [row | {"policy": "twin"} for row in rows if row["policy"] == "new"]
    alone, (among, _) = only_comparison(rows), druthers.evaluate(rows + twin).comparisons
    assert (alone.confidence, among.confidence) == (0.95, 0.975)
    assert among.high - among.low > 1.1 * (alone.high - alone.low)


def test_a_prompts_own_labels_do_not_move_its_slopes():
    answers = BETTER.answers(random := np.random.default_rng(0), SMALL(random))
    moved = replace(answers, label=answers.label + 0.1 * (answers.prompt == 7))
    before, after = (predict_labels(each, answer_features(each), each.labelled) for each in (answers, moved))
    change = after - before
    assert change[answers.prompt == 7] == pytest.approx(0.1 / 40, abs=2e-4)  # the intercept's share alone
    assert np.abs(change - 0.1 / 40).max() > 2e-3


def test_the_labels_asked_for_decide_it_about_four_times_in_five():
    def with_labels(count, seed):
        return only_comparison(s.Scenario(gain=0.2).rows(s.paired(count), seed))

    firsts = (with_labels(40, seed) for seed in range(200))
    true_to_size = next(c for c in firsts if c.labels_needed and abs(c.difference - 0.038) < 0.002)
    assert f"about {true_to_size.labels_needed} more random prompts (40 have them)" in true_to_size.reason
    ships = [with_labels(40 + true_to_size.labels_needed, seed).verdict == "ship" for seed in range(60)]
    assert 0.6 < np.mean(ships) < 0.97


def test_a_narrow_lead_ships_only_when_nobody_can_have_looked_earlier():
    def narrowly_ahead(layout):
        samples = (s.GOOD_JUDGE.rows(layout, seed) for seed in range(100))
        return next(r for r in samples if 0 < (c := only_comparison(r)).low < 0.1 * (c.high - c.low))

    rows = narrowly_ahead(SMALL)
    assert (only_comparison(rows).verdict, "--one-look" in only_comparison(rows).reason) == (
        "undecided",
        True,
    )
    assert druthers.evaluate(rows, one_look=True).ships
    rows = narrowly_ahead(s.paired(60, 60))
    assert druthers.evaluate(rows).ships
    assert not druthers.evaluate([row | {"label_batch": row["prompt_id"] // 20} for row in rows]).ships


def test_a_margin_moves_the_line():
    better, same = BETTER.rows(SMALL), s.Scenario().rows(s.paired(150, 200))
    verdicts = [druthers.evaluate(better, margin=m).comparisons[0].verdict for m in (0.05, 0.18, 0.4)]
    assert verdicts == ["ship", "undecided", "hold"]
    assert (druthers.evaluate(same).ships, druthers.evaluate(same, margin=-0.1).ships) == (False, True)


def test_a_judge_that_favours_a_policy_is_named_and_a_fair_one_is_not():
    def favour(world):
        return only_comparison(world.rows(s.paired(200))).judge_favour

    assert favour(s.GAMED_JUDGE).low > 0.05
    assert favour(s.MERELY_LONGER).low > 0
    assert favour(s.Scenario()).low < 0 < favour(s.Scenario()).high


def test_the_calibration_bands_hold_the_plain_means():
    rows = [row for row in BETTER.rows(SMALL) if row["policy"] == "base"]
    top = [row for row in rows if row["judge_score"] >= 0.9]
    labels = [row["oracle_label"] for row in top if row["oracle_label"]]
    *_, band = druthers.evaluate(rows).policies["base"].calibration
    assert (band.low, band.answers, band.labelled_prompts) == (0.9, len(top), len(labels))
    assert band.mean_label == pytest.approx(np.mean(labels))


def test_slices_find_the_task_on_which_a_better_policy_is_worse():
    def task(name, world, labels, start):
        rows = world.rows(s.paired(labels, 200), start)
        # Only the baseline's rows name the task, and the others take it from their prompt.
        kinds = {"base": {"metadata": {"task": name}}, "new": {}}
        return [row | {"prompt_id": start + row["prompt_id"]} | kinds[row["policy"]] for row in rows]

    rows = (
        task("chat", BETTER, 60, 0)
        + task("code", s.Scenario(gain=-0.5), 60, 200)
        + task("law", BETTER, 4, 400)
    )
    result = druthers.evaluate(rows, by="task")
    chat, code, law = result.slices
    assert [(each.value, each.prompts) for each in result.slices] == [
        ("chat", 200),
        ("code", 200),
        ("law", 200),
    ]
    assert chat.differences["new"].low < BETTER.truth()[1] < chat.differences["new"].high
    assert code.differences["new"].high < 0 < result.comparisons[0].low
    assert law.policies["new"] is law.differences["new"] is None


def test_a_slice_by_a_field_of_the_answer_keeps_only_those_answers():
    rows = [row | {"long": len(row["response"]) > 450} for row in s.MERELY_LONGER.rows(s.paired(200, 200))]
    _, long = druthers.evaluate(rows, by="long").slices
    for name, value in long.policies.items():
        labels = [row["oracle_label"] for row in rows if row["long"] and row["policy"] == name]
        assert value.estimate == pytest.approx(np.mean(labels))


UNIT = st.sampled_from([0.0, 1.0, 0.5]) | st.floats(0, 1)
CELL = st.tuples(UNIT, st.none() | UNIT)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=60))
def test_numbers_are_finite_ordered_and_in_range_and_swapping_the_baseline_mirrors_them(prompts):
    rows = [
        {"policy": policy, "prompt_id": prompt, "judge_score": score, "oracle_label": label}
        for prompt, cells in enumerate(prompts)
        for policy, (score, label) in zip("ab", cells, strict=True)
    ]
    result, (mirror,) = (
        druthers.evaluate(rows, baseline="a"),
        druthers.evaluate(rows, baseline="b").comparisons,
    )
    for policy in result.policies.values():
        assert policy.estimate is None or 0 <= policy.low <= policy.estimate <= policy.high <= 1
    (found,) = result.comparisons
    if found.difference is not None:
        assert -1 <= found.low <= found.difference <= found.high <= 1
        assert found.low < found.high
        assert (found.low, found.high) == pytest.approx((-mirror.high, -mirror.low), abs=1e-9)
