import gc
import json
import math
import time
import weakref
from contextlib import suppress

import pytest
import torch
from helpers import PAIRS, as_chat, pair, read
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import druthers
from druthers.models.loading import LocalModel
from druthers.training.data import read_data


def test_the_saved_adapter_gives_plain_peft_the_margin_that_training_reported(tiny_folder, jsonl, tmp_path):
    jsonl(PAIRS, "data/dpo.jsonl")
    jsonl(
        [held := pair("Name a city in Chile, please.", "Lima is one.", "Oslo.")], "data/validation/dpo.jsonl"
    )
    result = druthers.train(
        tmp_path / "data", model=tiny_folder, out=tmp_path / "a", epochs=8, learning_rate=1e-2
    )
    assert (result.pairs, result.validation_pairs, result.steps) == (5, 1, 8)
    assert result.first_loss == pytest.approx(math.log(2), abs=1e-5)
    assert result.final_loss < 0.3
    assert result.trainable_parameters == 2 * 8 * (64 + 48 + 48 + 64)
    config = json.loads((tmp_path / "a/adapter_config.json").read_text())
    assert config["target_modules"] == ["k_proj", "o_proj", "q_proj", "v_proj"]
    metrics = read(tmp_path / "a/metrics.jsonl")
    assert [m["step"] for m in metrics if m["split"] == "validation"] == [2, 4, 6, 8]

    model, tokenizer = (
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a"),
        AutoTokenizer.from_pretrained(tiny_folder),
    )
    row = as_chat(held)
    start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])

    def preference():
        totals = []
        for side in ("chosen", "rejected"):
            ids = tokenizer.apply_chat_template(row["prompt"] + row[side], return_tensors="pt")["input_ids"]
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)
            totals.append(-model(ids, labels=labels).loss.item() * (ids.shape[1] - start))
        return totals[0] - totals[1]

    with model.disable_adapter():
        reference = preference()
    assert metrics[-1]["margin"] == pytest.approx(0.1 * (preference() - reference), abs=1e-3)


def test_the_seed_decides_the_adapter(tiny_folder, tmp_path):
    def weights(name, rows, seed):
        druthers.train(
            rows, model=tiny_folder, out=tmp_path / name, seed=seed, batch_size=1, lora_dropout=0.1
        )
        return (tmp_path / name / "adapter_model.safetensors").read_bytes()

    assert weights("a", PAIRS, 1) == weights("b", map(as_chat, PAIRS), 1) != weights("c", PAIRS, 2)


@pytest.mark.parametrize("steps", [1, 7])
def test_max_steps_is_the_number_of_steps(steps, tiny_folder, tmp_path):
    assert (
        druthers.train(PAIRS, model=tiny_folder, out=tmp_path, batch_size=1, max_steps=steps).steps == steps
    )


def test_unusable_pairs_are_counted_and_never_cut(tiny_folder, tmp_path):
    rows = [
        *PAIRS,
        pair("Q", "x" * 200 + "a", "x" * 200 + "b"),
        pair("Q", "same", "same\n"),
        pair("Q", "A", None),
    ]
    result = druthers.train(rows, model=tiny_folder, out=tmp_path, max_length=128)
    assert (result.pairs, result.dropped) == (
        5,
        {"over_max_length": 1, "identical_sides": 1, "empty_side": 1},
    )


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no usable pair"),
        ([pair("Q", "A", "A")], {}, r"no usable pair or row \(1 identical sides\)"),
        (PAIRS, {"max_length": 5}, "Raise --max-length"),
        ([PAIRS[0], "{broken", PAIRS[1]], {}, "line 2: not valid JSON"),
        ([{"prompt": "Q", "response": "A"}], {}, "line 1: no `chosen`"),
        (PAIRS, {"beta": 0}, "--beta"),
        (PAIRS, {"loss": "ppo"}, "--loss: ppo is not allowed. Give one of dpo"),
        (PAIRS, {"loss": "ipo", "label_smoothing": 0.1}, "--label-smoothing: the loss ipo has no use"),
        (PAIRS, {"label_smoothing": 0.5}, "--label-smoothing: 0.5"),
        (PAIRS, {"learning_rate": math.nan}, "--learning-rate"),
        (PAIRS, {"epochs": 3, "max_steps": 5}, "--epochs: 3 .*or --max-steps"),
        (PAIRS, {"warmup": 100}, "--warmup: .*the run's 1 steps"),
        (PAIRS, {"bits": 3}, "--bits"),
        (PAIRS, {"curriculum": True}, "--curriculum: the score gaps are not known"),
        (PAIRS, {"patience": 2}, "--patience: there is nothing to validate on"),
        (PAIRS, {"keep": "best", "validation": PAIRS}, "nothing to validate on .5 also in training"),
        (PAIRS, {"adapter": "a", "lora_rank": 4}, "--lora-rank: .*only for a new adapter"),
        (PAIRS, {"adapter": "./no/such"}, "no adapter_config.json"),
        ([{"text": "A"}], {"loss": "sft"}, "line 1: no prompt with an answer"),
        ([{"prompt": "Q", "completion": "A", "score": 85}], {"loss": "reward"}, "line 1: `score` is 85"),
        (PAIRS, {"lora_dropout": 1}, "--lora-dropout"),
        (PAIRS, {"model": "./no/such/model"}, "unknown model"),
        (PAIRS, {"lora_targets": "q_proj,lm_head"}, "`lm_head` is no layer to adapt"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(
    rows, options, message, tiny_folder, jsonl, tmp_path, monkeypatch
):
    monkeypatch.delattr(LocalModel, "load_base")
    with pytest.raises(druthers.InputError, match=message):
        druthers.train(jsonl(rows), **{"model": tiny_folder, "out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_the_models_own_folder_is_not_an_output(tiny_folder):
    with pytest.raises(druthers.InputError, match="holds a model"):
        druthers.train(PAIRS, model=tiny_folder, out=tiny_folder)


def test_the_peak_memory_is_the_runs_own(tiny_folder, tmp_path, monkeypatch):
    real, ballast = LocalModel.load_base, iter([0, 100_000_000, 0])  # the first run also imports

    def load(self, *arguments):
        model, _held = real(self, *arguments), torch.ones(next(ballast), device="cpu")
        time.sleep(0.2)
        return model

    monkeypatch.setattr(LocalModel, "load_base", load)
    monkeypatch.setattr("druthers.training.run.best_device", lambda: torch.device("cpu"))
    _, heavy, light = (druthers.train(PAIRS, model=tiny_folder, out=tmp_path / name) for name in "abc")
    assert heavy.history[-1].peak_megabytes - light.history[-1].peak_megabytes == pytest.approx(400, abs=100)


def test_each_command_frees_its_model_without_waiting_for_the_collector(tiny_folder, tmp_path, monkeypatch):
    real, weights = LocalModel.load_base, []

    def load(self, *arguments, **options):
        model = real(self, *arguments, **options)
        weights.extend(map(weakref.ref, model.modules()))
        return model

    monkeypatch.setattr(LocalModel, "load_base", load)
    tuned, scorer, drawn = tmp_path / "tuned", tmp_path / "scorer", tmp_path / "drawn.jsonl"
    druthers.train(PAIRS, model=tiny_folder, out=tmp_path / "first")  # whose imports leave cycles
    gc.disable()
    try:
        for command in (
            lambda: druthers.train(PAIRS, model=tiny_folder, checkpointing=True, out=tuned),
            lambda: druthers.train(PAIRS, model=tiny_folder, loss="reward", out=scorer),
            lambda: druthers.sample([{"prompt": "Hi"}], model=tuned, max_new_tokens=2, out=drawn),
            lambda: druthers.logprobs(drawn, model=tiny_folder, policy="base", out=tmp_path / "l.jsonl"),
            lambda: druthers.judge(drawn, judge=str(scorer), out=tmp_path / "j.jsonl"),
            lambda: druthers.judge(drawn, judge=tiny_folder, max_new_tokens=2, out=tmp_path / "k.jsonl"),
        ):
            weights.clear()
            with suppress(druthers.InputError):  # the tiny model's grades cannot be read
                command()
            assert weights
            assert [type(each()) for each in weights if each() is not None] == []
        cycle = [LocalModel(str(tiny_folder)).load()]
        cycle.append(cycle)
        del cycle
        LocalModel(str(tiny_folder)).load()
        assert not any(each() for each in weights)
    finally:
        gc.enable()


@pytest.mark.parametrize(("typed", "gap"), [("1,5", 1.5), ("0,125", 0.125), ("1,250", None)])
def test_a_score_gap_may_have_a_decimal_comma(typed, gap, tmp_path):
    (sheet := tmp_path / "p.csv").write_text(f"prompt;chosen;rejected;score_delta\nQ;A;B;{typed}\n")
    assert read_data(sheet, "dpo").items[0].pairs == [(0, 1, gap, 0)]
