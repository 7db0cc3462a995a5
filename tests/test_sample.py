import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import PAIRS, REAL_MODEL, read
from peft import PeftModel, PromptTuningConfig, get_peft_model
from scipy import stats
from tiny import ARCHITECTURES, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import druthers
from druthers.models import generation
from druthers.models.layers import accelerate
from druthers.models.loading import LocalModel
from druthers.models.logprobs import enable_sharing

PROMPTS = [{"prompt": text} for text in ("What is 2+2?", "Name the capital of France in one word.", "Hi")]


def transformers_greedy(model, tokenizer, prompt, limit):
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**inputs, do_sample=False, max_new_tokens=limit)[
        0, inputs["input_ids"].shape[1] :
    ]
    return tokenizer.decode(answer, skip_special_tokens=True), "stop" if answer[
        -1
    ] == tokenizer.eos_token_id else "length"


def test_batched_greedy_answers_equal_those_of_transformers_one_at_a_time(tmp_path):
    druthers.sample(
        PROMPTS, model=REAL_MODEL, out=tmp_path / "s.jsonl", n=2, temperature=0, max_new_tokens=10
    )
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    tokenizer, rows = AutoTokenizer.from_pretrained(REAL_MODEL), read(tmp_path / "s.jsonl")
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in PROMPTS for _ in range(2)]
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}
    for row in rows:
        assert (row["response"], row["finish_reason"]) == transformers_greedy(
            model, tokenizer, row["prompt"], 10
        )


def test_an_adapter_answers_as_it_does_under_peft(tiny_folder, tmp_path):
    druthers.train(PAIRS, model=tiny_folder, out=tmp_path / "a", epochs=5, learning_rate=3e-2)
    options = {"model": tiny_folder, "temperature": 0, "max_new_tokens": 12}
    druthers.sample(PROMPTS, out=tmp_path / "base.jsonl", **options)
    druthers.sample(PROMPTS, out=tmp_path / "tuned.jsonl", **options | {"model": tmp_path / "a"})
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_folder), tmp_path / "a")
    for base, tuned in zip(read(tmp_path / "base.jsonl"), read(tmp_path / "tuned.jsonl"), strict=True):
        expected, _ = transformers_greedy(
            model, AutoTokenizer.from_pretrained(tiny_folder), tuned["prompt"], 12
        )
        assert base["response"] != tuned["response"] == expected
        assert (base["policy"], tuned["policy"], base["prompt_id"]) == ("base", "tuned", tuned["prompt_id"])


def test_an_adapter_that_would_be_ignored_is_refused(tiny_folder, tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_folder), config).save_pretrained(tmp_path / "a")
    with pytest.raises(druthers.InputError, match="no fixed change of weights"):
        druthers.sample(PROMPTS, model=tmp_path / "a", out=tmp_path / "s.jsonl")


def test_tokens_are_drawn_with_the_tempered_probabilities():
    logits, count = torch.full((600,), -torch.inf), 5400
    logits[[3, 300, 301, 599]] = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
    streams = [np.random.default_rng(seed) for seed in range(count)]
    drawn = Counter(generation.draw(logits.expand(count, -1), [0.5] * count, streams))
    assert sorted(drawn) == [3, 300, 301, 599]
    in_proportion_to_the_squares = [count * square / 30 for square in (1, 4, 9, 16)]
    assert stats.chisquare([drawn[n] for n in sorted(drawn)], in_proportion_to_the_squares).pvalue > 0.01


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_answers_that_come_and_go_equal_those_written_alone(architecture, monkeypatch):
    monkeypatch.setattr(generation, "TOKENS_PER_SLOT", 60)
    model, plain, chance = tiny_model(architecture), tiny_model(architecture), random.Random(0)
    accelerate(model)
    enable_sharing(model, 512)
    prompts = [(5, 6, *chance.choices(range(2, 200), k=length)) for length in (0, 1, 3, 9, 30, 30, 80)]
    requests = {
        str(n): generation.Request(prompts[n // 2], chance.randint(1, 12), 0, 0)
        for n in range(2 * len(prompts))
    }
    written = list(generation.generate(model, requests, stops=(), batch_size=4))
    assert sorted(each.key for each in written) == sorted(requests)
    for each in written:
        logits = plain(torch.tensor([[*each.request.ids, *each.tokens]])).logits[
            0, len(each.request.ids) - 1 : -1
        ]
        assert (each.tokens, len(each.tokens)) == (logits.argmax(1).tolist(), each.request.limit)


def test_a_killed_run_resumes_to_the_same_file_whatever_the_batch_size(tiny_folder, tmp_path, monkeypatch):
    options = {"model": tiny_folder, "n": 3, "max_new_tokens": 8}
    druthers.sample(PROMPTS, out=tmp_path / "whole.jsonl", **options)
    druthers.sample(PROMPTS, out=tmp_path / "other.jsonl", seed=1, **options)
    generate = generation.generate

    def killed(*arguments):
        yield from islice(generate(*arguments), 4)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generation, "generate", killed)
        druthers.sample(PROMPTS, out=tmp_path / "s.jsonl", batch_size=2, **options)
    assert not (tmp_path / "s.jsonl").exists()
    assert druthers.sample(PROMPTS, out=tmp_path / "s.jsonl", **options).usage.calls == 5
    assert read(tmp_path / "s.jsonl") == read(tmp_path / "whole.jsonl") != read(tmp_path / "other.jsonl")
    assert len({row["response"] for row in read(tmp_path / "s.jsonl")}) == 9
    assert len(list(tmp_path.iterdir())) == 3


def test_an_earlier_answers_scores_do_not_pass_to_the_new_one(tiny_folder, tmp_path):
    old = {
        "prompt": "Hi",
        "response": "x",
        "score": 9,
        "topic": "t",
        "metadata": {"oracle_label": 1, "user": 7},
    }
    druthers.sample([old, old], model=tiny_folder, out=tmp_path / "s.jsonl", max_new_tokens=2)
    (row,) = read(tmp_path / "s.jsonl")
    assert (row["topic"], row["metadata"], "score" in row) == ("t", {"user": 7}, False)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"question": "Hi"}], {}, r"line 1: no field `prompt` \(the row has: question\)"),
        ([{"prompt": "a", "prompt_id": 1}, {"prompt": "b", "prompt_id": 1}], {}, "line 2: its prompt_id"),
        ([{"prompt": "x" * 400}], {}, "pass the model's 512"),
        (PROMPTS, {"adapter": "nowhere"}, "no adapter_config.json"),
        (PROMPTS, {"n": 0}, "-n"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(
    rows, options, message, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.delattr(LocalModel, "load")
    with pytest.raises(druthers.InputError, match=message):
        druthers.sample(rows, model=tiny_folder, out=tmp_path / "s.jsonl", **options)
    assert not list(tmp_path.iterdir())
