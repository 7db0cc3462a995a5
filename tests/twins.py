"""An engine, and beside it an ordinary PEFT model that computes the same things one row at a time."""

import copy
import inspect
from collections import Counter

import pytest
import torch
from peft import get_peft_model

import druthers
from druthers.models.chat import ChatFormat
from druthers.models.logprobs import response_logprobs
from druthers.training import batches
from druthers.training.data import read_data
from druthers.training.engine import Engine
from druthers.training.examples import Tokeniser
from druthers.training.settings import LOSSES, Settings, loss_terms


def settings(loss="dpo", **changes):
    """`train`'s own defaults, with a smaller adapter."""
    usual = {name: p.default for name, p in inspect.signature(druthers.train).parameters.items()}
    usual |= {
        "lora_rank": 4,
        "lora_alpha": 8,
        "lora_targets": (),
        "keep": "last",
        "max_length": 512,
        "loss": loss,
    }
    terms = loss_terms(loss, **{name: changes.pop(name) for name in list(changes) if name in LOSSES[loss]})
    return Settings(
        **{name: (usual | changes | {"terms": terms})[name] for name in Settings.__struct_fields__}
    )


def tokenised(rows, tokenizer, loss="dpo"):
    return Tokeniser(ChatFormat(tokenizer), 512)(read_data(rows, loss).items, Counter())


def adapter_weights(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def give_both_one_random_adapter(engine, twin, spread):
    torch.manual_seed(0)
    for name, parameter in adapter_weights(engine.adapted).items():
        twin.get_parameter(name).data.copy_(parameter.data.normal_(std=spread))


def engine_and_twin(model, spread=0.1, **changes):
    """An engine with a non-zero adapter, and an untouched PEFT model with the same weights."""
    twin = copy.deepcopy(model)
    engine = Engine(model, settings(**changes))
    twin = get_peft_model(twin, copy.deepcopy(engine.adapted.peft_config["default"])).eval()
    give_both_one_random_adapter(engine, twin, spread)
    return engine, twin


def plain_logprobs(model, sequence):
    ids = torch.tensor(sequence.ids, device=model.device)
    logprobs = model(input_ids=ids[None]).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[sequence.start - 1 :, 0]


def plain_loss(model, pairs, beta=0.1, sft_weight=0.0):
    losses = []
    for ((chosen,), (rejected,)), *_ in pairs:
        with torch.no_grad(), model.disable_adapter():
            reference = plain_logprobs(model, chosen).sum() - plain_logprobs(model, rejected).sum()
        good, bad = plain_logprobs(model, chosen), plain_logprobs(model, rejected)
        losses.append(
            torch.log1p(torch.exp(-beta * (good.sum() - bad.sum() - reference))) - sft_weight * good.mean()
        )
    return torch.stack(losses).mean()


def assert_same_gradients(engine, twin, tolerance=1e-3):
    for name, parameter in adapter_weights(engine.adapted).items():
        expected = twin.get_parameter(name).grad
        assert (parameter.grad - expected).norm() <= tolerance * expected.norm(), name


def assert_matches_plain(engine, twin, groups):
    pairs = [pair for group in groups for pair in group]
    sequences = batches.distinct_sequences(pairs)
    with torch.no_grad():
        for sequence, ours in zip(sequences, response_logprobs(engine.model, sequences), strict=True):
            torch.testing.assert_close(ours, plain_logprobs(twin, sequence), atol=3e-4, rtol=0)
    expected = plain_loss(twin, pairs, engine.settings.terms["beta"], engine.settings.terms["sft_weight"])
    expected.backward()
    assert engine.run(groups, 1)["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert_same_gradients(engine, twin)
