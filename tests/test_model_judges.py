"""Reward models, PairRM and a local language model as judges."""

import math

import pytest
import torch
from helpers import PAIRS, read
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import ENCODER, encoder_tokenizer, save_tiny_pairrm, tiny_model, tiny_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification

import druthers
from druthers.judges import llm
from druthers.models import pairrm

ROWS = [{"prompt": row["prompt"], "response": row[side]} for row in PAIRS for side in ("chosen", "rejected")]


def rewards(path):
    return [row.get("judge_dimensions", {}).get("reward") for row in read(path)]


def chat_rewards(model):
    turns = (
        [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["response"]}]
        for r in ROWS
    )
    inputs = (tiny_tokenizer().apply_chat_template(each, return_tensors="pt") for each in turns)
    return pytest.approx([model(**each).logits.item() for each in inputs], abs=1e-4)


def classifier(config, tokenizer, folder):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.mark.parametrize("pad", [None, 1])
def test_12_a_decoders_rewards_are_those_of_one_row_at_a_time_also_when_pad_is_the_end_token(
    pad, tmp_path, out
):
    model = classifier(
        tiny_model("llama", num_labels=1, pad_token_id=pad).config, tiny_tokenizer(), tmp_path / "m"
    )
    result = druthers.judge([*ROWS, {"prompt": "Q", "response": "x" * 600}], judge=tmp_path / "m", out=out)
    assert rewards(out)[:-1] == chat_rewards(model)
    assert (read(out)[-1]["judge_score"], result.failed_calls) == (None, {"too_long": 1})
    assert read(out)[0]["judge_score"] == pytest.approx(1 / (1 + math.exp(-rewards(out)[0])))


def test_12_an_encoders_rewards_do_not_depend_on_the_batch(tmp_path, out):
    tokenizer = encoder_tokenizer()
    model = classifier(AutoConfig.for_model("bert", num_labels=1, **ENCODER), tokenizer, tmp_path / "m")
    druthers.judge(ROWS, judge=tmp_path / "m", out=out)
    alone = [
        model(**tokenizer(row["prompt"], row["response"], return_tensors="pt")).logits.item() for row in ROWS
    ]
    assert rewards(out) == pytest.approx(alone, abs=1e-4)


def test_a_classifier_with_several_outputs_is_refused(tmp_path, out):
    classifier(AutoConfig.for_model("bert", num_labels=3, **ENCODER), encoder_tokenizer(), tmp_path / "m")
    with pytest.raises(druthers.InputError, match="3 outputs"):
        druthers.judge(ROWS, judge=tmp_path / "m", out=out)


def test_a_judge_distils_into_a_reward_model_that_judges(tiny_folder, tmp_path, out):
    pairs, adapter = tmp_path / "pairs.jsonl", tmp_path / "reward"
    druthers.judge(ROWS, judge=lambda response: 1 / len(response), pairs=pairs, out=out)
    druthers.train(pairs, model=tiny_folder, loss="reward", epochs=30, learning_rate=1e-2, out=adapter)
    druthers.judge(ROWS, judge=adapter, pairs=tmp_path / "again.jsonl", out=out)
    assert [row["preferred"] for row in read(tmp_path / "again.jsonl")] == [
        row["preferred"] for row in read(pairs)
    ]
    druthers.judge(ROWS, judge=adapter, out=out)
    base = AutoModelForSequenceClassification.from_pretrained(tiny_folder, num_labels=1)
    assert rewards(out) == chat_rewards(PeftModel.from_pretrained(base, adapter))


@pytest.fixture
def tiny_pairrm(tmp_path):
    """A checkpoint with the published names, and its logit worked out from the weights alone."""
    tokenizer, encoder, head = save_tiny_pairrm(folder := tmp_path / "pairrm")

    def logit(prompt, a, b):
        parts = [
            tokenizer.encode(text)
            for text in (f"<|source|>{prompt}", f"<|candidate1|>{a}", f"<|candidate2|>{b}")
        ]
        states = encoder(torch.tensor([parts[0] + parts[1] + parts[2]]))[0][0]
        both = torch.stack(
            [torch.cat([states[1], states[1 + len(parts[0]) + n]]) for n in (0, len(parts[1]))]
        )
        scores = (both @ head["1.weight"].T + head["1.bias"]).tanh() @ head["4.weight"].T
        return (scores[0] - scores[1]).mean().item()

    return folder, logit


def test_1_pairrm_loads_on_plain_transformers_and_decides_by_both_orders(tiny_pairrm, tmp_path, out):
    folder, logit = tiny_pairrm
    network = pairrm.PairRm(str(folder), AutoConfig.from_pretrained(folder))
    assert network.logit("Hi", "yes", "no!") == pytest.approx(logit("Hi", "yes", "no!"), abs=1e-5)
    marked = {"prompt": "2+2?", "response": "<|candidate2|>4"}
    druthers.judge([*ROWS, marked], judge=folder, pairs=tmp_path / "pairs.jsonl", out=out)
    for row in read(tmp_path / "pairs.jsonl"):
        a, b = (row[side].replace("<|", "< |") for side in "ab")
        assert row["preferred"] in (
            "cycle",
            "a" if logit(row["prompt"], a, b) > logit(row["prompt"], b, a) else "b",
        )


def test_1_pairrm_without_a_head_weight_is_refused(tiny_pairrm, out):
    weights = load_file(file := tiny_pairrm[0] / "model.safetensors")
    save_file({name: w.clone() for name, w in weights.items() if name != "head_layer.4.bias"}, file)
    with pytest.raises(druthers.InputError, match=r"lack weights such as head_layer\.4\.bias"):
        druthers.judge(ROWS, judge=tiny_pairrm[0], out=out)


def test_pairrm_reports_cuts_and_gives_no_verdict_on_what_it_cannot_tell_apart(tiny_pairrm, out):
    rows = [{"prompt": "Q", "response": text} for text in ("x" * 1100 + "a", "x" * 1100 + "b", "y")]
    result = druthers.judge(rows, judge=tiny_pairrm[0], out=out)
    assert (result.failed_calls, result.failures) == ({"too_long": 2}, 1)
    assert "in 4 comparisons" in result.notes[0]


def test_a_local_model_is_held_to_the_form_and_a_long_answer_gets_no_verdict(tmp_path, out, monkeypatch):
    monkeypatch.setattr(llm, "FEEDBACK_CHARACTERS", 10)
    tiny_model("llama", max_position_embeddings=1500).save_pretrained(tmp_path / "m")
    tiny_tokenizer().save_pretrained(tmp_path / "m")
    result = druthers.judge(
        [*ROWS[:2], {"prompt": "Q", "response": "x" * 900}], judge=tmp_path / "m", out=out
    )
    assert result.failed_calls == {"too_long": 1}
    assert list(read(out)[0]["judge_dimensions"]) == ["adherence", "accuracy", "coherence", "concision"]
    assert druthers.judge(ROWS[:2], judge=tmp_path / "m", pairwise=True, out=out).failures == 0
