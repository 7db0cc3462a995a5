"""The paths that only CUDA takes, against plain models in float32. `make test-gpu` runs them."""

import copy
import math
import random

import pytest
import torch
from helpers import PAIRS, pair, read
from peft import PeftModel, get_peft_model
from tiny import ARCHITECTURES, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM
from twins import (
    adapter_weights,
    assert_matches_plain,
    engine_and_twin,
    give_both_one_random_adapter,
    plain_loss,
    settings,
    tokenised,
)

import druthers
from druthers.models import attention, generation, slots
from druthers.models.chat import Tokens
from druthers.models.layers import accelerate
from druthers.models.logprobs import enable_sharing
from druthers.models.packing import pack
from druthers.training.engine import Engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

ROWS = [*PAIRS, pair("Count: " + "one two " * 12, "three four " * 14, "three four " * 7 + "five " * 20)]


def gradient(model):
    return torch.cat([each.grad.flatten() for _, each in sorted(adapter_weights(model).items())])


def error(found, expected):
    return ((found.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_in_float32_loss_and_gradients_equal_one_row_per_response(architecture):
    engine, twin = engine_and_twin(tiny_model(architecture).cuda(), sft_weight=0.5)
    assert_matches_plain(engine, twin, tokenised(ROWS, tiny_tokenizer()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("window", [None, 1, 5, 70])
def test_flash_attention_equals_the_blockwise_one(dtype, window):
    chance = random.Random(0)
    prompts = [chance.choices(range(9), k=length) for length in (1, 40, 200)]
    answers = [(*prompt, *chance.choices(range(9), k=n)) for prompt in prompts for n in (1, 30, 150)]
    row = pack([Tokens(ids, 1) for ids in answers], torch.device("cuda"))
    torch.manual_seed(0)
    half = [torch.randn(1, n, len(row.ids), 16).to("cuda", dtype).requires_grad_() for n in (4, 2, 2)]
    exact = [each.detach()[0].float().requires_grad_() for each in half]
    found = attention._flash(*half, row.branches, 0.3, window)[0]
    expected = attention._TreeAttention.apply(*exact, row.branches, 0.3, window, None)
    towards = torch.randn_like(expected)
    torch.autograd.backward([found, expected], [towards.to(dtype), towards])
    assert error(found, expected) < 0.01
    gradients = (torch.cat([each.grad.flatten() for each in inputs]) for inputs in (half, exact))
    assert error(*gradients) < 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_in_half_precision_gradients_err_no_more_than_a_plain_models(architecture, dtype):
    model, groups = tiny_model(architecture).to("cuda", dtype), tokenised(ROWS, tiny_tokenizer())
    plain, exact = copy.deepcopy(model), copy.deepcopy(model).float()
    engine = Engine(model, settings(checkpointing=dtype == torch.float16))
    assert (model.config._attn_implementation == attention.NAME) == ("unshared" not in architecture)
    assert engine.run(groups, 1)["loss"] == pytest.approx(math.log(2), abs=1e-5)
    model.zero_grad()
    twins = [
        get_peft_model(each, copy.deepcopy(engine.adapted.active_peft_config)) for each in (plain, exact)
    ]
    for twin in twins:
        give_both_one_random_adapter(engine, twin.eval(), 0.02)
        plain_loss(twin, [pair for group in groups for pair in group]).backward()
    engine.run(groups, 1)
    theirs, expected = map(gradient, twins)
    assert error(gradient(engine.adapted), expected) < 2 * error(theirs, expected) + 0.005


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_replayed_steps_write_a_plain_models_likeliest_tokens(architecture, dtype, monkeypatch):
    monkeypatch.setattr(slots, "REPLAY_WIDTH", 16)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model, plain, chance = (
        tiny_model(architecture).to("cuda", dtype),
        tiny_model(architecture),
        random.Random(0),
    )
    accelerate(model)
    enable_sharing(model, 512)
    prompts = [(5, 6, *chance.choices(range(2, 200), k=length)) for length in (0, 1, 3, 9, 30, 30, 80)]
    requests = {str(n): generation.Request(prompts[n // 2], chance.randint(1, 30), 0, 0) for n in range(14)}
    written = list(generation.generate(model, requests, stops=(), batch_size=4))
    assert (len(written), bool(replays)) == (14, "unshared" not in architecture)
    for each in written:
        logits = plain(torch.tensor([[*each.request.ids, *each.tokens]])).logits[
            0, -len(each.tokens) - 1 : -1
        ]
        shortfall = logits.amax(1) - logits[range(len(logits)), each.tokens]
        assert shortfall.max() < (1e-4 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16"},
        {"precision": "fp32", "loss": "sft"},
        {"bits": 4},
        {"bits": 8, "checkpointing": True, "lora_dropout": 0.15, "batch_size": 1, "accumulation": 8},
    ],
    ids=str,
)
def test_a_tuned_model_gives_the_answer_that_it_was_taught(options, tiny_folder, tmp_path):
    rows, adapter, out = [pair("Name a colour.", "Red", "Seven.")], tmp_path / "a", tmp_path / "s.jsonl"
    terms = {} if "loss" in options else {"sft_weight": 1}
    how = {"max_steps": 80, "learning_rate": 1e-2, "lora_targets": "all-linear"} | terms | options
    result = druthers.train(rows, model=tiny_folder, out=adapter, **how)
    assert (result.device, result.precision) == ("cuda", options.get("precision", "bf16"))
    druthers.sample(rows, model=adapter, out=out, temperature=0, max_new_tokens=8)
    assert [row["response"] for row in read(out)] == ["Red"]
    on_a_cpu = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_folder), adapter)
    assert plain_loss(on_a_cpu, tokenised(rows, tiny_tokenizer())[0]) < 0.3


def test_running_out_of_memory_names_the_settings(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "_pass", lambda *_: torch.empty(2**45, device="cuda"))
    with pytest.raises(druthers.InputError, match=r"cuda: out of memory.*--checkpointing"):
        druthers.train(PAIRS, model=tiny_folder, out=tmp_path / "a")
