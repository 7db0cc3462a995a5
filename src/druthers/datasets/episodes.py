"""Episodes in the shapes that dataset rows need: two side by side, or one turn at a time."""

from collections.abc import Iterator
from os.path import commonprefix

from msgspec.structs import replace

from druthers.records import (
    TOOLS,
    Message,
    Prompt,
    Response,
    as_messages,
    get_response_messages,
    get_target_indices,
)

type Messages = tuple[Message, ...]
type Attempt = tuple[Prompt, Response]
type AlignedPair = tuple[Messages, Messages, Messages]  # the shared prompt, the chosen side and the rejected


def iter_turns(prompt: Prompt, response: Response) -> Iterator[tuple[Messages, Messages]]:
    """Each trained assistant turn as a response of its own, with all that precedes it as the prompt."""
    messages = get_response_messages(response)
    for index in get_target_indices(messages):
        yield _as_context((*as_messages(prompt), *messages[:index])), (messages[index],)


def align_pair(chosen: Attempt, rejected: Attempt) -> AlignedPair | None:
    """Two attempts under the messages that their prompts share. None if they were offered different tools.

    The rest of each prompt opens its side, where an assistant turn is marked as context.
    """
    prompts = [as_messages(prompt) for prompt, _ in (chosen, rejected)]
    shared_count = _count_shared_messages(*prompts)
    if shared_count == 0 and any(prompt[0].role == TOOLS for prompt in prompts):
        return None
    # Sides that open with a user turn must not follow one, or they would read as whole conversations.
    while (
        shared_count and prompts[0][shared_count - 1].role == "user" and shared_count < max(map(len, prompts))
    ):
        shared_count -= 1
    sides = [
        (*map(_exclude_from_loss, prompt[shared_count:]), *get_response_messages(response))
        for prompt, (_, response) in zip(prompts, (chosen, rejected), strict=True)
    ]
    return prompts[0][:shared_count], sides[0], sides[1]


def align_first_difference(chosen: Attempt, rejected: Attempt) -> AlignedPair | None:
    """The first turns in which two attempts differ. None unless both are trained assistant turns."""
    if (aligned := align_pair(chosen, rejected)) is None:
        return None
    prompt, chosen_side, rejected_side = aligned
    index = _count_shared_messages(chosen_side, rejected_side)
    if not all(index in get_target_indices(side) for side in (chosen_side, rejected_side)):
        return None
    return _as_context((*prompt, *chosen_side[:index])), (chosen_side[index],), (rejected_side[index],)


def _count_shared_messages(first: Messages, second: Messages) -> int:
    """The ids of tool calls differ on every run, and do not count."""
    keys = [
        [
            (turn.role, turn.content, [(call.name, call.arguments) for call in turn.tool_calls])
            for turn in side
        ]
        for side in (first, second)
    ]
    return len(commonprefix(keys))


def _exclude_from_loss(message: Message) -> Message:
    return replace(message, is_target=False) if message.role == "assistant" else message


def _as_context(messages: Messages) -> Messages:
    """A prompt is context as a whole, and needs no marker."""
    return tuple(message if message.is_target else replace(message, is_target=True) for message in messages)
