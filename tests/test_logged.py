"""IPS and DR, and the report that explains them."""

import numpy as np
import pytest
import scenarios as s
from hypothesis import given
from hypothesis import strategies as st

import druthers


def sources(world, labels=400, prompts=1000, seed=0):
    random = np.random.default_rng(seed)
    rows = s.as_rows(world.logged(random, s.nested(labels, 0, prompts)(random), fresh=True))
    return [row for row in rows if row["policy"] == "new"], [row for row in rows if row["policy"] == "base"]


def with_ratio(rows, ratio):
    return [row | {"target_policy_logprobs": {"new": -100 + ratio(row)}} for row in rows]


def test_without_labels_ips_is_the_textbook_self_normalised_mean():
    _, logged = sources(s.Scenario(gain=0.5), labels=0)
    weights = np.exp([row["target_policy_logprobs"]["new"] + 100 for row in logged])
    result = druthers.evaluate(logged=logged)
    new = result.policies["new"]
    assert (result.mode, new.basis, new.estimator) == ("ips", "judge_only", "ips")
    assert new.estimate == pytest.approx(np.average([row["judge_score"] for row in logged], weights=weights))
    assert new.overlap.effective_size == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert new.overlap.mean_weight == pytest.approx(weights.mean())
    assert dict(new.overlap.heaviest)[0.01] == pytest.approx(np.sort(weights)[-10:].sum() / weights.sum())


def test_a_logs_folder_does_not_rename_its_policy(jsonl):
    rows = [{"prompt_id": n, "judge_score": 0.5, "base_policy_logprob": -1} for n in range(5)]
    assert list(druthers.evaluate(jsonl(rows, "log_2026/log.jsonl")).policies) == ["base"]


def test_the_logger_under_another_name_differs_from_it_by_nothing():
    _, logged = sources(s.GOOD_JUDGE)
    (found,) = druthers.evaluate(logged=with_ratio(logged, lambda row: 0)).comparisons
    assert (found.low, found.high, found.verdict) == (pytest.approx(0), pytest.approx(0), "undecided")


def test_the_logs_undo_a_gamed_judge_that_fools_a_borrowed_calibration():
    world = s.Scenario(gain=-0.3, flattery=0.5)
    (fresh, logged), (_, truth) = sources(world), world.truth()
    (borrowed,) = druthers.evaluate(fresh + logged).comparisons
    assert borrowed.low > truth + 0.03
    for draws, mode in ((None, "ips"), (fresh, "dr")):
        result = druthers.evaluate(draws, logged=logged)
        assert (result.mode, result.policies["new"].estimator) == (mode, mode)
        assert result.comparisons[0].low < truth < result.comparisons[0].high < 0
        assert result.comparisons[0].verdict == "undecided"


def test_dr_survives_wrong_weights_where_ips_does_not():
    world = s.Scenario(gain=0.5, insight=4)
    fresh, logged = sources(world)
    wrong = with_ratio(logged, lambda row: 0)
    ips, dr = (druthers.evaluate(draws, logged=wrong).policies["new"].estimate for draws in (None, fresh))
    assert abs(dr - world.truth()[0]) < 0.025 < 0.06 < abs(ips - world.truth()[0])


def test_in_dr_mode_own_labels_come_first_and_useless_logs_leave_the_borrowed_estimate():
    fresh, logged = sources(s.Scenario(gain=0.5))
    random = np.random.default_rng(0)
    useless = druthers.evaluate(fresh, logged=with_ratio(logged, lambda row: -random.gamma(3, 15)))
    new = useless.policies["new"]
    assert (new.estimator, new.estimate) == (
        "direct",
        druthers.evaluate(logged + fresh).policies["new"].estimate,
    )
    assert "The logs cannot check that" in new.note
    labelled = [row for row in s.Scenario(gain=0.5).rows(s.nested(400, 50)) if row["policy"] == "new"]
    assert druthers.evaluate(labelled, logged=logged).ships


def test_logs_cannot_ship_however_clear_the_gain():
    fresh, logged = sources(s.Scenario(gain=0.5))
    for draws in (None, fresh):
        (found,) = druthers.evaluate(draws, logged=logged).comparisons
        assert (found.low > 0.05, found.verdict) == (True, "undecided")


def test_even_weights_that_add_up_to_too_little_widen_the_interval_or_refuse_it():
    _, logged = sources(s.GOOD_JUDGE)
    whole, most, little = (
        druthers.evaluate(logged=with_ratio(logged, lambda row, share=share: np.log(share))).policies["new"]
        for share in (1, 0.8, 0.3)
    )
    assert (most.low, most.high) == pytest.approx((0.8 * whole.low, 0.8 * whole.high + 0.2))
    assert little.estimate is None
    assert "70% of what it would say is unlike anything in the logs" in little.note


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ratio", [-9999, 9000])
def test_extreme_log_probabilities_are_refused_without_overflow(ratio):
    _, logged = sources(s.GOOD_JUDGE)
    rows = [row | {"base_policy_logprob": -9999, "target_policy_logprobs": {"new": -9999}} for row in logged]
    for row in rows[: 1 if ratio > 0 else None]:
        row["target_policy_logprobs"] = {"new": -9999 + ratio}
    assert druthers.evaluate(logged=rows).to_dict()["policies"]["new"]["estimate"] is None


def test_fresh_draws_on_a_few_of_the_logged_prompts_can_hold_and_ship():
    for gain, verdict in ((-1.5, "hold"), (1.5, "ship")):
        world = s.Scenario(gain=gain)
        fresh = [row for row in world.rows(s.nested(400, 60)) if row["policy"] == "new"][:60]
        assert druthers.evaluate(fresh, logged=sources(world)[1]).comparisons[0].verdict == verdict


UNIT = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)
RATIO = st.floats(-0.3, 0.3) | st.floats(-50, 50)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.tuples(UNIT, st.none() | UNIT, RATIO, UNIT), min_size=1, max_size=50), st.booleans())
def test_any_logs_give_ordered_numbers_or_a_reason_and_never_a_verdict(prompts, fresh):
    logged = [
        {"prompt_id": n, "judge_score": score, "oracle_label": label, "base_policy_logprob": -60}
        | {"target_policy_logprobs": {"new": ratio - 60}}
        for n, (score, label, ratio, _) in enumerate(prompts)
    ]
    draws = [{"policy": "new", "prompt_id": n, "judge_score": score} for n, (*_, score) in enumerate(prompts)]
    result = druthers.evaluate(draws if fresh else None, logged=logged)
    new, (found,) = result.policies["new"], result.comparisons
    assert new.note if new.estimate is None else 0 <= new.low <= new.estimate <= new.high <= 1
    assert found.difference is None or -1 <= found.low <= found.difference <= found.high <= 1
    assert found.verdict == "undecided"


def test_the_report_draws_its_charts_offline_and_keeps_names_as_text(page, tmp_path):
    name = "</text></svg><img src=x> $\\oops$ _new"
    fresh, logged = sources(s.GOOD_JUDGE)
    fresh = [row | {"policy": name, "kind": "<b>odd" if row["prompt_id"] % 2 else "even"} for row in fresh]
    logged = [
        row | {"target_policy_logprobs": {name: row["target_policy_logprobs"]["new"]}} for row in logged
    ]
    result = druthers.evaluate(fresh, logged=logged, by="kind", out=tmp_path / "report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 380, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert (page.inner_text("h1"), result.report) == ("Undecided", str(tmp_path / "report.html"))
    assert [chart.bounding_box()["height"] > 60 for chart in page.locator("svg").all()] == [True] * 4
    assert (page.locator("img, b").count(), len(requests)) == (0, 1)
    for words in (f"{name} against base", "<b>odd: base", "effective sample size", "The judge explains"):
        assert words in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
