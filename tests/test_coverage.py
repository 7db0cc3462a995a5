"""In simulation, 95% intervals hold the truth, and a model that is no better rarely ships.

A quick, seeded run of `benchmarks/evaluate_coverage.py`.
"""

import coverage_cases as cases
import pytest

REPEATS = 400
# The floor over 2,000 repeats is 92%. With so few, luck moves a figure by two points.
LEAST_COVERAGE = 0.91
WIDEST = {"A good judge": 0.090, "A, nested labels": 0.075, "B merely longer": 0.095, "C gamed judge": 0.095}
MOST_SHIPPED = {"B merely longer": 0.035, "C gamed judge": 0}
DIRECT = cases.KNOWN | cases.UNTUNED
LOGGED = cases.LOGGED | cases.LOGGED_UNTUNED


@pytest.mark.parametrize("name", DIRECT)
def test_direct_intervals_cover_the_truth(name):
    score = cases.score(DIRECT[name], REPEATS)
    assert score.answered > 0.99
    assert min(score.value_coverage, score.gain_coverage) >= LEAST_COVERAGE
    assert score.gain_width <= WIDEST.get(name, 0.51)
    assert score.shipped <= MOST_SHIPPED.get(name, 1)


@pytest.mark.parametrize(
    ("name", "least_answered"),
    [
        ("IPS, spread 1", 1),
        ("IPS, spread 1.5", 0.7),
        ("IPS, B, 50 labels", 0.9),
        ("IPS, C, 480 labels", 0.3),
        ("DR, A, 50 labels", 1),
        ("DR, C, 480 labels", 0.3),
        ("DR, 1 to 6 draws a prompt", 1),
        ("IPS, 15% disasters, none logged", 1),
    ],
)
def test_reweighted_intervals_cover_the_truth_wherever_they_answer(name, least_answered):
    score = cases.score(LOGGED[name], REPEATS)
    assert score.answered >= least_answered
    assert min(score.value_coverage, score.gain_coverage) >= LEAST_COVERAGE
    assert score.shipped == 0


def test_logs_that_cannot_answer_are_refused():
    assert cases.score(LOGGED["IPS, spread 3"], 100).answered == 0


@pytest.mark.parametrize("name", cases.UNLABELLED)
def test_a_policy_without_labels_never_ships(name):
    assert cases.score(cases.UNLABELLED[name], 100).shipped == 0


def test_five_rivals_share_one_error_rate():
    assert cases.among_rivals(300, 5) <= 0.04  # about 10% if each had its own
