"""Tool calls out of local and served models, live tools, and the checkers of calls."""

import json
import re
import shutil

import pytest
from agent_logs import EXAMPLE, TOOL_TEMPLATE, TOOLS, make_call, make_message, make_turn
from chat_server import completion
from helpers import REAL_MODEL, read
from tiny import read_trl_template, tiny_tokenizer
from transformers import AutoConfig

import druthers
from druthers.models.chat import ChatFormat
from druthers.models.tool_parser import PROBE_PROMPT, PROBE_TOOL, ToolCallParser
from druthers.records import Message, ToolCall, as_json

TOOL_FILE = '''
from os.path import join


def find(key: int, row: dict, exact: bool = False) -> dict:
    """Look up a key.

    Args:
        key: Its number.
    """
    row["call_count"] = row.get("call_count", 0) + 1
    return {"owner": row["owner"], "calls": row["call_count"]}


async def undo():
    raise KeyError("nothing to undo")


def _private():
    pass
'''


@pytest.fixture
def tool_file(tmp_path):
    (path := tmp_path / "tools.py").write_text(TOOL_FILE)
    return path


def reply_with(*script):
    """A server that gives the n-th reply of `script` in an episode's n-th turn: a tool's name, or a text."""

    def answer(request):
        step = script[sum(message["role"] == "assistant" for message in request["messages"])]
        if step.endswith("."):
            return completion(step)
        call = make_call(step, "server_id", **{"key": 1} if step == "find" else {})
        return completion(None, "tool_calls", tool_calls=call["tool_calls"])

    return answer


@pytest.mark.parametrize(
    ("name", "model_type", "call_count"),
    [
        *((name, "llama", 2) for name in ("qwen2_5", "mistral_nemo", "mistral_medium_3_5", "glm4moe")),
        *((name, "llama", 2) for name in ("qwen3_coder", "lfm2_2_5", "olmo3_instruct")),
        *((name, "llama", 1) for name in ("llama3_2", "gptoss")),
        ("qwen3", "qwen3", 2),
        ("qwen3_5_nothink", "qwen3_5", 2),
        ("gemma4", "gemma4", 2),
    ],
)
def test_calls_that_a_template_renders_are_parsed_back(name, model_type, call_count):
    template = read_trl_template(name)
    tokenizer = tiny_tokenizer(template)
    control_tokens = sorted(set(re.findall(r"<\|[\w]+\|?>|<\w+\|>", template)))
    tokenizer.add_special_tokens({"additional_special_tokens": control_tokens})
    chat = ChatFormat(tokenizer)
    parser = ToolCallParser(chat, AutoConfig.for_model(model_type))
    arguments = [as_json({"first_key": text, "second_key": 12}) for text in ("a (b) {c}", "75001")][
        :call_count
    ]
    calls = tuple(
        ToolCall(f"call0000{index}", "probe_function", each) for index, each in enumerate(arguments)
    )

    def parse_rendered(response):
        ((ids, start, _),) = chat.tokenize_generated(PROBE_PROMPT, response, finished=True)
        return parser.parse(ids[:start], ids[start : len(ids) - len(parser.stop_ids)], [PROBE_TOOL])

    message = parse_rendered((Message("assistant", "", calls),))
    assert (message.content, [call.arguments for call in message.tool_calls]) == ("", arguments)
    assert parse_rendered('No call, only {"name": "Ann"}.') is None


def test_tools_run_until_the_model_answers(server, tool_file, out):
    server.answer = reply_with("find", "undo", "missing", "find", "Done.")
    rows = [{"prompt": "Q", "owner": "Ann"}, {"prompt": "R", "owner": "Bo"}]
    result = druthers.sample(rows, model=server.name, tools=tool_file, out=out / "s.jsonl")
    assert (result.tool_calls, result.tool_errors, result.truncated) == (8, 4, 0)
    row = read(out / "s.jsonl")[1]
    assert [message["content"] for message in row["response"] if message["content"]] == [
        '{"owner":"Bo","calls":1}',
        "Error: KeyError: 'nothing to undo'",
        "Error: LookupError: there is no tool named missing",
        '{"owner":"Bo","calls":2}',
        "Done.",
    ]
    properties = {"key": {"type": "integer", "description": "Its number."}, "exact": {"type": "boolean"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    assert row["tools"][0]["function"] == {
        "name": "find",
        "description": "Look up a key.",
        "parameters": parameters,
    }
    assert (len(row["tools"]), server.requests[-1]["tools"], "call_count" in row) == (2, row["tools"], False)
    assert druthers.sample(rows, model=server.name, tools=tool_file, out=out / "s.jsonl").usage.calls == 0


def test_an_episode_ends_at_max_turns_without_running_its_last_call(server, tool_file, out):
    server.answer = reply_with("find", "find", "find")
    result = druthers.sample(
        [{"prompt": "Q", "owner": "Ann"}],
        model=server.name,
        tools=tool_file,
        max_turns=2,
        out=out / "s.jsonl",
    )
    (row,) = read(out / "s.jsonl")
    assert (result.truncated, row["finish_reason"]) == (1, "max_turns")
    assert [message["role"] for message in row["response"]] == ["assistant", "tool", "assistant"]


def test_a_local_model_learns_a_call_and_gives_it_as_a_server_does(tiny_folder, server, tmp_path, out):
    (template := tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    log = [{"messages": make_turn("Q", "find", "A"), "tools": TOOLS, "score": 9}]
    with pytest.raises(druthers.InputError, match=r"leaves out the tools.*--chat-template"):
        druthers.sample(log, model=tiny_folder, out=tmp_path / "local.jsonl")
    settings = {"max_steps": 150, "learning_rate": 2e-2, "lora_targets": "all-linear", "lora_rank": 16}
    druthers.train(log, model=tiny_folder, out=out, loss="sft", chat_template=template, **settings)
    server.answer = reply_with("find")
    for name, model in (("local", out), ("served", server.name)):
        druthers.sample(log, model=model, temperature=0, max_new_tokens=90, out=tmp_path / f"{name}.jsonl")
    (local,), (served,) = (read(tmp_path / f"{name}.jsonl") for name in ("local", "served"))
    assert local["response"] == served["response"]
    assert local["response"][0]["tool_calls"][0]["function"] == {"name": "find", "arguments": '{"key":1}'}
    assert druthers.judge([local], judge="tool_call:logged_action", out=tmp_path / "j.jsonl").mean_score == 1


def test_sample_sends_the_system_prompt_history_and_context(server, out):
    server.answer = lambda request: completion("A.")
    row = {"system_prompt": "S", "history": [["Q", "A"]], "prompt": "Why?"}
    rows = [row | {"context": text} for text in ("Cats sleep.", "Dogs bark.")]
    assert druthers.sample(rows, model=server.name, out=out / "s.jsonl").samples == 2
    assert sorted([message["content"] for message in request["messages"]] for request in server.requests) == [
        ["S", "Q", "A", f"{text}\n\nWhy?"] for text in ("Cats sleep.", "Dogs bark.")
    ]


def test_an_unscored_conversation_that_awaits_a_reply_is_a_prompt(server, out):
    server.answer = lambda request: completion("A.")
    messages = [make_message("user", "Q"), make_message("assistant", "A"), make_message("user", "Why?")]
    druthers.sample([{"messages": messages}], model=server.name, out=out / "s.jsonl")
    assert [request["messages"] for request in server.requests] == [messages]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"tools": [{"name": "pay"}]}, {}, "line 1: it offers the tool `pay`"),
        ({"tool_choice": "required"}, {}, "line 1: `tool_choice`"),
        ({}, {"tools": None, "max_turns": 2}, "--max-turns.*only with --tools"),
        ({}, {"tools": "absent.py"}, "absent.py: no such file"),
    ],
)
def test_bad_tools_are_refused_before_any_request(row, options, message, server, tool_file, out):
    with pytest.raises(druthers.InputError, match=message):
        druthers.sample(
            [{"prompt": "Q"} | row], model=server.name, out=out / "s.jsonl", **{"tools": tool_file} | options
        )
    assert server.requests == []


@pytest.mark.parametrize(
    ("expected", "score"),
    [
        ({"name": "find", "arguments": {"b": "x", "a": 1.0}}, 1),
        (json.dumps(make_call("find", "other", b="x", a=1)["tool_calls"]), 1),
        ([make_call("find", a=1, b="x"), make_message("tool", "R"), make_call("undo")], 1),
        ({"name": "find", "arguments": {"a": True, "b": "x"}}, 0),
        ({"name": "undo", "arguments": {"a": 1, "b": "x"}}, 0),
        ([], 0),
        ("A text.", 0),
    ],
)
def test_tool_call_compares_names_and_parsed_arguments(expected, score, out):
    row = {"response": [make_call("find", a=1, b="x")], "expected": expected}
    assert druthers.judge([row], judge="tool_call:expected", out=out / "j.jsonl").mean_score == score


def test_exact_compares_json_by_value_and_reads_an_episodes_final_text(out):
    responses = [
        '{\n "age": 24, "name": "Di"\n}',
        make_turn("Q", "find", '{"name":"Di","age":24}')[1:],
        '{"name":"Di"}',
    ]
    rows = [{"response": response, "expected": {"name": "Di", "age": 24}} for response in responses]
    druthers.judge(rows, judge="exact:expected", out=out / "j.jsonl")
    assert [row["judge_score"] for row in read(out / "j.jsonl")] == [1, 1, 0]


def test_the_examples_log_repeats_no_prompt_and_its_recipe_runs(talker, tmp_path):
    log, tasks = read(EXAMPLE / "log.jsonl"), read(EXAMPLE / "test.jsonl")
    prompts = [message["content"] for row in log for message in row["messages"] if message["role"] == "user"]
    prompts += [task["prompt"] for task in tasks]
    assert (len(set(prompts)), {row["score"] for row in log}) == (len(prompts), {0, 1})
    recipe = (
        shutil.copytree(EXAMPLE, tmp_path / "agent", ignore=shutil.ignore_patterns("*.out")) / "agent.toml"
    )
    recipe.write_text(recipe.read_text().replace(REAL_MODEL, str(talker)))
    result = druthers.run(recipe)
    assert [(name, arm.training.loss) for name, arm in result.arms.items()] == [
        ("sft", "sft"),
        ("kto", "kto"),
    ]
    assert all(len(row["tools"]) == 3 for row in read(tmp_path / "agent/agent.out/samples.jsonl"))
