"""Other tools take the datasets as they are."""

import math
import re

import datasets
import pytest
import trl
from helpers import read, run
from tiny import TEMPLATE, tiny_model, tiny_tokenizer
from transformers import AutoModelForSequenceClassification

import druthers
from druthers.datasets.shapes import SHAPES
from druthers.readers.preferences import read_groups
from druthers.readers.source import Rows

TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
PLAIN = [run(text, score, f"Question {n}?") for n in range(10) for text, score in (("Yes.", 9), ("No!", 2))]
PLAIN.append(
    {"task": "T", "output_r1": "draft", "output_r2": "better", "wiggum_r1_score": 5, "final_score": 9}
)
TOOL_TEMPLATE = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}" + TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
)


def said(role, content):
    return {"role": role, "content": content}


def calling(**arguments):
    call = {"id": "c", "type": "function", "function": {"name": "find", "arguments": arguments}}
    return said("assistant", "") | {"tool_calls": [call]}


HISTORY = [said("system", "S"), said("user", "Hi"), said("assistant", "Hello"), said("user", "Where?")]
STEPS = [calling(page=2), said("tool", "here") | {"tool_call_id": "c"}]
RICH = PLAIN + [
    {"messages": [*HISTORY, *turns], "tools": [TOOL], "score": score}
    for turns, score in (
        ([calling(page="one", exact=True)], 9),
        ([said("assistant", "Anywhere.")], 2),
        ([*STEPS, said("assistant", "Here.")], 9),
        ([*STEPS, said("assistant", "There.")], 2),
    )
]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def without_nulls(row):
    return {name: value for name, value in row.items() if value is not None}


@pytest.mark.parametrize("parquet", [False, True])
@pytest.mark.parametrize(
    ("format", "rows"), [(name, PLAIN) for name in SHAPES] + [(name, RICH) for name in list(SHAPES)[1:]]
)
def test_load_dataset_gives_back_every_row(format, rows, parquet, tmp_path, out):
    druthers.build(rows, out=tmp_path / "plain", format=format, validation=0.3)
    druthers.build(rows, out=out, format=format, parquet=parquet, validation=0.3)
    for name in ("sft", "dpo", "kto", "reward", "trajectory"):
        written = {
            "train": read(tmp_path / f"plain/{name}.jsonl"),
            "validation": read(tmp_path / f"plain/validation/{name}.jsonl"),
        }
        loaded = datasets.load_dataset(str(out), name)
        assert {split: list(map(without_nulls, table)) for split, table in loaded.items()} == {
            split: found for split, found in written.items() if found
        }
    suffix = "parquet" if parquet else "jsonl"
    alone = datasets.load_dataset(suffix.removesuffix("l"), data_files=str(out / f"dpo.{suffix}"))["train"]
    assert list(alone) == read(tmp_path / "plain/dpo.jsonl")


@pytest.mark.parametrize("parquet", [False, True])
@pytest.mark.parametrize("format", ["openai", "llama-factory"])
def test_every_format_reads_back_as_the_same_pairs(format, parquet, tmp_path, out):
    druthers.build(RICH, out=tmp_path / "trl", format="trl", validation=0)
    druthers.build(RICH, out=out, format=format, parquet=parquet, validation=0)
    ours, theirs = (repr(read_groups(Rows(folder.glob("dpo.*")))) for folder in (tmp_path / "trl", out))
    if format == "openai":  # it has no field for the score gap
        ours = re.sub(r"score_delta=[\d.]+", "score_delta=None", ours)
    assert re.sub(r"(call|answer)_\d_0", "c", theirs) == ours  # ShareGPT has no ids


def test_the_rows_that_each_trainer_documents(out):
    def written(format, name):
        druthers.build(RICH[-2:], out=out, format=format)
        return read(out / f"{name}.jsonl")

    call = {"id": "c", "type": "function", "function": {"name": "find", "arguments": '{"page":2}'}}
    steps, answer = [STEPS[0] | {"tool_calls": [call]}, STEPS[1]], said("assistant", "Here.")
    unscored = [*HISTORY[:2], HISTORY[2] | {"weight": 0}, HISTORY[3]]
    assert written("openai", "sft") == [{"messages": [*unscored, *steps, answer], "tools": [TOOL]}]
    assert written("openai", "dpo") == [
        {
            "input": {"messages": HISTORY + steps, "tools": [TOOL]},
            "preferred_output": [answer],
            "non_preferred_output": [said("assistant", "There.")],
        }
    ]
    assert written("axolotl", "dpo") == []  # its reader would drop the call
    (row,) = written("llama-factory", "dpo")
    assert [turn["from"] for turn in row["conversations"]] == [
        "human",
        "gpt",
        "human",
        "function_call",
        "observation",
    ]
    assert (row["system"], row["chosen"]) == ("S", {"from": "gpt", "value": "Here."})
    assert '"ranking": true' in (out / "dataset_info.json").read_text()


def test_turns_are_made_to_alternate_for_llama_factory(out):
    turns = [
        said("assistant", "Welcome."),
        said("user", "One."),
        said("user", "Two."),
        said("assistant", "Yes."),
    ]
    druthers.build([{"messages": turns, "score": 9}], out=out, format="llama-factory")
    found = [tuple(turn.values()) for turn in read(out / "sft.jsonl")[0]["conversations"]]
    assert found == [("human", ""), ("gpt", "Welcome."), ("human", "One.\n\nTwo."), ("gpt", "Yes.")]


@pytest.mark.parametrize(("rows", "parquet"), [(PLAIN, False), (RICH, False), (RICH, True)])
@pytest.mark.parametrize(
    ("trainer", "name"), [("SFT", "sft"), ("DPO", "dpo"), ("KTO", "kto"), ("Reward", "dpo")]
)
def test_trl_takes_a_step(trainer, name, rows, parquet, tiny_folder, tmp_path, out):
    druthers.build(rows, out=out, format="trl" if rows is RICH else None, parquet=parquet, validation=0)
    data, model = datasets.load_dataset(str(out), name)["train"], tiny_folder
    if trainer == "Reward":
        model = AutoModelForSequenceClassification.from_pretrained(tiny_folder, num_labels=1)
    settings = getattr(trl, f"{trainer}Config")(
        tmp_path / "trl",
        max_steps=1,
        per_device_train_batch_size=len(data),
        use_cpu=True,
        bf16=False,
        save_strategy="no",
    )
    stepping = getattr(trl, f"{trainer}Trainer")(
        model, args=settings, train_dataset=data, processing_class=tiny_tokenizer(TOOL_TEMPLATE)
    )
    assert len(stepping.train_dataset) == len(data)
    assert 0 < stepping.train().training_loss < math.inf


def test_train_takes_tool_calls_only_where_the_template_shows_them(tiny_folder, tmp_path, out):
    druthers.build(RICH[-4:], out=out, parquet=True)
    with pytest.raises(druthers.InputError, match=r"its chat template leaves out .*--chat-template"):
        druthers.train(out, model=tiny_folder, out=tmp_path / "adapter")
    tiny_model("llama").save_pretrained(tmp_path / "model")
    tiny_tokenizer(TOOL_TEMPLATE).save_pretrained(tmp_path / "model")
    assert druthers.train(out, model=tmp_path / "model", out=tmp_path / "adapter").pairs == 4
