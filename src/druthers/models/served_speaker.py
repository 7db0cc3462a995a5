"""Text from a server's chat completions. A reply that is not the answer asked for is missing."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from druthers.models.served import CallFailed, Server
from druthers.models.speaking import Ask, Replies
from druthers.records import Row, as_messages, chat_row, without_tools

SEEDS = 2**31  # some servers take no larger
FINISHES = {"stop": "stop", "eos": "stop", "tool_calls": "stop", "length": "length"}
# Every tokenizer gives more than this. With few words, a server's way of counting could matter.
FEWEST_TOKENS_PER_WORD, MANY_WORDS = 0.7, 200


class ServedSpeaker:
    paid = True

    def __init__(self, server: Server) -> None:
        self.name, self.usage, self._server = server.name, server.usage, server
        self.special_tokens: list[str] = []
        self._refused = {"max_tokens"} if server.url.startswith("https://api.openai.com/") else set()

    @cached_property
    def version(self) -> object:
        """With what a server of one's own says of the weights, since its names get reused."""
        name, weights = self._server.name, None
        with suppress(AttributeError, LookupError, TypeError):
            if listed := self._ollama_models:
                weights = [model["digest"] for model in listed if model["name"] in (name, f"{name}:latest")]
            else:
                listed = self._server.look("/models")["data"]
                mine = [model for model in listed if model["id"] == name or len(listed) == 1]
                weights = [[model.get(field) for field in ("id", "root", "meta")] for model in mine]
        return [name, self._server.url, weights]

    def misfit(self, ask: Ask) -> None:
        return None

    def replies(self, asks: Mapping[str, Ask]) -> Replies:
        return self._server.each(self._ollama if self._ollama_models else self._openai, asks)

    @cached_property
    def _ollama_models(self) -> list[Row]:
        """Other servers imitate this list, but without digests."""
        reply = self._server.look("/api/tags", at_root=True)
        listed = reply.get("models") if isinstance(reply, dict) else None
        return [model for model in listed or () if isinstance(model, dict) and model.get("digest")]

    def _openai(self, ask: Ask) -> Row:
        """Servers differ in the parameters that they take, and name the one that they refuse."""
        while True:
            refused, (messages, tools) = set(self._refused), without_tools(ask.prompt)
            optional: Row = {"max_tokens": ask.limit, "seed": ask.seed % SEEDS}
            if ask.schema:  # a judge can do without these, since its reply is checked
                schema = {"name": "verdict", "strict": True, "schema": ask.schema}
                optional |= {
                    "temperature": 0,
                    "response_format": {"type": "json_schema", "json_schema": schema},
                }
            body: Row = {"messages": [chat_row(message, parsed_arguments=False) for message in messages]}
            body |= {"tools": tools} if tools else {}
            body |= {} if ask.schema else {"temperature": ask.temperature}
            body |= {"max_completion_tokens": ask.limit} if "max_tokens" in refused else {}
            body |= {name: value for name, value in optional.items() if name not in refused}
            try:
                reply = self._server.post("/chat/completions", body)
                break
            except CallFailed as error:
                named = {name for name in optional.keys() - refused if name in error.said}
                if "max_completion_tokens" not in error.said:  # else it is only too large
                    named.discard("max_tokens")
                if error.cause != "rejected" or not named:
                    raise
                self._refused = self._refused | named
        try:
            choice = reply["choices"][0]
            _require_whole_prompt(ask, (reply.get("usage") or {}).get("prompt_tokens"))
            return self._reply(choice["message"], choice.get("finish_reason"))
        except AttributeError, LookupError, TypeError:
            raise CallFailed("unreadable", "the reply is not a chat completion") from None

    def _ollama(self, ask: Ask) -> Row:
        """Through its own API, since the compatible one cuts a long prompt and does not say so."""
        messages, tools = without_tools(ask.prompt)
        body: Row = {
            "messages": [chat_row(message, parsed_arguments=True) for message in messages],
            "tools": tools,
            "options": {"num_predict": ask.limit, "temperature": ask.temperature, "seed": ask.seed % SEEDS},
            "format": ask.schema,
            **dict.fromkeys(("stream", "truncate", "shift"), False),
        }
        reply = self._server.post("/api/chat", body, at_root=True)
        try:
            return self._reply(reply["message"], reply.get("done_reason") or "length")
        except AttributeError, LookupError, TypeError:
            raise CallFailed("unreadable", "the reply is not a chat completion") from None

    def _reply(self, message: Row, finish: str | None) -> Row:
        if message.get("refusal") or finish == "content_filter":
            raise CallFailed("refused", "the model refused to answer")
        if (finish or "stop") not in FINISHES:
            raise CallFailed("server_error", f"the answer ended with `{finish:.40}`")
        text = self._server.without_key(final_answer(message.get("content") or ""))
        calls = message.get("tool_calls")
        response: Any = [{"role": "assistant", "content": text, "tool_calls": calls}] if calls else text
        return {"response": response, "finish_reason": FINISHES[finish or "stop"]}


def final_answer(text: str) -> str:
    """What follows any reasoning. Reasoning that never ends leaves nothing."""
    if "</think>" in text:
        return text.rpartition("</think>")[2].lstrip()
    return "" if text.lstrip().startswith("<think>") else text


def _require_whole_prompt(ask: Ask, tokens: Any) -> None:
    words = sum(len(message.content.split()) for message in as_messages(ask.prompt) if message.role == "user")
    if tokens and words > MANY_WORDS and tokens < FEWEST_TOKENS_PER_WORD * words:
        raise CallFailed("too_long", f"the server cut a prompt of {words:,} words to {tokens:,} tokens")
