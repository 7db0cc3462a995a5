"""Rollouts: a model's turns alternate with the results of its tool calls, for many episodes at a time."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import dataclass, field

from msgspec.structs import replace

from druthers.inference.tools import Toolbox
from druthers.models.speaking import Ask
from druthers.readers.messages import make_response, turns
from druthers.records import Message, Missing, Row, as_messages, to_field

type Generate = Callable[[Sequence[Ask], int], list[Row | Missing]]  # also takes the turn's number, from 1


@dataclass
class Episode:
    request: Ask  # of its first turn
    row: Row
    messages: list[Message] = field(default_factory=list)
    finish_reason: str = ""
    failure: Missing | None = None
    tool_errors: list[str] = field(default_factory=list)

    @property
    def call_count(self) -> int:
        return sum(len(message.tool_calls) for message in self.messages)

    def to_reply(self) -> Row | Missing:
        """`response` and `finish_reason`, as a single turn has them."""
        response = to_field(make_response(self.messages))
        return self.failure or {"response": response, "finish_reason": self.finish_reason}


def run_episodes(
    episodes: Sequence[Episode],
    generate: Generate,
    toolbox: Toolbox | None,
    max_turns: int,
    thread_count: int,
) -> None:
    """Complete `episodes` in place. Without a `toolbox`, each has one turn, which may be a tool call."""
    active = [(episode, deepcopy(episode.row) if toolbox else episode.row) for episode in episodes]
    for turn_number in range(1, max_turns + 1):
        replies = generate([_make_next_request(episode, turn_number) for episode, _ in active], turn_number)
        for (episode, _), reply in zip(active, replies, strict=True):
            _append_reply(episode, reply)
        active = [(episode, row) for episode, row in active if _awaits_tools(episode)]
        if toolbox is None or not active:
            return
        if turn_number < max_turns:
            _run_tools(active, toolbox, thread_count)
    for episode, _ in active:
        episode.finish_reason = "max_turns"


def _make_next_request(episode: Episode, turn_number: int) -> Ask:
    request = episode.request
    if not episode.messages:
        return request
    prompt = (*as_messages(request.prompt), *episode.messages)
    return request._replace(prompt=prompt, seed=request.seed + turn_number - 1)


def _append_reply(episode: Episode, reply: Row | Missing) -> None:
    if isinstance(reply, Missing):
        # An episode that outgrows the context is the policy's failure. Omitting it would flatter the policy.
        if reply.cause == "too_long" and episode.messages:
            episode.finish_reason = "length"
        else:
            episode.failure = reply
        return
    message = turns(reply["response"], "assistant")[-1]
    # The same ids from every backend, in the nine alphanumeric characters that Mistral's template requires.
    numbered_calls = enumerate(message.tool_calls, episode.call_count + 1)
    calls = tuple(replace(call, id=f"call{number:05d}") for number, call in numbered_calls)
    episode.messages.append(replace(message, tool_calls=calls))
    episode.finish_reason = reply["finish_reason"]


def _awaits_tools(episode: Episode) -> bool:
    return not episode.failure and episode.finish_reason == "stop" and bool(episode.messages[-1].tool_calls)


def _run_tools(active: list[tuple[Episode, Row]], toolbox: Toolbox, thread_count: int) -> None:
    """One episode's calls run in order, and different episodes' run in `thread_count` threads."""

    def run_calls(item: tuple[Episode, Row]) -> None:
        episode, row = item
        for call in episode.messages[-1].tool_calls:
            result = toolbox.call(call, row)
            episode.messages.append(Message("tool", result.content, tool_call_id=call.id))
            if result.is_error:
                episode.tool_errors.append(f"{call.name}: {result.content}")

    with redirect_stdout(sys.stderr), ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(run_calls, active) if thread_count > 1 else map(run_calls, active))
