"""The one place where text becomes token ids, so that training sees the context that generation does."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import batched, chain
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from druthers.errors import InputError
from druthers.records import (
    Message,
    Prompt,
    Response,
    as_messages,
    chat_row,
    get_response_messages,
    get_target_indices,
    without_tools,
)

MARK = "\ue000response"  # stands in for a response, to show what surrounds one
_MARKED_TURN = Message("assistant", MARK)
OMITS_TOOL_CALLS = "its chat template leaves out tool calls, and the data has them"
TOOL_TEMPLATE_HINT = "Give a template that renders tools as --chat-template, or use a model whose own does"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Tokens(NamedTuple):
    """A sequence with its loss mask. The targets are the tokens from `start` on, less `masked_ranges`."""

    ids: tuple[int, ...]
    start: int
    masked_ranges: tuple[tuple[int, int], ...] = ()  # the tool results and user turns between two targets

    def select_targets[Item](self, values: Sequence[Item]) -> list[Item]:
        """Of `values`, which has one item per token, those at the targets."""
        bounds = [self.start, *chain.from_iterable(self.masked_ranges), len(self.ids)]
        return [value for start, end in batched(bounds, 2, strict=True) for value in values[start:end]]

    @property
    def target_count(self) -> int:
        return len(self.ids) - self.start - sum(end - start for start, end in self.masked_ranges)


# One sequence, or several where the chat template rewrites earlier turns. Each target occurs in one of them.
type TokenizedSample = tuple[Tokens, ...]


class ChatFormat:
    """A chat model gets its template, also for plain-text prompts. Other models get the text as it is.

    The context of each assistant turn is the generation prompt for the messages before it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._now = datetime.now()  # some templates print the date, which must not change within a run
        self._answer_header = ""
        if tokenizer.chat_template:
            question = as_messages("?")
            opened, closed = self.render(question, True), self.render(question, False)
            self._answer_header = opened[len(commonprefix([opened, closed])) :]

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        return self._ids(*self._render_turn(prompt, []))[0]

    def tokenize(self, prompt: Prompt, responses: Sequence[Response]) -> list[TokenizedSample]:
        """Each response encoded together with the prompt, closing markers included, as training scores it.

        A token can merge across the join, so responses start where the encodings first differ.
        """
        episodes = list(map(get_response_messages, responses))
        encodings = self._ids(*self._render_turn(prompt, [messages[0] for messages in episodes]))
        start = max(1, len(commonprefix(encodings)))  # nothing predicts the very first token
        samples = []
        for messages, first_ids in zip(episodes, encodings[1:], strict=True):
            texts = [
                text
                for index in get_target_indices(messages)[1:]
                for text in self._render_turn((*as_messages(prompt), *messages[:index]), [messages[index]])[0]
            ]
            later_turns = [
                Tokens(tuple(ids), len(commonprefix([context_ids, ids])))
                for context_ids, ids in batched(self._encode_extensions(texts), 2, strict=True)
            ]
            samples.append(_merge_turns([Tokens(tuple(first_ids), start), *later_turns]))
        return samples

    def tokenize_generated(self, prompt: Prompt, response: Response, finished: bool) -> TokenizedSample:
        """The tokens that generation reads and then writes, which is not quite what training scores.

        Each turn ends at its end-of-turn token, or the last one before it if the response was cut off.
        """
        messages, turns = get_response_messages(response), []
        for index in get_target_indices(messages):
            context = (*as_messages(prompt), *messages[:index]) if index else prompt
            turns.append(
                self._tokenize_generated_turn(context, messages[index], finished or index + 1 < len(messages))
            )
        return _merge_turns(turns)

    def _tokenize_generated_turn(self, prompt: Prompt, message: Message, finished: bool) -> Tokens:
        """The prompt keeps its own tokens, where the turn's first characters would merge with its last."""
        (opening, whole, marked), special = self._render_turn(prompt, [message, _MARKED_TURN])
        closing = marked.rpartition(MARK)[2]
        after_end = closing.partition(end)[2] if (end := self.end_of_turn(closing)) else ""
        whole = whole.removesuffix(after_end if finished else closing)
        prompt_ids, ids = self._ids([opening, whole], special)
        if ids[: len(prompt_ids)] != prompt_ids and whole.startswith(opening):
            apart = prompt_ids + self._ids([whole[len(opening) :]], False)[0]
            if self.tokenizer.decode(apart) == self.tokenizer.decode(ids):  # some tokenizers add a space
                ids = apart
        return Tokens(tuple(ids), max(1, len(commonprefix([prompt_ids, ids]))))

    def end_of_turn(self, closing: str) -> str | None:
        """The tokenizer's first token of its own in what follows an answer. Few name it as the end token."""
        return min(
            (token for token in self._added_tokens if token in closing), key=closing.index, default=None
        )

    @cached_property
    def _added_tokens(self) -> list[str]:
        return [
            token.content for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()
        ]

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        tokens = self.tokenizer.added_tokens_decoder.items()
        return {
            token_id: token.content for token_id, token in tokens if token.special and not token.normalized
        }

    def _ids(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        return list(self.tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def _encode_extensions(self, texts: list[str]) -> Iterator[list[int]]:
        """As `_ids`, in linear time where each text extends the one before.

        A tokenizer splits at special tokens first, so only the text from the last one on is encoded again.
        """
        prefix_text, prefix_ids, last_token = "", list[int](), ""
        for text in texts:
            if not text.startswith(prefix_text + last_token):
                prefix_text, prefix_ids = "", []
            ids = prefix_ids + self._ids([text[len(prefix_text) :]], False)[0]
            yield ids
            index = next((n for n in reversed(range(len(ids))) if ids[n] in self._special_tokens), None)
            last_token = "" if index is None else self._special_tokens[ids[index]]
            prefix_text, prefix_ids = (
                ("", []) if index is None else (text[: text.rindex(last_token)], ids[:index])
            )

    def _render_turn(self, prompt: Prompt, turns: Sequence[Message]) -> tuple[list[str], bool]:
        """The generation prompt, and then the text of each of the alternative assistant `turns` after it.

        Also whether the tokenizer should add its opening token to them.
        """
        if isinstance(prompt, str) and self._is_raw(prompt) and not any(turn.tool_calls for turn in turns):
            end, begin = self.tokenizer.eos_token or "", self.tokenizer.bos_token
            texts = [prompt, *(prompt + turn.content.removesuffix(end) + end for turn in turns)]
            return texts, not (begin and prompt.startswith(begin))
        messages = as_messages(prompt)
        context = self.render(messages, True)
        texts = [context]
        for turn in turns:
            text = self.render((*messages, turn), False)
            if not (text.startswith(context) or text.startswith(context.removesuffix(self._answer_header))):
                # The template renders the earlier messages differently once this turn follows them.
                marked = self.render((*messages, _MARKED_TURN), False)
                text = context + text[len(commonprefix([marked, text])) :]
            if turn.tool_calls:
                # The name alone could come from the list of tools.
                target = text[_count_common_characters(context, text) :]
                if any(call.name not in target for call in turn.tool_calls):
                    raise InputError(self.tokenizer.name_or_path, OMITS_TOOL_CALLS, TOOL_TEMPLATE_HINT)
            texts.append(text)
        return texts, False

    def _is_raw(self, prompt: str) -> bool:
        """Whether to skip the template: there is none, or the prompt has already been through it."""
        if not self.tokenizer.chat_template:
            return True
        return bool(self._answer_header.strip()) and prompt.endswith(self._answer_header)

    def render(self, messages: tuple[Message, ...], open_answer: bool) -> str:
        messages, tools = without_tools(messages)
        try:
            text: str = self.tokenizer.apply_chat_template(
                [chat_row(message, parsed_arguments=True) for message in messages],
                tools=tools or None,
                chat_template=_freeze_date(self.tokenizer.get_chat_template(tools=tools or None), self._now),
                add_generation_prompt=open_answer,
                tokenize=False,
                enable_thinking=False,
            )
        except (TemplateError, TypeError, ValueError) as error:
            cause = f"its chat template refuses a prompt ({error})"
            if not self.tokenizer.chat_template:
                cause = "it has no chat template, and a prompt has a system message or earlier turns"
            remedy = "Use a chat model that takes such turns, or plain-text prompts"
            raise InputError(self.tokenizer.name_or_path, cause, remedy) from None
        if any(call.name not in text for message in messages for call in message.tool_calls):
            raise InputError(self.tokenizer.name_or_path, OMITS_TOOL_CALLS, TOOL_TEMPLATE_HINT)
        if any(tool["function"]["name"] not in text for tool in tools if "function" in tool):
            cause = "its chat template leaves out the tools on offer, and the data has them"
            raise InputError(self.tokenizer.name_or_path, cause, TOOL_TEMPLATE_HINT)
        return text


def _count_common_characters(prefix: str, text: str) -> int:
    return len(prefix) if text.startswith(prefix) else len(commonprefix([prefix, text]))


def _merge_turns(turns: Sequence[Tokens]) -> TokenizedSample:
    """A turn joins the sequence before it if its context begins with all of that sequence."""
    sequences = [turns[0]]
    for turn in turns[1:]:
        ids, start, masked_ranges = sequences[-1]
        if len(ids) <= turn.start and turn.ids[: len(ids)] == ids:
            sequences[-1] = Tokens(turn.ids, start, (*masked_ranges, (len(ids), turn.start)))
        else:
            sequences.append(turn)
    return tuple(sequences)


@lru_cache(maxsize=16)
def _freeze_date(template: str, now: datetime) -> str:
    """Replace each `strftime_now` call with its value, as transformers passes templates no callable."""
    return _DATE_CALL.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), template)
