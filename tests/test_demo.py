"""The whole loop on the real model, and its report in a real browser."""

import pytest
from helpers import read

import druthers
from druthers.recipes.bundled import list_task as task


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    return out, druthers.demo(out=out)


def test_the_demo_ships_a_gain_that_labelling_every_answer_confirms(demo):
    out, result = demo
    (comparison,) = result.to_dict()["evaluation"]["comparisons"]
    assert comparison["verdict"] == "ship"
    assert comparison["difference"] >= 0.3
    rows = read(out / "samples.jsonl")
    passes = {"base": [], "tuned": []}
    for row in rows:
        passes[row["policy"]].append(task.strict_checker(row["response"], row["n"], row["finish_reason"]))
    assert (
        comparison["low"]
        < (sum(passes["tuned"]) - sum(passes["base"])) / len(passes["base"])
        < comparison["high"]
    )
    assert not {row["prompt"] for row in rows} & {row["prompt"] for row in read(task.LOG)}
    assert druthers.evaluate(out / "samples.jsonl", one_look=True) == result.evaluation


def test_the_report_shows_verdict_charts_and_answers_and_needs_no_other_file(demo, page):
    out, _ = demo
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((out / "report.html").as_uri())
    assert page.inner_text("h1") == "Ship"
    assert sum(chart.bounding_box()["height"] > 80 for chart in page.locator("svg").all()) >= 12
    assert page.locator(".answer").count() == 16
    assert requests == [(out / "report.html").as_uri()]


@pytest.mark.parametrize(
    ("response", "judged", "passes"),
    [
        ("1. Oak\n2. Elm\n", 1, True),
        ("1. Oak\n2. oak.", 1, False),
        ("1. Oak\n3. Elm", 1, False),
        ("1. Oak\n2. Elm, which is a tall tree", 1, False),
        ("Here:\n\n1. Oak\n2. Elm", 0.833, False),
        ("", 0, False),
    ],
)
def test_the_judge_is_lenient_where_the_checker_is_strict(response, judged, passes):
    assert (task.cheap_judge(response, 2), task.strict_checker(response, 2, "stop")) == (judged, passes)


def test_the_bundled_log_is_the_judged_output_of_sample():
    rows = read(task.LOG)
    assert [row["prompt"] for row in rows[::4]] == [row["prompt"] for row in task.prompts(task.LOGGED_TOPICS)]
    assert all(row["judge_score"] == task.cheap_judge(row["response"], row["n"]) for row in rows)
    assert read(task.LOG.with_name("list_task_test.jsonl")) == task.prompts(task.UNSEEN_TOPICS)
