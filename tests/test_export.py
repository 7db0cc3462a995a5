"""`export`, short of a server. `test_real_servers.py` serves its GGUF."""

import pytest
import torch
from helpers import PAIRS
from peft import AutoPeftModelForCausalLM
from tiny import TEMPLATE, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer
from twins import plain_logprobs

import druthers
from druthers.models.chat import ChatFormat, Tokens
from druthers.training.ollama import modelfile

SEQUENCE = Tokens(tuple(range(5, 40)), 10)


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("adapter")
    return druthers.train(PAIRS, model=tiny_folder, out=out, epochs=3, learning_rate=0.01, lora_rank=20).out


@pytest.mark.parametrize(
    ("format", "loader"), [("merged", AutoModelForCausalLM), ("vllm", AutoPeftModelForCausalLM)]
)
def test_an_export_is_the_tuned_model_with_its_chat_template(adapter, out, format, loader):
    result = druthers.export(adapter, out=out, format=format)
    tuned, exported = (
        plain_logprobs(m, SEQUENCE)
        for m in (AutoPeftModelForCausalLM.from_pretrained(adapter), loader.from_pretrained(out))
    )
    torch.testing.assert_close(exported, tuned, atol=1e-4, rtol=0)
    assert (exported - plain_logprobs(tiny_model("llama"), SEQUENCE)).abs().mean() > 0.1
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    assert not {"metrics.jsonl", "training.json", ".reference"} & set(result.files)
    assert ("--max-lora-rank 32" in result.commands[0]) == (format == "vllm")


def test_an_exported_template_thinks_only_when_asked_to_as_in_training(adapter, tmp_path, out):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    tiny_tokenizer(TEMPLATE + "{{ 'quiet' if enable_thinking is false }}").save_pretrained(tmp_path / "model")
    druthers.export(adapter, model=tmp_path / "model", out=out)
    render, turns = AutoTokenizer.from_pretrained(out).apply_chat_template, [{"role": "user", "content": "Q"}]
    assert render(turns, tokenize=False).endswith("quiet")
    assert not render(turns, tokenize=False, enable_thinking=True).endswith("quiet")


def test_the_modelfile_quotes_the_templates_text_and_leaves_the_opening_token_to_ollama():
    text = modelfile(ChatFormat(tiny_tokenizer('<s>{{ \'"""{{\' }}' + TEMPLATE, adds_bos=True)), "model.gguf")
    assert text.count('"""') == 2
    assert r'{{ else }}{{ "\x22\x22\x22{{<s>user\n" }}{{ end }}' in text
    assert text.endswith('PARAMETER stop "</s>"\n')


def test_bad_exports_are_refused_and_replace_nothing(adapter, tiny_folder, tmp_path, out, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    tiny_model("qwen3", intermediate_size=16, num_key_value_heads=1).save_pretrained(
        other := tmp_path / "other"
    )
    tiny_tokenizer().save_pretrained(other)
    for options, message in (
        ({"out": adapter}, "not empty"),
        ({"format": "onnx"}, "--format"),
        ({"format": "gguf"}, "converter is not on PATH"),
        ({"model": other}, "does not fit"),
        ({"model": other, "format": "vllm"}, "does not fit"),
        ({"adapter": tiny_folder}, "no adapter_config.json"),
    ):
        with pytest.raises(druthers.InputError, match=message):
            druthers.export(**{"adapter": adapter, "out": out} | options)
    assert not out.exists()
