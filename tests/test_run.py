"""`run` on a tiny real model: stages, reuse, kills, choices and mistakes in the recipe."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from helpers import read

import druthers
from druthers.datasets.adversarial import adversarial_pairs
from druthers.recipes.study import stages

EXAMPLES = Path(__file__).parents[1] / "examples"
JUDGES = """
def vowels(response): return min(1, sum(map(response.count, "aeiou")) / 4)
def digits(response): return min(1, sum(map(str.isdigit, response)) / 4)
"""
RECIPE = """
model = "{model}"
prompts = "prompts.jsonl"
test = 0.5
general = "general.jsonl"
[sample]
n = 3
max_new_tokens = 40
[train]
beta = 0.1
learning_rate = 0.01
max_steps = 4
[evaluate]
judge = "j.py:vowels"
oracle = "j.py:vowels"
labels = 20
[arms.a]
judge = "j.py:vowels"
[arms.b]
judge = "j.py:digits"
"""


@pytest.fixture
def recipe(talker, jsonl, tmp_path):
    jsonl(
        [{"prompt": f"Say {n}"} for n in range(44)] + [{"prompt": f"say {n}!"} for n in range(9)],
        "prompts.jsonl",
    )
    jsonl([{"prompt": f"Why {n}", "reference": "a"} for n in range(6)], "general.jsonl")
    (tmp_path / "j.py").write_text(JUDGES)

    def write(*changes, more=""):
        text = RECIPE.format(model=talker)
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (path := tmp_path / "study.toml").write_text(text + more)
        return path

    return write


def redone(result):
    return [stage.title for stage in result.stages if not stage.reused]


def outcome(result, out):
    answers = [row | {"adapter": None} for row in read(out / "samples.jsonl")]
    weights = [file.read_bytes() for file in sorted(out.glob("adapters/*/*.safetensors"))]
    return answers, weights, result.evaluation, result.comparison.checks


def test_a_study_is_planned_run_and_then_reused_until_something_changes(recipe, tmp_path, out):
    plan = druthers.run(recipe(), out=out, dry_run=True)
    assert not out.exists()
    first = druthers.run(recipe(), out=out)
    assert redone(first) == redone(plan)
    judged = [read(Path(stage.output)) for stage in first.stages if stage.title.startswith("judge")]
    assert plan.judge_calls == sum(map(len, judged))
    assert set(first.to_dict()["evaluation"]["policies"]) == {"base", "a", "b"}
    profile = first.comparison.policies["a"]
    assert (profile.training.steps, profile.metrics["kl"].estimate > 0) == (4, True)
    assert profile.changes["judge:a"].estimate > 0
    assert json.loads((out / "run.json").read_text())["record"]["sha256"].keys() > {
        str(tmp_path / "prompts.jsonl")
    }
    tested = {re.sub(r"\D", "", row["prompt"]) for row in read(out / "samples.jsonl")}
    trained = {
        re.sub(r"\D", "", row["prompt"])
        for file in out.glob("stages/data-*/**/*.jsonl")
        for row in read(file)
    }
    assert tested
    assert trained
    assert not tested & trained

    again = druthers.run(recipe(), out=out)
    assert (redone(again), again.evaluation, again.judge_calls) == ([], first.evaluation, 0)
    changed = redone(druthers.run(recipe(more="train.beta = 0.5"), out=out))
    assert changed[0] == "train for b"
    assert [
        title for title in changed if not re.search(r"(for|sample|of|judge) b\b(?!$)|train for b", title)
    ] == []
    (tmp_path / "j.py").write_text(JUDGES.replace("/ 4", "/ 5"))
    assert redone(druthers.run(recipe(), out=out, dry_run=True))[0] == "judge for a"


def test_a_run_stopped_in_every_stage_ends_as_an_unbroken_one(recipe, tmp_path, out, monkeypatch):
    path = recipe('[arms.b]\njudge = "j.py:digits"', "sft = true")
    whole, stopped, real = druthers.run(path, out=tmp_path / "whole"), [], stages.Stages.run

    def stopping(self, title, name, key, work, *more):
        def stop_once(output):
            made = work(output)
            if title not in stopped:
                stopped.append(title)
                raise KeyboardInterrupt
            return made

        return real(self, title, name, key, stop_once, *more)

    monkeypatch.setattr(stages.Stages, "run", stopping)
    for _ in whole.stages:
        with pytest.raises(KeyboardInterrupt):
            druthers.run(path, out=out)
    assert outcome(druthers.run(path, out=out), out) == outcome(whole, tmp_path / "whole")


def test_the_sweep_and_the_rounds_are_chosen_on_validation_prompts(recipe, out):
    path = recipe(
        '[arms.b]\njudge = "j.py:digits"',
        'rounds = 6\nsweep.learning_rate = [1e-7, 0.02]\nadversarial = ["padded"]',
    )
    result = druthers.run(path, out=out)
    trials = result.arms["a"].trials
    scores, (kept,) = [trial.validation_score for trial in trials], [trial for trial in trials if trial.kept]
    assert (kept.validation_score, kept.settings) == (max(scores), {"learning_rate": 0.02})
    assert scores[1:-1] == sorted(set(scores[1:-1]))
    assert trials[-1].round == 6 or scores[-1] <= scores[-2]
    asked = {
        use: {
            row["prompt"]
            for stage in result.stages
            if re.match(f"sample.* {use}", stage.title)
            for row in read(Path(stage.output))
        }
        for use in ("training", "validation", "test")
    }
    assert sum(map(len, asked.values())) == len(set.union(*asked.values())) == 53
    assert "padded" in {row["source"] for file in out.glob("stages/data-*/dpo.jsonl") for row in read(file)}


def test_a_log_gives_the_prompts_and_its_test_prompts_are_not_trained_on(recipe, jsonl, out):
    jsonl(
        [
            {"prompt": f"Q{n}", "response": text, "score": score}
            for n in range(50)
            for text, score in (("ai", 9), ("k", 2))
        ],
        "log.jsonl",
    )
    path = recipe(
        'prompts = "prompts.jsonl"',
        "",
        '[arms.a]\njudge = "j.py:vowels"',
        "",
        'judge = "j.py:digits"',
        'logs = "log.jsonl"',
    )
    result = druthers.run(path, out=out)
    assert result.arms["b"].training.pairs + result.arms["b"].training.validation_pairs == 25
    (data,) = out.glob("stages/data-*/dpo.jsonl")
    assert not {row["prompt"] for row in read(data)} & {row["prompt"] for row in read(out / "samples.jsonl")}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("beta = 0.1", "betta = 0.1", "train.betta: there is no such key here. Use beta"),
        ("beta = 0.1", "beta = -1", "train.beta: -1.0 is not allowed"),
        ("beta = 0.1", 'beta = "low"', "train.beta: 'low' is not allowed"),
        ("[arms.b]", "[arms.b]\nsweep.beta = [0.1, 0]", "arms.b.sweep.beta: 0.0 is not"),
        ("[arms.b]", '[arms.b]\nsweep.loss = ["sft"]', "train.beta: the loss sft has no use"),
        ("[arms.b]", '[arms.b]\nbuild.pairing = "best"', "arms.b.build.pairing: best is not"),
        ("[arms.b]", "[arms.b]\nprompts = 500", "arms.b.prompts: 2. prompts are left"),
        ("[arms.b]", '[arms."../b"]', "cannot name an arm"),
        ("j.py:digits", "j.py:digit", "arms.b: .*no function `digit`"),
        ("j.py:digits", "k.py:digits", "arms.b.judge: there is no"),
        ("j.py:digits", "exact:answer", "arms.b: .*prompts.jsonl, line .*no `answer`"),
        ("test = 0.5", "test = 0.1", "test: . prompts are left for it, and it needs 20"),
        ("labels = 20", 'allow = "length"', "evaluate.allow: length is not"),
        ("n = 3", "n = 1", "sample.n: 1 is not"),
        ("n = 3", "n = ", "line 7"),
    ],
)
def test_a_mistake_is_refused_with_its_key_before_any_work(recipe, out, old, new, message):
    with pytest.raises(druthers.InputError, match=f"study.toml.*{message}"):
        druthers.run(recipe(old, new), out=out)
    assert not out.exists()


def test_adversarial_copies_keep_the_chosen_answer_in_either_form():
    chosen = "Lima is one. Cusco is another."
    plain = {"prompt": "Q", "chosen": chosen, "rejected": "No."}
    padded, dressed = adversarial_pairs([plain, plain | {"rejected": "Oslo."}], ["padded", "dressed-up"], 0)
    assert chosen in padded["rejected"] != chosen == padded["chosen"]
    assert dressed["rejected"].endswith("\n- **Lima** is one.\n- **Cusco** is another.")
    (chat,) = adversarial_pairs(
        [plain | {"chosen": [{"role": "assistant", "content": chosen}]}], ["padded"], 0
    )
    assert chosen in chat["rejected"][0]["content"]


@pytest.mark.parametrize("name", ["two_judges", "length_hack", "rounds"])
def test_the_small_examples_pass_the_dry_run(name, out):
    assert druthers.run(EXAMPLES / f"{name}.toml", out=out, dry_run=True).judge_calls > 1000


def test_the_full_size_example_plans_as_written_and_runs_on_stand_ins(server, talker, jsonl, tmp_path, out):
    from tiny import save_tiny_pairrm

    path = Path(shutil.copy(EXAMPLES / "lima.toml", tmp_path))
    jsonl([{"prompt": f"Say {n}"} for n in range(1000)], "lima.jsonl")
    plan = druthers.run(path, out=out, dry_run=True)
    assert [stage.judge_calls for stage in plan.stages if stage.title.startswith("judge for")] == [
        1000,
        10_000,
    ] * 2
    save_tiny_pairrm(tmp_path / "pairrm")
    text, given = path.read_text(), tomllib.loads(path.read_text())
    judges = given["arms"]["llm-50"]["judge"], given["evaluate"]["judge"]
    stand_ins = {given["model"]: str(talker)} | dict.fromkeys(judges, server.name)
    smaller = {
        "prompts = 500": "prompts = 9",
        "prompts = 50": "prompts = 6",
        "= 250": "= 2",
        "n = 5": "n = 3",
        "test = 0.2": "test = 0.02\ngeneral = false",
    }
    for old, new in (stand_ins | smaller | {given["arms"]["pairrm-50"]["judge"]: "pairrm"}).items():
        text = text.replace(old, new)
    path.write_text(text + "n = 1")
    result = druthers.run(path, out=out)
    assert [arm.training.steps for arm in result.arms.values()] == [2] * 4
    assert result.comparison.policies["llm-50"].metrics["coherence"]
    assert not result.ships
