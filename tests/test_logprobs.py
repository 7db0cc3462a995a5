"""Teacher forcing, on local models and on a stand-in for each service."""

import json

import pytest
import torch
from completion_server import CompletionServer
from helpers import PAIRS, REAL_MODEL, read
from peft import PeftModel
from tiny import tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import druthers
from druthers.models.chat import ChatFormat
from druthers.models.served import key_variable

TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
ROWS = [
    *({"prompt": row["prompt"], "response": row["rejected"]} for row in PAIRS),
    {"prompt": TURNS, "response": "Hello é😀 你好"},
    {"prompt": "Say nothing.", "response": ""},
    {"prompt": "Count.", "response": "1, 2", "finish_reason": "length"},
]


def plainly(model, tokenizer, row):
    """One forward pass over the prompt's tokens, the response's, and the end of the turn."""
    turns = [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(row["response"]) + [tokenizer.eos_token_id] * ("finish_reason" not in row)
    with torch.no_grad():
        table = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    return table[range(len(answer)), answer].sum().item()


def expected(folder, rows=ROWS, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    return pytest.approx(
        [plainly(model, AutoTokenizer.from_pretrained(folder), row) for row in rows], abs=1e-3
    )


def values(path):
    return [row["base_policy_logprob"] for row in read(path)]


@pytest.fixture
def serve(tiny_folder):
    servers = []
    yield lambda flavour="vllm": servers.append(CompletionServer(tiny_folder, flavour)) or servers[-1]
    for server in servers:
        server.shutdown()
        server.server_close()


def test_the_real_model_gives_the_known_value_and_a_plain_forward_pass_agrees(out):
    rows = [
        {"prompt": "What is 2+2?", "response": "The answer is 4."},
        {"prompt": "Hi", "response": "\n\nHi"},
    ]
    druthers.logprobs(rows, model=REAL_MODEL, out=out)
    assert values(out)[0] == pytest.approx(-8.051, abs=5e-4)
    assert values(out) == expected(REAL_MODEL, rows)


def test_a_base_and_an_adapter_fill_their_fields_and_evaluate_reads_them(tiny_folder, tmp_path):
    adapter, first, second = tmp_path / "adapter", tmp_path / "first.jsonl", tmp_path / "second.jsonl"
    druthers.train(PAIRS, model=tiny_folder, out=adapter, learning_rate=0.01, max_steps=3)
    rows = [row | {"judge_score": 0.5, "metadata": {"target_policy_logprobs": {"old": -1.0}}} for row in ROWS]
    druthers.logprobs(rows, model=tiny_folder, out=first)
    result = druthers.logprobs(first, model=tiny_folder, adapter=adapter, policy="tuned", out=second)
    tuned = [row["target_policy_logprobs"]["tuned"] for row in read(second)]
    assert values(second) == expected(tiny_folder) != tuned == expected(tiny_folder, adapter=adapter)
    assert (result.field, result.missing) == ("target_policy_logprobs.tuned", [])
    assert list(druthers.evaluate(logged=second).policies) == ["base", "old", "tuned"]


def test_a_token_that_would_span_the_boundary_is_split_as_generation_splits_it():
    tokenizer = tiny_tokenizer(template=None)
    ((ids, start, _),) = ChatFormat(tokenizer).tokenize_generated("2+2 is ", "4", finished=True)
    assert tokenizer.tokenize("2+2 is 4")[-1] == "Ġ4"
    assert [tokenizer.decode(part) for part in (ids[:start], ids[start:])] == ["2+2 is ", "4</s>"]


def test_an_answer_that_ends_the_prompts_last_token_has_a_negative_value(tmp_path, out):
    tiny_model("llama").save_pretrained(tmp_path / "m")
    tiny_tokenizer(template=None).save_pretrained(tmp_path / "m")
    druthers.logprobs(
        [{"prompt": "2+2 is ", "response": "4", "finish_reason": "length"}], model=tmp_path / "m", out=out
    )
    assert values(out)[0] < -1


def test_remote_scoring_of_an_adapter_on_the_head_warns(serve, tmp_path, out, capsys):
    server = serve()
    server.models = [{"id": server.name.partition("@")[0], "parent": "base", "root": str(tmp_path)}]
    for targets, warns in ((["q_proj"], False), (["q_proj", "lm_head"], True)):
        (tmp_path / "adapter_config.json").write_text(json.dumps({"target_modules": targets}))
        druthers.logprobs(ROWS[:1], model=server.name, out=out)
        assert ("lm_head" in capsys.readouterr().err) == warns


def test_only_the_first_of_several_closing_tokens_is_scored():
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }} <s>\n{% endfor %}"
    tokenizer = tiny_tokenizer(template + "{{ 'assistant:' if add_generation_prompt else '</s>' }}")
    ((ids, start, _),) = ChatFormat(tokenizer).tokenize_generated("Q", "A", finished=True)
    assert tokenizer.decode(ids[start:]) == "A <s>"


def test_a_row_past_the_models_window_has_no_value_and_no_earlier_one(tiny_folder, out):
    long = {"prompt": "Q", "response": "x" * 600, "metadata": {"base_policy_logprob": -1}}
    (missing,) = druthers.logprobs([ROWS[0], long], model=tiny_folder, out=out).missing
    assert (missing.line, "pass the model's 512" in missing.detail) == (2, True)
    assert read(out)[1] == long | {"metadata": {}, "base_policy_logprob": None}


@pytest.mark.parametrize(
    "flavour", ["fireworks", "fireworks, as a list", "vllm", "sglang", "together", "adds an opening token"]
)
def test_each_service_gives_the_local_values(serve, tiny_folder, out, flavour):
    assert druthers.logprobs(ROWS, model=serve(flavour).name, out=out).missing == []
    assert values(out) == expected(tiny_folder)


@pytest.mark.parametrize(
    ("flavour", "message"),
    [
        ("llama-server", "ignores `echo`"),
        ("ollama", "ignores `echo`"),
        ("transformers serve", "holds no log-probabilities"),
        ("shifted", "shifted by one token"),
        ("other tokens", "not those sent, as when --tokenizer is wrong"),
    ],
)
def test_a_server_that_cannot_score_is_refused_before_it_sees_a_row(serve, out, flavour, message):
    server, texts = serve(flavour), []
    server.interfere = texts.append
    with pytest.raises(druthers.InputError, match=message):
        druthers.logprobs(ROWS, model=server.name, out=out)
    assert all("Count to nine" in text for text in texts)
    assert list(out.parent.iterdir()) == []


def test_a_rate_limit_is_waited_out_and_a_failed_row_is_missing_until_a_rerun(serve, tiny_folder, out):
    server, limits = serve(), [(429, {}, {"retry-after-ms": "10"})] * 3

    def interfere(text):
        if "Oslo" in text:
            return 400, {"error": {"message": "too long"}}, {}
        return limits.pop() if "Seven" in text and limits else None

    server.interfere, rows = interfere, [*ROWS, {"prompt": "Q", "response": "underflow"}]
    result = druthers.logprobs(rows, model=server.name, out=out)
    assert [(row.line, row.detail[:35]) for row in result.missing] == [
        (4, "the server answered 400 (too long)"),
        (9, "a token's log-probability is missin"),
    ]
    assert [value is None for value in values(out)] == [line in (4, 9) for line in range(1, 10)]
    server.interfere, server.requests = lambda text: None, []
    assert druthers.logprobs(ROWS, model=server.name, out=out).cached == 7
    assert len(server.requests) == 2 + 1  # the trial, and the row that failed
    assert values(out) == expected(tiny_folder)


def test_a_run_that_loses_its_credit_stops_and_resumes_without_paying_twice(serve, out):
    server, quota = serve(), (429, {"error": {"code": "insufficient_quota"}}, {"retry-after-ms": "1"})
    server.interfere = lambda text: quota if len(server.requests) > 5 else None
    with pytest.raises(druthers.InputError, match="Add credit"):
        druthers.logprobs(ROWS, model=server.name, out=out, concurrency=1)
    assert not out.exists()
    server.interfere = lambda text: None
    assert druthers.logprobs(ROWS, model=server.name, out=out).cached >= 3


def test_another_model_under_the_same_name_does_not_get_the_cached_values(serve, out):
    server = serve()
    druthers.logprobs(ROWS, model=server.name, out=out)
    before = values(out)
    server.model.model.norm.weight.data *= 2
    assert druthers.logprobs(ROWS, model=server.name, out=out).cached == 0
    assert values(out) != pytest.approx(before)


def test_a_key_goes_only_to_its_own_service_and_into_no_message(serve, out, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "FIREWORKS_API_KEY", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "not-for-you")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: not-for-you")
    monkeypatch.setenv("DRUTHERS_API_KEY", "own-key")
    server = serve()
    server.interfere = lambda text: (401, {"error": {"message": "own-key is wrong"}}, {})
    with pytest.raises(druthers.InputError, match=r"401 \(\[key\] is wrong\).*DRUTHERS_API_KEY"):
        druthers.logprobs(ROWS, model=server.name, out=out)
    (headers,) = server.requests
    assert (headers["Authorization"], "not-for-you" in str(headers)) == ("Bearer own-key", False)
    urls = (
        "https://api.fireworks.ai/v1",
        "http://api.fireworks.ai/v1",
        "https://api.fireworks.ai.example/v1",
    )
    assert list(map(key_variable, urls)) == ["FIREWORKS_API_KEY", "DRUTHERS_API_KEY", "DRUTHERS_API_KEY"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no rows"),
        ([{"prompt": "Q"}], {}, "line 1: no field `response`"),
        ([{"response": "A"}], {}, "line 1: no field `prompt`"),
        (ROWS, {"tokenizer": "t"}, "--tokenizer: .*only with a served model"),
        (ROWS, {"model": "m@http://127.0.0.1:1/v1", "adapter": "a"}, "--adapter: .*only with a local model"),
        (ROWS, {"model": "http://127.0.0.1:1/v1"}, "--model: .*MODEL@URL"),
        (ROWS, {"model": "m@http://me:secret@127.0.0.1:1/v1"}, "^--model: this is not"),
    ],
)
def test_bad_input_is_refused_before_any_model_is_looked_for(rows, options, message, out):
    with pytest.raises(druthers.InputError, match=message):
        druthers.logprobs(rows, out=out, **{"model": "no-such-model"} | options)


def test_a_failed_calls_null_response_gets_no_value(tiny_folder, tmp_path):
    rows = [{"prompt": "Q", "response": "A"}, {"prompt": "Q", "response": None}]
    result = druthers.logprobs(rows, model=tiny_folder, out=tmp_path / "scored.jsonl")
    assert [row.line for row in result.missing] == [2]
