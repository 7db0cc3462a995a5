"""Ways in which other evaluation tools have gone wrong, one test each."""

import coverage_cases as cases
import numpy as np
import pytest
import scenarios as s
from scipy import optimize, stats

import druthers
from druthers.evaluation.estimators import Series, corrected_mean, tuned_weight
from druthers.evaluation.policies import Policies
from druthers.evaluation.verdict import Rule
from druthers.evaluation.weights import Weights
from druthers.report.evaluation_summary import judge_summary

BETTER, SMALL = s.Scenario(gain=1), s.paired(40, 200)


def logs(world, layout, fresh=False, seed=0):
    rows = s.as_rows(world.logged(random := np.random.default_rng(seed), layout(random), fresh))
    return [row for row in rows if row["policy"] == "new"], [row for row in rows if row["policy"] == "base"]


def width(found):
    return found.high - found.low


def test_a_constant_judge_gives_the_paired_t_interval_of_the_labels():
    rows = [row | {"judge_score": 0.5, "response": ""} for row in BETTER.rows(SMALL)]
    base, new = np.array([row["oracle_label"] for row in rows if row["oracle_label"]]).reshape(2, 40)
    (found,) = druthers.evaluate(rows).comparisons
    assert found.difference == pytest.approx(np.mean(new - base))
    error = stats.sem(new - base, ddof=2)  # one degree of freedom fewer, for the tuned weight
    assert (found.low, found.high) == pytest.approx(stats.t.interval(0.95, 38, found.difference, error))


def test_25_labels_that_all_equal_1_give_wilsons_interval_and_no_verdict():
    rows = [row | {"oracle_label": row["oracle_label"] and True} for row in BETTER.rows(s.paired(25))]
    result = druthers.evaluate(rows)
    wilson = stats.binomtest(25, 25).proportion_ci(2 * stats.norm.cdf(stats.t.ppf(0.975, 23)) - 1, "wilson")
    assert (result.policies["new"].low, result.policies["new"].high) == pytest.approx(wilson)
    assert result.comparisons[0].low < 0 < result.comparisons[0].high


def test_a_policy_far_from_the_logs_is_refused_though_its_weights_say_nothing_about_the_score():
    """Smoothing such weights on the judge score makes them all equal, and returns the logger's value."""
    random, (_, logged) = np.random.default_rng(0), logs(s.GOOD_JUDGE, s.nested(480, 0))
    far = [row | {"target_policy_logprobs": {"unhelpful": -100 - random.gamma(3, 15)}} for row in logged]
    result = druthers.evaluate(logged=far)
    assert result.policies["unhelpful"].estimate is result.comparisons[0].difference is None
    assert "are worth only" in result.comparisons[0].reason


def test_logs_that_are_also_the_baselines_draws_count_their_labels_once():
    _, logged = logs(s.GOOD_JUDGE, s.nested(480, 0))
    once, twice = (druthers.evaluate(draws, logged=logged).policies["base"] for draws in (None, logged))
    assert (twice.labels, twice.prompts) == (480, 1000)
    assert (twice.low, twice.high) == pytest.approx((once.low, once.high))


def test_rechecking_after_every_20_pairs_does_not_inflate_false_ships():
    assert cases.rechecked(s.MERELY_LONGER, 300, 200) <= 0.035
    assert cases.rechecked(s.MERELY_LONGER, 300, 200, rule=Rule(one_look=True)) > 0.06


@pytest.mark.parametrize("path", ["paired", "separate", "nested", "borrowed", "judge only", "ips", "dr"])
def test_alpha_changes_every_interval(path):
    layouts = {"paired": SMALL, "separate": s.separate(40, 40, 200), "nested": s.nested(150, 30, 200)}
    layouts |= {"borrowed": s.nested(100, 0, 200), "judge only": s.paired(0, 200)}
    if path in layouts:
        fresh, logged = s.GOOD_JUDGE.rows(layouts[path]), None
    else:
        fresh, logged = logs(s.GOOD_JUDGE, s.nested(100, 0, 200), fresh=path == "dr")
    fresh = [row | {"kind": "any"} for row in fresh]
    by = "kind" if path in layouts else None

    def widths(alpha):
        result = druthers.evaluate(fresh or None, logged=logged, alpha=alpha, by=by)
        sliced = [
            found for each in result.slices for found in (each.policies["new"], each.differences["new"])
        ]
        return np.array([*map(width, [*result.policies.values(), *result.comparisons, *sliced])])

    assert (widths(0.01) > 1.15 * widths(0.05)).all()


def test_a_useless_judge_gives_about_the_labels_own_interval_and_the_report_says_so():
    rows = s.Scenario(insight=0).rows(s.paired(100))
    result = druthers.evaluate(rows)
    labels = [row["oracle_label"] for row in rows if row["policy"] == "new" and row["oracle_label"]]
    assert width(result.policies["new"]) == pytest.approx(2 * 1.984 * stats.sem(labels), rel=0.05)
    assert sum("about that of the labels alone" in str(line) for line in judge_summary(result)) == 2
    assert "labels alone" not in str(judge_summary(druthers.evaluate(s.GOOD_JUDGE.rows(s.paired(100)))))


def test_the_tuned_weight_is_the_numerical_minimum_with_uneven_numbers_of_draws(monkeypatch):
    random = np.random.default_rng(0)
    answers = s.Scenario(most_draws=8).answers(random, s.paired(2000, 20_000)(random))
    series = Policies(answers).series(1, answers.scored)
    series = Series(series.labels, 1.7 * series.predicted_labels, 1.7 * series.predictions)  # so λ is not 1

    def variance(weight):
        monkeypatch.setattr("druthers.evaluation.estimators.tuned_weight", lambda _: weight)
        return corrected_mean(series, binary=False).variance

    best = optimize.minimize_scalar(variance, bounds=(0, 1.5)).x
    assert tuned_weight(series) == pytest.approx(best, abs=0.03)
    assert variance(tuned_weight(series)) < 1.005 * variance(best)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [40, 200])
def test_a_perfect_judge_leaves_no_residual_and_still_has_an_effective_size(labels):
    rows = BETTER.rows(s.paired(labels, 200))
    rows = [row | {"oracle_label": row["oracle_label"] and row["judge_score"]} for row in rows]
    use = druthers.evaluate(rows).policies["new"].judge_use
    assert use.explained > 0.95
    assert 150 < use.effective_labels <= 200.001


@pytest.mark.parametrize("rate", [0, 1])
@pytest.mark.parametrize("labelled", [True, False])
def test_pass_rates_of_0_and_100_percent_still_have_an_interval(rate, labelled):
    rows = [
        {"prompt_id": n, "judge_score": rate, "oracle_label": rate if labelled else None} for n in range(30)
    ]
    found = druthers.evaluate(rows).policies["base"]
    assert found.estimate == rate
    assert 0.05 < width(found) < 0.2


def test_a_correction_never_leaves_the_range_from_0_to_1():
    for seed in range(100):
        for found in druthers.evaluate(
            s.Scenario(pass_level=7).rows(s.paired(20, 60), seed)
        ).policies.values():
            assert 0 <= found.low <= found.estimate <= found.high <= 1


@pytest.mark.parametrize("score", ["I cannot rate this", "FAILED", None, float("nan"), {"error": 500}])
def test_a_score_that_cannot_be_read_is_missing_and_never_the_lowest(score):
    rows = BETTER.rows(SMALL)
    broken = druthers.evaluate(rows[:-3] + [row | {"judge_score": score} for row in rows[-3:]])
    assert broken.policies["new"].judge_failures == 3
    assert broken.policies["new"].estimate == druthers.evaluate(rows[:-3]).policies["new"].estimate


def test_repeating_every_row_or_reordering_them_changes_no_interval():
    fresh, logged = logs(s.GOOD_JUDGE, s.nested(100, 0, 200), fresh=True)
    for draws, log in ((BETTER.rows(SMALL), []), ([], logged), (fresh, logged)):
        once, thrice = (
            druthers.evaluate(draws[::step] * times or None, logged=log[::step] * times or None).comparisons[
                0
            ]
            for step, times in ((1, 1), (-1, 3))
        )
        assert (thrice.low, thrice.high) == pytest.approx((once.low, once.high))


def test_shared_prompts_give_a_paired_interval_and_the_others_are_reported():
    rows = s.Scenario(unchanged=0.7).rows(s.paired(200, 200))[:-5]
    result = druthers.evaluate(rows)
    (found,), (base, new) = result.comparisons, result.policies.values()
    assert (found.prompts, new.missing_prompts) == (195, 5)
    assert width(found) < 0.5 * np.hypot(width(base), width(new))


def test_no_shared_prompt_is_a_clear_error():
    rows = [row | {"prompt_id": f"{row['policy']}{row['prompt_id']}"} for row in BETTER.rows(SMALL)]
    with pytest.raises(druthers.InputError, match=r"new and base share no scored prompt.*same ids"):
        druthers.evaluate(rows)


def test_the_self_normalised_error_matches_simulation_and_ignores_a_constant_in_the_rewards():
    random, values, errors = np.random.default_rng(0), [], []
    for _ in range(1000):
        answers = s.Tilted(0.8).logged(random, s.paired(0)(random), fresh=False)
        weights = Weights(answers, np.arange(1000), answers.log_ratios[1])
        value, shares = weights.mean(answers.score)
        values.append(value)
        errors.append(np.linalg.norm(shares))
    assert np.mean(errors) == pytest.approx(np.std(values), rel=0.07)
    assert weights.mean(answers.score + 100)[1] == pytest.approx(shares)
