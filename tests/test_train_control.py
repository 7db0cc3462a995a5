"""What is trained on, and how a run is steered and watched."""

import json
import math
import subprocess
import sys
import time

import pytest
import torch
from helpers import PAIRS, as_chat, pair, read, run
from peft import AutoPeftModelForSequenceClassification
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from twins import settings, tokenised

import druthers
from druthers.training.batches import plan_steps
from druthers.training.engine import Engine
from druthers.training.lora import attach_lora

CONTRARY = [pair(row["prompt"] + " ", row["rejected"], row["chosen"]) for row in PAIRS]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


TURNS = [turn("assistant", "Draft"), turn("user", "Better"), turn("assistant", "Final")]


@pytest.mark.parametrize(
    ("row", "learned"),
    [
        ({"prompt": "Q", "completion": "A"}, ["A"]),
        ({"task": "Q", "turns": TURNS}, ["Draft", "Final"]),
        ({"messages": [turn("system", "S"), turn("user", "Q"), *TURNS]}, ["Draft", "Final"]),
        ({"messages": [turn("user", "Q"), turn("assistant", "Draft", weight=0), *TURNS[1:]]}, ["Final"]),
        ({"prompt": [turn("user", "Q"), *TURNS[:2]], "completion": TURNS[2:]}, ["Final"]),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ["A"]),
    ],
)
def test_sft_learns_the_assistants_turns_alone(row, learned):
    tokenizer = tiny_tokenizer()
    ((example,),) = tokenised([row], tokenizer, "sft")
    ((sequence,),) = example.sides
    assert tokenizer.decode(sequence.select_targets(sequence.ids)) == "".join(
        f"{text}</s>\n" for text in learned
    )


@pytest.mark.parametrize("format", ["standard", "conversational", "openai", "llama-factory", "axolotl"])
def test_every_dataset_that_build_writes_can_be_trained_on(tiny_folder, tmp_path, format):
    rounds = {
        "wiggum_rounds": 2,
        "wiggum_r1_score": 5,
        "final_score": 9,
        "output_r1": "So-so",
        "output_r2": "Good",
    }
    log = [
        {"task": f"Task {n}", "final": "PASS", "wiggum_scores": {"r1": {"depth": 5}}, **rounds}
        for n in range(10)
    ]
    built = druthers.build(log, out=tmp_path / "data", format=format, validation=0.2).rows
    for data, loss in (("sft", "sft"), ("trajectory", "sft"), ("dpo", "reward"), ("reward", "reward")):
        result = druthers.train(
            tmp_path / f"data/{data}.jsonl", model=tiny_folder, out=tmp_path / data, loss=loss
        )
        assert (
            (result.pairs, result.validation_pairs)
            == (built["train"][data], built["validation"][data])
            != (0, 0)
        )


def test_a_reward_model_learns_scores_and_loads_in_transformers_also_when_merged(tiny_folder, tmp_path):
    rows = [run(text, score, f"Q{n}") for n in range(4) for text, score in (("Yes, gladly.", 9), ("No.", 2))]
    result = druthers.train(
        rows, model=tiny_folder, out=tmp_path / "a", loss="reward", epochs=80, learning_rate=0.01
    )
    merged = druthers.export(result.out, out=tmp_path / "merged").out
    for model in (
        AutoPeftModelForSequenceClassification.from_pretrained(result.out, num_labels=1),
        AutoModelForSequenceClassification.from_pretrained(merged),
    ):
        chats = [[turn("user", "Q1"), turn("assistant", text)] for text in ("Yes, gladly.", "No.")]
        ids = (tiny_tokenizer().apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in chats)
        assert [model(each).logits.sigmoid().item() for each in ids] == pytest.approx([0.9, 0.2], abs=0.03)
    with pytest.raises(druthers.InputError, match="adapter of a reward model"):
        druthers.train(PAIRS, model=tiny_folder, out=tmp_path / "b", adapter=result.out)
    more = druthers.train(rows, model=tiny_folder, out=tmp_path / "c", loss="reward", adapter=result.out)
    assert more.first_loss == pytest.approx(result.final_loss, abs=0.01)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "constant", "warmup": 0.5}, [1 / 3, 2 / 3, 1, 1]),
        ({"schedule": "cosine", "warmup": 1}, [0.5, 1, 0.75, 0.25]),
    ],
)
def test_schedules(tiny_folder, out, options, shares):
    result = druthers.train(PAIRS, model=tiny_folder, out=out, epochs=4, learning_rate=1e-3, **options)
    assert [m.learning_rate / 1e-3 for m in result.history] == pytest.approx(shares)


def test_early_stopping_keeps_the_best_adapter(tiny_folder, tmp_path):
    def train(name, **options):
        common = {"validation": CONTRARY, "schedule": "constant", "learning_rate": 0.01, "validate_every": 2}
        result = druthers.train(PAIRS, model=tiny_folder, out=tmp_path / name, **common, **options)
        return result, load_file(tmp_path / name / "adapter_model.safetensors")

    (stopped, kept), (_, at_best) = train("stopped", epochs=30, patience=2), train("short", epochs=2)
    assert (stopped.steps, stopped.kept_step) == (6, 2)
    torch.testing.assert_close(kept, at_best, rtol=0, atol=0)


def test_a_curriculum_goes_from_wide_gaps_to_narrow_ones_in_the_first_epoch():
    rows = [pair(f"Q{gap}", "a", "b") | {"score_delta": gap} for gap in range(9)]
    steps = plan_steps(tokenised(rows, tiny_tokenizer()), settings(curriculum=True, batch_size=1, epochs=2))
    gaps = [example.score for ((example,),) in steps]
    assert gaps[:9] == sorted(gaps[9:], reverse=True) != gaps[9:]


def test_a_process_killed_outright_resumes_to_the_same_adapter(tiny_folder, jsonl, tmp_path):
    data, options = jsonl(PAIRS), {"epochs": 100, "batch_size": 2, "lora_dropout": 0.1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [
        sys.executable,
        "-m",
        "druthers",
        "train",
        data,
        "--model",
        tiny_folder,
        "--out",
        tmp_path / "a",
        *flags,
    ]
    with subprocess.Popen(command) as process:
        while not any(
            file.read_text().count("\n") > 150 for file in tmp_path.glob("a/checkpoint-*/metrics.jsonl")
        ):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    resumed = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
    whole = druthers.train(data, model=tiny_folder, out=tmp_path / "b", **options)
    assert [m["loss"] for m in resumed["history"]] == [m.loss for m in whole.history]
    assert len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in "ab"}) == 1


def test_metrics_reach_the_file_the_report_and_tensorboard(tiny_folder, out, page):
    druthers.train(PAIRS, model=tiny_folder, out=out, epochs=3, validation=CONTRARY, track="tensorboard")
    steps = [row for row in read(out / "metrics.jsonl") if row["split"] == "train"]
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert len(steps[0]) == 12
    for name in steps[0].keys() - {"split", "step"}:
        assert [e.value for e in events.Scalars(f"train/{name}")] == pytest.approx(
            [row[name] for row in steps], rel=1e-6, abs=1e-9
        )
    page.goto((out / "report.html").as_uri())
    assert [chart.bounding_box()["height"] > 100 for chart in page.locator("svg").all()] == [True] * 8


def test_metrics_reach_an_offline_wandb_run(tiny_folder, out, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    result = druthers.train(PAIRS, model=tiny_folder, out=out, epochs=2, track="wandb")
    (record,) = out.glob("wandb/offline-*/*.wandb")
    assert b"train/gradient_norm" in record.read_bytes()
    assert str(result.final_loss).encode() in record.read_bytes()


def test_running_out_of_memory_names_the_settings_to_change(tiny_folder, out, monkeypatch):
    monkeypatch.setattr(Engine, "run", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(
        druthers.InputError, match=r"out of memory.*--checkpointing, a --token-budget under 4096"
    ):
        druthers.train(PAIRS, model=tiny_folder, out=out)


def test_the_default_adapter_on_a_model_of_llama_1bs_shape():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    config = AutoConfig.for_model(
        "llama", **sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True
    )
    with torch.device("meta"):
        adapted = attach_lora(AutoModelForCausalLM.from_config(config), settings(lora_rank=8))
    trainable, total = adapted.get_nb_trainable_parameters()
    assert (trainable, f"{trainable / total:.2%}") == (1_703_936, "0.14%")


def test_all_the_memory_savers_together_still_learn(tiny_folder, out):
    savers = {"bits": 8, "checkpointing": True, "precision": "bf16", "batch_size": 1, "accumulation": 8}
    result = druthers.train(
        map(as_chat, PAIRS),
        model=tiny_folder,
        out=out,
        max_steps=12,
        learning_rate=0.01,
        lora_dropout=0.15,
        **savers,
    )
    assert (result.first_loss, result.final_loss < 0.3) == (pytest.approx(math.log(2)), True)
