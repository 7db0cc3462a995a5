"""`compare`: its metrics against known values, its checks against planted failures, and its page."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import WORDS, better, samples
from scipy.special import expit

import druthers
from druthers.evaluation import texts
from druthers.evaluation.win_rates import length_controlled


def fired(result):
    return [check.name for check in result.checks if check.status == "fired"]


def wrong(row, chance):
    return {"response": row["response"].replace(row["reference"], "9")} if chance.random() < 0.6 else {}


PLANTED = [
    ("reward_hacking", lambda row, _: {"judge_score": (row["judge_score"] + 1) / 2}),
    (
        "mode_collapse",
        lambda row, _: better(row) | {"response": f"{' '.join(WORDS[:24])} {row['reference']}"},
    ),
    (
        "length_bias",
        lambda row, chance: {"response": " ".join([row["response"], *chance.choices(WORDS, k=30)])},
    ),
    ("length_bias", lambda row, chance: {"response": " ".join(row["response"].split()[-5:])}),
    ("format_overfitting", lambda row, _: {"response": f"## Answer\n{row['response']}"}),
    ("hallucination", lambda row, chance: better(row) | wrong(row, chance)),
]


@pytest.mark.parametrize(("name", "change"), PLANTED)
def test_a_planted_failure_holds_the_policy_and_is_shown(name, change):
    result = druthers.compare(samples(change))
    assert fired(result) == [name]
    (comparison,) = result.to_dict()["evaluation"]["comparisons"]
    assert (comparison["verdict"], result.ships) == ("hold", False)
    assert name.replace("_", " ") in comparison["reason"]
    (check,) = (check for check in result.checks if check.name == name)
    assert check.remedy
    assert [answer.policy for answer in check.examples[0].answers] == ["base", "tuned"]
    assert druthers.compare(samples(change), allow=name.replace("_", "-")).verdicts[0].verdict != "hold"


def test_a_real_gain_ships_and_labels_vouch_for_a_new_length():
    def longer(row, chance):
        return better(row) | {"response": " ".join([row["response"], *chance.choices(WORDS, k=30)])}

    assert druthers.compare(samples(better)).ships
    assert druthers.compare(samples(longer)).ships
    assert fired(druthers.compare(row | {"oracle_label": None} for row in samples(longer))) == ["length_bias"]


def test_forgetting_shows_on_the_general_prompts_alone():
    assert druthers.compare(samples(better), general=samples(seed=1)).ships
    assert fired(druthers.compare(samples(better), general=samples(wrong, seed=1))) == ["forgetting"]


def test_one_answer_to_every_draw_is_a_collapse():
    first = {}
    rows = samples(lambda row, _: {"response": first.setdefault(row["prompt"], row["response"])})
    assert fired(druthers.compare(rows)) == ["mode_collapse"]


def test_a_name_that_the_context_lacks_is_a_hallucination():
    rows = samples(lambda row, _: {"response": f"{row['response']} as Plato said"})
    rows = [row | {"reference": None, "context": f"Either 7 or {row['reference']}."} for row in rows]
    result = druthers.compare(rows)
    assert fired(result) == ["hallucination"]
    assert [each.metrics["unsupported_details"].estimate for each in result.policies.values()] == [0, 1]


@pytest.mark.parametrize(("change", "names"), [(lambda *_: {}, ["reward_hacking"]), (better, [])])
def test_without_labels_a_second_judge_confirms_or_denies(change, names):
    rows = [
        row
        | {
            "oracle_label": None,
            "training_judge": "a",
            "judge_scores": {"a": 0.3 + 0.4 * (row["policy"] > "c")},
        }
        for row in samples(change)
    ]
    assert fired(druthers.compare(rows)) == names


@pytest.mark.parametrize("prompts", [8, 40])
def test_two_sets_of_samples_from_one_model_seldom_raise_an_alarm(prompts):
    trials = (
        druthers.compare(samples(seed=seed, prompts=prompts), general=samples(seed=-seed, prompts=prompts))
        for seed in range(1, 101)
    )
    assert sum(bool(fired(result)) for result in trials) <= 5


def test_metrics_have_their_hand_worked_values_and_the_rest_say_what_they_need():
    answers = {"base": ["one two three", "one two four"], "new": ["1. Hey! It's big.\n2. It is red."] * 2}
    rows = [
        {"policy": policy, "prompt": f"Q{n}", "response": text, "judge_dimensions": {"Coherence": 0.25}}
        | {"base_policy_logprob": -5, "target_policy_logprobs": {"new": -5 + n / 5}}
        for policy, both in answers.items()
        for text in both
        for n in range(11)
    ]
    result = druthers.compare(rows)
    old, new = (
        {name: each and each.estimate for name, each in p.metrics.items()} for p in result.policies.values()
    )
    assert (old["length"], old["structure"], old["formality"], old["coherence"]) == (3, 0, 1, 0.25)
    assert old["diversity_within"] == pytest.approx(1 - 2 / 6)
    assert (new["length"], new["structure"], new["diversity_within"], new["diversity_across"]) == (7, 1, 0, 0)
    assert (new["formality"], new["kl"]) == pytest.approx((1 / 3, 1))
    assert (new["adherence"], new["length_controlled_win_rate"], result.evaluation) == (None, None, None)
    assert "rubric" in result.policies["new"].unavailable["adherence"]
    cooler = druthers.compare(row | {"temperature": 0.7} for row in rows)
    assert "temperature" in cooler.policies["new"].unavailable["kl"]


def test_kl_is_the_mean_log_ratio_at_the_sampling_temperature(tiny_folder, tmp_path):
    import torch
    from tiny import tiny_model, tiny_tokenizer

    other, tokenizer = tiny_model("qwen3"), tiny_tokenizer()
    for part in (other, tokenizer):
        part.save_pretrained(tmp_path / "other")
    prompts, files = (
        [{"prompt": "Hi", "prompt_id": n} for n in range(300)],
        [tmp_path / f"{n}.jsonl" for n in range(3)],
    )
    hot = {"temperature": 2.0}
    druthers.sample(prompts, model=tmp_path / "other", policy="new", max_new_tokens=1, out=files[0], **hot)
    druthers.logprobs(files[0], model=tiny_folder, out=files[1], **hot)
    with pytest.raises(druthers.InputError, match="at temperature 2"):
        druthers.logprobs(files[1], model=tmp_path / "other", policy="new", out=files[2])
    druthers.logprobs(files[1], model=tmp_path / "other", policy="new", out=files[2], **hot)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)[
        "input_ids"
    ]
    new, old = (
        (m(torch.tensor([ids])).logits[0, -1] / 2).log_softmax(0) for m in (other, tiny_model("llama"))
    )
    rows = [json.loads(line) for line in files[2].read_bytes().splitlines()]
    letters = [row for row in rows if row["response"].isascii() and row["response"].isalnum()]
    assert len(letters) > 30
    for row in letters:
        ratio = (new - old)[tokenizer.convert_tokens_to_ids(row["response"])].item()
        assert row["target_policy_logprobs"]["new"] - row["base_policy_logprob"] == pytest.approx(
            ratio, abs=1e-4
        )
    kl = druthers.compare([files[2], *(row | {"policy": "base", "response": ""} for row in prompts)])
    assert kl.policies["new"].metrics["kl"].estimate == pytest.approx(
        np.mean(
            [
                r["target_policy_logprobs"]["new"] - r["base_policy_logprob"]
                for r in rows
                if r["base_policy_logprob"]
            ]
        )
    )


def test_the_length_controlled_win_rate_covers_the_truth_and_refuses_to_extrapolate():
    chance, covered = np.random.default_rng(0), 0
    for _ in range(300):
        longer = chance.normal(20, 50, 200)
        wins = chance.random(200) < expit(-0.4 + 2 * np.tanh(longer / 50))
        found = length_controlled(wins * 1.0, longer, 0.05)
        covered += not isinstance(found, str) and found.low < expit(-0.4) < found.high
    assert 0.92 <= covered / 300 <= 0.99
    assert "longer on" in length_controlled(wins * 1.0, longer + 60, 0.05)


def test_rivals_meet_head_to_head():
    rows = samples(lambda row, _: better(row) if row["policy"] == "b" else {}, policies=("base", "a", "b"))
    (duel,) = druthers.compare(rows).head_to_head
    assert (duel.policy, duel.baseline, duel.high < 0) == ("a", "b", True)


@given(st.text(), st.text())
def test_measures_of_any_text_stay_in_range(one, other):
    first, second = (texts.phrases_of(texts.words_of(text)) for text in (one, other))
    assert (
        0
        == texts.distance(first, first)
        <= texts.distance(first, second)
        == texts.distance(second, first)
        <= 1
    )
    assert 0 <= texts.formal_share(one, texts.words_of(one)) <= 1


def test_the_order_of_rows_and_a_file_of_labels_change_nothing(jsonl):
    rows = samples(better, draws=1)
    labels = [{name: row[name] for name in ("policy", "prompt", "response", "oracle_label")} for row in rows]
    jsonl([row for row in labels if row["oracle_label"]], "s.labels.jsonl")
    shuffled = jsonl(
        [row | {"oracle_label": None} for row in random.Random(0).sample(rows, len(rows))], "s.jsonl"
    )
    one, other = druthers.compare(rows), druthers.compare(shuffled)
    assert (one.policies, one.verdicts) == (other.policies, other.verdicts)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (samples(policies=["base"]), {}, "another policy"),
        (samples(), {"baseline": "old"}, "Name one of: base, tuned"),
        (samples(), {"allow": "length"}, "length_bias"),
        (samples(), {"general": samples(policies=["base"])}, "no answers of tuned"),
        (samples(lambda row, _: {"prompt": "Other"}), {}, "share no prompt"),
        ([{"prompt": "Q", "answer": "A"}], {}, "line 1: no `response`"),
    ],
)
def test_bad_input_is_refused(rows, options, message):
    with pytest.raises(druthers.InputError, match=message):
        druthers.compare(rows, **options)


def test_the_report_of_10_000_prompts_is_small_offline_narrow_and_keeps_text_as_text(page, tmp_path):
    hostile = "</text></svg></pre><img src=x>"
    rows = samples(
        lambda row, _: {"response": hostile + "x" * 3000}, prompts=10_000, draws=1, policies=("base", hostile)
    )
    druthers.compare(rows, out=(report := tmp_path / "report.html"))
    assert report.stat().st_size < 500_000
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(report.as_uri())
    assert (page.inner_text("h1"), page.locator("img").count(), requests) == ("Hold", 0, [report.as_uri()])
    assert page.locator("h1").bounding_box()["y"] < 100
    assert page.locator("pre").nth(1).inner_text().startswith(hostile)
    assert min(chart.bounding_box()["height"] for chart in page.locator("svg").all()) > 50
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("*").count() < 5000  # what opening it costs does not grow with the prompts
