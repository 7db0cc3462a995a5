"""Agent logs through `build`, and every log through the other commands."""

import csv
import json
from math import comb

import pytest
from agent_logs import EPISODE_FIELDS, EPISODE_OPTIONS, EPISODES, TOOLS, make_call, make_message, make_turn
from chat_server import completion
from exports import EXPORTS, Call
from helpers import both_splits, drops, pairs, read, run

import druthers
from druthers.records import digest
from druthers.training.data import read_data


def list_roles(messages):
    return [message["role"] for message in messages]


def list_labels(out):
    return {row["completion"]: row["label"] for row in both_splits(out, "kto")}


def test_a_score_covers_every_assistant_turn_of_an_episode(out):
    result = druthers.build(EPISODES, out=out, validation=0.25, **EPISODE_OPTIONS)
    assert result.rows["train"] == {"sft": 6, "dpo": 6, "kto": 9, "reward": 9, "trajectory": 0}
    assert (result.prompts, result.context_turns, result.dropped) == (4, 0, {})
    assert len({row["prompt"][1]["content"][:6] for row in read(out / "validation/kto.jsonl")}) == 1
    row = read(out / "sft.jsonl")[0]
    assert list_roles(row["completion"]) == [
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    pair = read(out / "dpo.jsonl")[0]
    assert (list_roles(pair["prompt"]), pair["chosen"][0]["role"]) == (["system"], "user")
    assert [len(group.pairs) for group in read_data(out, "dpo").items] == [2, 2, 2]
    assert not any(druthers.inspect(out, out=out / "inspection.html").faults.values())


def test_the_default_scope_is_the_last_turn_and_the_summary_names_the_options(out):
    result = druthers.build(EPISODES, out=out, field="messages=traj", score="reward")
    assert {tuple(list_roles(row["completion"])) for row in both_splits(out, "kto")} == {
        ("assistant", "tool", "assistant")
    }
    assert result.context_turns == 24
    for option in ("--loss kto", "--loss sft", "--field group=NAME", "--score-scope episode"):
        assert option in " ".join(result.notes)


def test_earlier_turns_in_the_sides_of_a_groups_pair_stay_context(out):
    druthers.build(EPISODES[:3], out=out, **EPISODE_OPTIONS | {"score_scope": "turn"})
    (group,) = read_data(out, "dpo").items
    assert {(len(sample.prompt), len(sample.response)) for sample in group.samples} == {(6, 3)}


def test_a_greeting_is_no_part_of_an_episode(out):
    rows = [
        {"messages": [make_message("assistant", "Hi"), *make_turn(q, "find", "A")], "score": s}
        for q, s in (("Q", 9), ("R", 1))
    ]
    result = druthers.build(rows, out=out, score_scope="episode")
    assert (pairs(out), result.context_turns) == ([], 2)


@pytest.mark.parametrize("format", ["trl", "openai", "llama-factory", "axolotl"])
def test_every_trainers_rows_have_each_assistant_turn_once_as_a_target(format, out):
    rows = [
        {"messages": make_turn("Q", tool, "A"), "score": score} for tool, score in (("find", 9), ("undo", 1))
    ]
    druthers.build(rows, out=out, format=format)
    for loss, expected_count in (("sft", 2), ("kto", 4)):
        responses = [sample.response for group in read_data(out, loss).items for sample in group.samples]
        roles = [["assistant"] if isinstance(r, str) else [turn.role for turn in r] for r in responses]
        assert sum(each.count("assistant") for each in roles) == expected_count
        assert format in ("openai", "axolotl") or roles == [["assistant"]] * expected_count
    if format != "axolotl":
        (group,) = read_data(out, "dpo").items
        assert [[turn.tool_calls[0].name for turn in sample.response] for sample in group.samples] == [
            ["find"],
            ["undo"],
        ]


def test_a_traces_calls_are_one_episode_under_its_roots_group(out):
    def make_trace(name, tool, score):
        messages = make_turn(f"Question {name}", tool, "A")
        root = {"id": name, "run_type": "chain", "inputs": {}, "outputs": {"output": "A"}}
        calls = [
            {
                "id": f"{name}{n}",
                "run_type": "llm",
                "parent_run_id": name,
                "inputs": {"messages": messages[:n]},
                "outputs": {"choices": [{"message": messages[n]}]},
            }
            for n in (1, 3)
        ]
        return [
            root | {"extra": {"metadata": {"task": 7}}},
            *calls,
            {"run_id": name, "key": "solved", "score": score},
        ]

    rows = [*make_trace("a", "find", 1), *make_trace("b", "undo", 0)]
    result = druthers.build(rows, out=out, field="group=task")
    (pair,) = both_splits(out, "dpo")
    assert (result.runs, result.dropped, list_roles(pair["chosen"])) == (
        2,
        {},
        ["user", "assistant", "tool", "assistant"],
    )
    judged = druthers.judge(
        rows, judge=lambda task, solved, messages: solved * (len(messages) == 4), out=out / "j.jsonl"
    )
    assert (judged.samples, judged.mean_score) == (2, 0.5)


@pytest.mark.parametrize(
    ("name", "up", "down", "options"),
    [
        ("thumbs", "up", "down", {}),
        ("user_feedback", True, False, {"score": "user_feedback,score"}),
        ("reaction", 1, -1, {"score": "reaction=2,score"}),
        ("ok", 1, 0, {"field": "thumb=ok"}),
    ],
)
def test_a_thumb_decides_where_there_is_one_and_the_judge_elsewhere(name, up, down, options, out):
    rows = [
        run("a", 2, **{name: up}),
        run("b", 9, **{name: down}),
        run("c", 9),
        run("d", 3),
        run("e", None, **{name: up}),
    ]
    assert druthers.build(rows, out=out, **options).dropped == {}
    assert list_labels(out) == {"a": True, "b": False, "c": True, "d": False, "e": True}


def test_stars_under_a_thumbs_name_are_no_thumbs(out):
    druthers.build([run("a", 2, user_feedback=1), run("b", 9, user_feedback=4)], out=out)
    assert list_labels(out) == {"a": False, "b": True}


def test_a_correction_is_desirable_and_what_it_replaced_is_not(out):
    druthers.build([run("wrong", 9, correction="right"), run("right", 2)], out=out)
    assert list_labels(out) == {"wrong": False, "right": True}


@pytest.mark.parametrize(
    "fields",
    [
        {"context": "Cats sleep."},
        {"retrieved_contexts": ["Cats sleep."]},
        {"retrieval_context": ["Cats sleep."], "context": ["The ideal passage."]},
        {"documents": [{"text": "Cats sleep."}]},
    ],
)
def test_retrieved_context_is_part_of_the_prompt_once(fields, out):
    druthers.build([run("a", 9, **fields), run("b", 2, "Cats sleep.\n\nQ", **fields)], out=out)
    assert [row["prompt"] for row in both_splits(out, "dpo")] == ["Cats sleep.\n\nQ"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (run("b", 2, previous_response_id="resp_1"), "stored_state"),
        ({"custom_id": "x", "body": {"input": "Q", "conversation": "conv_1"}}, "stored_state"),
        (run("b", 2, images=["cat.png"]), "not_text"),
        (run("b", 2, chat_template_kwargs={"enable_thinking": True}), "unsupported_field"),
        (run([make_message("assistant", "b", loss_scale=2)], 2), "unsupported_field"),
        (run([make_message("assistant", "b", train_detail=[{"train": False}])], 2), "unsupported_field"),
    ],
)
def test_a_field_that_cannot_be_applied_drops_its_row(row, reason, out):
    druthers.build([run("a", 9), row], out=out)
    assert drops(out) == [(2, reason)]


@pytest.mark.parametrize("marker", [{"weight": 0}, {"loss": False}, {"train": False}, {"training": False}])
def test_a_marked_turn_is_context(marker):
    messages = make_turn("Q", "find", "A")
    (group,) = read_data([{"messages": [messages[0], messages[1] | marker, *messages[2:]]}], "sft").items
    assert (len(group.samples[0].prompt), group.samples[0].response) == (3, "A")


def test_an_ms_swift_pair_keeps_its_system_prompt():
    messages = [make_message("user", "Q"), make_message("assistant", "good")]
    (group,) = read_data([{"messages": messages, "rejected_response": "bad", "system": "S"}], "dpo").items
    assert [(sample.prompt[0].content, sample.response) for sample in group.samples] == [
        ("S", "good"),
        ("S", "bad"),
    ]


def test_json_in_a_string_stays_text_except_in_a_csv_cell(tmp_path, out):
    text = json.dumps([make_message("user", "Hi")])
    druthers.build([run(text, 9, text)], out=out)
    assert both_splits(out, "sft") == [{"prompt": text, "completion": text}]
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "response", "score"], [text, "A", 9]])
    druthers.build(tmp_path / "log.csv", out=out)
    assert both_splits(out, "sft") == [{"prompt": "Hi", "completion": "A"}]


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_works_with_the_other_commands(name, server, tmp_path):
    calls = [
        Call(f"id{index}", "Be brief.", f"Question {index}?", f"Answer {index}", index / 4)
        for index in range(5)
    ]
    (logs := tmp_path / "logs").mkdir()
    EXPORTS[name](logs, calls)
    files = sorted(logs.iterdir())
    server.answer = lambda request: completion("New.")
    druthers.judge(files, judge="regex:[01]", out=tmp_path / "judged.jsonl")
    druthers.sample(files, model=server.name, out=tmp_path / "samples.jsonl")
    judged = read(tmp_path / "judged.jsonl")
    assert sorted((row["response"], row["judge_score"]) for row in judged) == [
        (c.answer, float(c.score < 0.5)) for c in calls
    ]
    assert sorted((request["messages"] for request in server.requests), key=str) == [
        call.asked() for call in calls
    ]
    (policy,) = druthers.evaluate(files).policies.values()
    assert (policy.prompts, policy.judge_mean) == (5, pytest.approx(0.5))
    assert (
        druthers.label(files, n=2, export=tmp_path / "sheet.csv", out=tmp_path / "labels.jsonl").exported == 2
    )


def test_exact_rewards_are_labels_and_give_pass_rates(jsonl):
    pass_counts = {
        "base": [task % 5 for task in range(30)],
        "tuned": [min(4, task % 5 + 2) for task in range(30)],
    }
    files = [
        jsonl(
            [
                EPISODES[0] | {"task_id": task, "reward": trial < count}
                for task, count in enumerate(counts)
                for trial in range(4)
            ],
            f"{name}.jsonl",
        )
        for name, counts in pass_counts.items()
    ]
    options = {"field": EPISODE_FIELDS | {"oracle_label": "reward"}, "score_scope": "episode"}
    evaluation, study = druthers.evaluate(files, **options), druthers.compare(files, **options)
    assert (evaluation.ships, evaluation.policies["base"].judge_mean) == (True, None)
    for name, counts in pass_counts.items():
        expected = [sum(comb(count, k) / comb(4, k) for count in counts) / 30 for k in range(1, 5)]
        assert evaluation.policies[name].estimate == pytest.approx(expected[0])
        assert [study.policies[name].metrics[f"pass^{k}"].estimate for k in range(1, 5)] == pytest.approx(
            expected
        )
        assert "pass^5" not in study.policies[name].metrics


def test_a_checker_can_be_the_oracle_and_its_failures_block_a_ship(out):
    rows = [
        {"policy": policy, "prompt": f"Q{index}", "response": policy}
        for policy in ("base", "tuned")
        for index in range(60)
    ]
    druthers.judge(rows, judge="regex:tuned", oracle=True, out=out / "all.jsonl")
    assert druthers.evaluate(out / "all.jsonl").ships

    def check_some(prompt, response):
        return response == "tuned" if int(prompt[1:]) < 25 else None

    druthers.judge(rows, judge=check_some, oracle=True, out=out / "some.jsonl")
    (comparison,) = druthers.evaluate(out / "some.jsonl").comparisons
    assert (comparison.verdict, "unscored" in comparison.reason) == ("undecided", True)


def test_a_tool_call_looks_the_same_to_a_rater_from_any_backend(tmp_path):
    responses = {
        "base": '<tool_call>\n{"name": "find", "arguments": {"key": 1}}\n</tool_call>',
        "served": [make_call("find", "call_9", key=1)],
    }
    rows = [
        {"policy": name, "prompt": "Q", "tools": TOOLS, "response": value, "judge_score": 1}
        for name, value in responses.items()
    ]
    druthers.label(rows, export=tmp_path / "sheet.jsonl", out=tmp_path / "labels.jsonl")
    assert [row["response"] for row in read(tmp_path / "sheet.jsonl")] == [
        '{"name":"find","arguments":{"key":1}}'
    ] * 2


def test_version_1_labels_and_sheets_still_match_rows_with_a_history(jsonl):
    rows = [
        {"history": [[f"Q{index}", "A"]], "prompt": "Why?", "response": f"R{index}", "judge_score": 0.5}
        for index in range(4)
    ]
    path, old_id = jsonl(rows, "base.jsonl"), digest("Why?")
    jsonl(
        [
            {"policy": "base", "prompt_id": old_id, "response": f"R{n}", "oracle_label": 1, "label_batch": 1}
            for n in range(3)
        ],
        "base.labels.jsonl",
    )
    assert druthers.evaluate(path).policies["base"].labels == 3
    sheet = jsonl(
        [{"answer_id": "a" + digest(["base", old_id, "R3"]), "oracle_label": 0}], "sheets/sheet.jsonl"
    )
    assert druthers.label(path, collect=sheet).evaluation.policies["base"].labels == 4
