"""The engine against an independent computation: one plain row per response."""

import math

import pytest
import torch
from helpers import PAIRS, REAL_MODEL, pair
from hypothesis import given
from hypothesis import strategies as st
from tiny import ARCHITECTURES, tiny_model, tiny_tokenizer
from twins import adapter_weights, assert_matches_plain, engine_and_twin, plain_logprobs, settings, tokenised

from druthers.models import attention, head, layers, logprobs, products
from druthers.models.chat import Tokens
from druthers.models.loading import LocalModel
from druthers.models.logprobs import SHARING_FAMILIES, enable_sharing, response_logprobs
from druthers.models.packing import row_length
from druthers.training import batches
from druthers.training.engine import Engine

LONG = [pair("Count: " + "one two " * 12, "three four " * 14, "three four " * 7 + "five " * 20)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logprobs_loss_and_gradients_equal_one_row_per_response(architecture, monkeypatch, capsys):
    monkeypatch.setattr(head, "VOCABULARY_CHUNK", 100)
    monkeypatch.setattr(layers, "MLP_TOKENS", 100)
    engine, twin = engine_and_twin(tiny_model(architecture), sft_weight=0.5)
    assert_matches_plain(engine, twin, tokenised(PAIRS + LONG, tiny_tokenizer()))
    shares = engine.model.config._attn_implementation == attention.NAME
    assert shares == ("unshared" not in architecture)
    assert ("its own row" in capsys.readouterr().err) != shares


def test_every_sharing_family_is_tested():
    assert set(SHARING_FAMILIES) <= {family for family, _ in ARCHITECTURES.values()}


@pytest.mark.parametrize(
    "targets", [("v_proj",), ("k_proj", "down_proj"), ("q_proj", "gate_proj", "up_proj")]
)
def test_any_layers_can_be_adapted(targets):
    engine, twin = engine_and_twin(tiny_model("llama"), lora_targets=targets, beta=0.3)
    assert {name.split(".")[-4] for name in adapter_weights(engine.adapted)} == set(targets)
    assert_matches_plain(engine, twin, tokenised(PAIRS, tiny_tokenizer()))


def test_processors_without_the_fast_product_get_the_same_numbers(monkeypatch):
    monkeypatch.setattr(products, "ONEDNN", False)
    assert_matches_plain(*engine_and_twin(tiny_model("llama")), tokenised(PAIRS + LONG, tiny_tokenizer()))


@pytest.mark.parametrize("architecture", ["llama", "qwen2 with one window", "gemma2 with caps", "gpt2"])
def test_the_path_for_gpus_gives_the_same_numbers(architecture, monkeypatch):
    calls, fused = [], attention._fused
    monkeypatch.setattr(attention, "FUSED_ON", ("cpu",))
    monkeypatch.setattr(attention, "_fused", lambda *inputs: calls.append(1) or fused(*inputs))
    assert_matches_plain(
        *engine_and_twin(tiny_model(architecture)), tokenised(PAIRS + LONG, tiny_tokenizer())
    )
    assert bool(calls) != ("caps" in architecture)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gpt2", "granite with a head scale, unshared"])
def test_checkpointing_runs_each_layer_again_and_keeps_the_gradient(architecture):
    engine, twin = engine_and_twin(tiny_model(architecture), checkpointing=True)
    groups, passes = tokenised(PAIRS, tiny_tokenizer()), []
    assert_matches_plain(engine, twin, groups)
    norm = next(m for name, m in engine.model.named_modules() if name.endswith(("input_layernorm", "ln_1")))
    norm.register_forward_pre_hook(lambda *_: passes.append(1))
    engine.run(groups)
    once = len(passes)
    engine.run(groups, 1)
    assert len(passes) == once + 2 * once


@pytest.mark.parametrize("budget", [1, 80])
def test_a_group_over_the_token_budget_keeps_its_gradient(budget):
    groups = tokenised(PAIRS, tiny_tokenizer())
    rows = [row for each in batches.lay_out(groups, budget, 768) for row in each.rows]
    assert len(rows) > len(groups)
    assert all(len(row) == 1 or row_length(row) <= budget for row in rows)
    assert_matches_plain(*engine_and_twin(tiny_model("llama"), sft_weight=1.0, token_budget=budget), groups)


def test_with_dropout_a_split_groups_gradient_is_that_of_its_own_loss():
    engine, _ = engine_and_twin(tiny_model("llama"), lora_dropout=0.5, token_budget=1, checkpointing=True)
    groups, weight = tokenised(PAIRS, tiny_tokenizer()), engine.parameters[1]

    def loss():
        torch.manual_seed(0)
        return engine.run(groups, 1)["loss"]

    before, gradient = loss(), weight.grad.clone()
    weight.data += 1e-3 * gradient / gradient.norm()
    assert loss() - before == pytest.approx(1e-3 * gradient.norm().item(), rel=0.03)


def test_a_model_that_the_table_is_wrong_about_falls_back_by_itself(monkeypatch, capsys):
    monkeypatch.setattr(logprobs, "SHARING_FAMILIES", ("granite", "lfm2"))
    for architecture in (name for name in ARCHITECTURES if "unshared" in name):
        assert_matches_plain(*engine_and_twin(tiny_model(architecture)), tokenised(PAIRS, tiny_tokenizer()))
        assert "in a trial" in capsys.readouterr().err


def test_positions_that_depend_on_the_length_are_shared_only_while_they_do_not():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 128, **factors}
    for longest, rows in ((128, PAIRS), (512, PAIRS + LONG)):
        model = tiny_model(
            "phi3 with a window", rope_parameters=dict(rope), original_max_position_embeddings=128
        )
        engine, twin = engine_and_twin(model, max_length=longest)
        assert (engine.model.config._attn_implementation == attention.NAME) == (longest == 128)
        assert_matches_plain(engine, twin, tokenised(rows, tiny_tokenizer()))


def test_a_real_model_equals_one_row_per_response():
    local = LocalModel(REAL_MODEL)
    engine, twin = engine_and_twin(local.load(), spread=0.02, sft_weight=1.0)
    assert_matches_plain(engine, twin, tokenised(PAIRS, local.chat.tokenizer))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_first_loss_is_ln_2(architecture):
    engine = Engine(tiny_model(architecture), settings(lora_dropout=0.2))
    first = engine.run(tokenised(PAIRS, tiny_tokenizer()), 1)
    assert [first["loss"], first["margin"], first["accuracy"]] == pytest.approx(
        [math.log(2), 0, 0.5], abs=1e-5
    )


def test_dropout_acts_in_training_and_not_in_validation():
    engine, _ = engine_and_twin(tiny_model("llama"), lora_dropout=0.5)
    groups = tokenised(PAIRS, tiny_tokenizer())
    assert engine.run(groups, 1) != engine.run(groups, 1)
    assert engine.run(groups) == engine.run(groups)


def test_the_reference_runs_once():
    engine, passes = Engine(tiny_model("llama"), settings()), []
    engine.model.get_input_embeddings().register_forward_hook(
        lambda *_: passes.append(torch.is_grad_enabled())
    )
    for _ in range(3):
        engine.run(tokenised(PAIRS, tiny_tokenizer()), 1)
    assert passes == [False, True, True, True]


@st.composite
def token_sequences(draw):
    """Over three ids, so that prefixes, repeats and whole-sequence prefixes are common."""
    ids = draw(st.lists(st.integers(2, 4), min_size=2, max_size=12))
    return Tokens(tuple(ids), draw(st.integers(1, len(ids) - 1)))


@pytest.fixture(scope="module")
def shared_and_plain():
    shared = tiny_model("mistral with a window")
    enable_sharing(shared, 12)
    return shared, tiny_model("mistral with a window")


@given(sequences=st.lists(token_sequences(), min_size=1, max_size=6))
def test_no_sequence_sees_its_neighbours_in_a_row(shared_and_plain, sequences):
    shared, plain = shared_and_plain
    for sequence, ours in zip(sequences, response_logprobs(shared, sequences), strict=True):
        torch.testing.assert_close(ours, plain_logprobs(plain, sequence), atol=1e-4, rtol=0)


@given(st.lists(token_sequences(), min_size=1, max_size=8))
def test_a_row_holds_each_prefix_once(sequences):
    prefixes = {s.ids[:length] for s in sequences for length in range(1, len(s.ids) + 1)}
    assert row_length(sequences) == len(prefixes)
