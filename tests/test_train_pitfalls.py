"""Ways in which other trainers have gone silently wrong."""

import json
import math
import shutil

import pytest
import torch
from helpers import PAIRS, pair, read
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import ARCHITECTURES, TEMPLATE, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM
from twins import engine_and_twin, plain_logprobs, settings, tokenised

import druthers
from druthers.models.chat import ChatFormat, Tokens
from druthers.models.loading import LocalModel
from druthers.models.logprobs import response_logprobs
from druthers.records import Message
from druthers.training.engine import Engine
from druthers.training.settings import LOSSES

LN_2 = math.log(2)
SEQUENCE = Tokens(tuple(range(5, 40)), 10)


@pytest.fixture
def train(tiny_folder, tmp_path):
    def run(name="out", rows=PAIRS, **options):
        return druthers.train(
            rows, out=tmp_path / name, **{"model": tiny_folder, "learning_rate": 0.01} | options
        )

    return run


def weights(result):
    return load_file(f"{result.out}/adapter_model.safetensors")


def saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def failing_at(monkeypatch, call, fail):
    calls, run = iter(range(1, 1000)), Engine.run
    monkeypatch.setattr(
        Engine, "run", lambda self, *a: fail(self, a) if next(calls) == call else run(self, *a)
    )
    monkeypatch.setattr("druthers.training.checkpoint.WORK_PER_SAVE", 0)
    return run


@pytest.mark.parametrize("prompt", ["Q", "<s>Q"])
@pytest.mark.parametrize("answer", ["A", "A</s>"])
def test_1_no_opening_or_closing_token_is_added_twice(prompt, answer):
    tokenizer = tiny_tokenizer(None, adds_bos=True)  # whose pad is its closing token
    assert tokenizer.decode(ChatFormat(tokenizer).tokenize(prompt, [answer])[0][0].ids) == "<s>QA</s>"
    tokenizer = tiny_tokenizer(adds_bos=True)
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    assert (
        list(ChatFormat(tokenizer).tokenize("Q", ["A"])[0][0].ids)
        == tokenizer.apply_chat_template(turns)["input_ids"]
    )


def test_2_a_token_that_merges_across_the_boundary_on_one_side_only():
    tokenizer = tiny_tokenizer(None)
    sides = [side for (side,) in ChatFormat(tokenizer).tokenize("It costs ", ["4", "$4"])]
    assert [list(side.ids) for side in sides] == [
        tokenizer.encode(f"It costs {text}</s>") for text in ("4", "$4")
    ]
    assert [tokenizer.decode(side.ids[side.start :]) for side in sides] == [" 4</s>", " $4</s>"]


def test_3_the_context_is_generations_or_the_rows_are_reported(train, tmp_path):
    empty = "{{ '<think></think>' if not enable_thinking }}"
    answers = "{{ '<think></think>' if m.role == 'assistant' and loop.last }}{{ m.content }}"
    like_qwen3 = TEMPLATE.replace("assistant\n", f"assistant\n{empty}").replace("{{ m.content }}", answers)
    chat = ChatFormat(tiny_tokenizer(like_qwen3))
    for prompt in ("Q", (Message("user", "Q"), Message("assistant", "A"), Message("user", "More"))):
        (((ids, start, _),),) = chat.tokenize(prompt, ["B"])
        assert (list(ids[:start]), chat.tokenizer.decode(ids[start:])) == (chat.prompt_ids(prompt), "B</s>\n")
    opens_a_thought = tiny_tokenizer(TEMPLATE.replace("assistant\n", "assistant\n<think>"))
    (warning,) = train(model=saved(tmp_path / "m", tiny_model("llama"), opens_a_thought)).warnings
    assert "For 7 answers, the prompt's last tokens differ" in warning


@pytest.mark.parametrize("loss", LOSSES)
def test_4_nothing_is_cut_so_every_loss_stays_finite(train, loss):
    long = [pair("x" * 200, "a", "b"), pair("Q", "y" * 200, "b"), pair("R", "z" * 200 + "a", "z" * 200 + "b")]
    result = train(rows=PAIRS + long, loss=loss, max_length=128, epochs=2)
    count, long_count = (11, 5) if loss == "kto" else (5, 3)  # KTO takes each side as a row
    assert (result.pairs, result.dropped) == (count, {"over_max_length": long_count})
    assert math.isfinite(result.first_loss + result.final_loss)


def test_5_in_fp16_the_adapter_is_float32_and_an_overflow_repeats_the_step(train, monkeypatch):
    monkeypatch.setattr("druthers.training.loop.FP16_LOSS_SCALE", 2**40)
    half, full = train("half", precision="fp16", epochs=3), train("full", epochs=3)
    assert {tensor.dtype for tensor in weights(half).values()} == {torch.float32}
    for name in ("loss", "gradient_norm"):
        mine, exact = ([getattr(metrics, name) for metrics in result.history] for result in (half, full))
        assert mine == pytest.approx(exact, rel=0.1)


def test_5_a_nan_stops_the_run_with_the_last_checkpoint_and_the_earlier_adapter(train, monkeypatch, tmp_path):
    two_steps = weights(train(epochs=2, schedule="constant"))

    def poison(engine, arguments):
        engine.parameters[0].data[0, 0] = math.nan
        return run(engine, *arguments)

    run = failing_at(monkeypatch, 4, poison)
    with pytest.raises(
        druthers.InputError, match=r"no longer finite.*last sound checkpoint is .*checkpoint-"
    ):
        train(epochs=6, schedule="constant")
    (checkpoint,) = (tmp_path / "out").glob("checkpoint-*")
    for folder in (checkpoint, tmp_path / "out"):
        torch.testing.assert_close(load_file(folder / "adapter_model.safetensors"), two_steps)
    AutoPeftModelForCausalLM.from_pretrained(checkpoint)


def test_5_a_last_step_that_breaks_the_model_saves_no_adapter(train, tmp_path):
    with pytest.raises(druthers.InputError, match="no longer finite"):
        train(learning_rate=1e30)
    assert not (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.parametrize("memory", [{}, {"precision": "bf16"}, {"bits": 8, "precision": "bf16"}, {"bits": 4}])
def test_6_each_loss_starts_at_its_known_value(train, memory):
    starts = {"dpo": LN_2, "robust": LN_2, "ipo": 25, "hinge": 1, "apo-zero": 1, "length-desensitised": LN_2}
    for loss, start in (starts | {"reward": LN_2}).items():
        result = train(loss, loss=loss, lora_dropout=0.1 * bool(memory), **memory)
        assert result.first_loss == pytest.approx(start, abs=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
def test_7_the_loss_falls_and_a_beta_that_would_freeze_it_is_refused(train, loss):
    result = train(loss=loss, epochs=8)
    assert result.final_loss < result.first_loss - 0.1
    with pytest.raises(druthers.InputError, match="--beta"):
        train(loss=loss, beta=0)


@pytest.mark.parametrize("kind", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_8_a_continued_adapter_is_the_reference_and_the_start(train, tiny_folder, tmp_path, kind):
    config = LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False, **kind
    )
    start = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_folder), config).eval()
    start.save_pretrained(tmp_path / "start")
    held = pair("Name a colour, please.", "Red.", "Seven.")
    result = train(adapter=tmp_path / "start", epochs=4, validation=[held])
    assert result.first_loss == pytest.approx(LN_2, abs=1e-6)
    (good,), (bad,) = tokenised([held], tiny_tokenizer())[0][0].sides
    tuned = AutoPeftModelForCausalLM.from_pretrained(result.out)
    after, before = (plain_logprobs(m, good).sum() - plain_logprobs(m, bad).sum() for m in (tuned, start))
    assert result.history[-1].margin == pytest.approx(0.1 * (after - before).item(), abs=1e-3)


@pytest.mark.parametrize(("loss", "terms"), [("dpo", {"sft_weight": 1.0}), ("sft", {}), ("orpo", {})])
def test_9_accumulation_and_the_token_budget_leave_the_gradient_alone(train, loss, terms):
    shapes = [{"batch_size": 8}, {"batch_size": 1, "accumulation": 8}, {"token_budget": 1}]
    norms = [
        [m.gradient_norm for m in train(loss=loss, epochs=2, **terms, **shape).history] for shape in shapes
    ]
    assert norms[0] == norms[1] == pytest.approx(norms[2], rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"keep": "best", "precision": "fp16"}, {"loss": "reward"}])
def test_10_a_run_resumed_without_its_cache_ends_as_an_unbroken_one(train, monkeypatch, tmp_path, options):
    options |= {
        "epochs": 4,
        "batch_size": 2,
        "lora_dropout": 0.2,
        "warmup": 2,
        "validation": [pair("Q", "a", "b")],
    }
    whole = train("whole", **options)

    def kill(*_):
        raise KeyboardInterrupt

    failing_at(monkeypatch, 8, kill)
    with pytest.raises(KeyboardInterrupt):
        train(**options)
    assert not (tmp_path / "out/adapter_model.safetensors").exists()
    (tmp_path / "out/.reference").unlink(missing_ok=True)
    resumed = train(**options)
    assert 0 < resumed.resumed_after < resumed.steps
    assert [m.loss for m in resumed.history] == [m.loss for m in whole.history]
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert not list((tmp_path / "out").glob("checkpoint-*"))


def test_11_a_large_fall_in_the_chosen_answers_likelihood_names_the_sft_term(train, tmp_path):
    imitating = train("sft", loss="sft", epochs=40, lora_targets="all-linear").out
    options = {"adapter": imitating, "epochs": 20, "beta": 0.01, "learning_rate": 0.02}
    (warning,) = train(**options).warnings
    assert "--sft-weight" in warning
    assert train(**options, sft_weight=1.0).warnings == []
    assert read(tmp_path / "out/metrics.jsonl")[-1]["chosen_logprob"] < 0


def test_12_an_adapter_trained_on_a_quantised_base_merges_into_full_weights(train, tmp_path):
    result = train(bits=4, epochs=2, learning_rate=1e-5)
    merged = AutoModelForCausalLM.from_pretrained(druthers.export(result.out, out=tmp_path / "merged").out)
    unmerged = AutoPeftModelForCausalLM.from_pretrained(result.out)
    with unmerged.disable_adapter():
        base = plain_logprobs(unmerged, SEQUENCE)
    change = plain_logprobs(unmerged, SEQUENCE) - base
    assert 0 < (plain_logprobs(merged, SEQUENCE) - base - change).norm() < 0.02 * change.norm()


def test_13_the_reference_cache_is_used_only_for_the_same_ids_and_model(
    train, tiny_folder, tmp_path, monkeypatch
):
    passes, compute = [], Engine._reference_scores
    monkeypatch.setattr(Engine, "_reference_scores", lambda self, row: passes.append(1) or compute(self, row))
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    adapter = train("start").out

    def hits(**options):
        passes.clear()
        train(model=model, **options)
        return len(passes) == 1  # the probe alone

    assert [hits(), hits(beta=0.5), hits(loss="ipo")] == [False, True, True]
    changes = [{"rows": PAIRS[:3]}, {"adapter": adapter}, {"precision": "bf16"}, {"bits": 8}, {"bits": 4}]
    assert [hits(**change) for change in changes] == [False] * 5
    tiny_model("llama", initializer_range=0.1).save_pretrained(model)
    assert not hits()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_14_each_familys_saved_adapter_gives_the_logprobs_that_training_saw(train, tmp_path, architecture):
    model = saved(tmp_path / "model", tiny_model(architecture), tiny_tokenizer())
    held = pair("Name a colour, please.", "Red.", "Seven.")
    result = train(model=model, epochs=2, validation=[held], lora_targets="all-linear")
    (good,), _ = tokenised([held], tiny_tokenizer())[0][0].sides
    loaded = AutoPeftModelForCausalLM.from_pretrained(result.out, attn_implementation="eager")
    assert result.history[-1].chosen_logprob == pytest.approx(
        plain_logprobs(loaded, good).mean().item(), abs=1e-4
    )


def test_14_an_adapter_on_the_head_is_refused(train, tiny_folder, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"])
    with pytest.warns(UserWarning):
        get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_folder), config).save_pretrained(
            tmp_path / "a"
        )
    with pytest.raises(druthers.InputError, match="lm_head` is no layer to adapt"):
        train(adapter=tmp_path / "a")


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2 with a convolution, unshared"])
def test_15_a_response_does_not_depend_on_its_siblings(architecture):
    engine, _ = engine_and_twin(tiny_model(architecture))
    sibling, edited = (Tokens(SEQUENCE.ids[:10] + (token,) * 20, 10) for token in (3, 200))
    with torch.no_grad():
        after, before = (
            response_logprobs(engine.model, [sibling, SEQUENCE])[1],
            response_logprobs(engine.model, [SEQUENCE, edited])[0],
        )
    torch.testing.assert_close(after, before, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.05), (4, 0.5)])
def test_a_quantised_base_is_close_to_the_full_one_and_shares_exactly(tiny_folder, bits, tolerance):
    model = Engine(LocalModel(tiny_folder).load_base("fp32", bits), settings()).model
    assert {weight.dtype for name, weight in model.named_parameters() if "up_proj" in name} < {
        torch.int8,
        torch.uint8,
    }
    with torch.no_grad():
        (alone,), (_, shared) = (
            response_logprobs(model, row) for row in ([SEQUENCE], [Tokens((5, 6, 9, 9), 2), SEQUENCE])
        )
    torch.testing.assert_close(alone, shared, atol=1e-5, rtol=0)
    assert 0 < (alone - plain_logprobs(tiny_model("llama"), SEQUENCE)).abs().mean() < tolerance


def test_a_model_or_adapter_with_weights_missing_is_refused(train, tiny_folder, tmp_path):
    def without(file, part):
        save_file({name: tensor for name, tensor in load_file(file).items() if part not in name}, file)

    without(f"{train('start').out}/adapter_model.safetensors", "layers.1.")
    with pytest.warns(UserWarning), pytest.raises(druthers.InputError, match="do not have the same layers"):
        train(adapter=tmp_path / "start")
    without(shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors", "down_proj")
    with pytest.raises(druthers.InputError, match="lack weights such as"):
        train(model=tmp_path / "model")


def test_the_saved_adapter_states_the_settings_that_were_asked_for(train, tmp_path):
    train(lora_rank=3, lora_alpha=5, lora_dropout=0.15, lora_targets=["q_proj", "down_proj"], max_length=300)
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert [config[name] for name in ("r", "lora_alpha", "lora_dropout")] == [3, 5, 0.15]
    assert (config["target_modules"], read(tmp_path / "out/training.json")[0]["max_length"]) == (
        ["down_proj", "q_proj"],
        300,
    )


def test_a_checkpoint_is_not_resumed_under_other_settings_or_data(train, monkeypatch, tmp_path):
    failing_at(monkeypatch, 3, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(epochs=4)
    assert train(epochs=4, beta=0.2).resumed_after == train(epochs=4, rows=PAIRS[1:]).resumed_after == 0
    assert train(epochs=4).resumed_after == 1
