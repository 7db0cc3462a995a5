"""Make the agent example's test tasks, and its log: a larger model's episodes, one for each task.

    python scripts/make_agent_log.py

The logging model reads worked examples before each task, as a production prompt would give them. The log
has the tasks without them. It also has general questions, asked without tools: a model that is tuned on tool
calls alone answers every question with one.
"""

import json
import random
import runpy
import tempfile
from pathlib import Path

import druthers
from druthers.files import write_jsonl

EXAMPLE = Path(__file__).parents[1] / "examples/agent"
LOGGING_MODEL, TEMPERATURE = "HuggingFaceTB/SmolLM2-360M-Instruct", 0.8
SYSTEM = "You are a shop's support agent. Call a tool, then answer in one sentence."
LOGGED_COUNT, TEST_COUNT = 144, 60
GENERAL_COUNT = 24
WORDINGS = {
    "track_order": (
        *("Where is order {}?", "When will {} arrive?", "I am still waiting for order {}."),
        *("What day does my order {} come?", "Any news on the delivery of {}?"),
    ),
    "cancel_order": (
        *("Please cancel order {}.", "I no longer want {}. Stop it.", "I need my money back for {}."),
        *("Order {} was a mistake, so call it off.", "Can you cancel {} before it arrives?"),
    ),
    "get_price": (
        *("How much is the {}?", "What does your {} cost?", "Tell me the price of the {}."),
        *("What would I pay for one {}?", "I may order the {}. How expensive is it?"),
    ),
}
LOGGED_PRODUCTS = "kettle desk lamp chair toaster blender rug mirror clock pillow vase shelf fan iron".split()
TEST_PRODUCTS = "sofa teapot blanket stool heater basket candle curtain".split()
WORKED_EXAMPLES = (
    ("Is order K204 on its way?", "track_order", "K204", "Your order arrives on {}."),
    ("What is the price of the radio?", "get_price", "radio", "It costs {}."),
    ("Cancel my order M871.", "cancel_order", "M871", "It is cancelled, and you will get {} back."),
)
TOOLS = runpy.run_path(str(EXAMPLE / "tools.py"))


def make_task(prompt: str, tool: str, argument: str) -> dict:
    (fact,) = TOOLS[tool](argument).values()
    call = {"name": tool, "arguments": {"product" if tool == "get_price" else "order_id": argument}}
    return {"system": SYSTEM, "prompt": prompt, "expected_call": call, "fact": fact}


def make_tasks(count: int, products: list[str], letters: str, rng: random.Random) -> list[dict]:
    tasks = {}
    while len(tasks) < count:
        tool = list(WORDINGS)[len(tasks) % len(WORDINGS)]
        order_id = f"{rng.choice(letters)}{rng.randrange(100, 1000)}"
        argument = rng.choice(products) if tool == "get_price" else order_id
        prompt = rng.choice(WORDINGS[tool]).format(argument)
        tasks[prompt] = make_task(prompt, tool, argument)
    return list(tasks.values())


def make_worked_turns() -> list[dict]:
    turns = []
    for prompt, tool, argument, answer in WORKED_EXAMPLES:
        task = make_task(prompt, tool, argument)
        turns += [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": "", "tool_calls": [{"function": task["expected_call"]}]},
            {"role": "tool", "content": json.dumps(TOOLS[tool](argument), separators=(",", ":"))},
            {"role": "assistant", "content": answer.format(task["fact"])},
        ]
    return turns


def to_log_row(sample: dict) -> dict:
    response = sample["response"]
    turns = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
    opening = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": sample["prompt"]}]
    outcome = {"finish_reason": sample["finish_reason"], "score": sample["judge_score"]}
    return {"messages": opening + turns, "tools": sample["tools"], "model": sample["model"], **outcome}


def sample_general_rows(directory: str) -> list[dict]:
    questions = list(map(json.loads, (EXAMPLE.parent / "questions.jsonl").read_text().splitlines()))
    samples, judged = Path(directory, "general.jsonl"), Path(directory, "general_judged.jsonl")
    chosen_questions = random.Random(0).sample(questions, GENERAL_COUNT)
    druthers.sample(chosen_questions, model=LOGGING_MODEL, max_new_tokens=48, temperature=0, out=samples)
    druthers.judge(samples, judge=f"{EXAMPLE.parent / 'judges.py'}:mentions", out=judged)
    return [
        {
            "messages": [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row["response"]},
            ],
            "model": row["model"],
            "finish_reason": row["finish_reason"],
            "score": row["judge_score"],
        }
        for row in map(json.loads, judged.read_text().splitlines())
    ]


if __name__ == "__main__":
    rng = random.Random(0)
    tasks = make_tasks(LOGGED_COUNT, LOGGED_PRODUCTS, "ABCDEF", rng)
    write_jsonl(EXAMPLE / "test.jsonl", make_tasks(TEST_COUNT, TEST_PRODUCTS, "GHJ", rng))
    with tempfile.TemporaryDirectory() as directory:
        samples, judged = Path(directory, "samples.jsonl"), Path(directory, "judged.jsonl")
        druthers.sample(
            [task | {"history": make_worked_turns()} for task in tasks],
            model=LOGGING_MODEL,
            chat_template=EXAMPLE / "chat_template.jinja",
            tools=EXAMPLE / "tools.py",
            max_turns=3,
            max_new_tokens=48,
            temperature=TEMPERATURE,
            out=samples,
        )
        print(druthers.judge(samples, judge=f"{EXAMPLE / 'checks.py'}:is_solved", out=judged))
        rows = map(json.loads, judged.read_text().splitlines())
        write_jsonl(EXAMPLE / "log.jsonl", [*map(to_log_row, rows), *sample_general_rows(directory)])
