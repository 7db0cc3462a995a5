"""Small tool-calling episodes, and a chat template that renders them."""

import json
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/agent"
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("find", "undo")]


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_call(name, call_id="c", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return make_message(
        "assistant", "", tool_calls=[{"id": call_id, "type": "function", "function": function}]
    )


def make_turn(question, tool, answer):
    """A question, a tool call, its result and the answer."""
    result = make_message("tool", f"result of {tool}", tool_call_id="c")
    return [make_message("user", question), make_call(tool, key=1), result, make_message("assistant", answer)]


def make_episode(opening, tool, reward, task=0):
    """Two user turns with replies, and a last one without."""
    turns = [*make_turn(opening, "find", "Found."), *make_turn("Next?", tool, f"Done with {tool}.")]
    messages = [make_message("system", "Help."), *turns, make_message("user", "Bye.")]
    return {"traj": messages, "task_id": task, "reward": reward}


EPISODE_FIELDS = {"messages": "traj", "group": "task_id"}
EPISODE_OPTIONS = {"field": EPISODE_FIELDS, "score": "reward", "score_scope": "episode"}
EPISODES = [
    make_episode(f"Task {task}, wording {trial}.", "find" if trial < 2 else "undo", float(trial < 2), task)
    for task in range(4)
    for trial in range(3)
]
