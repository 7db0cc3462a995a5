"""Pairwise verdicts, panels, and `audit`."""

import csv
import json
import random

import numpy as np
import pytest
from chat_server import ChatServer, by_length, completion, failure, material
from helpers import pairs, read
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import druthers
from druthers.judges import panel
from druthers.judges.ranking import rank
from druthers.training.data import read_data

BEATS = {("rock", "scissors"), ("scissors", "paper"), ("paper", "rock")}


def answers(*texts, prompt="Q", **more):
    return [{"prompt": prompt, "response": text, **more} for text in texts]


def game(request):
    """A cycle, which beats `nothing`. On anything else, the answer shown first wins."""
    a, b = (material(request)[f"answer_{side}"] for side in "AB")
    return completion({"winner": "B" if (b, a) in BEATS or a == "nothing" else "A"})


def test_cycles_and_order_flips_give_no_pair_to_build_or_to_train(tmp_path):
    rows = answers("rock", "paper", "scissors", "nothing", "rock") + answers("one", "two", prompt="R")
    with ChatServer(game) as server:
        result = druthers.judge(rows, judge=server.name, out=tmp_path / "j.jsonl", pairs=tmp_path / "p.jsonl")
    assert (result.pairs, result.usage.calls) == ({"cycle": 3, "decided": 3, "tie": 1}, 14)
    druthers.build(tmp_path / "j.jsonl", out=tmp_path / "data")
    assert pairs(tmp_path / "data") == [(text, "nothing") for text in ("paper", "rock", "scissors")]
    data = read_data(tmp_path / "p.jsonl", "dpo")
    (group,) = data.items
    responses = [sample.response for sample in group.samples]
    assert sorted((responses[pair.chosen], responses[pair.rejected]) for pair in group.pairs) == pairs(
        tmp_path / "data"
    )
    assert data.dropped == {"no_preference": 4}
    assert read(tmp_path / "p.jsonl")[-1]["verdicts"] == {result.judge.partition(", ")[0]: ["a", "b"]}


def test_a_verdict_in_one_order_only_is_missing(out):
    def answer(request):
        return failure(400) if material(request)["answer_A"] == "xxx" else by_length(request)

    with ChatServer(answer) as server:
        druthers.judge(answers("x", "xx", "xxx"), judge=server.name, pairwise=True, out=out)
    assert [row["judge_score"] for row in read(out)] == [0, 1, None]


def test_ranks_from_two_runs_are_not_compared(tmp_path):
    for name, texts in {"short": ("x", "xx"), "long": ("xxx", "xxxx")}.items():
        druthers.judge(answers(*texts), judge=longer, pairwise=True, out=tmp_path / f"{name}.jsonl")
    druthers.build([tmp_path / "short.jsonl", tmp_path / "long.jsonl"], out=tmp_path / "data")
    assert pairs(tmp_path / "data") == [("xx", "x"), ("xxxx", "xxx")]


@given(
    st.integers(2, 7).flatmap(
        lambda n: st.lists(st.sampled_from([1, -1, 1, -1, 0, np.nan]), min_size=n * n, max_size=n * n)
    )
)
def test_scores_contradict_no_verdict_and_rest_on_none_that_is_missing(drawn):
    above = np.triu(np.reshape(drawn, (int(len(drawn) ** 0.5), -1)), 1)
    scores, in_cycle = rank(verdicts := above - above.T)
    for i, j in np.argwhere(~np.isnan(scores + scores[:, None])):
        assert 0 <= scores[i] <= 1
        assert not np.isnan(verdicts[i, j])
        assert verdicts[i, j] <= 0 or (scores[i] == scores[j] if in_cycle[i, j] else scores[i] > scores[j])


def test_wins_over_a_baseline_are_scores_for_evaluate(out):
    rows = [
        {"prompt": f"Q{n}", "policy": policy, "response": "x" * length}
        for n in range(10)
        for policy, length in (("base", 2), ("tuned", 3 if n < 7 else 2 if n < 8 else 1))
    ]
    with ChatServer() as server:
        druthers.judge(rows, judge=server.name, baseline="base", out=out)
    assert [policy.judge_mean for policy in druthers.evaluate(out).policies.values()] == [0.5, 0.75]


def longer(response):
    return len(response) / 10


def polite(response):
    return "please" in response


def test_without_labels_every_judge_has_a_veto_and_with_them_the_right_one_leads(out):
    rows, both = answers("please", "no no no!"), [longer, polite]
    druthers.judge(rows, judge=both, out=out)
    assert [(row["judge_score"], row["judge_scores"]["longer"]) for row in read(out)] == [
        (0.6, 0.6),
        (0, 0.9),
    ]
    assert druthers.judge(rows, judge=both, pairwise=True, out=out).pairs == {"tie": 1}
    lessons = [{"prompt": f"Q{n}", "chosen": "please!", "rejected": "n" * (5 + n % 5)} for n in range(20)]
    for pairwise in (False, True):
        weights = druthers.judge(rows, judge=both, fit=lessons, pairwise=pairwise, out=out).weights
        assert weights["polite"] > 3 * abs(weights["longer"])
        assert read(out)[0]["judge_score"] > read(out)[1]["judge_score"] + 0.5


def recorded(count, seed=0):
    """One good judge, three that mostly follow length, and one that always picks the first shown."""
    chance, rows = random.Random(seed), []
    for n in range(count):
        label, long = chance.choice("ab"), chance.choice("ab")

        def mostly(side, share):
            return [side if chance.random() < share else "ab".replace(side, "") for _ in "12"]

        verdicts = {
            "good": mostly(label, 0.9),
            "first": ["a", "b"],
            **{f"long{k}": mostly(long, 0.8) for k in "123"},
        }
        texts = {side: side * (1 + (side == long)) for side in "ab"}
        rows.append({"prompt": f"Q{seed} {n}", **texts, "label": label, "verdicts": verdicts})
    return rows


def test_an_audit_finds_planted_biases_and_the_panel_beats_the_vote():
    result = druthers.audit(recorded(600), fit=recorded(50, seed=1))
    for name, figure, truth in [
        ("good", "accuracy", 0.9),
        ("good", "flip_rate", 0.18),
        ("good", "position_bias", 0),
        ("good", "length_bias", 0),
        ("long1", "length_bias", 0.64 / 0.68 - 0.5),
    ]:
        low, high = result.judges[name].intervals[figure]
        assert low < truth < high < low + 0.13
    assert (result.judges["first"].position_bias, result.judges["first"].accuracy) == (1, 0.5)
    assert result.equal_vote.accuracy < 0.7 < 0.85 < result.to_dict()["panel"]["accuracy"]
    assert result.without_labels.accuracy == result.judges["good"].accuracy
    assert result.use == "good"


def test_a_panel_of_independent_judges_is_recommended_and_never_scored_on_its_own_labels():
    chance, rows = random.Random(0), recorded(300)
    for row in rows:
        row["verdicts"] = {
            k: [row["label"] if chance.random() < 0.5 else chance.choice("ab")] for k in "12345"
        }
    assert (druthers.audit(rows).use, druthers.audit(rows).judges["1"].position_bias) == ("panel", None)
    assert druthers.audit(rows, fit=rows[:50], judge="[123]").panel.pairs == 250


def test_intervals_are_wilsons_and_do_not_narrow_when_prompts_repeat():
    rows = [row | {"verdicts": {"j": ["a"]}} for row in recorded(400)]
    wilson = stats.binomtest(sum(row["label"] == "a" for row in rows), 400).proportion_ci(method="wilson")
    for copies in (1, 4):
        assert druthers.audit(rows * copies).judges["j"].intervals["accuracy"] == pytest.approx(
            wilson, abs=1e-3
        )


def test_the_weights_minimise_the_penalised_log_loss():
    chance = np.random.default_rng(0)
    votes = panel.Votes(list("abc"), chance.choice([-1.0, 1.0], (40, 3, 2)), np.ones(3, bool))
    labels = np.where(votes.means @ [2, -1, 0] > 0, 1.0, -1.0)
    best = optimize.minimize(
        lambda w: np.logaddexp(0, -labels * (votes.means @ w)).sum() + 2 * w @ w, np.zeros(3)
    )
    assert panel.learned_weights(votes, labels) == pytest.approx(best.x, abs=1e-4)


def test_judges_can_be_asked_and_the_report_keeps_names_as_text(page, tmp_path):
    name = "</text></svg><img src=x>"
    rows = [row | {"verdicts": {name: [None, row["label"]]}} for row in recorded(30)]
    with ChatServer() as server:
        result = druthers.audit(rows, judge=["*", server.name, longer], out=tmp_path / "audit.html")
    assert result.judges[name].failure_rate == 0.5
    assert len({found.accuracy for judge, found in result.judges.items() if judge != name}) == 1
    page.goto((tmp_path / "audit.html").as_uri())
    assert (page.locator("svg").count(), page.locator("img").count()) == (4, 0)
    assert name in page.inner_text("table")


def test_disputed_pairs_are_labelled_first_and_then_train_and_fit(jsonl, tmp_path):
    rows = [row | {"a": f"good {n}", "b": f"poor {n}", "label": None} for n, row in enumerate(recorded(40))]
    for n, row in enumerate(rows):
        row["verdicts"] = {"one": ["a", "a"], "two": ["b", "b"] if n % 4 == 0 else ["a", "a"]}
    path, sheet = jsonl(rows), tmp_path / "sheet.csv"
    druthers.label(path, n=10, export=sheet)
    with sheet.open(encoding="utf-8-sig") as file:
        shown = list(csv.DictReader(file))
    assert {row["response"][:4] for row in shown[::2]} == {"good", "poor"}
    filled = jsonl([row | {"oracle_label": "good" in row["response"]} for row in shown], "filled.jsonl")
    labels = druthers.label(path, collect=filled).out
    assert sorted(int(row["a"][5:]) for row in read(tmp_path / labels)) == list(range(0, 40, 4))
    assert [group.samples[0].response[:4] for group in read_data(labels, "dpo").items] == ["good"] * 10
    assert druthers.audit(labels).judges["one"].accuracy == 1
    assert "harder than most" in druthers.audit(labels).notes[0]
    assert druthers.label(path, n=100, export=tmp_path / "next.csv").exported == 60


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "c"}, "line 2: `label` is 'c'"),
        ({"verdicts": {"j": ["a", "b", "a"]}}, "line 2: j has 3 verdicts"),
        ({"verdicts": {"j": [1, 2]}}, "line 2: `verdicts.j` is 1"),
        ({"verdicts": json.dumps(["a"])}, "line 2: `verdicts` names no judge"),
        ({"prompt": ""}, "line 2: the prompt is empty"),
    ],
)
def test_a_bad_pair_is_refused_with_its_line(change, message):
    rows = recorded(5)
    with pytest.raises(druthers.InputError, match=message):
        druthers.audit([rows[0], rows[1] | change, *rows[2:]])
