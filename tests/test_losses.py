"""Each loss against a value worked by hand and, where the definitions agree, against TRL's trainers."""

import copy
from math import exp, log

import pytest
import torch
from datasets import Dataset
from helpers import PAIRS, REAL_MODEL, as_chat
from tiny import tiny_model, tiny_tokenizer
from transformers import AutoTokenizer, LlamaForSequenceClassification
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from twins import assert_same_gradients, give_both_one_random_adapter, settings, tokenised

from druthers.models.chat import Tokens
from druthers.models.loading import LocalModel
from druthers.training.engine import Engine
from druthers.training.examples import Example
from druthers.training.objectives import sums

CHATS = [as_chat(row) for row in PAIRS]


def softplus(x):
    return log(1 + exp(x))


GOOD, BAD = Tokens((0, 1, 1), 1), Tokens((0, 2, 2, 2, 2), 1)
# The chosen answer has 2 tokens, L = −3 and r = 2. The rejected one has 4, L = −10 and r = −3. So Δ = 5.
POLICY = {GOOD: torch.tensor([-1.0, -2]), BAD: torch.tensor([-2.0, -2, -3, -3])}
REFERENCE = {GOOD: torch.tensor([-2.0, -3]), BAD: torch.tensor([-2.0, -1, -2, -2])}
ODDS_GAP = (-1.5 - log(1 - exp(-1.5))) - (-2.5 - log(1 - exp(-2.5)))


@pytest.mark.parametrize(
    ("loss", "terms", "expected"),
    [
        ("dpo", {}, softplus(-0.5)),
        ("dpo", {"label_smoothing": 0.2}, 0.8 * softplus(-0.5) + 0.2 * softplus(0.5)),
        ("dpo", {"sft_weight": 0.25}, softplus(-0.5) + 0.25 * 1.5),
        ("robust", {"label_smoothing": 0.2}, (0.8 * softplus(-0.5) - 0.2 * softplus(0.5)) / 0.6),
        ("ipo", {}, (2 / 2 + 3 / 4 - 5) ** 2),
        ("hinge", {}, 0.5),
        ("hinge", {"beta": 0.3}, 0),
        ("apo-zero", {}, 1 / (1 + exp(0.2)) + 1 / (1 + exp(0.3))),
        ("length-desensitised", {"length_weight": 0.25}, softplus(-0.1 * (2 + 1 + 0.25 * 2))),
        ("simpo", {}, softplus(-(2 * (-1.5 + 2.5) - 0.5))),
        ("orpo", {}, 1.5 + 0.1 * softplus(-ODDS_GAP)),
    ],
)
def test_a_loss_matches_a_value_worked_by_hand(loss, terms, expected):
    found = sums([Example(((GOOD,), (BAD,)))], POLICY, REFERENCE, settings(loss, **terms))
    assert found["loss"].item() == pytest.approx(expected, abs=1e-6)
    assert (found["chosen_logprob"], found["rejected_logprob"], found["accuracy"]) == (-1.5, -2.5, 1)


def test_the_reward_losses_match_values_worked_by_hand():
    rewards = {GOOD: torch.tensor(1.0), BAD: torch.tensor(-0.5)}
    paired = sums([Example(((GOOD,), (BAD,)))], rewards, {}, settings("reward"))
    scored = sums([Example(((GOOD,),), 0.8)], rewards, {}, settings("reward"))
    assert paired["loss"].item() == pytest.approx(softplus(-1.5))
    assert scored["loss"].item() == pytest.approx(0.8 * softplus(-1) + 0.2 * softplus(1))


def test_orpo_stays_finite_on_a_certain_answer():
    policy = {GOOD: torch.zeros(2, requires_grad=True), BAD: POLICY[BAD]}
    sums([Example(((GOOD,), (BAD,)))], policy, {}, settings("orpo"))["loss"].backward()
    assert policy[GOOD].grad.isfinite().all()


def assert_equals_trl(model, tokenizer, rows, ours, trainer_class, config, tmp_path, **options):
    bare, engine = copy.deepcopy(model), Engine(model, ours)
    trainer = trainer_class(
        bare,
        args=config(
            str(tmp_path),
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            report_to="none",
            **options,
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=copy.deepcopy(engine.adapted.peft_config["default"]),
    )
    give_both_one_random_adapter(engine, trainer.model, spread=0.05)
    expected = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    found = engine.run(tokenised(rows, tokenizer, ours.loss), 1)
    assert found["loss"] == pytest.approx(expected.item(), rel=1e-4, abs=1e-4)
    assert_same_gradients(engine, trainer.model)
    return found, trainer


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("robust", {"loss_type": "robust", "label_smoothing": 0.1}),
        ("ipo", {"loss_type": "ipo"}),
        ("hinge", {"loss_type": "hinge"}),
        ("apo-zero", {"loss_type": "apo_zero"}),
        ("length-desensitised", {"ld_alpha": 0.5}),
    ],
)
def test_loss_and_gradients_equal_trls(loss, options, tmp_path):
    model = tiny_model("llama")
    assert_equals_trl(
        model, tiny_tokenizer(), CHATS, settings(loss), DPOTrainer, DPOConfig, tmp_path, **options
    )


@pytest.mark.parametrize("case", ["tiny chat", "tiny text", "real chat"])
def test_dpo_and_its_figures_equal_trls(case, tmp_path):
    if "real" in case:
        model, tokenizer = LocalModel(REAL_MODEL).load(), AutoTokenizer.from_pretrained(REAL_MODEL)
    else:
        model, tokenizer = (
            tiny_model("llama"),
            tiny_tokenizer() if "chat" in case else tiny_tokenizer(None, True),
        )
    rows = CHATS if "chat" in case else PAIRS
    found, trainer = assert_equals_trl(model, tokenizer, rows, settings(), DPOTrainer, DPOConfig, tmp_path)
    theirs = [trainer._metrics["train"][f"rewards/{name}"][-1] for name in ("margins", "accuracies")]
    assert abs(found["margin"]) > 1e-3
    assert [found["margin"], found["accuracy"]] == pytest.approx(theirs, abs=1e-4)


def test_the_sft_term_equals_trls_at_one_pair(tmp_path):
    ours, options = settings(sft_weight=0.5), {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}
    assert_equals_trl(
        tiny_model("llama"), tiny_tokenizer(), CHATS[3:4], ours, DPOTrainer, DPOConfig, tmp_path, **options
    )


def test_simpo_equals_trls(tmp_path):
    options = {
        "loss_type": "simpo",
        "cpo_alpha": 0,
        "beta": 2,
        "simpo_gamma": 0.5,
        "remove_unused_columns": False,
    }
    tokenizer = tiny_tokenizer(None, True)
    assert_equals_trl(
        tiny_model("llama"), tokenizer, PAIRS, settings("simpo"), CPOTrainer, CPOConfig, tmp_path, **options
    )


def test_sft_equals_trls(tmp_path):
    rows = [{"prompt": row["prompt"], "completion": row["rejected"]} for row in CHATS]
    assert_equals_trl(
        tiny_model("llama"), tiny_tokenizer(), rows, settings("sft"), SFTTrainer, SFTConfig, tmp_path
    )


def test_a_reward_model_equals_trls(tmp_path):
    config = tiny_model("llama").config
    config.update({"num_labels": 1, "pad_token_id": 1})
    model = LlamaForSequenceClassification(config).requires_grad_(False).eval()
    assert_equals_trl(
        model, tiny_tokenizer(), CHATS, settings("reward"), RewardTrainer, RewardConfig, tmp_path
    )
