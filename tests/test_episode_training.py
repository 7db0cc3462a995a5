"""Loss masks on episodes, and KTO."""

import math
from collections import Counter

import pytest
import torch
import trl
from agent_logs import EPISODE_OPTIONS, EPISODES, TOOL_TEMPLATE, make_message
from datasets import Dataset
from helpers import REAL_MODEL, read
from hypothesis import given
from hypothesis import strategies as st
from tiny import read_trl_template, tiny_model, tiny_tokenizer
from transformers import AutoTokenizer
from twins import assert_same_gradients, engine_and_twin, settings, tokenised

import druthers
from druthers.models import cpu_attention
from druthers.models.chat import ChatFormat
from druthers.records import Message
from druthers.training import kto
from druthers.training.batches import plan_steps
from druthers.training.data import read_data
from druthers.training.examples import Tokeniser, get_prompt_ids

WEIGHTS = {"desirable_weight": 1.5, "undesirable_weight": 0.5}
TEMPLATES = {"append-only": TOOL_TEMPLATE, "rewriting": read_trl_template("qwen3")}


def make_kto_rows(count, prompt_count=None):
    return [
        {
            "prompt": [make_message("user", f"Question {index % (prompt_count or count)}?")],
            "completion": [make_message("assistant", "word " * (index + 1))],
            "label": index < 2 * count // 3,
        }
        for index in range(count)
    ]


def compute_turn_logprobs(model, tokenizer, prompt, messages):
    """One unpadded row for each assistant turn, straight from the tokenizer's own template."""
    logprobs = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            context, options = prompt + messages[:index], {"enable_thinking": False}
            start = len(
                tokenizer.apply_chat_template(context, add_generation_prompt=True, **options)["input_ids"]
            )
            ids = torch.tensor(tokenizer.apply_chat_template([*context, message], **options)["input_ids"])
            all_logprobs = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
            logprobs.append(all_logprobs.gather(1, ids[1:, None])[start - 1 :, 0])
    return torch.cat(logprobs)


def compute_plain_loss(loss, model, tokenizer, rows):
    def compute_log_ratio(prompt, messages):
        with torch.no_grad(), model.disable_adapter():
            reference = compute_turn_logprobs(model, tokenizer, prompt, messages).sum()
        return compute_turn_logprobs(model, tokenizer, prompt, messages).sum() - reference

    if loss == "sft":
        return -torch.cat(
            [compute_turn_logprobs(model, tokenizer, r["prompt"], r["completion"]) for r in rows]
        ).mean()
    if loss == "dpo":
        gaps = [
            compute_log_ratio(r["prompt"], r["chosen"]) - compute_log_ratio(r["prompt"], r["rejected"])
            for r in rows
        ]
        return -torch.nn.functional.logsigmoid(0.1 * torch.stack(gaps)).mean()
    mismatched = [compute_log_ratio(row["prompt"], rows[n - 1]["completion"]) for n, row in enumerate(rows)]
    point = torch.stack(mismatched).mean().detach().clamp(min=0)
    values = [0.1 * (compute_log_ratio(row["prompt"], row["completion"]) - point) for row in rows]
    losses = [
        1.5 * (-v).sigmoid() if row["label"] else 0.5 * v.sigmoid()
        for v, row in zip(values, rows, strict=True)
    ]
    return torch.stack(losses).mean()


@pytest.mark.parametrize("token_budget", [4096, 400])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("loss", ["sft", "dpo", "kto"])
def test_loss_and_gradients_equal_one_row_per_assistant_turn(loss, template, token_budget, out):
    druthers.build(EPISODES[:3], out=out, **EPISODE_OPTIONS)
    rows, tokenizer = read(out / f"{loss}.jsonl"), tiny_tokenizer(TEMPLATES[template])
    model = tiny_model("llama", max_position_embeddings=2048)
    engine, twin = engine_and_twin(model, 0.02, loss=loss, token_budget=token_budget)
    groups = Tokeniser(ChatFormat(tokenizer), 2048)(read_data(rows, loss).items, Counter())
    assert (len(groups[0][0].sides[0]) == 1) == (template == "append-only")
    if loss == "kto":
        engine.settings.terms.update(WEIGHTS)
        groups = kto.add_mismatches(groups, groups, 8, 2048)
    expected = compute_plain_loss(loss, twin, tokenizer, rows)
    expected.backward()
    assert engine.run(groups, 1)["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert_same_gradients(engine, twin)


def test_the_fused_attention_for_long_paths_gives_the_same_gradients(out, monkeypatch):
    monkeypatch.setattr(cpu_attention, "MIN_PATH_LENGTH", 1)
    test_loss_and_gradients_equal_one_row_per_assistant_turn("dpo", "append-only", 4096, out)


def test_logprobs_sums_the_assistant_turns_of_an_episode(tiny_folder, tmp_path):
    (template := tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    messages = EPISODES[0]["traj"]
    turns = [
        {"prompt": messages[:n], "response": [m]} for n, m in enumerate(messages) if m["role"] == "assistant"
    ]
    options = {"model": tiny_folder, "chat_template": template}
    druthers.logprobs(
        [{"messages": messages}], score_scope="episode", out=tmp_path / "whole.jsonl", **options
    )
    druthers.logprobs(turns, out=tmp_path / "turns.jsonl", **options)
    whole, parts = (
        [r["base_policy_logprob"] for r in read(tmp_path / f"{name}.jsonl")] for name in ("whole", "turns")
    )
    assert (len(parts), whole) == (4, pytest.approx([sum(parts)], abs=1e-3))


@pytest.fixture(scope="module")
def real_chat():
    return ChatFormat(AutoTokenizer.from_pretrained(REAL_MODEL))


@given(st.lists(st.text("ab 4\n.é", max_size=6), min_size=3, max_size=7))
def test_an_episodes_targets_are_those_of_its_turns_encoded_alone(real_chat, texts):
    messages = tuple(Message(("assistant", "user")[index % 2], text) for index, text in enumerate(texts))
    prompt = (Message("user", "Q"),)
    (sequences,) = real_chat.tokenize(prompt, [messages])
    turns = [real_chat.tokenize(prompt + messages[:n], [texts[n]])[0][0] for n in range(0, len(texts), 2)]
    assert [each.select_targets(each.ids) for each in sequences] == [
        [t for ids, start, _ in turns for t in ids[start:]]
    ]
    assert sequences[0].ids == turns[-1].ids


def test_a_template_that_moves_the_system_prompt_trains_on_no_user_turn():
    tokenizer = tiny_tokenizer(read_trl_template("mistral_nemo"))
    messages = [
        make_message(*turn)
        for turn in (("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "R"), ("assistant", "B"))
    ]
    ((example,),) = tokenised([{"messages": messages}], tokenizer, "sft")
    assert [tokenizer.decode(each.select_targets(each.ids)) for each in example.sides[0]] == [
        "A</s>",
        "B</s>",
    ]
    assert all("S\n" in tokenizer.decode(each.ids) for each in example.sides[0])


@pytest.mark.parametrize("is_point_positive", [True, False])
def test_kto_loss_and_gradients_equal_trls(is_point_positive, tmp_path):
    """An odd batch, with class weights, and the reference under PEFT. Only a positive z shows errors in z."""
    tokenizer, rows = tiny_tokenizer(), make_kto_rows(5)
    engine, twin = engine_and_twin(tiny_model("llama"), 0.02, loss="kto")
    engine.settings.terms.update(WEIGHTS)
    config = trl.KTOConfig(
        tmp_path,
        per_device_train_batch_size=5,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        **WEIGHTS,
    )
    dataset = Dataset.from_list([row | {"index": index} for index, row in enumerate(rows)])
    trainer = trl.KTOTrainer(twin, args=config, train_dataset=dataset, processing_class=tokenizer)
    if "ref" in twin.peft_config:  # TRL takes a copy of the adapter as the reference; ours is the base model
        for name, parameter in twin.named_parameters():
            if ".ref." in name:
                parameter.data.zero_()
    groups = tokenised([rows[index] for index in trainer.train_dataset["index"]], tokenizer, "kto")
    step = kto.add_mismatches(groups, groups, 5, 512)
    if (engine.run(step)["kl"] > 0) != is_point_positive:
        for model in (engine.adapted, twin):  # the opposite update has the opposite log-ratio, to first order
            for name, parameter in model.named_parameters():
                if "lora_B.default" in name:
                    parameter.data.neg_()
    expected = trainer.compute_loss(twin, trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    metrics = engine.run(step, 1)
    assert metrics["kl"] > 0.01 if is_point_positive else metrics["kl"] == 0
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(engine, twin)


def test_rows_sorted_by_label_give_mixed_batches():
    steps = plan_steps(tokenised(make_kto_rows(48), tiny_tokenizer(), "kto"), settings("kto", batch_size=12))
    assert [{example.score for group in step for example in group} for step in steps] == [{0, 1}] * 4


@given(st.integers(2, 9), st.integers(2, 9), st.integers(1, 4))
def test_no_mismatched_row_is_matched_or_leaves_its_batch(row_count, prompt_count, batch_size):
    """Odd batches, several rows to a prompt, batches of one prompt, and accumulation."""
    groups = tokenised(make_kto_rows(row_count, prompt_count), tiny_tokenizer(), "kto")
    examples = [example for group in kto.add_mismatches(groups, groups, batch_size, 512) for example in group]
    by_response = {e.sides[0][0].ids[e.sides[0][0].start :]: e for e in examples}
    for example in examples:
        ((ids, start, _),) = example.mismatched
        donor = by_response[ids[start:]]
        assert ids[:start] == get_prompt_ids(example.sides[0]) != get_prompt_ids(donor.sides[0])
        batch_prompts = {get_prompt_ids(e.sides[0]) for e in examples if e.batch_index == example.batch_index}
        assert donor.batch_index == example.batch_index or len(batch_prompts) == 1


def test_kto_balances_its_classes_and_records_its_reference_point(tiny_folder, out):
    result = druthers.train(
        make_kto_rows(6), model=tiny_folder, out=out, loss="kto", epochs=6, learning_rate=3e-3
    )
    (record,) = read(out / "training.json")
    assert record["terms"] == {"beta": 0.1, "desirable_weight": 6 / 8, "undesirable_weight": 6 / 4}
    assert (result.first_loss, result.history[0].kl) == (pytest.approx(0.5), 0)
    assert result.final_loss < 0.48
    assert all(0 <= metrics.kl < math.inf for metrics in result.history)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (make_kto_rows(6)[:4], {"loss": "kto"}, "every usable row is desirable.*--loss sft"),
        ([{"prompt": "Q", "completion": "A"}], {"loss": "kto"}, "line 1: `label` is None"),
        ([{"prompt": "Q", "completion": "A", "label": 0}], {"loss": "sft"}, "may mark an undesirable"),
        (make_kto_rows(6), {"loss": "sft", "desirable_weight": 2}, "--desirable-weight.*use kto"),
    ],
)
def test_unusable_labels_are_refused(rows, options, message, tiny_folder, out):
    with pytest.raises(druthers.InputError, match=message):
        druthers.train(rows, model=tiny_folder, out=out, **options)


def test_sft_leaves_out_undesirable_rows():
    data = read_data(make_kto_rows(6), "sft")
    assert (len(data.items), data.dropped) == (4, {"undesirable": 2})


@pytest.mark.parametrize("loss", ["sft", "dpo", "kto", "reward"])
def test_built_episodes_train_and_validate_with_a_template_that_the_adapter_keeps(
    loss, tiny_folder, tmp_path, out
):
    druthers.build(EPISODES, out=tmp_path / "data", validation=0.25, **EPISODE_OPTIONS)
    (template := tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    result = druthers.train(tmp_path / "data", model=tiny_folder, out=out, loss=loss, chat_template=template)
    expected_counts = (9, 3) if loss == "kto" else (6, 2)
    assert (result.pairs, result.validation_pairs, result.dropped) == (*expected_counts, {})
    druthers.export(out, out=tmp_path / "merged")
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == TOOL_TEMPLATE
