"""The shop agent's exact reward."""

import json


def is_solved(response, finish_reason, expected_call, fact):
    """The agent made exactly the expected call, and its answer states the fact that the tool returned."""
    if isinstance(response, str) or finish_reason != "stop":
        return False
    functions = [call["function"] for message in response for call in message.get("tool_calls", [])]
    calls = [{"name": each["name"], "arguments": json.loads(each["arguments"])} for each in functions]
    return calls == [expected_call] and fact in response[-1]["content"]
