"""Text from a model on this machine."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from druthers.models import generation
from druthers.models.devices import out_of_memory_says, usual_precision
from druthers.models.forms import Form
from druthers.models.layers import accelerate
from druthers.models.loading import LocalModel
from druthers.models.logprobs import enable_sharing
from druthers.models.speaking import Ask, Replies
from druthers.models.tool_parser import ToolCallParser
from druthers.records import Missing, Row, Usage, as_json, to_field, without_tools


class LocalSpeaker:
    paid = False

    def __init__(self, local: LocalModel, batch_size: int) -> None:
        self.name, self.usage, self._local, self._batch_size = local.name, Usage(), local, batch_size
        self.special_tokens = list(local.chat.tokenizer.get_added_vocab())
        self._ids = lru_cache(maxsize=2**16)(lambda prompt: tuple(local.chat.prompt_ids(prompt)))

    @cached_property
    def version(self) -> object:
        return self._local.version

    def misfit(self, ask: Ask) -> str | None:
        length, context = len(self._ids(ask.prompt)), self._local.context
        if length + ask.limit <= context:
            return None
        return f"{length} prompt tokens and {ask.limit} new ones pass the model's {context}"

    def replies(self, asks: Mapping[str, Ask]) -> Replies:
        tokenizer, requests, forms = self._local.chat.tokenizer, {}, {}
        for key, ask in asks.items():
            if schema := ask.schema:  # a form ends by itself, and its limit is only a bound
                room = self._local.context - len(self._ids(ask.prompt))
                ask = ask._replace(limit=max(1, min(ask.limit, room)))
                forms[key] = Form(schema, tokenizer, self._stops)
            if cause := self.misfit(ask):
                yield key, Missing("too_long", cause)
            else:
                ids = self._ids(ask.prompt)
                requests[key] = generation.Request(ids, ask.limit, ask.temperature, ask.seed, forms.get(key))
        has_tools = any(without_tools(ask.prompt)[1] for ask in asks.values())
        tool_stop_ids = self._tool_parser.stop_ids if has_tools else []
        with out_of_memory_says("Lower --batch-size, or use a smaller model"):
            for done in generation.generate(
                self._model, requests, self._stops.union(tool_stop_ids), self._batch_size
            ):
                self.usage.add(len(done.request.ids), len(done.tokens))
                form = forms.get(done.key)
                response = as_json(form.values) if form else self._decode_response(done, asks[done.key])
                yield done.key, {"response": response, "finish_reason": done.finish_reason}

    def _decode_response(self, done: generation.Writing, ask: Ask) -> str | list[Row]:
        """Text or, as from a server, a message with tool calls."""
        _, tools = without_tools(ask.prompt)
        if tools and done.finish_reason == "stop":
            message = self._tool_parser.parse(done.request.ids, done.tokens, tools)
            if message:
                return to_field((message,))
        text: str = self._local.chat.tokenizer.decode(done.tokens, skip_special_tokens=True)
        return text

    @cached_property
    def _tool_parser(self) -> ToolCallParser:
        return ToolCallParser(self._local.chat, self._local.config)

    @cached_property
    def _model(self) -> Any:
        accelerate(model := self._local.load(precision=usual_precision()))
        enable_sharing(model, self._local.context)
        return model

    @cached_property
    def _stops(self) -> set[int]:
        """Also the template's end of a turn, which not every model lists."""
        chat, listed = self._local.chat, self._model.generation_config.eos_token_id
        ended, cut = (chat.tokenize_generated("?", "?", finished)[0].ids for finished in (True, False))
        closing = [id_ for id_ in ended[len(cut) :][-1:] if id_ in chat.tokenizer.added_tokens_decoder]
        return {chat.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed]), *closing}
